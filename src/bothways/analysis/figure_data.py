"""The curves and points of a comparison's figures, beyond its table and its draws."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
lazy from scipy import stats

from bothways.analysis.evaluator import MethodResult
from bothways.analysis.evidence import (
    DEFAULT_CAUCHY_SCALE,
    BayesFactor,
    Likelihood,
    find_user_prior,
)
from bothways.analysis.sensitivity import select_likelihood_result
from bothways.analysis.verdict import ClaimEvidence
from bothways.core.protocols import Context
from bothways.models.batches import Regression
from bothways.models.registry import get_family, get_fit
from bothways.numerics.t_likelihood import DistributionPrior, build_cell_edges

_SCALE_MULTIPLES = 2.0 ** np.linspace(-5, 5, 41)
_MAX_DF = 1e9


def compute_factor_curves(
    factors: Sequence[tuple[ClaimEvidence, MethodResult, BayesFactor]], groups: pd.Index | None
) -> pd.DataFrame:
    """Return each Bayes factor at multiples of its prior's scale, as a long table."""
    rows = [
        (
            evidence.claim.term,
            evidence.claim.text if groups is None else str(groups[evidence.index[0]]),
            result.label,
            factor.prior,
            *point,
        )
        for evidence, result, factor in factors
        for point in zip(_SCALE_MULTIPLES, factor.compute_values(_SCALE_MULTIPLES))
    ]
    columns = ["term", "title", "method", "prior", "multiple", "bayes_factor"]
    return pd.DataFrame(rows, columns=columns).dropna()


def compute_prior_densities(evidence: ClaimEvidence, unit: float | None) -> pd.DataFrame | None:
    """Return the prior, the t likelihood and their normalized product, on the working scale.

    The prior is that of the Bayes factor. Return None if there is none.
    """
    likelihood = Likelihood.from_result(evidence, select_likelihood_result(evidence))
    prior = find_user_prior(evidence)
    if likelihood is None or (prior is None and not unit):
        return None
    if not isinstance(prior, DistributionPrior):
        prior = DistributionPrior(
            stats.norm(*prior)
            if prior
            else stats.cauchy(likelihood.null, DEFAULT_CAUCHY_SCALE * (unit or 1))
        )
    estimate, se, df = likelihood.estimate, likelihood.std_error, min(likelihood.df, _MAX_DF)
    edges = build_cell_edges(prior, estimate, se, df, 400)
    points = (edges[1:] + edges[:-1]) / 2
    log_prior = prior.compute_log_density(points)
    log_likelihood = stats.t.logpdf(points, df, estimate, se)
    posterior = np.exp((log_product := log_prior + log_likelihood) - log_product.max())
    posterior /= posterior @ np.diff(edges)
    limits = np.interp([1e-3, 1 - 1e-3], np.cumsum(posterior * np.diff(edges)), points)
    extremes = [*limits, estimate - 4 * se, estimate + 4 * se, likelihood.null]
    margin = np.ptp(extremes) / 10
    densities = {"prior": np.exp(log_prior), "likelihood": np.exp(log_likelihood)}
    table = pd.DataFrame(densities | {"posterior": posterior}, index=points)
    return table.loc[min(extremes) - margin : max(extremes) + margin]


def compute_residual_points(data: Regression) -> pd.DataFrame:
    """Return each row's linear predictor and scaled residual. The columns' names label the axes."""
    term_count, family = len(data.terms), get_family(data)
    fit = get_fit(data.drop_functional(), Context(np.eye(term_count), np.zeros(term_count)))
    offset = 0 if data.offset is None or family.has_exposure else data.offset  # rates exclude it
    predictor = data.x[0] @ fit.finite_estimate[0] + offset
    residuals = fit.residuals[0] / data.multiplicity_roots
    name = f"fitted {family.estimand.scale or 'value'}"
    name += ", without group effects" * (bool(data.absorbed) or data.groups is not None)
    if family.estimand.scale:
        return pd.DataFrame({name: predictor, "Pearson residual": residuals})
    return pd.DataFrame(
        {name: predictor, "standardized residual": residuals / (residuals.std() or 1)}
    )
