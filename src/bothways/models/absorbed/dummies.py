"""The equivalent model with dummy columns, for a posterior that has no closed form."""

from dataclasses import replace

import numpy as np

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.models.batches import Regression


def count_dummy_coefficients(data: Regression) -> int:
    """Return the number of columns with an intercept and a reference level for each factor."""
    return len(data.terms) + 1 + sum(int(codes.max()) for codes in data.absorbed)


def expand_dummies(data: Regression) -> Regression:
    """Return `data` with the terms, then an intercept and the dummies that are not redundant."""
    column_count, row_count = count_dummy_coefficients(data), data.y.shape[1]
    if column_count > checks.MAX_TERMS or column_count * row_count > checks.MAX_DESIGN_ELEMENTS:
        raise InputError(
            f'method "bayes" samples every absorbed effect of this family, and {column_count:,} '
            f"coefficients on {row_count:,} rows exceed its limits of {checks.MAX_TERMS:,} "
            f"coefficients and {checks.MAX_DESIGN_ELEMENTS:,} elements. Use bayes_robust or "
            "bayes_bootstrap."
        )
    blocks = [codes[:, None] == np.arange(1, codes.max() + 1) for codes in data.absorbed]
    dummies = np.column_stack([np.ones(row_count), *blocks])
    dummies = dummies[None, :, _select_independent_columns(dummies)]
    return replace(
        data,
        x=np.concatenate([data.x, dummies.repeat(len(data.x), axis=0)], axis=2),
        terms=(*data.terms, *(f"| {index}" for index in range(dummies.shape[2]))),
        absorbed=(),
    )


def _select_independent_columns(columns: Array) -> Array:
    """Return a mask of the `columns` that are not combinations of earlier ones."""
    remainder, is_independent = columns.T @ columns, np.zeros(columns.shape[1], bool)
    for index, pivot_row in enumerate(remainder):  # Gaussian elimination, in place
        if pivot_row[index] > 1e-7:
            is_independent[index], rest = True, slice(index + 1, None)
            remainder[rest, rest] -= np.outer(pivot_row[rest], pivot_row[rest] / pivot_row[index])
    return is_independent
