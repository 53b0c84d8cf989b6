"""Why a statistic's intervals differ, and the default priors of its Bayes factors."""

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from bothways.analysis import residual_checks
from bothways.analysis.causes import format_ratio, is_notable_ratio
from bothways.analysis.evaluator import MethodResult
from bothways.analysis.evidence import BayesFactor, find_user_prior
from bothways.analysis.verdict import NOTABLE_DISTANCE, ClaimEvidence
from bothways.methods import Expanded, T
from bothways.models.observations import Observations
from bothways.models.statistic_definition import SMOOTH_KINDS, FunctionStatistic
from bothways.models.statistics.moment_fit import MomentFit
from bothways.models.statistics.registry import get_statistic_fit
from bothways.models.statistics.scales import find_single_terms
from bothways.numerics.statistic_posteriors import compute_correlation_log_factor

_MIN_SKEWNESS = 1.0  # of the influence values
_LARGE_SAMPLE = 200


def _check_clusters(data: Observations, evidence: ClaimEvidence) -> tuple[str, str] | None:
    if data.cluster is None or isinstance(data.statistic, FunctionStatistic):
        return None
    method = T() if data.kind in SMOOTH_KINDS else Expanded(draws=999)
    unclustered = evidence.evaluator.compute_auxiliary_result(
        "by rows", method, evidence.index, replace(data, cluster=None)
    )
    ratio = np.divide(evidence.primary.std_error, unclustered.std_error)
    df = get_statistic_fit(data, evidence.evaluator.context).df[evidence.index]
    if not (is_notable_ratio(ratio) and np.sqrt(2 / df) < abs(np.log(ratio)) < np.inf):
        return None
    return "clusters", (
        f"Clustering makes the standard error {format_ratio(ratio)} as large: independent rows "
        f"would give {evidence.format_limits(unclustered)}{evidence.format_p_value(unclustered)}."
    )


def _check_correlation(data: Observations, evidence: ClaimEvidence) -> tuple[str, str] | None:
    """Compare the influence function's standard error with that under bivariate normality.

    Under normality the log of their ratio has a variance of about 1/df.
    """
    if not data.is_correlation or data.cluster is not None:
        return None
    fit = cast(MomentFit, get_statistic_fit(data, evidence.evaluator.context))
    correlations = fit.group_estimates[:, 0, 0]
    variances = (1 - correlations**2) ** 2 / (data.unit_counts - 1)
    jacobian = data.compute_jacobian(fit.contrasts[evidence.index[1]], correlations)
    normal_se = np.sqrt(sum(slope**2 * variances[g] for g, slope in jacobian.items()))
    ratio = fit.std_error[evidence.index] / normal_se
    if not (is_notable_ratio(ratio) and abs(np.log(ratio)) > np.sqrt(6 / fit.df[evidence.index])):
        return None
    return "variance", (
        f"The data are not bivariate normal: the robust standard error is {format_ratio(ratio)} "
        "the one that bayes assumes."
    )


def _has_non_normal_values(data: Observations, groups: list[int]) -> bool:
    return any(
        residual_checks.is_skewed(values) or residual_checks.has_heavy_tails(values, None)
        for group in groups
        for values in data.values[0][:, data.group_rows[group]]
    )


def _check_skewness(data: Observations, evidence: ClaimEvidence) -> tuple[str, str] | None:
    """The influence values of a variance or a correlation are skewed even for normal data."""
    if data.kind not in SMOOTH_KINDS:
        return None
    fit = get_statistic_fit(data, evidence.evaluator.context)
    groups = data.find_groups(evidence.claim.contrast)
    skewness = 6 * fit.acceleration[evidence.index] * np.sqrt(data.unit_counts[groups].sum())
    if not abs(skewness) > _MIN_SKEWNESS:
        return None
    unit = "rows" if data.cluster is None else "clusters"
    return "tails" if _has_non_normal_values(data, groups) else "small_sample", (
        f"The {unit}' contributions are skewed (skewness {skewness:.1f}), so the t and percentile "
        f"intervals are too short {'above' if skewness > 0 else 'below'} the estimate."
    )


def diagnose_statistic(
    data: Observations, evidence: ClaimEvidence, default: tuple[str, str]
) -> tuple[str, str]:
    """Return a cause and its description. `default` is the diagnosis of any analysis."""
    if default[0] == "prior":
        return default
    if evidence.primary.status != "ok":
        return "none", ""
    if diagnosis := _check_clusters(data, evidence):
        return diagnosis
    if not evidence.find_most_distant_voter()[1] > NOTABLE_DISTANCE:
        return default
    if diagnosis := _check_correlation(data, evidence) or _check_skewness(data, evidence):
        return diagnosis
    if data.statistic.quantile_levels:
        return "small_sample", "The intervals differ because few distinct values lie near it."
    is_large = data.unit_counts[data.find_groups(evidence.claim.contrast)].min() > _LARGE_SAMPLE
    reason = "The intervals differ because a few rows dominate the statistic."
    return ("small_sample", reason) if is_large else default


def compute_residual_sd(data: Observations, evidence: ClaimEvidence) -> float | None:
    """Return the pooled SD within groups, for one mean or the difference between two."""
    weights = evidence.claim.contrast
    if not data.is_mean or data.has_quotient(weights) or evidence.claim.function:
        return None
    slopes = {g: x for g, x in data.compute_jacobian(weights, None).items() if x}
    if sorted(slopes.values()) not in ([1], [-1, 1]):
        return None
    groups = [data.values[0, 0, data.group_rows[g]] for g in slopes]
    squares = sum(len(values) * values.var() for values in groups)
    return float(np.sqrt(squares / sum(len(values) - 1 for values in groups))) or None


def build_correlation_factor(
    data: Observations, evidence: ClaimEvidence, result: MethodResult
) -> BayesFactor | None:
    """Return Jeffreys' Bayes factor for one correlation without a user's prior, or else None.

    With clusters, the sample size is the one that gives the clustered standard error of atanh r.
    """
    group = find_single_terms(evidence.claim.contrast[None])[0]
    if not data.is_correlation or not 0 <= group < data.group_count or result.status != "ok":
        return None
    claim = evidence.claim
    if find_user_prior(evidence) is not None or claim.function or not abs(claim.null) < 1:
        return None
    fit = cast(MomentFit, get_statistic_fit(data, evidence.evaluator.context))
    r, n = fit.estimate[evidence.index], data.row_counts[group]
    if data.cluster is not None:
        n = min(n, 3 + ((1 - r**2) / fit.std_error[evidence.index]) ** 2)
    compute_log = partial(compute_correlation_log_factor, r, n, evidence.claim.null)
    return BayesFactor("Jeffreys' uniform(-1, 1)", compute_log)
