"""What a user's scenario may return, and what a user's method receives."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bothways as bw


def create_generator(**fields):
    def generate_data(rng):
        return {"x": rng.normal(size=24), "y": rng.integers(0, 2, 24)} | fields

    return generate_data


def get_value(results, measure):
    summary = results.summary()
    return summary.loc[summary["measure"] == measure, "value"].to_numpy()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"clusters": np.arange(24) // 2}, '"clusters".*Did you mean "cluster"'),
        ({"z": np.arange(24)}, '"z".*columns of x'),
        ({"trials": np.full(24, 3)}, '"trials"'),
        ({"contrast": "difference"}, '"contrast"'),
        ({"family": "gamma"}, "gamma"),
        ({"cluster": [None, *"ab" * 11, "a"]}, "cluster has missing"),
        ({"cluster": np.ones(24)}, "only one cluster"),
        ({"terms": ["a", "a"]}, "same name"),
        ({"y": np.full(24, 1e200)}, "Change its units"),
        ({"family": "binomial", "y": np.full(24, 0.5)}, "whole numbers"),
        ({"successes": 3, "trials": 5}, '"x" and "y"'),
    ],
)
def test_invalid_or_unread_fields_are_refused_by_name(fields, expected):
    with pytest.raises(bw.InputError, match=expected):
        bw.Study(create_generator(**fields), ["bayes"]).run(2, workers=1)


def test_unread_columns_and_attributes_are_refused():
    @dataclass
    class Data:
        x: np.ndarray
        y: np.ndarray
        z: np.ndarray

    for container in (Data, lambda **columns: pd.DataFrame(columns)):
        study = bw.Study(
            lambda rng, c=container: c(**dict(zip("xyz", rng.normal(size=(3, 20))))), ["ols"]
        )
        with pytest.raises(bw.InputError, match='"z"'):
            study.run(2, workers=1)


def test_a_field_that_only_the_users_method_may_read_gets_a_note():
    methods = {"ols": "ols", "user": lambda data: {"estimate": data["z"], "term": "x1"}}
    results = bw.Study(create_generator(z=1.0), methods).run(3, workers=1)
    assert [note for note in results.notes if '"z"' in note and "built-in" in note]


def test_a_terms_name_does_not_change_its_null_value():
    def compute_power(term):
        def generate_data(rng):
            x = rng.normal(size=50)
            return {"x": x, "y": x + rng.normal(size=50), "terms": [term]}

        def fit_line(data):
            fit = stats.linregress(data["x"], data["y"])
            return {"term": term, "estimate": fit.slope, "std_error": fit.stderr}

        return get_value(bw.Study(generate_data, ["ols", fit_line]).run(10, workers=1), "power")

    np.testing.assert_array_equal(compute_power("odds_ratio"), compute_power("x"))


def test_methods_receive_the_cells_values_and_the_truth_by_name():
    def echo_arguments(data, truth, sigma=1):
        return {"estimate": truth, "std_error": sigma}

    study = bw.Study(
        lambda rng, sigma: bw.Sample(None, truth=sigma + 0.5),
        [echo_arguments],
        grid={"sigma": [2, 5]},
    )
    estimates = study.run(1, workers=1).estimates
    assert estimates[["estimate", "std_error"]].to_numpy().tolist() == [[2.5, 2], [5.5, 5]]


def test_an_exact_study_passes_each_cell_its_own_values():
    def shrink_to_truth(data, p=0.5):
        return (data.successes / data.trials + p) / 2

    study = bw.Study(bw.scenarios.Binomial(10), [shrink_to_truth], grid={"p": [0.1, 0.3]})
    np.testing.assert_allclose(get_value(study.exact(), "mse"), [0.09 / 40, 0.21 / 40])


def test_a_stress_test_does_not_reveal_its_grid_to_a_method():
    def return_fixed_limits(data, p=0.5):
        return {"conf_low": p - 0.1, "conf_high": p + 0.1}

    results = bw.proportion(3, 10, methods=[return_fixed_limits]).stress()
    assert get_value(results, "coverage").min() == 0


@pytest.mark.parametrize(
    ("status", "expected"),
    [("failed: diverged", "failed: diverged"), ("caution: slow", "caution: slow"), (3, "status 3")],
)
def test_a_returned_status_is_honoured(status, expected):
    def estimate_value(data):
        return {"estimate": data, "status": status if data < 0 else "ok"}

    study = bw.Study(lambda rng: rng.normal(), [estimate_value], truth=0.0)
    statuses = study.run(30, workers=1).estimates["status"]
    is_negative = [study.replay(rep) < 0 for rep in range(30)]
    assert statuses.str.contains(expected).tolist() == is_negative


def test_annotations_need_not_be_defined():
    def generate_data(rng: Undefined):  # noqa: F821
        return 1.0

    def echo_data(data: Undefined):  # noqa: F821
        return data

    assert get_value(bw.Study(generate_data, [echo_data]).run(2, workers=1), "mean") == 1


@pytest.mark.parametrize(
    ("create_data", "methods"),
    [
        (lambda n: {"successes": n // 2, "trials": n}, ["wald", "wilson", "blaker", "bayes"]),
        (lambda n: {"successes": [n // 2, 2], "trials": [n, 5]}, ["wald", "newcombe", "bayes"]),
        (
            lambda n: {
                "x": np.arange(4),
                "y": [n // 2] * 4,
                "trials": [n] * 4,
                "family": "binomial",
            },
            ["mle", "firth"],
        ),
    ],
)
def test_a_replicate_with_zero_trials_fails_alone(create_data, methods):
    study = bw.Study(lambda rng: create_data(rng.choice([0, 6])), methods)
    estimates = study.run(12, workers=1).estimates
    is_empty = np.array([np.min(study.replay(rep)["trials"]) == 0 for rep in range(12)])
    assert 0 < is_empty.sum() < 12
    np.testing.assert_array_equal(
        estimates["status"].str.startswith("failed"), is_empty[estimates["rep"]]
    )
