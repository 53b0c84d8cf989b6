"""Read a series, one cell's, term's and method's estimates, as a DataFrame for users' functions."""

import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bothways.core.data import Array
from bothways.core.errors import InputError, format_list, format_suggestion
from bothways.methods.function_method import format_user_traceback
from bothways.report.metadata import Metadata
from bothways.study.definition.cells import name_extra_columns
from bothways.study.results.sources import ResultSource
from bothways.study.results.tables import StringEncoder, convert_extra_column
from bothways.study.storage.chunks import NOT_RUN_CODE, VALUE_COLUMNS

_MAX_ROWS_IN_MEMORY = 2**20


class MissingColumnError(InputError):
    """A function reads a column that this series does not have."""


class _ColumnBuffer:
    """Concatenates arrays. A long column is memory-mapped, and occupies memory only where read."""

    def __init__(self, files: ExitStack) -> None:
        self._files, self._parts = files, list[Array]()
        self._file: Any = None
        self._first_value: Any = None
        self.row_count, self.has_values, self._is_constant = 0, False, True

    def append_values(self, values: Array) -> None:
        if not self.row_count:
            self._first_value = values[:1].copy()
        self._is_constant = self._is_constant and bool((values == self._first_value).all())
        self.row_count += len(values)
        self.has_values = self.has_values or bool((values == values).any())
        self._parts.append(values)
        if self.row_count > _MAX_ROWS_IN_MEMORY:
            self._file = self._file or self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._file.writelines(part.tobytes() for part in self._parts)
            self._parts = [values[:0].copy()]

    def build_array(self) -> Array:
        if self._file is None:
            return np.concatenate(self._parts)
        if self._is_constant:
            return np.broadcast_to(self._first_value, self.row_count)
        self._file.flush()
        return np.asarray(np.memmap(self._file, self._parts[0].dtype, "c"))


def _repeat_constant(value: Any, row_count: int) -> Any:
    if isinstance(value, Real | np.bool_) or value is None:
        return np.broadcast_to(np.nan if value is None else np.asarray(value), row_count)
    return pd.Categorical.from_codes(
        np.broadcast_to(np.int8(0), row_count), [value], validate=False
    )


@dataclass(frozen=True)
class SeriesReader:
    """Reads the series of `source`, whose cells are the rows of `grid`."""

    grid: pd.DataFrame
    source: ResultSource
    metadata: Metadata
    needs_p_values: bool = False

    def _iterate_columns(
        self, cell: int, label: str, term: str, is_kept: Array | None, statuses: StringEncoder
    ) -> Iterator[tuple[Mapping[str, Array], Mapping[str, Array]]]:
        """Yield the standard columns and the extra outputs of each chunk."""
        for chunk, ids in self.source.read_chunks(cell, label, self.needs_p_values):
            index = chunk.terms.index(term)
            is_run = chunk.status_codes[index] != NOT_RUN_CODE
            rows = is_run if is_kept is None else is_run & is_kept[ids["rep"]]
            codes = statuses.encode_names(chunk.statuses).astype(np.int32)[
                chunk.status_codes[index]
            ]
            columns = {**ids, **dict(zip(VALUE_COLUMNS, chunk.values[:, index])), "status": codes}
            yield (
                {name: values[rows] for name, values in columns.items()},
                {name: values[index, rows] for name, values in chunk.extras.items()},
            )

    def find_completed(self, cell: int, label: str, term: str) -> Array:
        """Return a mask of the replicates that were run and did not fail."""
        return np.concatenate(
            [
                ((chunk.status_codes != NOT_RUN_CODE) & ~chunk.failed)[chunk.terms.index(term)]
                for chunk, _ in self.source.read_chunks(cell, label)
            ]
        )

    def read_series(
        self, cell: int, label: str, term: str, is_kept: Array | None = None
    ) -> pd.DataFrame:
        """Return all rows and columns, or the replicates in the mask `is_kept`.

        With a mask, columns that are all NaN are omitted, so that a measure of a value that the
        method does not return is unavailable, and not a comparison with NaN.
        """
        statuses, extras = StringEncoder(), defaultdict[str, list[Any]](list)
        with ExitStack() as files:
            buffers = defaultdict[str, _ColumnBuffer](lambda: _ColumnBuffer(files))
            for standard, outputs in self._iterate_columns(cell, label, term, is_kept, statuses):
                for name, values in outputs.items():
                    extras[name].append((buffers["rep"].row_count, values))
                for name, values in standard.items():
                    buffers[name].append_values(values)
            row_count = buffers["rep"].row_count
            columns: dict[str, Any] = {
                name: buffer.build_array()
                for name, buffer in buffers.items()
                if buffer.has_values or is_kept is None
            }
        columns["status"] = pd.Categorical.from_codes(columns["status"], list(statuses))
        constants = {key: self.grid[key].iat[cell] for key in self.grid}
        constants |= {"term": term, "method": label}
        for name, column in name_extra_columns(extras, [*constants, *columns]).items():
            values = np.full(row_count, np.nan, np.result_type(*(v for _, v in extras[name])))
            for start, part in extras.pop(name):
                values[start : start + len(part)] = part
            if (values == values).any():
                columns[column] = convert_extra_column(values)
        constant_columns = {k: _repeat_constant(v, row_count) for k, v in constants.items()}
        frame = pd.DataFrame(constant_columns | columns, copy=False)
        frame.attrs = {
            "level": constants["level"] if self.metadata.levels else self.metadata.level,
            "alternative": self.metadata.alternative,
            "is_exact": self.source.is_exact,
        }
        return frame


