"""Diagnose which assumption moves a claim's interval most.

Each check compares two fits that differ in one assumption. The fits run whether or not they were
requested, so the cause does not depend on `methods`.
"""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from bothways.analysis import residual_checks
from bothways.analysis.evaluator import MethodResult
from bothways.analysis.verdict import NOTABLE_DISTANCE, ClaimEvidence
from bothways.core.data import Array
from bothways.core.estimates import is_failure
from bothways.methods import MLE, OLS, REML, Huber, Jackknife, Robust
from bothways.methods.absorbed_costs import list_slow_methods
from bothways.methods.catalogue import supports_data
from bothways.models.batches import Regression
from bothways.models.count_batches import CountBatch
from bothways.models.fit import Fit
from bothways.models.registry import get_fit
from bothways.models.weighting import unwhiten_residuals

_MIN_LOG_SE_RATIO = np.log(1.15)  # a smaller difference is ignored at any sample size
_MIN_EVENTS_PER_TERM = 50
_MIN_RESIDUAL_VARIANCE = 1e-6  # 1 − leverage


class Diagnosis(NamedTuple):
    """`shift` is how far the cause moves a limit, on the claim's working scale.

    Unless it `is_established`, sampling error could explain the shift.
    """

    cause: str
    description: str
    shift: float
    is_established: bool = True


def diagnose_cause(evidence: ClaimEvidence) -> tuple[str, str]:
    """Return the cause with the largest shift and its description, or ("none", "")."""
    checks = [_check_prior]
    if isinstance(evidence.evaluator.data, Regression):
        checks += [_check_clusters, _check_variance, _check_tails, _check_likelihood]
    diagnoses = [diagnosis for check in checks if (diagnosis := check(evidence))]
    if any(diagnosis.is_established for diagnosis in diagnoses):
        return max(diagnoses, key=lambda diagnosis: diagnosis.shift)[:2]
    description = _describe_small_sample(evidence)
    return "small_sample" if description else "none", description


def _get_regression_data(evidence: ClaimEvidence) -> Regression:
    assert isinstance(evidence.evaluator.data, Regression)
    return evidence.evaluator.data


def _get_fit(evidence: ClaimEvidence) -> Fit:
    return get_fit(_get_regression_data(evidence), evidence.evaluator.context)


def _compute_unclustered_result(evidence: ClaimEvidence) -> MethodResult:
    """Return `robust` for independent rows, or for a random intercept's independent groups."""
    data = _get_regression_data(evidence)
    unclustered = replace(data, cluster=data.groups, second_cluster=None)
    return evidence.evaluator.compute_auxiliary_result(
        "robust by rows",
        Robust(),
        evidence.index,
        unclustered if data.has_unmodelled_clusters else None,
    )


def format_ratio(ratio: float) -> str:
    return f"{ratio:.{1 if ratio > 2 else 2}f} times"


def _exceeds_sampling_error(
    evidence: ClaimEvidence, se_ratio: float, min_z: float = 2, excess_kurtosis: float = 0
) -> bool:
    """Whether a ratio of a robust standard error to a stabler one is over `min_z` SDs from 1."""
    df = min(fit.robust_df[evidence.index] for fit in _get_fit(evidence).partition_fits[:2])
    return bool(abs(np.log(se_ratio)) > min_z * np.sqrt((2 + excess_kurtosis) / (4 * df)))


def is_notable_ratio(se_ratio: float) -> bool:
    return bool(se_ratio > 1e-6 and abs(np.log(se_ratio)) > _MIN_LOG_SE_RATIO)


def _check_clusters(evidence: ClaimEvidence) -> Diagnosis | None:
    data, null = _get_regression_data(evidence), evidence.claim.null
    if not data.has_unmodelled_clusters:
        return None
    clustered = evidence.compute_result(Jackknife())
    if clustered is None or clustered.status != "ok":
        return None
    unclustered = _compute_unclustered_result(evidence)
    if not is_notable_ratio(se_ratio := np.divide(clustered.std_error, unclustered.std_error)):
        return None
    changes_side = clustered.compute_side(null) != unclustered.compute_side(null)
    description = (
        f"Clustering makes the standard error {format_ratio(se_ratio)} as large: independent "
        f"{'rows' if data.groups is None else 'groups'} would give "
        f"{evidence.format_limits(unclustered)}{evidence.format_p_value(unclustered)}."
    )
    has_correlation = any(
        residual_checks.has_cluster_correlation(fit.residuals[0], cast(Array, fit.data.cluster))
        for fit in _get_fit(evidence).partition_fits[:2]
    )
    is_established = _exceeds_sampling_error(evidence, se_ratio) or (
        se_ratio > 1 and (changes_side or has_correlation)
    )
    shift = evidence.compute_shift(clustered, unclustered)
    return Diagnosis("clusters", description, shift, bool(is_established))


