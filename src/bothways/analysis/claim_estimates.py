"""The contrasts that an analysis estimates, and the results for ranges and smooth functions."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import nan
from typing import Any, Self, cast

import numpy as np

from bothways.analysis.claim_expressions import TermFunction, estimate_terms
from bothways.analysis.claims import Claim
from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.core.estimates import ARRAY_FIELDS, Estimates, is_failure
from bothways.core.protocols import Context
from bothways.core.threads import single_blas_thread
from bothways.methods.base import BuiltIn
from bothways.methods.function_method import MISSING_TERM_STATUS, FunctionMethod
from bothways.methods.percentiles import compute_percentile_interval
from bothways.models.batches import Batch, Regression, get_functional, get_reported_terms
from bothways.models.functionals import Scale
from bothways.models.observations import Observations
from bothways.models.registry import get_estimand
from bothways.numerics.draws import Draws

type Evaluate = Callable[[Batch, Context], Estimates]

_UNDEFINED = "failed: the claim's function is undefined at the estimates"
_SMALL_DENOMINATOR = "caution: a denominator may be 0, so no bounded interval is valid"


def _build_key(row: Claim) -> Hashable:
    bounds = np.array([row.null, row.upper]) + 0.0
    return row.contrast.tobytes(), bounds.tobytes(), row.function and row.term


def _get_scale(data: Batch) -> Scale:
    return functional.scale if (functional := get_functional(data)) else Scale()


@dataclass(frozen=True)
class ContrastPlan:
    """Each of `rows` is a quantity with its bounds, and has one column in a method's estimates."""

    rows: list[Claim]
    default_null: float

    @classmethod
    def from_claims(cls, data: Batch, terms: Sequence[str], claims: Sequence[Claim]) -> Self:
        """List `terms`, `claims`, and the plain contrasts that those claims' results need."""
        estimand, all_terms = get_estimand(data), get_reported_terms(data)
        plan = cls([], estimand.null if estimand.has_default_test else nan)
        identity = np.eye(len(all_terms))
        rows = [plan._build_row(row) for row in identity[np.isin(all_terms, terms)]]
        if isinstance(data, Observations):  # a group's own statistic has no default test
            rows[: len(data.levels)] = [replace(row, null=nan) for row in rows[: len(data.levels)]]
        rows += claims
        for claim in claims:
            if claim.is_range:
                rows.append(replace(claim, null=plan.default_null, upper=nan))
            if function := claim.function:
                rows += map(plan._build_row, identity[list(function.indices)])
                rows += (plan._build_row(weights[:-1]) for weights in function.denominators)
        return replace(plan, rows=list({_build_key(row): row for row in rows}.values()))

    def _build_row(self, contrast: Array) -> Claim:
        return Claim("", "", contrast + 0.0, self.default_null, 0)

    @cached_property
    def _indices(self) -> dict[Hashable, int]:
        return {_build_key(row): index for index, row in enumerate(self.rows)}

    def find_index(self, claim: Claim) -> int:
        return self._indices[_build_key(claim)]

    def find_contrast_index(self, contrast: Array) -> int:
        return self.find_index(self._build_row(contrast))

    def find_default_index(self, index: int) -> int:
        """Return the row that tests the same quantity against no effect, or else `index`."""
        row = replace(self.rows[index], null=self.default_null, upper=nan)
        return self._indices.get(_build_key(row), index)

    def build_contrasts(self, data: Batch) -> Array:
        """Return the rows' contrasts. A function's is its gradient, for the fit's diagnostics."""
        contrasts = np.array([row.contrast for row in self.rows])
        for contrast, row in zip(contrasts, self.rows):
            if row.function is None:
                continue
            indices = list(row.function.indices)
            estimate = estimate_terms(cast(Regression | Observations, data), indices)
            with np.errstate(all="ignore"):
                gradient = _linearize_function(row.function, estimate, _get_scale(data))[0]
            if np.isfinite(gradient).all() and gradient.any():
                contrast[indices] = gradient
        return contrasts


