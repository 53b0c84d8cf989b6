"""Evaluate several methods on the same data, for every term and every claim."""

import math
import operator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bothways.analysis.claim_estimates import ContrastPlan, build_range_context, estimate_rows
from bothways.analysis.claims import parse_claims
from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError, format_list
from bothways.core.estimates import ESTIMATE_COLUMNS, Estimates
from bothways.core.protocols import Context
from bothways.core.streams import Stream
from bothways.methods.base import BuiltIn, Sampled
from bothways.methods.catalogue import (
    apply_prior,
    resolve_methods,
    select_default_methods,
    validate_method_support,
)
from bothways.methods.evaluate import evaluate_method, evaluate_usable_datasets
from bothways.methods.function_method import MISSING_TERM_STATUS, FunctionMethod
from bothways.models.batches import Batch, Regression, get_functional, get_reported_terms
from bothways.models.count_batches import CountBatch
from bothways.models.effects import AverageEffect
from bothways.models.observations import Observations
from bothways.models.registry import get_estimand, get_fit
from bothways.report.comparison_view import MAX_PRINTED_GROUPS
from bothways.report.progress import Progress

type ResultIndex = tuple[int, int]  # the indices of a data set and of a contrast

_RESULT_FIELDS = (*ESTIMATE_COLUMNS, "below", "above", "mc_error", "df")
_SAMPLED_METHOD_COST = 15  # relative to a closed form, for the time left


@dataclass(frozen=True)
class MethodResult:
    """One method's result for one data set and one contrast.

    For a range, `upper` is its upper bound, the interval has the level 1 − 2α, `p_value` is the
    larger one-sided p-value, and `above` and `below` are the probabilities inside and outside.
    """

    label: str
    method: BuiltIn | FunctionMethod
    status: str
    estimate: float
    std_error: float
    conf_low: float
    conf_high: float
    p_value: float
    below: float
    above: float
    mc_error: float
    df: float
    upper: float = math.nan

    def find_equal(self, results: list[MethodResult]) -> MethodResult | None:
        """Return the first of `results` whose interval equals this one, up to rounding error."""
        tolerance = 1e-7 * self.std_error if 0 < self.std_error < math.inf else 0
        return next(
            (
                other
                for other in results
                if math.isclose(self.conf_low, other.conf_low, rel_tol=0, abs_tol=tolerance)
                and math.isclose(self.conf_high, other.conf_high, rel_tol=0, abs_tol=tolerance)
            ),
            None,
        )

    def compute_side(self, null: float, mc_error_multiple: float = 0) -> int:
        """Return 1 if the interval is above `null`, −1 if it is below, and 0 if it contains it.

        Each limit is first moved outward by `mc_error_multiple` times `mc_error`. For a range,
        return 1 if the interval is inside it, and −1 if it is outside.
        """
        if not math.isnan(self.upper):
            bounded = replace(self, upper=math.nan)
            low, high = (bounded.compute_side(x, mc_error_multiple) for x in (null, self.upper))
            return int((low, high) == (1, -1)) - int(low == -1 or high == 1)
        margin = mc_error_multiple * self.mc_error if np.isfinite(self.mc_error) else 0
        is_above, is_below = self.conf_low - margin > null, self.conf_high + margin < null
        if is_above and is_below:  # a negative margin made the limits cross
            return int(np.sign(self.estimate - null))
        return int(is_above) - int(is_below)


def _find_slopes(data: Batch) -> list[str]:
    """Return the terms other than the intercept, which is a column of ones under any name.

    Of a statistic's terms, these are the contrasts, if there are any.
    """
    if isinstance(data, CountBatch):
        return list(data.terms)
    if isinstance(data, Observations):
        return list(data.terms[len(data.levels) :])
    columns = zip(data.terms, data.x[0].T)
    return [term for term, column in columns if column[0] != 1 or (column != 1).any()]


