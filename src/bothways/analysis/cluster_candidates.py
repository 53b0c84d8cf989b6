"""Find unused columns that identify groups of dependent rows.

Only an identifier is suggested as `cluster`. Residuals also vary with an omitted measurement,
but that is no evidence of dependence, and the measurement may be a mediator or a weight.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special

from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.methods.resampling import FEW_CLUSTERS
from bothways.models.weighting import unwhiten_residuals
from bothways.numerics.random_intercept import Grouping
from bothways.tables.model_frame import ModelFrame

_MAX_COLUMNS = 200
_MAX_NOTES = 3
_SAMPLE_ROWS = 20_000
_TREND_DEGREE = 3
_QUANTITY = r"^[$€£]?\s*([-+]?[\d.,]*\d(?:[eE][-+]?\d+)?)\s*\D*$"  # with an optional unit


@dataclass(frozen=True)
class _Candidate:
    name: str
    codes: Array
    group_count: int
    variance_share: float
    is_numeric: bool

    def is_constant_within(self, other: _Candidate) -> bool:
        return len(np.unique(other.codes * self.group_count + self.codes)) == other.group_count


def suggest_clusters(model: ModelFrame, whitened: Array) -> list[str]:
    """Return a note for each unused identifier column whose groups share their residuals.

    With a random intercept, the test is of its groups' residuals, on the columns that nest them.
    """
    names = [name for name in model.table.column_names if name and name not in model.used_columns][
        :_MAX_COLUMNS
    ]
    if (groups := model.data.groups) is None:
        residuals, precisions = unwhiten_residuals(model.data, whitened)
        scope = "their variance"
    else:
        first_rows = model.row_indices[np.unique(groups, return_index=True)[1]]
        names = [k for k in names if _has_equal_cells(model, k, first_rows[groups])]
        residuals = Grouping(groups, model.data.weights).project_rows(whitened)
        precisions, scope = np.ones(len(residuals)), "the variance of the group means"
        model = replace(model, row_indices=first_rows)
    centered = residuals - np.average(residuals, weights=precisions)
    candidates = filter(
        None, (_test_column(model, k, centered, precisions, 1e-3 / len(names)) for k in names)
    )
    identifiers: list[_Candidate] = []
    for candidate in sorted(candidates, key=lambda each: (-each.group_count, each.is_numeric)):
        # A number that is constant within an identifier's groups may be a measurement of them.
        if not (candidate.is_numeric and any(map(candidate.is_constant_within, identifiers))):
            identifiers.append(candidate)
    return [
        f"The residuals follow the unused column {each.name}: its {each.group_count:,} groups hold "
        f"{each.variance_share:.0%} of {scope}. If rows in a group are not independent, all "
        f'these intervals may be too narrow; use cluster="{each.name}".'
        for each in sorted(identifiers, key=lambda each: -each.variance_share)[:_MAX_NOTES]
    ]


def _has_equal_cells(model: ModelFrame, name: str, row_indices: Array) -> bool:
    """Return whether column `name` is the same in the model's rows and at `row_indices`."""
    try:
        codes = pd.factorize(model.table.get_raw_column(name))[0]
    except InputError, TypeError:  # a duplicate column name, or unhashable cells
        return False
    return np.array_equal(codes[model.row_indices], codes[row_indices])


def _test_column(
    model: ModelFrame, name: str, residuals: Array, precisions: Array, alpha: float
) -> _Candidate | None:
    """Run a weighted one-way ANOVA of centered `residuals` on column `name`, at level `alpha`.

    Numeric codes must be non-negative integers. Their order is arbitrary, so they are rejected
    if a polynomial trend in the codes explains the group means.
    """
    row_count = len(residuals)
    try:
        column = model.table.get_raw_column(name)
        if row_count < _SAMPLE_ROWS and column.iloc[model.row_indices].nunique() > row_count / 1.9:
            return None
        codes, levels = pd.factorize(column.iloc[model.row_indices], use_na_sentinel=False)
    except InputError, TypeError:  # a duplicate column name, or unhashable cells
        return None
    group_count = len(levels)
    if not FEW_CLUSTERS <= group_count <= row_count / 1.9:
        return None
    weights, total_count = np.sqrt(np.bincount(codes, precisions)), precisions.sum()
    scaled_means = np.bincount(codes, precisions * residuals) / weights
    between, between_df = scaled_means @ scaled_means, group_count - 1
    within_df = total_count - group_count
    within_variance = max(precisions @ residuals**2 - between, 0) / within_df

    def is_significant(sum_of_squares: float, df: int) -> bool:
        f = np.divide(sum_of_squares / df, within_variance)
        return bool(f > 1.5 and special.fdtrc(df, within_df, f) < alpha)

    excess = between / between_df - within_variance
    variance_share = excess / (excess + within_variance * total_count / group_count)
    if not (variance_share > 0.02 and is_significant(between, between_df)):
        return None
    values = _parse_quantities(levels)
    is_numeric = bool(np.isfinite(values).mean() > 0.5)
    if is_numeric:
        if (values < 0).any() or (values % 1 > 0).any():
            return None
        ranks = np.linspace(-1, 1, group_count)[values.argsort().argsort()]
        trend_basis = np.linalg.qr(np.vander(ranks, _TREND_DEGREE + 1) * weights[:, None]).Q
        trend_share = np.sum((scaled_means @ trend_basis) ** 2) / between
        remainder_df = between_df - _TREND_DEGREE
        trend_p_value = special.betaincc(_TREND_DEGREE / 2, remainder_df / 2, min(trend_share, 1))
        has_trend = trend_share > 0.25 and trend_p_value < 0.01
        if has_trend or not is_significant(between * (1 - trend_share), remainder_df):
            return None
    return _Candidate(name, codes, group_count, variance_share, is_numeric)


def _parse_quantities(levels: pd.Index) -> Array:
    """Return the number in each of `levels`, or NaN for a label that is not a quantity."""
    numbers = levels.astype(str).str.extract(_QUANTITY, expand=False).str.replace(",", ".")
    return np.asarray(pd.to_numeric(numbers, errors="coerce"), float)
