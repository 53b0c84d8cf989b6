"""The exposure of a count model, which is the exponential of the sum of its offsets."""

from collections.abc import Sequence

import numpy as np

from bothways.core.data import Array
from bothways.core.errors import InputError, format_count
from bothways.tables.expressions import Columns, Expression
from bothways.tables.table import Table

MAX_OFFSET_RANGE = 100


def describe_exposure(offsets: Sequence[Expression]) -> str:
    """Return the denominator of the rate, such as "unit of years" or "row"."""
    factors = [
        argument.text if (argument := offset.log_argument) else f"exp({offset.text})"
        for offset in offsets
    ]
    if len(factors) > 1:
        factors = [f"({factor})" if " " in factor else factor for factor in factors]
    return f"unit of {' * '.join(factors)}" if factors else "row"


def validate_exposures(
    offsets: Sequence[Expression], columns: Columns, table: Table, row_indices: Array
) -> None:
    """Raise InputError, naming the row, if the t of an offset(log(t)) is not positive."""
    for exposure in filter(None, (offset.log_argument for offset in offsets)):
        values = exposure.compute_values(columns)
        if np.shape(values) != row_indices.shape or np.asarray(values).dtype.kind not in "biuf":
            continue  # evaluating the offset reports it
        if len(invalid := np.flatnonzero(values <= 0)):
            raise InputError(
                f"{table.format_row(row_indices[invalid[0]])}: the exposure {exposure.text} is "
                f"{values[invalid[0]]:g}, but it must be positive "
                f"({format_count(len(invalid), 'such row')} in all). Correct the value, or remove "
                "the row: with no exposure it has no information on the rate."
            )


def validate_offset_range(offset: Array, table: Table, row_indices: Array) -> None:
    """Raise InputError, naming the rows, if `offset` cannot be the logarithm of an exposure."""
    if np.ptp(offset) > MAX_OFFSET_RANGE:
        low, high = (
            f"{offset[index]:g} in {table.format_row(row_indices[index])}"
            for index in (offset.argmin(), offset.argmax())
        )
        raise InputError(
            f"the offset is {low} and {high}, but it is on the log scale, and its range can be at "
            f"most {MAX_OFFSET_RANGE}. For an exposure t, write offset(log(t))."
        )
