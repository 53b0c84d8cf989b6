"""Absorbed effects, against the same model with dummies."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import get_limits

import bothways as bw
from bothways.models.absorbed.gaussian import AbsorbedGaussianFit
from bothways.models.batches import Regression
from bothways.models.families.gaussian import AbsorbedLinearWorlds
from bothways.numerics.absorbed import huber, projection

SANDWICHES = ["jackknife", "robust", "hc0", "hc1", "hc2", "hc3"]
CLASSICAL = {"gaussian": ["ols", "bayes", "huber"], "poisson": ["mle", "quasi"]}
COLUMNS = ["estimate", "std_error", "conf_low", "conf_high", "p_value"]


def generate_panel(unit_count=14, period_count=6, seed=0):
    """Return an unbalanced, shuffled panel whose unit 0 is a singleton."""
    rng = np.random.default_rng(seed)
    a, b = np.divmod(np.arange(unit_count * period_count), period_count)
    effects = rng.normal(size=unit_count)[a] / 2 + b / period_count
    x, z = rng.normal(size=len(a)) + effects, rng.exponential(size=len(a))
    frame = pd.DataFrame({"a": a, "b": b, "x": x, "z": z, "region": a // 2})
    frame["other"], frame["w"] = rng.integers(0, 11, len(a)), rng.integers(1, 4, len(a))
    frame["t"] = rng.uniform(1, 3, len(a))
    frame["y"] = rng.poisson(frame["t"] * np.exp(1 + 0.3 * x - 0.2 * z + effects))
    is_kept = np.where(a == 0, b == 0, (b < 2) | (rng.random(len(a)) < 0.85))
    return frame[is_kept].sample(frac=1, random_state=seed)


def fit_both_forms(frame, terms="x + z", factors="a + b", dummies=None, **keywords):
    """Return the tables with absorbed effects and with dummies, for the same terms."""
    dummies = dummies or " + ".join(f"C({name})" for name in factors.split(" + "))
    actual, expected = (
        bw.regress(formula, frame, rng=0, **keywords).table.set_index(["term", "method"])
        for formula in (f"y ~ {terms} | {factors}", f"y ~ {terms} + {dummies}")
    )
    return actual, expected.loc[actual.index]


def assert_equal_tables(actual, expected):
    np.testing.assert_allclose(actual[COLUMNS], expected[COLUMNS], rtol=2e-6, atol=1e-9)
    assert actual["status"].tolist() == expected["status"].tolist()


@pytest.mark.parametrize(
    ("cluster", "weight_type"),
    [
        *((cluster, None) for cluster in (None, "a", "b", "region", "other", ["a", "b"])),
        *((None, weight_type) for weight_type in ("sampling", "precision", "frequency")),
        ("a", "frequency"),
        ("other", "sampling"),
        (["a", "other"], "precision"),
    ],
    ids=str,
)
@pytest.mark.parametrize("family", CLASSICAL)
def test_closed_forms_equal_the_dummies(family, cluster, weight_type):
    methods = ["jackknife", "hc0", "hc1"] if isinstance(cluster, list) else SANDWICHES
    tables = fit_both_forms(
        generate_panel(),
        "x + z + offset(log(t))",
        family=family,
        cluster=cluster,
        weights=weight_type and "w",
        weight_type=weight_type,
        methods=[*methods, *CLASSICAL[family]],
    )
    assert_equal_tables(*tables)


@pytest.mark.parametrize("cluster", [None, "a"])
@pytest.mark.parametrize("family", CLASSICAL)
def test_priors_equal_the_dummies(family, cluster):
    methods = ["bayes_robust", "bayes"][: 1 + (family == "gaussian")]
    keywords = {"family": family, "cluster": cluster, "prior": {"x": (0.1, 0.2)}}
    assert_equal_tables(*fit_both_forms(generate_panel(), methods=methods, **keywords))


@pytest.mark.parametrize(
    ("family", "cluster"), [("gaussian", None), ("gaussian", "other"), ("poisson", "a")]
)
@pytest.mark.parametrize(
    ("factors", "dummies"),
    [
        ("a", None),
        ("b + other + a", None),
        ("a + b + region", "C(a) + C(b)"),  # region is redundant
        ("a + period", "C(a) + C(reduced_period)"),  # two disconnected sets of levels
    ],
)
def test_factor_structures_equal_the_dummies(factors, dummies, family, cluster):
    frame = generate_panel(seed=1)
    frame["period"] = frame["b"] + 10 * (frame["a"] > 6)
    frame["reduced_period"] = frame["period"].replace(10, 0)
    keywords = {"family": family, "cluster": cluster, "methods": SANDWICHES + CLASSICAL[family]}
    assert_equal_tables(*fit_both_forms(frame, "x + z", factors, dummies, **keywords))


@pytest.mark.parametrize("cluster", [None, "a", "other"])
def test_levels_without_events_equal_the_dummies(cluster):
    frame = generate_panel()
    frame.loc[frame["a"].isin([0, 3]) | (frame["b"] == 4), "y"] = 0
    methods = SANDWICHES + CLASSICAL["poisson"]
    assert_equal_tables(*fit_both_forms(frame, family="poisson", cluster=cluster, methods=methods))


@pytest.mark.parametrize("max_projections", [0, 5, 1000])
@pytest.mark.parametrize("weight_type", ["precision", "frequency"])
def test_both_huber_iterations_equal_the_dummies(monkeypatch, max_projections, weight_type):
    monkeypatch.setattr(huber, "_MAX_PROJECTIONS", max_projections)
    keywords = {"weights": "w", "weight_type": weight_type, "methods": ["huber"]}
    assert_equal_tables(*fit_both_forms(generate_panel(), **keywords))


@pytest.mark.parametrize("formula", ["y ~ x | a", "y ~ x + C(a)"])
def test_levels_without_events_do_not_hide_overdispersion(formula):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": np.arange(20).repeat(20), "x": rng.normal(size=400)})
    frame["y"] = 3 * rng.poisson(2, 400) * (frame["a"] < 6)
    keywords = {"family": "poisson", "methods": ["mle", "quasi"], "terms": "x"}
    actual, expected = (bw.regress(formula, rows, **keywords) for rows in (frame, frame[:120]))
    (note,) = (note for note in expected.notes if "overdispersed" in note)
    assert note in actual.notes
    assert actual.table["status"].str.contains("too narrow").all()
    assert expected.table["status"].iloc[1] == "ok"


def test_a_separated_term_fails_alone():
    frame = generate_panel()
    frame["d"] = 1 * (frame["z"] > 2)
    frame.loc[frame["d"] == 1, "y"] = 0
    actual, expected = fit_both_forms(frame, "x + d", family="poisson", methods=["mle", "hc1"])
    assert_equal_tables(actual, expected)
    assert actual.loc[("d", "mle"), "estimate"] == -np.inf


@pytest.mark.parametrize(
    ("family", "cluster", "weight_type"),
    [
        ("gaussian", None, None),
        ("gaussian", None, "frequency"),
        ("gaussian", "a", "sampling"),
        ("gaussian", "other", None),
        ("poisson", None, "frequency"),
        ("poisson", "a", None),
        ("poisson", "other", "precision"),
    ],
)
def test_sampled_methods_equal_the_dummies_in_distribution(family, cluster, weight_type):
    methods = ["pairs", "bayes_bootstrap"]
    methods += ["wild", "residual", "pairs_bca"] if family == "gaussian" else ["bayes"]
    keywords = {"weights": weight_type and "w", "weight_type": weight_type, "draws": 1999}
    actual, expected = fit_both_forms(
        generate_panel(12, 5), family=family, cluster=cluster, methods=methods, **keywords
    )
    mc_error = np.hypot(actual["mc_error"], expected["mc_error"]).to_numpy()[:, None]
    assert (np.abs(get_limits(actual) - get_limits(expected)) < 4 * mc_error).all()


@pytest.mark.parametrize(("seed", "cluster"), [(0, None), (7, "a"), (0, "other")])
def test_jackknife_on_sparse_counts_equals_that_without_the_empty_levels(seed, cluster):
    frame = generate_panel(10, 3, seed)
    frame["y"] = np.random.default_rng(seed).poisson(0.5, len(frame))
    keywords = {"family": "poisson", "cluster": cluster, "methods": ["jackknife"]}
    expected, _ = fit_both_forms(frame[frame.groupby("a")["y"].transform("any")], **keywords)
    for actual in fit_both_forms(frame, **keywords):
        assert_equal_tables(actual, expected)


def test_one_treated_unit_is_undetermined_and_nested_effects_get_no_note():
    frame = generate_panel()
    frame["treated"] = 1 * ((frame["a"] == 3) & (frame["b"] > 1))
    keywords = {"cluster": "a", "methods": ["jackknife"]}
    assert not any("leverage" in n for n in bw.regress("y ~ x | a + b", frame, **keywords).notes)
    result = bw.regress("y ~ treated | a + b", frame, **keywords)
    assert result.verdict["outcome"].item() == "undetermined"
    assert any(note.startswith("The leverage of a 3 is 1.") for note in result.notes)


def test_a_term_behind_tied_rows_gets_the_caution_of_the_dummies():
    frame = generate_panel()
    frame["d"] = 1 * (frame["a"].isin([3, 4]) & (frame["b"] > 1))
    frame.loc[frame["a"].isin([3, 4]), "y"] = 2 + frame["d"]
    frame["x"] *= ~frame["a"].isin([3, 4])
    actual, expected = fit_both_forms(frame, "x + d", "a", methods=["jackknife"])
    assert actual["status"].tolist() == expected["status"].tolist()
    assert actual["status"].str.contains("fit exactly").tolist() == [False, True]


def test_heavy_tails_are_the_cause_as_with_dummies():
    frame = generate_panel(20, 8)
    frame["y"] = frame["a"] + np.random.default_rng(0).standard_t(2, len(frame))
    causes = [
        bw.regress(formula, frame, claims="x > 0", methods=["ols"]).verdict["cause"].item()
        for formula in ("y ~ x | a + b", "y ~ x + C(a) + C(b)")
    ]
    assert causes == ["tails", "tails"]


def test_a_response_that_the_effects_determine_fits_exactly():
    table = bw.regress("I(1.1 * a) ~ x | a + b", generate_panel(), methods=["jackknife"]).table
    assert table["status"].item() == "caution: the model fits exactly"


@pytest.mark.parametrize(
    ("formula", "keywords", "message"),
    [
        ("y ~ x + region | a", {}, "the effects of a absorb the term region"),
        ("y ~ I(0.1 * a + 0.3 * b) | a + b", {}, "the effects of a and b absorb the term"),
        ("y ~ x + I(x + a) | a", {}, "linear combination of x and the absorbed effects of a"),
        ("y ~ 1 | a", {}, "has no terms before"),
        ("y ~ x | a:b", {}, "Absorb only factors whose levels have several rows"),
        ("y ~ x + (1 | b) | a", {}, "cannot be combined with a random intercept"),
        ("y ~ x | a", {"family": "negative_binomial"}, "does not support absorbed effects"),
        ("y ~ x | a", {"methods": ["bayes_t"]}, "does not support absorbed effects"),
        ("y ~ x | a", {"family": "poisson", "methods": ["profile"]}, "does not support absorbed"),
    ],
)
def test_invalid_models_are_refused(formula, keywords, message):
    with pytest.raises(bw.InputError, match=message):
        bw.regress(formula, generate_panel(), **keywords)


def test_large_panels_leave_out_slow_methods_and_refuse_two_large_factors():
    frame = generate_panel(1190, 12)
    result = bw.regress("y ~ x | a + b", frame, family="poisson")
    assert result.table["method"].tolist() == ["jackknife", "robust", "quasi", "mle"]
    text = " ".join(str(pickle.loads(pickle.dumps(result))).split())
    assert "absorbed effects of a (1,190 levels) and b (12 levels)" in text
    assert "leave out pairs, bayes_bootstrap and bayes" in text
    with pytest.raises(bw.InputError, match="Use bayes_robust"):
        bw.regress("y ~ x | a + b", frame, family="poisson", methods=["bayes"])
    with pytest.raises(bw.InputError, match=r"c \(1,001 levels\).*pyfixest"):
        bw.regress("y ~ x | a + c", frame.assign(c=np.arange(len(frame)) % 1001))


@pytest.mark.parametrize("is_serial", [False, True])
def test_a_note_suggests_clusters_under_serial_correlation(is_serial):
    frame = generate_panel(100, 8).sort_values("b")
    errors = pd.Series(np.random.default_rng(1).normal(size=len(frame)), frame.index)
    frame["y"] = errors.groupby(frame["a"]).cumsum() if is_serial else errors
    notes = bw.regress("y ~ x | b + a", frame.sort_values("x"), methods=["ols"]).notes
    assert any('use cluster="a"' in note for note in notes) == is_serial


def test_serial_world_keeps_the_effects_and_correlates_consecutive_periods():
    rng = np.random.default_rng(0)
    a, b = np.divmod(rng.permutation(60), 5)
    x, y = rng.normal(size=(1, 60, 1)), (10 * a + b + rng.normal(size=60))[None]
    fit = AbsorbedGaussianFit(Regression(x, y, ("x",), absorbed=(b, a)), np.eye(1))
    arguments = fit.data, fit.estimate[0], fit.residuals[0], fit.basis.leverage[0], None
    errors = AbsorbedLinearWorlds(*arguments, "serial").draw(rng).y - (y - fit.residuals)
    errors = errors[:, np.lexsort([b, a])].reshape(-1, 5) / fit.solution.sigma.item()
    expected = 0.7 ** np.abs(np.subtract.outer(range(5), range(5)))
    np.testing.assert_allclose(errors.T @ errors / len(errors), expected, atol=0.1)


@pytest.mark.parametrize("family", CLASSICAL)
def test_stress_worlds_have_the_fitted_coefficient_as_their_truth(family):
    frame = generate_panel(20, 4)
    frame.loc[frame["a"] == 3, "y"] = 0
    keywords = {"family": family, "cluster": "a", "weights": "w", "methods": ["jackknife"]}
    summary = bw.regress("y ~ x | a + b", frame, rng=0, **keywords).stress(reps=32).summary()
    bias = summary[summary["measure"] == "bias"].set_index("world")
    assert {"serial", "informative"} <= set(bias.index) and "clustered" not in bias.index
    assert (bias["value"].abs() < 4 * bias["mcse"]).all()


@pytest.mark.parametrize("cluster", [None, "a", "other"])
def test_sparse_cross_products_equal_dense_ones(cluster, monkeypatch):
    monkeypatch.setattr(projection, "MAX_DENSE_RATIO", 0)
    assert_equal_tables(*fit_both_forms(generate_panel(), cluster=cluster, methods=SANDWICHES))


@pytest.mark.parametrize("family", CLASSICAL)
def test_a_study_equals_that_with_dummies(family):
    def generate(rng):
        return generate_panel(6, 4, rng.integers(1000))

    keywords = {"family": family, "cluster": "a", "truth": {"x": 0.3}, "seed": 0}
    actual, expected = (
        bw.Study(generate, ["jackknife"], formula=formula, **keywords)
        .run(3)
        .estimates.query("term == 'x'")
        for formula in ("y ~ x | a + b", "y ~ x + C(a) + C(b)")
    )
    assert_equal_tables(actual, expected)
