"""The scale of a coefficient's default prior, and conflicts between a user's prior and the data."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from bothways.analysis.evaluator import MethodEvaluator
from bothways.analysis.evidence import describe_prior
from bothways.analysis.verdict import ClaimEvidence
from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.methods import Jackknife
from bothways.methods.evaluate import evaluate_method
from bothways.models.batches import Regression
from bothways.models.priors import build_prior_problems, list_prior_terms, parse_prior_distributions
from bothways.models.registry import get_fit
from bothways.numerics.bayes_factors import compute_predictive_tail
from bothways.report import text

_MAX_CONFLICT_PROBABILITY = 0.05
_MIN_DOMINANT_DISTANCE = 4  # from the prior's mean to the estimate, in prior SDs


def compute_column_unit(column: Array, data: Regression) -> float:
    """Return a two-valued column's range, another column's 2 SD, or a constant's magnitude."""
    low, high = column.min(), column.max()
    if ((column == low) | (column == high)).all():
        return float(high - low or abs(high))
    counts = data.observations_per_row
    weights = np.ones(len(column)) if counts is None else counts
    if data.has_sampling_weights:
        weights = weights * np.asarray(data.weights)
    deviations = column - np.average(column, weights=weights)
    return float(2 * np.sqrt(np.average(deviations**2, weights=weights)))


def compute_effect_unit(evidence: ClaimEvidence) -> float | None:
    """Return σ/u for one coefficient, or for the difference between two levels of a factor."""
    data, contrast = evidence.evaluator.data, evidence.claim.contrast
    assert isinstance(data, Regression)
    if evidence.claim.function:
        return None
    residual_sd = get_fit(data, evidence.evaluator.context).coefficient_fit.residual_sd
    if effect := evidence.evaluator.effect:
        is_difference = effect.has_constant_jacobian and effect.estimand.has_default_test
        return (
            residual_sd / effect.column_unit
            if is_difference and evidence.claim.term in effect.terms
            else None
        )
    indices = np.flatnonzero(contrast)
    columns = data.x[0][:, indices].T
    if len(indices) == 1:
        return float(
            residual_sd * abs(contrast[indices[0]]) / compute_column_unit(columns[0], data)
        )
    is_difference = sorted(contrast[indices]) == [-1, 1]
    if is_difference and np.isin(columns, (0, 1)).all() and columns.sum(axis=0).max() == 1:
        return residual_sd
    return None


def _estimate_prior_terms(data: Regression, indices: list[int]) -> list[Estimates]:
    return [
        evaluate_method(Jackknife(), *problem) for problem in build_prior_problems(data, indices)
    ]


def describe_prior_conflicts(evaluator: MethodEvaluator) -> list[str]:
    """Check each prior of a regression against the jackknife's likelihood."""
    data = evaluator.data
    assert isinstance(data, Regression)
    return check_priors(evaluator, list_prior_terms(data), partial(_estimate_prior_terms, data))


def check_priors(
    evaluator: MethodEvaluator,
    names: Sequence[str],
    estimate_terms: Callable[[list[int]], list[Estimates]],
) -> list[str]:
    """Return a note on each prior with a low predictive tail probability, which is Box's check.

    `estimate_terms` gives the t likelihoods of the terms at some indices of `names`.
    """
    notes = []
    priors = [getattr(method, "prior", None) for method in evaluator.methods.values()]
    for prior in {id(each): each for each in priors if isinstance(each, Mapping) and each}.values():
        parsed, values = parse_prior_distributions(prior, names), []
        for result in estimate_terms(list(parsed)):
            values += [
                *np.vstack(np.broadcast_arrays(result.estimate, result.std_error, result.df)).T
            ]
        for (index, each), (estimate, se, df) in zip(parsed.items(), values):
            if not (np.isfinite(estimate) and 0 < se < np.inf):
                continue
            subject = f"The prior for {names[index]}, {describe_prior(each)},"
            observed = text.format_significant(estimate)
            probability = compute_predictive_tail(each, estimate, se, df)
            distance = abs(estimate - each[0]) / each[1] if isinstance(each, tuple) else 0
            if probability < _MAX_CONFLICT_PROBABILITY:
                notes.append(
                    f"{subject} conflicts with the data: under it, an estimate as far out as "
                    f"{observed} has probability {text.format_probability(probability)}."
                )
            elif distance > _MIN_DOMINANT_DISTANCE:
                notes.append(
                    f"{subject} is {distance:.0f} of its SDs from the estimate, {observed}. The "
                    "data are too weak to check it, so the posterior mostly repeats it."
                )
    return notes