def _find_missing_column(error: Exception) -> Any:
    """Return the name of the column whose absence caused `error`, or None."""
    if isinstance(error, AttributeError) and isinstance(error.obj, pd.DataFrame):
        return error.name
    if isinstance(error, pd.errors.UndefinedVariableError):
        return error.__cause__.args[0] if isinstance(error.__cause__, KeyError) else None
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_column_lookup = isinstance(error, KeyError) and pd.DataFrame.__getitem__.__code__ in codes
    return error.args[0] if is_column_lookup else None


def apply_function(
    function: Callable[[pd.DataFrame], Any] | str, series: pd.DataFrame, description: str
) -> Array:
    """Return a number, or one for each row, as floats or booleans.

    The rows that a returned Series omits are NaN. `description` names `function` in errors.
    """
    try:
        if isinstance(function, str):
            result = series.eval(function, local_dict={}, global_dict={})
        else:
            result = function(series.copy(deep=False))
    except Exception as error:
        if (name := _find_missing_column(error)) is not None:
            raise MissingColumnError(
                f'{description} reads the column "{name}", for which no method has values.'
                f"{format_suggestion(name, series)} The columns are {format_list(series, 40)}."
            ) from error
        if isinstance(function, str):
            raise InputError(f"{description} is not a valid expression: {error}.") from error
        raise InputError(
            f'{description} failed for the method "{series["method"].iat[0]}" and the term '
            f'"{series["term"].iat[0]}".\n{format_user_traceback(error)}'
        ) from error
    try:
        if isinstance(result, pd.Series):
            if not result.index.equals(series.index) and result.index.isin(series.index).all():
                result = result.astype(float).reindex(series.index)
            result = (
                result.to_numpy(float, na_value=np.nan) if result.hasnans else result.to_numpy()
            )
        values = np.asarray(result)
        if (
            result is not None
            and values.dtype.kind in "biufO"
            and values.shape in ((), (len(series),))
        ):
            return values if values.dtype == bool else values.astype(float, copy=False)
    except TypeError, ValueError:
        pass
    raise InputError(
        f"{description} must return one number, or one for each of the {len(series):,} rows; got "
        f"{type(result).__name__} with the shape {getattr(result, 'shape', None) or 'of a scalar'}."
    )