def _check_prior(evidence: ClaimEvidence) -> Diagnosis | None:
    for result in evidence.find_user_posteriors():
        default = evidence.evaluator.compute_auxiliary_result(
            f"{result.label} by default",
            replace(cast(Any, result.method), prior=None),
            evidence.index,
        )
        if evidence.compute_distance(result, default) > NOTABLE_DISTANCE:
            description = (
                f"Your prior moves the interval: without it, {result.label} gives "
                f"{evidence.format_limits(default)}."
            )
            return Diagnosis("prior", description, evidence.compute_shift(result, default))
    return None


def _compute_row_values(evidence: ClaimEvidence) -> tuple[Array, Array, Array]:
    """Return a mask of the rows with leverage below 1, their weights and scaled residuals."""
    fit = _get_fit(evidence)
    residual_variances = 1 - fit.basis.leverage[0]
    is_usable = residual_variances > _MIN_RESIDUAL_VARIANCE
    row_weights = (fit.directions[evidence.index] @ fit.basis.q[0])[is_usable]
    residuals = fit.residuals[0, is_usable] / np.sqrt(residual_variances[is_usable])
    return is_usable, row_weights, residuals


def _describe_variance_mismatch(evidence: ClaimEvidence, unweighted_finding: str) -> str:
    """Unequal sampling weights bias a model-based standard error even if the model holds."""
    if is_notable_ratio(_get_regression_data(evidence).design_effect):
        return "The sampling weights are unequal, and are not inverse variances"
    return unweighted_finding


def _check_variance(evidence: ClaimEvidence) -> Diagnosis | None:
    if (classical := evidence.compute_result(REML()) or evidence.compute_result(OLS())) is None:
        return None
    robust = _compute_unclustered_result(evidence)
    se_ratio = np.divide(robust.std_error, classical.std_error)
    width_ratio = np.divide(*map(evidence.compute_half_width, (robust, classical)))
    is_wider = isinstance(classical.method, OLS) and width_ratio > 1 + NOTABLE_DISTANCE
    if evidence.primary.status != "ok" or robust.status != "ok":
        return None
    if not (is_notable_ratio(se_ratio) or is_wider):
        return None
    if isinstance(classical.method, REML):
        is_significant = _exceeds_sampling_error(evidence, se_ratio)
        finding = "Slopes or variances differ between groups, or errors are serially correlated"
    else:
        is_significant = residual_checks.has_unequal_variance(*_compute_row_values(evidence)[1:])
        finding = _describe_variance_mismatch(evidence, "The error variance is not constant")
    description = (
        f"{finding}: the robust standard error is {format_ratio(se_ratio)} the classical one, so "
        f"classical intervals are too {'narrow' if se_ratio > 1 else 'wide'}."
        if is_notable_ratio(se_ratio)
        else f"{finding}, and few rows show how large it is where it matters: the robust interval "
        f"is {format_ratio(width_ratio)} as wide as the classical one."
    )
    shift = evidence.compute_shift(robust, classical)
    return Diagnosis("variance", description, shift) if is_significant else None


def describe_overdispersion(dispersion: float) -> str:
    return (
        f"The counts are overdispersed: they vary {format_ratio(dispersion)} as much as the model "
        "assumes, so intervals from its likelihood are too narrow."
    )


