"""The draws of a regression method survive pickling."""

import pickle

import numpy as np
import pytest
from helpers import build_design_matrix, generate_linear_data

import bothways as bw
from bothways.core.protocols import Context
from bothways.methods.evaluate import evaluate_method
from bothways.models.batches import Regression


@pytest.mark.parametrize(
    "method",
    [
        bw.methods.Pairs(),
        bw.methods.PairsBasic(),
        bw.methods.Wild(),
        bw.methods.BayesT(),
        bw.methods.Bayes(),
        bw.methods.Bayes(prior={"x": (0, 1)}),
    ],
    ids=repr,
)
def test_unpickled_estimates_give_the_same_draws(method):
    frame = generate_linear_data()
    data = Regression(
        build_design_matrix(frame)[None], frame["y"].to_numpy()[None], ("Intercept", "x", "z")
    )
    estimates = evaluate_method(
        method, data, Context(np.eye(3), np.zeros(3), draws=199, detail=True)
    )
    assert estimates.draws().shape == (199, 3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(estimates)).draws(), estimates.draws())
