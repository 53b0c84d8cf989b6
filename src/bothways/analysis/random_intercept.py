"""The variance components of a random-intercept analysis."""

from typing import cast

import pandas as pd

from bothways.analysis.evaluator import MethodEvaluator
from bothways.methods import Bayes
from bothways.models.batches import Regression
from bothways.models.priors import parse_priors
from bothways.models.random_intercept_fit import RandomInterceptFit
from bothways.models.registry import get_fit
from bothways.numerics.random_intercept_posterior import CoefficientPriors
from bothways.numerics.variance_components import (
    compute_posterior_intervals,
    compute_profile_intervals,
)


def build_variance_table(evaluator: MethodEvaluator) -> pd.DataFrame:
    """Return `Comparison.variance_components`, under the prior of the analysis's `bayes`."""
    fit = get_fit(cast(Regression, evaluator.data), evaluator.context)
    reml, level = cast(RandomInterceptFit, fit.coefficient_fit).reml, evaluator.context.level
    prior = next((each.prior for each in evaluator.methods.values() if type(each) is Bayes), None)
    priors = CoefficientPriors(*parse_priors(prior, evaluator.data.terms))
    intervals = {
        ("reml", "frequentist"): compute_profile_intervals(reml, level),
        ("bayes", "bayesian"): compute_posterior_intervals(reml, priors, level),
    }
    rows = [
        (component, *key, *values[index])
        for index, component in enumerate(("group_sd", "residual_sd", "icc"))
        for key, values in intervals.items()
    ]
    columns = ["component", "method", "school", "estimate", "conf_low", "conf_high"]
    return pd.DataFrame(rows, columns=columns)