def _check_likelihood(evidence: ClaimEvidence) -> Diagnosis | None:
    """With many events, sandwich and likelihood SEs differ only if the model is misspecified."""
    fit = _get_fit(evidence)
    if fit.event_count is None:
        return None
    dispersion = fit.overdispersion.item()
    if not dispersion > 1 and (
        fit.event_count[0] < _MIN_EVENTS_PER_TERM * len(fit.data.terms)
        or evidence.find_most_distant_voter()[1] <= NOTABLE_DISTANCE
    ):
        return None
    if (mle := evidence.compute_result(MLE())) is None or is_failure(mle.status):
        return None
    if dispersion > 1:
        shift = (np.sqrt(dispersion) - 1) * evidence.compute_half_width(mle)
        return Diagnosis("overdispersion", describe_overdispersion(dispersion), shift)
    robust = _compute_unclustered_result(evidence)
    se_ratio = np.divide(robust.std_error, mle.std_error)
    if not is_notable_ratio(se_ratio):
        return None
    kurtosis = max(residual_checks.measure_tails(fit.residuals[0], None)[0], 0)
    if not (
        _exceeds_sampling_error(evidence, se_ratio, 2.5, kurtosis)
        or (
            _exceeds_sampling_error(evidence, se_ratio)
            and residual_checks.has_unequal_variance(*_compute_row_values(evidence)[1:])
        )
    ):
        return None
    finding = _describe_variance_mismatch(evidence, "The outcomes do not vary as the model says")
    description = (
        f"{finding}: the robust standard error is {format_ratio(se_ratio)} that of the likelihood."
    )
    return Diagnosis("variance", description, evidence.compute_shift(robust, mle))


def _has_heavy_tails(fit: Fit) -> bool:
    data, is_usable = fit.data, 1 - fit.basis.leverage[0] > _MIN_RESIDUAL_VARIANCE
    frequencies = None if data.frequencies is None else data.frequencies[is_usable]
    residuals = (fit.residuals[0] / data.multiplicity_roots)[is_usable]
    return len(residuals) >= 4 and residual_checks.has_heavy_tails(residuals, frequencies)


def _check_tails(evidence: ClaimEvidence) -> Diagnosis | None:
    """Unequal variances alone give excess kurtosis, so the tails must remain without them."""
    data, fit = _get_regression_data(evidence), _get_fit(evidence)
    if not supports_data(Huber, data) or Huber.name in list_slow_methods(data):
        return None
    if not evidence.evaluator.context.share("heavy tails", lambda: _has_heavy_tails(fit)):
        return None
    is_usable, row_weights, standardized = _compute_row_values(evidence)
    frequencies = None if data.frequencies is None else data.frequencies[is_usable]
    roots = data.multiplicity_roots[is_usable]
    residuals, standardized = fit.residuals[0, is_usable] / roots, standardized / roots
    fitted, has_scales = data.y[0] - unwhiten_residuals(data, fit.residuals[0])[0], False
    for key in (row_weights / roots, fitted[is_usable]):
        if (scales := residual_checks.estimate_row_scales(standardized, key, 0.05)) is not None:
            standardized, has_scales = standardized / scales, True
    if not residual_checks.has_heavy_tails(standardized, frequencies):
        return None
    ols, huber = evidence.compute_result(OLS()), evidence.compute_result(Huber())
    if ols is None or huber is None or is_failure(huber.status):
        return None
    se_ratio = np.divide(huber.std_error, ols.std_error)
    if not (se_ratio < 0.97 or abs(huber.estimate - ols.estimate) > ols.std_error / 2):
        return None
    shift = evidence.compute_shift(huber, ols)
    if has_scales:  # huber also reacts to the variances, so count only the gain from the tails
        gain = 1 - residual_checks.measure_tails(standardized, frequencies)[1]
        shift = gain * evidence.compute_half_width(ols)
    description = (
        "The errors have heavy tails or outliers (excess kurtosis "
        f"{residual_checks.measure_tails(residuals, frequencies)[0]:.1f}): a fit that gives them "
        f"less weight estimates {evidence.format_number(huber.estimate)}, with "
        f"{format_ratio(se_ratio)} the standard error."
    )
    return Diagnosis("tails", description, shift)


def _describe_small_sample(evidence: ClaimEvidence) -> str:
    data = evidence.evaluator.data
    distance = evidence.find_most_distant_voter()[1]
    is_notable = distance > NOTABLE_DISTANCE
    if not isinstance(data, Regression):
        subject = "counts are" if isinstance(data, CountBatch) else "sample is"
        reason = f"The {subject} small enough for the intervals to differ."
    elif _get_fit(evidence).is_separated[evidence.index]:
        return "The data are separated, so only the penalty or the prior bounds this term."
    elif _get_fit(evidence).event_count is not None and data.cluster is None:
        is_notable = distance > 0.4
        reason = "Few enough events bear on this for the intervals to differ."
    else:
        df = _get_fit(evidence).robust_df[evidence.index]
        is_notable = is_notable and df < 15
        reason = (
            f"The intervals differ because few independent units bear on this (about {df:.1f} "
            "degrees of freedom)."
        )
    return reason if is_notable else ""
