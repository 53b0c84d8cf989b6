"""Adapt a user's function of one data set to the interface of a method."""

import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain
from math import nan
from time import perf_counter
from typing import Any

import numpy as np

from bothways.core.data import Array
from bothways.core.errors import InputError, format_list
from bothways.core.estimates import Estimates, mask_numbers
from bothways.core.protocols import Context
from bothways.core.signatures import get_signature
from bothways.core.threads import SharedContext
from bothways.methods.function_results import (
    FIELDS,
    PRESENCE_FIELDS,
    ParsedResult,
    has_several_methods,
    parse_result,
    parse_several_results,
)
from bothways.methods.reported_estimates import complete_estimates
from bothways.models.batches import Batch, get_reported_terms

MISSING_TERM_STATUS = "failed: the method gave no answer for this term"
_NO_EXTRAS: Mapping[str, dict[str, Any]] = frozendict()
_MISSING_ROW = (nan,) * (len(FIELDS) + len(PRESENCE_FIELDS))
_thread_state = threading.local()


@contextmanager
def _route_warnings_by_thread() -> Iterator[None]:
    """Append each warning to its thread's list, since `catch_warnings` is process-wide."""
    with warnings.catch_warnings():
        show_warning = warnings.showwarning

        def route_warning(message: Any, category: Any, *location: Any) -> None:
            captured_warnings = getattr(_thread_state, "captured_warnings", None)
            if captured_warnings is None:
                show_warning(message, category, *location)
            elif not issubclass(category, ResourceWarning):  # emitted by garbage collection
                captured_warnings.append(f"{category.__name__}: {message}")

        warnings.simplefilter("always")
        warnings.showwarning = route_warning  # type: ignore[assignment]
        yield


warning_capture = SharedContext(_route_warnings_by_thread)


