"""Hansen's jackknife against its definition with dense matrices, and the choice of a primary."""

import numpy as np
import pytest
from helpers import generate_linear_data
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import bothways as bw


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.booleans(), st.booleans())
def test_jackknife_matches_deletion_refits(seed, is_clustered, is_weighted):
    rng = np.random.default_rng(seed)
    x, w = rng.lognormal(size=30), rng.uniform(0.2, 5, 30) if is_weighted else np.ones(30)
    y, units = x * rng.normal(size=30), rng.integers(9, size=30) if is_clustered else np.arange(30)
    design = np.column_stack([np.ones(30), x]) * np.sqrt(w)[:, None]
    full = np.linalg.pinv(design)[1]
    changes = np.array(
        [full - np.linalg.pinv(design * (units != unit)[:, None])[1] for unit in set(units)]
    )
    gram = changes @ changes.T
    se = np.linalg.norm(changes @ (y * np.sqrt(w))) / np.sqrt(np.trace(gram) / (full @ full))
    half_width = se * stats.t.ppf(0.975, np.trace(gram) ** 2 / (gram**2).sum())
    row = bw.regress(
        "y ~ x", {"x": x, "y": y, "g": units, "w": w}, methods="jackknife",
        cluster="g" if is_clustered else None, weights="w" if is_weighted else None,
    ).table.iloc[1]  # fmt: skip
    np.testing.assert_allclose(
        [row.std_error, row.conf_high - row.estimate], [se, half_width], rtol=1e-7
    )


def test_one_treated_cluster_is_undetermined():
    data = generate_linear_data()
    result = bw.regress("y ~ I(g == 0)", data, cluster="g", methods="jackknife")
    assert "leverage 1" in result.table["status"][1]
    assert result.verdict["outcome"].item() == "undetermined"


@pytest.mark.parametrize(
    ("formula", "options", "expected"),
    [
        ("y ~ x", {}, "jackknife"),
        ("y ~ x", {"primary": "ols"}, "ols"),
        ("y ~ x", {"primary": "hc3"}, "hc3"),
        ("y ~ x", {"primary": "own", "methods": {"own": "hc1", "other": "ols"}}, "own"),
        ("event ~ x", {"family": "binomial"}, "firth"),
        ("event ~ x", {"family": "binomial", "cluster": "g"}, "jackknife"),
    ],
)
def test_primary_decides_the_verdict(formula, options, expected):
    result = bw.regress(formula, generate_linear_data(), draws=199, rng=0, **options)
    assert set(result.table.query("primary")["method"]) == {expected}
    assert f"({expected}). Bayesian" in result.verdict["explanation"].item()


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_offset_shifts_its_own_coefficient(family):
    data, methods = (
        generate_linear_data(),
        ["jackknife", "pairs"] + ["firth"] * (family == "binomial"),
    )
    plain, shifted = (
        bw.regress(formula, data, family=family, methods=methods, draws=199, rng=0).table
        for formula in ("event ~ x", "event ~ offset(x / 4) + x")
    )
    for column in ("estimate", "conf_low", "conf_high"):
        expected = plain[column] - (plain["term"] == "x") / 4
        np.testing.assert_allclose(shifted[column], expected, atol=1e-4)
