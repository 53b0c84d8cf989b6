"""Run a built-in method on a batch, with the steps that are the same for all methods."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bothways.core.data import Array, select_datasets
from bothways.core.estimates import ARRAY_FIELDS, Estimates, is_failure
from bothways.core.protocols import Context
from bothways.core.threads import map_in_parallel, single_blas_thread, split_into_tiles
from bothways.methods.base import BuiltIn
from bothways.methods.catalogue import validate_method_support
from bothways.methods.functionals import estimate_functional
from bothways.methods.general import QUADRATURE_KINDS, Bayes
from bothways.methods.proportion.priors import DensityPrior, parse_prior
from bothways.methods.statistics.evaluate import evaluate_statistic
from bothways.models.batches import Batch, Regression
from bothways.models.count_batches import CountBatch
from bothways.models.observations import Observations
from bothways.models.proportions import PROPORTION
from bothways.models.registry import get_estimand, get_fit
from bothways.models.statistics.scales import get_contrast_bounds


def uses_quadrature(method: Any, kind: str) -> bool:
    """Return whether `method` integrates for each outcome, and interpolates in an exact study."""
    return isinstance(method, Bayes) and kind in QUADRATURE_KINDS


def estimate_method_cost(method: BuiltIn, kind: str, enumerated_count: float = 1) -> float:
    """Return the approximate microseconds for each of `enumerated_count` outcomes of one design."""
    if uses_quadrature(method, kind):
        return 1 + 1000 * min(1, 2000 / enumerated_count)
    if kind == PROPORTION.kind and hasattr(method, "prior"):
        return method.cost + 3000 * isinstance(parse_prior(method.prior), DensityPrior)
    return method.cost


def evaluate_usable_datasets(data: Batch, evaluate: Callable[[Batch], Estimates]) -> Estimates:
    """Call `evaluate` on the data sets that are not empty or missing, and fail the others."""
    if not isinstance(data, CountBatch) or not (flags := data.flag_unusable()):
        return evaluate(data)
    is_unusable = ~data.is_usable[:, None]
    missing = np.array(np.nan)
    result = Estimates(missing, missing, missing, missing)
    if not is_unusable.all():
        result = evaluate(data.select_datasets(~is_unusable[:, 0])).map_arrays(
            partial(select_datasets, index=np.cumsum(~is_unusable) - 1)
        )
    result = _mask_fields(result, is_unusable, ARRAY_FIELDS)
    return replace(result, flags=(*flags, *result.flags))


def evaluate_method(method: BuiltIn, data: Batch, context: Context) -> Estimates:
    """Return the results of `method`, with statuses, one-sided bounds and p-values."""
    validate_method_support(method, data)
    return evaluate_usable_datasets(data, partial(_evaluate_batch, method, context=context))


def _evaluate_batch(method: BuiltIn, data: Batch, context: Context) -> Estimates:
    with single_blas_thread, np.errstate(all="ignore"):
        if isinstance(data, CountBatch):
            result = _evaluate_distinct_outcomes(method, data, context)
        elif isinstance(data, Observations):
            result = evaluate_statistic(method, data, context)
        elif data.functional is None:
            result = _evaluate_regression(method, data, context)
        else:
            result = estimate_functional(method, data, context, _evaluate_regression)
    is_undefined = np.isnan(result.conf_low) | np.isnan(result.conf_high)
    result = result.flag(is_undefined, "failed: the interval is undefined")
    lower_bound, upper_bound = np.array(get_estimand(data).bounds, float)
    if isinstance(data, Observations):
        lower_bound, upper_bound = get_contrast_bounds(data, context.contrasts)[:, None]
    if context.alternative == "greater":
        result = replace(result, conf_high=upper_bound)
    if context.alternative == "less":
        result = replace(result, conf_low=lower_bound)
    if method.school == "frequentist":
        result = replace(result, p_value=context.compute_p_value(result))
    for mask, status in result.flags:
        if is_failure(status):
            result = _mask_fields(result, mask, ARRAY_FIELDS[1:-1])
    return result


def _mask_fields(result: Estimates, mask: Array, names: tuple[str, ...]) -> Estimates:
    arrays: Any = {name: np.where(mask, np.nan, getattr(result, name)) for name in names}
    return replace(result, **arrays)


def _evaluate_regression(method: BuiltIn, data: Regression, context: Context) -> Estimates:
    """Call `method`, and flag the problems of the design."""
    result, fit = method(data, context), get_fit(data, context)
    is_collinear = fit.basis.is_dependent.any(axis=1, keepdims=True)
    result = result.flag(is_collinear, "failed: the columns of x are collinear", first=True)
    result = fit.flag_rounding_error(result)
    if method.handles_clusters:  # its variance comes from the residuals, not from the model
        return result
    for mask, status in list_dependence_flags(data):
        result = result.flag(mask, status)
    return result


def list_dependence_flags(data: Regression) -> list[tuple[bool, str]]:
    """Return the conditions and statuses for a method whose variance comes from the model."""
    unit = "rows" if data.groups is None else "groups"
    cluster_status = f"caution: assumes independent {unit}, and ignores the clusters"
    weight_status = "caution: treats the sampling weights as precision weights"
    return [
        (data.has_unmodelled_clusters, cluster_status),
        (data.design_effect > 1 + 1e-9, weight_status),
    ]


def _evaluate_distinct_outcomes(method: BuiltIn, data: CountBatch, context: Context) -> Estimates:
    """Evaluate each distinct outcome once, in tiles on all cores."""
    if len(data) == 1:
        return method(data, context)
    outcome_cost, indices, inverse = estimate_method_cost(method, data.kind), np.arange(0), None
    if outcome_cost >= 1 or context.has_tests:  # a closed form is faster than deduplication
        indices, inverse = context.share(
            ("distinct", method.reads_nuisance_counts),
            lambda: _find_distinct_outcomes(data, method.reads_nuisance_counts),
        )
    distinct = data if inverse is None else data.select_datasets(indices)
    tile_size = max(64, int(2**13 / np.sqrt(outcome_cost)))
    is_interpolated = context.is_enumeration and uses_quadrature(method, data.kind)
    slices = split_into_tiles(len(distinct), len(distinct) if is_interpolated else tile_size)
    results = list(
        map_in_parallel(lambda tile: method(distinct.select_datasets(tile), context), slices)
    )
    result = results[0] if len(results) == 1 else _concatenate_estimates(results, slices)
    return (
        result if inverse is None else result.map_arrays(lambda array: array.take(inverse, axis=0))
    )


def _find_distinct_outcomes(data: CountBatch, include_nuisance: bool) -> tuple[Array, Array | None]:
    """Return the indices and inverse of `np.unique`. The inverse is None if it cannot help."""
    key, key_range = np.zeros(len(data)), 1.0
    for column in data.list_key_columns(include_nuisance):
        minimum = column.min()
        span = column.max() - minimum + 1
        key, key_range = key * span + (column - minimum), key_range * span
    if key_range > 2**53 or (key[1:] > key[:-1]).all():
        return np.arange(0), None
    if key_range > 8 * len(data):
        return np.unique(key, return_index=True, return_inverse=True)[1:]
    codes, index_by_code = key.astype(np.intp), np.full(int(key_range), -1)
    index_by_code[codes] = np.arange(len(data))
    is_present = index_by_code >= 0
    return index_by_code[is_present], (np.cumsum(is_present) - 1)[codes]


def _concatenate_estimates(results: list[Estimates], slices: list[slice]) -> Estimates:
    arrays: Any = {
        name: np.concatenate([getattr(result, name) for result in results])
        for name in ARRAY_FIELDS
        if np.ndim(getattr(results[0], name))
    }
    masks: dict[str, Array] = {}
    for result, tile in zip(results, slices):
        for mask, status in result.flags:
            masks.setdefault(status, np.zeros((slices[-1].stop, 1), bool))[tile] = mask
    return replace(results[0], **arrays, flags=tuple((m, status) for status, m in masks.items()))