def _linearize_function(
    function: TermFunction, working: Array, scale: Scale
) -> tuple[Array, float]:
    """Return the gradient and the intercept of the tangent at the terms' `working` values."""
    reported = scale.convert_to_reported(working)
    gradient = function.compute_gradient(reported) * scale.compute_slope(working)
    return gradient, float(function.compute_values(reported) - gradient @ working)


def build_range_context(context: Context) -> Context:
    """Return the context whose interval is that of two one-sided tests at α = 1 − level each."""
    if context.level <= 0.5:
        raise InputError(f"a range claim needs a level above 0.5; got level={context.level:g}.")
    return replace(context, level=2 * context.level - 1, alternative="two-sided")


def estimate_rows(
    plan: ContrastPlan,
    method: BuiltIn | FunctionMethod,
    data: Batch,
    context: Context,
    evaluate: Evaluate,
) -> Estimates:
    """Call `evaluate`, and then replace the columns of the ranges and the functions."""
    result = evaluate(data, context)
    estimator = _RowEstimator(plan, method, data, context, evaluate, result)
    for index, row in enumerate(plan.rows):
        if row.is_range or row.function:
            with single_blas_thread, np.errstate(all="ignore"):
                column = estimator.estimate_row(index)
            result = _replace_column(result, column, index, (len(data), len(plan.rows)))
    return result


def _replace_column(
    result: Estimates, column: Estimates, index: int, shape: tuple[int, int]
) -> Estimates:
    is_replaced = np.broadcast_to(np.arange(shape[1]) == index, shape)
    arrays: Any = {
        name: np.where(is_replaced, getattr(column, name), getattr(result, name))
        for name in ARRAY_FIELDS
    }
    flags = [(mask & ~is_replaced, status) for mask, status in result.flags]
    flags += [(mask & is_replaced, status) for mask, status in column.flags]
    return replace(result, **arrays, flags=tuple(flags))


def _select_columns(result: Estimates, columns: Any, shape: tuple[int, int]) -> Estimates:
    return result.map_arrays(lambda array: np.broadcast_to(array, shape)[:, columns])


