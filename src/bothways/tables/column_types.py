"""Conversion of the types of data frames and Arrow tables, without loss of digits."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bothways.core import checks
from bothways.core.errors import InputError

_NUMERIC_OBJECT_TYPES = ("integer", "floating", "mixed-integer-float", "decimal", "empty")
_NULLABLE_DTYPES = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}


def convert_to_frame(data: Any) -> pd.DataFrame:
    """Convert a data frame of any library, a mapping of columns or a list of records."""
    if isinstance(data, pd.DataFrame):
        # A copy-on-write snapshot: notes are computed later, after the caller may have edited it.
        return data.set_axis(data.columns, axis=1)
    if hasattr(data, "__arrow_c_stream__"):
        return convert_arrow_table(pa.table(data))
    if isinstance(data, Mapping):
        shapes = {name: np.shape(values) for name, values in data.items()}
        if len(set(shapes.values())) > 1 or any(len(shape) != 1 for shape in shapes.values()):
            actual = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
            raise InputError(
                f"the columns must be one-dimensional and of one length, but {actual}."
            )
        validate_row_count(max((shape[0] for shape in shapes.values()), default=0))
        return pd.DataFrame({name: _preserve_integers(values) for name, values in data.items()})
    if not (isinstance(data, list) or getattr(getattr(data, "dtype", None), "names", None)):
        raise InputError(
            f"data must be a data frame, a dict of arrays or a path, not {type(data).__name__}."
        )
    return pd.DataFrame(data, dtype=object if isinstance(data, list) else None)


def validate_row_count(row_count: int, column_count: int = 1) -> None:
    checks.validate_integer("the number of rows", row_count, 0, checks.MAX_ROWS)
    name = "the number of rows × columns"
    checks.validate_integer(name, row_count * column_count, 0, checks.MAX_FILE_CELLS)


def convert_arrow_table(table: Any) -> pd.DataFrame:
    """Sort unordered dictionaries, so that row order does not determine the reference level."""
    validate_row_count(len(table))
    is_from_pandas = table.schema.pandas_metadata is not None
    for index, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type) and not field.type.ordered and not is_from_pandas:
            values = pd.Categorical(table.column(index).to_pylist())
            table = table.set_column(index, field.name, pa.array(values))
    frame = table.to_pandas(types_mapper=_select_dtype)
    return frame.reset_index() if any(frame.index.names) else frame


def normalize_dtype(column: pd.Series) -> pd.Series:
    """Give numbers and booleans of any representation a numeric or boolean dtype."""
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind == "O":
        column = pa.table({"": column})[0].to_pandas().set_axis(column.index)
    elif isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if column.dtype.kind == "f" and column.dtype.itemsize == 4:
        # The shortest decimal of a float32 is the number as it was typed: 0.7, not 0.69999999.
        texts = pa.array(column.to_numpy(np.float32, na_value=np.nan)).cast(pa.string())
        return pd.Series(texts.cast(pa.float64()).to_numpy(), column.index)
    object_type = pd.api.types.infer_dtype(column) if column.dtype == object else None
    if object_type == "boolean":
        return column.astype("boolean")
    if object_type not in _NUMERIC_OBJECT_TYPES:
        return column
    floats = column.map(float, na_action="ignore").astype("Float64")
    if object_type == "floating" or (floats % 1 != 0).any() or np.isinf(floats).any():
        return floats
    integers = [None if is_na else int(cell) for cell, is_na in zip(column, floats.isna())]
    for dtype in _NULLABLE_DTYPES.values():
        with suppress(OverflowError, TypeError):
            return pd.Series(pd.array(integers, dtype), column.index)
    return pd.Series(integers, column.index, object)


def _preserve_integers(values: Any) -> Any:
    """pandas would convert a list of integers with a None to floats."""
    has_none = isinstance(values, list | tuple) and any(value is None for value in values)
    return np.array(values, object) if has_none else values


def _select_dtype(arrow_type: Any) -> Any:
    """Defer the conversion of a type whose cells are Python objects until its column is used."""
    is_deferred = pa.types.is_nested(arrow_type) or pa.types.is_decimal(arrow_type)
    if is_deferred or pa.types.is_date(arrow_type) or pa.types.is_time(arrow_type):
        return pd.ArrowDtype(arrow_type)
    return _NULLABLE_DTYPES.get(arrow_type)