class FunctionMethod:
    """A function of one data set, which may also take `rng`, `level` and `alternative`.

    `parameters` holds its other parameter names, to which a study passes cell values and `truth`.
    With `takes_any_keyword`, it has `**kwargs`, and is offered every cell value. `tuning_values`
    are its arguments from a study's `method_grid`.
    """

    school = "user"

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        receives_cell: bool = True,
        tuning_values: Mapping[str, Any] = frozendict(),
    ) -> None:
        self.function = unwrapped = function
        while isinstance(unwrapped, partial):
            unwrapped = unwrapped.func
        self.name: str = getattr(unwrapped, "__name__", type(unwrapped).__name__)
        try:
            declared = list(get_signature(function).parameters.values())[1:]
        except ValueError:  # some functions written in C have no signature
            declared = []
        self.fixed_keywords = set(getattr(function, "keywords", ()))
        parameters = {p.name for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        parameters -= self.fixed_keywords
        self.requires_truth = any(p.name == "truth" and p.default is p.empty for p in declared)
        self.takes_rng = "rng" in parameters
        self.settings = parameters & {"level", "alternative"}
        self.parameters = parameters - self.settings - {"rng"} if receives_cell else set()
        self.takes_any_keyword = receives_cell and any(p.kind is p.VAR_KEYWORD for p in declared)
        self.positional_only = [p for p in declared if p.kind is p.POSITIONAL_ONLY]
        self.tuning_values = dict(tuning_values)

    def accepts_keyword(self, name: str) -> bool:
        return name in self.parameters or (
            self.takes_any_keyword and name not in self.fixed_keywords
        )

    def call_function(self, data: Any, /, **arguments: Any) -> Any:
        """Call the function, with the positional-only parameters among `arguments` by position."""
        positional_values = []
        for index, parameter in enumerate(self.positional_only):
            is_needed = any(p.name in arguments for p in self.positional_only[index:])
            value = arguments.pop(parameter.name, parameter.default)
            if not is_needed or value is parameter.empty:
                break
            positional_values.append(value)
        return self.function(data, *positional_values, **arguments)

    def __call__(self, data: Batch, context: Context) -> tuple[tuple[str, ...], Estimates]:
        """Call the function on each data set. Return the terms that it reported, and estimates."""
        terms = get_reported_terms(data)
        collector = ResultCollector(self, context, terms, allows_several_methods=False)
        collector.evaluate_batch(data)
        nulls = dict(zip(terms, context.null))
        return collector.build_estimates(
            lambda terms: np.array([nulls.get(term, nan) for term in terms])
        )


class ResultCollector:
    """Collects one function's results for consecutive data sets, within `warning_capture`.

    Attributes
    ----------
    exception_types : dict
        The type of each exception, by status.
    tracebacks : dict
        The traceback of the first exception with each status, which is masked by `mask_numbers`.
    seconds : float
        The total duration of the calls.
    omitted_outputs : set of str
        Extra outputs that are not scalars, and so fit no column.
    """

    def __init__(
        self,
        method: FunctionMethod,
        context: Context,
        terms: Sequence[str],
        allows_several_methods: bool = True,
    ) -> None:
        self._method, self._context, self._expected_terms = method, context, tuple(terms)
        self._allows_several_methods = allows_several_methods
        settings = {name: getattr(context, name) for name in method.settings}
        function = method.call_function if method.positional_only else method.function
        self._function = partial(function, **settings) if settings else function
        self._results: list[ParsedResult | float] = []  # floats are parsed together, later
        self._statuses: dict[str, list[tuple[int, str | None]]] = {}  # (row, term or None)
        self._rejected_keywords: set[str] = set()
        self.exception_types: dict[str, type[BaseException]] = {}
        self.tracebacks: dict[str, str] = {}
        self.omitted_outputs: set[str] = set()
        self.has_name_error, self.seconds = False, 0.0
        self.takes_arguments = bool(method.parameters) or method.takes_any_keyword

    def evaluate_batch(self, data: Batch, arguments: Mapping[str, Any] = frozendict()) -> None:
        get_rng = self._context.stream.create_generator_factory()
        with warning_capture:
            for index in range(len(data)):
                self.evaluate_dataset(data.get_dataset(index), get_rng(index), deepcopy(arguments))

    def call_function(
        self, data: Any, rng: np.random.Generator | None, arguments: Mapping[str, Any]
    ) -> Any:
        """Return the function's own result, and let its exceptions propagate."""
        if self._method.takes_rng:
            arguments = {**arguments, "rng": rng}
        if self._method.takes_any_keyword:
            return self._call_with_optional_keywords(data, arguments)
        return self._function(data, **arguments)

    def evaluate_dataset(
        self, data: Any, rng: np.random.Generator | None, arguments: Mapping[str, Any]
    ) -> None:
        start_time, captured_warnings = perf_counter(), list[str]()
        _thread_state.captured_warnings = captured_warnings
        try:
            result = self.call_function(data, rng, arguments)
            if not isinstance(result, float) or captured_warnings:
                result = self._parse_result(result)
        except (Exception, SystemExit) as error:
            result = ParsedResult({})
            self._record_exception(error)
        finally:
            _thread_state.captured_warnings = None
        self.seconds += perf_counter() - start_time
        if not isinstance(result, float):
            self._record_statuses(result, captured_warnings)
        self._results.append(result)

    def _record_statuses(self, result: ParsedResult, captured_warnings: list[str]) -> None:
        for term, status in result.statuses.items():
            is_shared = [*result.statuses.values()].count(status) == len(result.rows)
            self._record_status(status, None if is_shared else term)
        if captured_warnings and result.rows:
            self._record_status(f"caution: {captured_warnings[0]}")

    def _build_table(self) -> tuple[tuple[str, ...], Array]:
        """Return the reported terms, and each data set's row for each, (B, terms, fields)."""
        if self._results and all(isinstance(result, float) for result in self._results):
            ((term, row),) = parse_result(nan, self._expected_terms).rows.items()
            table = np.tile(np.array(row, float), (len(self._results), 1, 1))
            table[:, 0, 0] = self._results
            return (term,), table
        rows = [
            (self._parse_result(result) if isinstance(result, float) else result).rows
            for result in self._results
        ]
        terms = tuple(dict.fromkeys(term for row in rows for term in row)) or ("",)
        return terms, np.array([[row.get(t, _MISSING_ROW) for t in terms] for row in rows], float)

    def _call_with_optional_keywords(self, data: Any, arguments: Mapping[str, Any]) -> Any:
        """Call a function with `**kwargs`, and withdraw each cell value that it rejects.

        Such a function often forwards its keywords to one that has a fixed signature. Only the
        message of the resulting TypeError says which keyword is unexpected.
        """
        required = self._method.parameters | {"rng", *self._method.tuning_values}
        while True:
            keywords = {k: v for k, v in arguments.items() if k not in self._rejected_keywords}
            if not (optional := keywords.keys() - required):
                return self._function(data, **keywords)
            data_copy, rng_keyword = deepcopy(
                (data, {k: keywords[k] for k in {"rng"} & {*keywords}})
            )
            try:
                return self._function(data_copy, **keywords | rng_keyword)
            except (TypeError, ValueError) as error:
                rejected = {name for name in optional if repr(name) in str(error)}
                if not rejected or "keyword" not in str(error):
                    raise
                self._rejected_keywords |= rejected

    def _parse_result(self, result: Any) -> ParsedResult:
        if isinstance(result, float) or not has_several_methods(result):
            return parse_result(result, self._expected_terms)
        if not self._allows_several_methods:
            raise InputError(
                f"the function returned several methods ({format_list(result)}), which only a "
                "Study accepts. Pass one function for each."
            )
        return parse_several_results(result, self._expected_terms)

    def _record_exception(self, error: BaseException) -> None:
        status = self._record_status(f"failed: {type(error).__name__}: {error}")
        self.exception_types[status] = type(error)
        self.has_name_error |= _is_caused_by_name_error(error)
        if (pattern := mask_numbers(status)) not in self.tracebacks:
            self.tracebacks[pattern] = format_user_traceback(error)

    def _record_status(self, status: str, term: str | None = None) -> str:
        """Record and return the truncated `status` for `term`, or all terms, of this data set."""
        status = status[:500].encode(errors="replace").decode()
        self._statuses.setdefault(status, []).append((len(self._results), term))
        return status

    def build_estimates(
        self, get_nulls: Callable[[Sequence[str]], Array], level: float | None = None
    ) -> tuple[tuple[str, ...], Estimates]:
        """Return the reported terms and their estimates. If there are none, the one term is "".

        `level` replaces the context's, for the intervals that standard errors give.
        """
        terms, table = self._build_table()
        estimate, se, low, high, p_value, df, *presence = np.moveaxis(table, 2, 0)
        result = Estimates(estimate, se, low, high, p_value=p_value)
        for status, indices in self._statuses.items():
            mask = np.zeros(estimate.shape, bool)
            for row, term in indices:
                mask[row, slice(None) if term is None else terms.index(term)] = True
            result = result.flag(mask, status)
        result = result.flag(np.isnan(presence[0]), MISSING_TERM_STATUS)
        context = replace(self._context, null=get_nulls(terms), level=level or self._context.level)
        is_expected = {name: flags == 1 for name, flags in zip(PRESENCE_FIELDS, presence)}
        return terms, complete_estimates(result, is_expected, df, context)

    @property
    def reports_limits(self) -> bool:
        index = len(FIELDS) + PRESENCE_FIELDS.index("conf_low")
        parsed = (result for result in self._results if not isinstance(result, float))
        return any(row[index] for result in parsed for row in result.rows.values())

    def build_extras(self, terms: Sequence[str]) -> dict[str, Array]:
        """Return each extra output as (terms, data sets) floats or objects. NaN is missing."""
        extras, results = (
            {},
            [_NO_EXTRAS if isinstance(each, float) else each.extras for each in self._results],
        )
        for name in dict.fromkeys(chain.from_iterable(results)):
            outputs = [result.get(name) for result in results]
            if {} in outputs:
                self.omitted_outputs.add(name)
            if any(outputs):
                values = [[(output or {}).get(term, nan) for output in outputs] for term in terms]
                is_numeric = all(type(value) is float for row in values for value in row)
                extras[name] = np.array(values, float if is_numeric else object)
        return extras


def _is_caused_by_name_error(error: BaseException | None) -> bool:
    """Return whether `error` is a NameError, or wraps one as formula libraries do."""
    visited_ids = set()
    while error and not isinstance(error, NameError) and id(error) not in visited_ids:
        visited_ids.add(id(error))
        error = error.__cause__ or error.__context__
    return isinstance(error, NameError)


def format_user_traceback(error: BaseException) -> str:
    """Format the traceback of `error` without its leading frames, which are this package's."""
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    return text.encode(errors="replace").decode()