@dataclass(frozen=True)
class _RowEstimator:
    """`result` holds the estimates of `context.contrasts`, from `evaluate`."""

    plan: ContrastPlan
    method: BuiltIn | FunctionMethod
    data: Batch
    context: Context
    evaluate: Evaluate
    result: Estimates

    def _select_results(self, columns: list[int]) -> Estimates:
        return _select_columns(self.result, columns, (len(self.data), len(self.plan.rows)))

    @cached_property
    def _draws(self) -> Array | None:
        """The (K, draws) sample, if the method's interval is that of its quantiles."""
        is_usable = getattr(self.method, "is_percentile", False)
        return self.result.draws().T if is_usable and self.result.draws else None

    def estimate_row(self, index: int) -> Estimates:
        """Return the (B, 1) estimates for a range or a function."""
        row = self.plan.rows[index]
        context = build_range_context(self.context) if row.is_range else self.context
        null = np.array([row.null, row.upper][: 1 + row.is_range])
        context = replace(context, null=null, shared={})
        if row.function:
            result = self._estimate_function(row.function, context)
        else:
            result = self._estimate_contrast(index, context)
        if not row.is_range:
            return result
        lower, upper = (_select_columns(result, [i], (len(self.data), 2)) for i in (0, 1))
        outside = np.minimum(lower.below + upper.above, 1)
        is_test = self.method.school == "frequentist"
        p_value = np.maximum(lower.below, upper.above) if is_test else np.array(nan)
        return replace(lower, below=outside, above=1 - outside, p_value=p_value)

    def _estimate_contrast(self, index: int, context: Context) -> Estimates:
        contrasts, functional = (
            np.tile(self.plan.rows[index].contrast, (2, 1)),
            get_functional(self.data),
        )
        if functional and functional.is_simultaneous:  # the adjustment needs every term
            count = len(functional.terms)
            null = np.append(self.context.null[:count], context.null)
            context = replace(context, contrasts=np.vstack([np.eye(count), contrasts]), null=null)
            return _select_columns(self.evaluate(self.data, context), [-2, -1], (1, count + 2))
        original = self._select_results([index])
        is_sampled = isinstance(self.data, Regression) and np.any(original.mc_error > 0)
        if is_sampled and self._draws is not None:
            summary = self._summarize_draws(self._draws[index], original.estimate.item(), context)
            return _copy_flags(replace(summary, std_error=original.std_error), original)
        return self.evaluate(self.data, replace(context, contrasts=contrasts))

    def _summarize_draws(self, draws: Array, center: float, context: Context) -> Estimates:
        centers = np.full((1, len(context.null)), center)
        deviations = np.tile(draws - center, (*centers.shape, 1))
        result = compute_percentile_interval(centers, Draws(deviations), context)
        if self.method.school == "frequentist":
            result = replace(result, p_value=context.compute_p_value(result))
        low = np.array(-np.inf) if context.alternative == "less" else result.conf_low
        high = np.array(np.inf) if context.alternative == "greater" else result.conf_high
        return replace(result, conf_low=low, conf_high=high)

    def _estimate_function(self, function: TermFunction, context: Context) -> Estimates:
        """Transform the draws, or else apply the delta method at the method's own estimates."""
        missing = np.array(nan)
        failure = Estimates(missing, missing, missing, missing)
        if not isinstance(self.method, BuiltIn):
            return failure.flag(True, MISSING_TERM_STATUS)
        identity, scale = np.eye(self.context.contrasts.shape[1]), _get_scale(self.data)
        rows = identity[list(function.indices)]
        columns = [self.plan.find_contrast_index(row) for row in rows]
        terms = self._select_results(columns)
        working = scale.convert_to_working(terms.estimate[0])
        gradient, intercept = _linearize_function(function, working, scale)
        has_failed = any(is_failure(status) and np.any(mask) for mask, status in terms.flags)
        if has_failed or not np.isfinite(intercept):
            return _copy_flags(failure, terms).flag(True, _UNDEFINED)
        if self._draws is not None:
            draws = function.compute_values(self._draws[columns])
            center = float(function.compute_values(terms.estimate[0]))
            result = _copy_flags(self._summarize_draws(draws, center, context), terms)
        elif gradient.any():
            result = self._apply_delta_method(gradient @ rows, intercept, context)
        else:
            return failure.flag(True, "failed: the claim's function is flat at the estimates")
        for weights in function.denominators if scale == Scale() else ():
            denominator = self._select_results([self.plan.find_contrast_index(weights[:-1])])
            is_small = (
                np.abs(denominator.estimate + weights[-1]) < context.z * denominator.std_error
            )
            result = result.flag(is_small, _SMALL_DENOMINATOR)
        return result

    def _apply_delta_method(self, contrast: Array, intercept: float, context: Context) -> Estimates:
        if isinstance(data := self.data, Regression) and data.functional:
            data = replace(data, functional=data.functional.convert_to_working())
        contrasts = np.tile(contrast, (len(context.null), 1))
        result = self.evaluate(
            data, replace(context, contrasts=contrasts, null=context.null - intercept)
        )
        names = ("estimate", "conf_low", "conf_high")
        shifted: Any = {name: getattr(result, name) + intercept for name in names}
        return replace(result, **shifted)


def _copy_flags(result: Estimates, inputs: Estimates) -> Estimates:
    """Give `result` each flag that any column of `inputs` has."""
    for mask, status in reversed(inputs.flags):
        result = result.flag(np.any(mask), status, first=True)
    return result
