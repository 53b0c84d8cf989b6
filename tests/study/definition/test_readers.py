"""A study's model keywords, and the stacking of generated data into batches."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import bothways as bw
from bothways.study.execution.stacking import find_block

COLUMNS = ["estimate", "std_error", "conf_low", "conf_high"]


def generate_columns(rng, n=36):
    x, site = rng.normal(size=n), np.arange(n) % 9
    y = x + rng.normal(size=9)[site] + rng.normal(size=n)
    return {
        "x": x,
        "y": y,
        "site": site,
        "year": np.arange(n) // 9,
        "random_site": rng.integers(7, size=n),
        "arm": rng.permutation(np.resize(["a", "b", "c"], n)),
        "w": rng.integers(0, 4, n),
        "t": np.linspace(1, 2, n),
        "count": rng.poisson(3, n),
        "event": y > 0,
        "z": np.where(rng.random(n) < 0.03, np.nan, rng.normal(size=n)),
    }


def generate_frame(rng):
    return pd.DataFrame(generate_columns(rng)).astype({"site": "category"})


@pytest.mark.parametrize(
    ("scenario", "method", "keywords"),
    [
        (generate_columns, "hc3", {"formula": "y ~ x * arm + z"}),
        (generate_frame, "jackknife", {"formula": "y ~ x + arm", "cluster": "site"}),
        (generate_columns, "robust", {"formula": "y ~ x", "cluster": "random_site"}),
        (generate_columns, "hc1", {"formula": "y ~ x", "cluster": ["site", "year"]}),
        (generate_columns, "ols", {"formula": "y ~ center(x) + I(t > median(x + t))"}),
        (generate_frame, "ols", {"formula": "y ~ x", "weights": "w", "weight_type": "frequency"}),
        (generate_columns, "jackknife", {"formula": "y ~ x", "weights": "t"}),
        (generate_columns, "mle", {"formula": "count ~ x + offset(log(t))", "family": "poisson"}),
        (generate_frame, "firth", {"formula": "event ~ x", "family": "binomial"}),
        (generate_columns, "kenward_roger", {"formula": "y ~ x + (1 | site)"}),
        (generate_columns, "bayes", {"formula": "y ~ x", "prior": {"x": (0, 0.1)}}),
        (generate_columns, "jackknife", {"formula": "y ~ x | site + year", "cluster": "site"}),
    ],
)
def test_each_replicate_equals_regress(scenario, method, keywords):
    study = bw.Study(scenario, [method], **keywords)
    estimates = study.run(3, workers=1).estimates
    for rep in (0, 2):
        expected = bw.regress(data=study.replay(rep), methods=[method], **keywords).table
        actual = estimates[estimates["rep"] == rep]
        assert actual["term"].tolist() == expected["term"].tolist()
        np.testing.assert_allclose(actual[COLUMNS], expected[COLUMNS], rtol=1e-6)


@pytest.mark.parametrize("formula", ["y ~ g", "y ~ g + center(x)"])
def test_a_degenerate_replicate_fails_alone(formula):
    def generate_rare(rng):
        g, y = rng.choice(["a", "b", "c"], 12, p=[0.1, 0.45, 0.45]), rng.normal(size=12)
        return {"g": g, "x": rng.normal(size=12), "y": y * (rng.random() > 0.2)}

    study = bw.Study(generate_rare, ["ols"], formula=formula)
    estimates = study.run(32, workers=1).estimates
    datasets = [study.replay(rep) for rep in range(32)]
    is_constant = np.array([not data["y"].any() for data in datasets])
    lacks_level = np.array([len(set(data["g"])) < 3 for data in datasets])
    assert (is_constant & ~lacks_level).any()
    assert (lacks_level & ~is_constant).any()
    is_failed = estimates["status"].str.startswith("failed")
    np.testing.assert_array_equal(is_failed, (is_constant | lacks_level)[estimates["rep"]])


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"formula": "y ~ xx"}, 'unknown column "xx"'),
        ({"formula": "y ~ t", "weights": "x"}, "cannot be negative"),
        ({"formula": "y ~ x", "family": "poisson"}, "replicate 0.*impossible"),
        ({"formula": "y ~ x + I(2 * x)"}, "collinear"),
        ({"formula": "y ~ I(arm == 'd')"}, 'unknown level "d"'),
        ({"formula": "y ~ x", "prior": {"u": (0, 1)}}, '"u"'),
        ({"cluster": "site"}, "needs formula"),
    ],
)
def test_an_invalid_model_stops_the_run(keywords, expected):
    with pytest.raises(bw.InputError, match=expected):
        bw.Study(generate_columns, ["bayes"], **keywords).run(2, workers=1)


@pytest.mark.parametrize(
    ("scenario", "methods", "keywords"),
    [
        (bw.scenarios.Linear, ["ols"], {"formula": "y ~ x1"}),
        (generate_columns, [len], {"formula": "y ~ x"}),
        (generate_columns, ["ols"], {"prior": {"x": (0, 1)}}),
    ],
)
def test_an_unused_keyword_is_refused(scenario, methods, keywords):
    with pytest.raises(bw.InputError, match=next(iter(keywords))):
        bw.Study(scenario, methods, **keywords)


def test_a_scenario_may_reuse_its_arrays():
    frame = pd.DataFrame({"x": np.arange(10.0), "y": 0.0})

    def update_frame(rng):
        frame.loc[:, "y"] = rng.normal(size=10)
        return frame

    methods = {"ols": "ols", "user": lambda data: np.polyfit(data["x"], data["y"], 1)[::-1]}
    estimates = bw.Study(update_frame, methods, formula="y ~ x").run(5, workers=1).estimates
    table = estimates.pivot(index=["rep", "term"], columns="method", values="estimate")
    np.testing.assert_allclose(table["ols"], table["user"])
    assert table["ols"].is_unique


def test_stacked_results_do_not_depend_on_resuming_and_follow_the_formula(tmp_path):
    def run_study(reps, formula="y ~ x + z", **options):
        study = bw.Study(generate_columns, ["ols", "pairs"], formula=formula, draws=99)
        return study.run(reps, workers=1, **options)

    for reps in (1, 21, 40):
        resumed = run_study(reps, store=tmp_path)
    assert_frame_equal(resumed.estimates, run_study(40).estimates, check_exact=True)
    assert "has changed" in run_study(2, "y ~ x", store=tmp_path).notes[0]
    assert set(bw.load(tmp_path).estimates["term"]) == {"Intercept", "x"}


def test_an_error_beyond_the_requested_replicates_is_not_raised():
    def generate_or_raise(rng):
        if (value := rng.random()) < 0.2:
            raise ValueError(value)
        return {"x": np.arange(5), "y": rng.normal(size=5)}

    study = bw.Study(generate_or_raise, ["ols"])
    with pytest.raises(bw.InputError, match="replicate") as error:
        study.run(16, workers=1)
    first_failure = int(str(error.value).split("replicate ")[1].split(",")[0])
    assert len(study.run(first_failure, workers=1).estimates) == 2 * first_failure


@pytest.mark.parametrize("max_size", [1, 8, 256])
def test_blocks_partition_the_replicates(max_size):
    blocks = dict.fromkeys(find_block(replicate, max_size) for replicate in range(4096))
    assert [replicate for block in blocks for replicate in block] == list(range(4096))
