"""A difference of two levels that are separated in the same direction is undefined."""

import numpy as np
import pytest

import bothways as bw
from bothways.numerics import factor_design


def generate_rare_events(common_count):
    """Levels a and b have one event each, which a resample omits with probability about 1/e."""
    g = np.repeat(["a", "b", "c"], [12, 20, common_count])
    y = 1.0 * (np.arange(len(g)) % 3 == 0) * (g == "c")
    y[[0, 12]] = 1
    return {"g": g, "y": y, "x": np.cos(np.arange(len(g))), "site": np.arange(len(g)) % 2}


@pytest.mark.parametrize(
    ("formula", "family", "common_count", "has_design", "options"),
    [
        ("y ~ g + x", "binomial", 60, True, {}),
        ("y ~ g + x", "binomial", 60, False, {}),
        ("y ~ g + x", "poisson", 60, False, {"weights": "w"}),
        ("y ~ g + x", "binomial", 6000, True, {}),
        ("y ~ g + x | site", "poisson", 60, True, {}),
        ("y ~ g + x", "binomial", 60, True, {"effect": "g", "contrast": "ratio"}),
        ("y ~ g + x", "binomial", 60, False, {"effect": "g", "contrast": "odds_ratio"}),
    ],
)
def test_a_resample_without_events_in_both_levels_is_lost(
    monkeypatch, formula, family, common_count, has_design, options
):
    if not has_design:
        monkeypatch.setattr(factor_design, "_MAX_FEATURES", -1)
    data = generate_rare_events(common_count)
    data["w"] = np.full(
        len(data["y"]), 1e-5
    )  # precision weights this small select the stiff solver
    options = options | ({"weight_type": "precision"} if "weights" in options else {})
    result = bw.regress(formula, data, family=family, methods="pairs", draws=299, rng=0, **options)
    draws = result.draws("pairs")
    b, c = (draws[f"{k} vs a" if "effect" in options else f"g[T.{k}]"] for k in "bc")
    is_reference_separated = c == np.inf
    assert b.isna().mean() == pytest.approx(np.exp(-2), abs=0.06)  # 3 standard errors
    assert (b[is_reference_separated].isna() | (b[is_reference_separated] == np.inf)).all()
    assert not b[~is_reference_separated].isna().any()
    assert not c.isna().any()


def test_without_events_in_both_levels_only_the_risk_difference_is_defined():
    data = generate_rare_events(60)
    options = {"family": "binomial", "effect": "g", "draws": 99, "rng": 0}
    assert (
        bw.regress("y ~ g + x", data, methods="pairs", **options)
        .draws("pairs")
        .notna()
        .all(axis=None)
    )
    data["y"][:32] = 0
    table = bw.regress("y ~ g + x", data, methods="mle", contrast="ratio", **options).table
    assert np.isnan(table["estimate"][0])
    assert table["status"][0].startswith("failed")
