"""Peers that run in a separate environment, which `peer_environment.py` builds.

This script runs under Python 3.14 and cannot import bothways. It reads pickled (function name,
arguments) requests from standard input, and writes (seconds, result) responses to standard output.
Each `prepare_*` function does the untimed setup and returns the call to time.
"""

import logging
import os
import pickle
import sys
import time
import warnings

import numpy as np
import pandas as pd

_compiled_models = {}


def prepare_pyfixest(columns, formula, covariance_type):
    import pyfixest

    frame = pd.DataFrame(columns)
    return lambda: pyfixest.feols(formula, frame, vcov=covariance_type).se().to_numpy()


def prepare_wildboottest(x, y, clusters, draw_count):
    import statsmodels.api as sm
    from wildboottest.wildboottest import wildboottest

    options = {"B": draw_count, "cluster": clusters, "seed": 0, "show": False}
    return lambda: wildboottest(sm.OLS(y, x), **options)["p-value"].to_numpy()


def prepare_bulk_ess(chains):
    """The result is the smallest bulk ESS in `chains`, shape (chains, draws, terms)."""
    import arviz

    return lambda: float(arviz.ess(arviz.convert_to_dataset(chains))["x"].min())


def build_pymc_model(x, y, model_name):
    import pymc as pm

    with pm.Model() as model:
        b = pm.Flat("b", shape=x.shape[1])
        if model_name == "logistic":
            prior_contrasts = np.diag(x.std(axis=0, ddof=1))
            prior_contrasts[0] = x.mean(axis=0)
            pm.Potential("prior", -0.5 * ((prior_contrasts @ b / 2.5) ** 2).sum())
            pm.Bernoulli("y", logit_p=x @ b, observed=y)
        else:
            sigma = pm.math.exp(pm.Flat("log_sigma"))
            if model_name == "t":
                pm.StudentT("y", nu=4, mu=x @ b, sigma=sigma, observed=y)
            else:
                pm.Potential("prior", -0.5 * (b[1] / 0.1) ** 2)
                pm.Normal("y", x @ b, sigma, observed=y)
    return model


def build_random_intercept_model(x, y, groups, is_centered):
    """Box and Tiao's prior is flat in log σ and in s = log(1 + n̄τ²/σ²) ≥ 0."""
    import pymc as pm

    group_count = int(groups.max()) + 1
    with pm.Model() as model:
        b, sigma = pm.Flat("b", shape=x.shape[1]), pm.math.exp(pm.Flat("log_sigma"))
        tau = sigma * pm.math.sqrt((pm.math.exp(pm.HalfFlat("s")) - 1) * group_count / len(y))
        if is_centered:
            effects = pm.Normal("u", 0, tau, shape=group_count)
        else:
            effects = tau * pm.Normal("u", shape=group_count)
        pm.Normal("y", x @ b + effects[groups], sigma, observed=y)
    return model


def prepare_nutpie(x, y, model_name, groups=None):
    """The result is the coefficients' draws, shape (chains, draws, terms)."""
    import nutpie

    key = (model_name, x.tobytes(), y.tobytes())
    if key not in _compiled_models:
        _compiled_models[key] = nutpie.compile_pymc_model(
            build_pymc_model(x, y, model_name)
            if groups is None
            else build_random_intercept_model(x, y, groups, model_name == "centered")
        )
    options = {"draws": 5000, "chains": 2, "seed": 0, "progress_bar": False, "save_warmup": False}
    return lambda: nutpie.sample(_compiled_models[key], **options).posterior["b"].to_numpy()


def serve_requests():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with os.fdopen(os.dup(1), "wb") as responses:
        os.dup2(2, 1)  # a peer's printed output must not corrupt the responses
        while sys.stdin.buffer.peek(1):
            function_name, arguments = pickle.load(sys.stdin.buffer)
            run_peer = globals()[f"prepare_{function_name}"](*arguments)
            start_time = time.perf_counter()
            result = run_peer()
            pickle.dump((time.perf_counter() - start_time, result), responses)
            responses.flush()


if __name__ == "__main__":
    serve_requests()