class MethodEvaluator:
    """The requested methods and claims, and each method's estimates.

    `terms` are the reported terms, and `estimand` describes them. They are among `all_terms`, which
    contrasts combine: the coefficients, or the terms of `effect`. `plan` lists the contrasts:
    `terms`, and then those that claims need. `estimates` is filled by `evaluate_methods`.
    """

    def __init__(
        self,
        data: Batch,
        methods: Any,
        *,
        prior: Any,
        claims: Any,
        level: float,
        alternative: str,
        draws: int = 9999,
        seed: int = 0,
        primary: Any = None,
    ) -> None:
        self.functional, self.terms = get_functional(data), get_reported_terms(data)
        self.effect = self.functional if isinstance(self.functional, AverageEffect) else None
        if isinstance(data, Regression) and self.effect is None:
            data = data.drop_functional()  # claims may still name the other coefficients
        self.data, self.seed, self.slopes = data, seed, _find_slopes(data)
        kind, terms = data.kind, get_reported_terms(data)
        self.all_terms, self.estimand = terms, get_estimand(data)
        self.uses_default_methods = methods is None
        self.uses_default_claims = claims is None
        default_names = select_default_methods(data, prior)
        requested = resolve_methods(default_names if methods is None else methods, kind)
        is_label = isinstance(primary, str) and primary in requested
        primary_by_label = (
            {primary: requested[primary]}
            if is_label
            else resolve_methods([default_names[0] if primary is None else primary], kind)
        )
        if methods is None:
            requested = primary_by_label | requested | primary_by_label
        for method in (*requested.values(), *primary_by_label.values()):
            if isinstance(method, BuiltIn):
                validate_method_support(method, data)
        self.methods = requested if prior is None else apply_prior(requested, prior)
        if prior is not None and all(self.methods[key] is requested[key] for key in requested):
            raise InputError(
                f"none of the methods ({format_list(requested)}) takes the prior. Add bayes to "
                "methods, or omit prior."
            )
        is_mean = len(terms) == 1 and not self.estimand.scale
        tested_terms = self.terms if self.functional or is_mean else self.slopes
        self.claims = parse_claims(claims, data, tested_terms, alternative)
        self.plan = ContrastPlan.from_claims(data, self.terms, self.claims)
        self.claim_indices = [self.plan.find_index(claim) for claim in self.claims]
        contrasts, nulls = (
            self.plan.build_contrasts(data),
            np.array([r.null for r in self.plan.rows]),
        )
        self.context = Context(
            contrasts,
            nulls,
            checks.validate_level(level, alternative),
            alternative,
            checks.validate_draw_count(draws),
            detail=True,
        )
        if any(claim.is_range for claim in self.claims):
            build_range_context(self.context)  # validates the level
        self.shape = len(data), len(nulls)
        for method in self.methods.values():
            draw_count = (method.draws or draws) if hasattr(method, "draws") else 0
            checks.validate_integer(
                "draws times terms", draw_count * len(nulls), 0, checks.MAX_STORED_DRAWS
            )
        if prior is not None:
            primary_by_label = apply_prior(primary_by_label, prior)
        ((primary_name, self.primary_method),) = primary_by_label.items()
        self.requested_primary_label = self._find_label(self.primary_method)
        self.primary_label = self.requested_primary_label or primary_name
        self.estimates: dict[str, Estimates] = {}
        self._auxiliary_estimates: dict[str, Estimates] = {}

    def _find_label(self, method: BuiltIn | FunctionMethod) -> str | None:
        return next((label for label, each in self.methods.items() if each == method), None)

    def evaluate_methods(self) -> None:
        with Progress("Analysing") as progress:
            costs = {
                label: _SAMPLED_METHOD_COST if isinstance(method, Sampled) else 1
                for label, method in self.methods.items()
            }
            progress.add_total(sum(costs.values()))
            for label, method in self.methods.items():
                progress.title = f"Running {label}"
                with progress.track_step(costs[label]):
                    self.estimates[label] = self._evaluate_method(label, method, self.data)

    def _evaluate_method(
        self, label: str, method: BuiltIn | FunctionMethod, data: Batch
    ) -> Estimates:
        cache = self.context.shared if data is self.data else {}
        context = replace(self.context, stream=Stream(self.seed).derive_child(label), shared=cache)

        def evaluate_contrasts(batch: Batch, context: Context) -> Estimates:
            if isinstance(method, BuiltIn):
                return evaluate_method(method, batch, context)
            return evaluate_usable_datasets(
                batch, partial(self._evaluate_function, label, method, context)
            )

        return estimate_rows(self.plan, method, data, context, evaluate_contrasts)

    def _evaluate_function(
        self, label: str, method: FunctionMethod, context: Context, data: Batch
    ) -> Estimates:
        """Align a user function's terms with the contrasts. A contrast of several terms is NaN."""
        count = len(self.all_terms)
        term_context = replace(
            context, contrasts=np.eye(count), null=np.full(count, self.plan.default_null)
        )
        returned_terms, estimates = method(data, term_context)
        terms, shape = self.all_terms, (len(data), len(returned_terms))
        has_terms = returned_terms != ("",)  # false if every call failed
        default_terms = self.terms if self.functional else self.slopes
        if returned_terms == ("estimate",) and len(default_terms) == 1:
            returned_terms = (default_terms[0],)
        if has_terms and (unknown_terms := [term for term in returned_terms if term not in terms]):
            raise InputError(
                f'method "{label}" returned a result for "{unknown_terms[0]}", which is not a '
                f"term. Return a DataFrame indexed by some of {format_list(terms)}."
            )
        contrast_terms = [
            terms[contrast.argmax()] if contrast.sum() == np.count_nonzero(contrast) == 1 else None
            for contrast in context.contrasts
        ]
        indices = np.array(
            [
                returned_terms.index(term) if term in returned_terms else -1
                for term in contrast_terms
            ]
        )
        estimates = estimates.map_arrays(lambda array: np.broadcast_to(array, shape)[:, indices])
        masked: Any = {
            name: np.where(indices < 0, np.nan, getattr(estimates, name))
            for name in ESTIMATE_COLUMNS
        }
        is_default_test = np.isclose(context.null, self.plan.default_null, 0, 0, equal_nan=True)
        masked["p_value"] = np.where(is_default_test, masked["p_value"], np.nan)
        return replace(estimates, **masked).flag((indices < 0) & has_terms, MISSING_TERM_STATUS)

    def evaluate_auxiliary_method(
        self,
        label: str,
        method: BuiltIn | FunctionMethod,
        data: Batch | None = None,
        dataset_index: int = 0,
    ) -> Estimates:
        """Return cached estimates of `method`, whether or not it was requested.

        `data` replaces the analysis's data. The estimates cover at least `dataset_index`.
        """
        if data is None and (requested_label := self._find_label(method)) is not None:
            return self.estimates[requested_label]
        if isinstance(self.data, CountBatch) and dataset_index < MAX_PRINTED_GROUPS < len(
            self.data
        ):
            label, data = (
                f"{label}, printed groups",
                self.data.select_datasets(slice(MAX_PRINTED_GROUPS)),
            )
        if label not in self._auxiliary_estimates:
            self._auxiliary_estimates[label] = self._evaluate_method(
                label, method, self.data if data is None else data
            )
        return self._auxiliary_estimates[label]

    def get_results(self, index: ResultIndex) -> list[MethodResult]:
        """Return the result of each requested method at `index`."""
        return [
            _select_result(label, method, self.estimates[label], index, self.plan)
            for label, method in self.methods.items()
        ]

    def compute_auxiliary_result(
        self,
        label: str,
        method: BuiltIn | FunctionMethod,
        index: ResultIndex,
        data: Batch | None = None,
    ) -> MethodResult:
        estimates = self.evaluate_auxiliary_method(label, method, data, index[0])
        return _select_result(label, method, estimates, index, self.plan)

    @cached_property
    def _constant_coefficients(self) -> Array:
        """The coefficients that add 1 to every row's linear predictor, or zeros if none do."""
        assert isinstance(self.data, Regression)
        if len(self.slopes) < len(self.data.terms) or self.data.absorbed:
            return np.isin(self.data.terms, self.slopes, invert=True).astype(float)
        basis = get_fit(self.data, self.context).basis
        projection = basis.q[0].sum(axis=1)
        is_spanned = np.isclose(projection @ projection, self.data.y.size, rtol=1e-9)
        return np.asarray(basis.to_coefficients[0] @ projection * is_spanned)

    def get_exponential_scale(self, contrast: Array) -> str:
        """Return the name of exp(`contrast`·coefficients), such as "odds" or "odds ratio"."""
        assert self.estimand.exp_names
        return self.estimand.exp_names[not abs(contrast @ self._constant_coefficients) > 1e-6]


def _select_result(
    label: str,
    method: BuiltIn | FunctionMethod,
    estimates: Estimates,
    index: ResultIndex,
    plan: ContrastPlan,
) -> MethodResult:
    """Index `estimates`, in whose arrays an axis of length 1 is broadcast."""

    def select_element(array: Array) -> Array:
        matrix = np.atleast_2d(array)
        return np.asarray(matrix[tuple(map(operator.mod, index, matrix.shape))])

    element = estimates.map_arrays(select_element)
    codes, statuses = element.encode_statuses((1, 1))
    values = {name: float(getattr(element, name)) for name in _RESULT_FIELDS}
    return MethodResult(
        label, method, statuses[codes[0, 0]], **values, upper=plan.rows[index[1]].upper
    )
