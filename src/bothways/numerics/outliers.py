"""Predictor values far from the rest of their column, such as missing-value codes."""

import numpy as np

from bothways.core.data import Array

_MAX_OUTLIER_SHARE = 0.2  # of the values that differ from the median
_MIN_DISTANCE = 8  # in spreads; about 10 SDs of a normal predictor
_MIN_SD_INFLATION = 3


def _compute_quantiles(columns: Array, weights: Array, levels: Array | float) -> Array:
    """Return the inverse of each weighted CDF of `columns`, (B, p, n), at `levels`, (B, p, 1)."""
    if weights.min() == weights.max():  # sorting is several times faster than `argsort`
        ordered, totals = np.sort(columns), weights.cumsum()
    else:
        order = columns.argsort()
        ordered, totals = np.take_along_axis(columns, order, -1), weights[order].cumsum(axis=-1)
    is_below = totals < np.asarray(levels) * weights.sum() * (1 - 1e-9)
    index = np.broadcast_to(is_below.sum(axis=-1, keepdims=True), (*columns.shape[:2], 1))
    return np.take_along_axis(ordered, index, -1)


def _detect_outliers(columns: Array, weights: Array) -> Array:
    """A column's spread is a quantile of its nonzero distances from the median.

    So a sparse column keeps the scale of its nonzero values.
    """
    distances = np.abs(columns - _compute_quantiles(columns, weights, 0.5))
    nonzero_shares = ((distances > 0) @ weights)[..., None] / weights.sum()
    spreads = _compute_quantiles(distances, weights, 1 - _MAX_OUTLIER_SHARE * nonzero_shares)
    return np.asarray(distances > _MIN_DISTANCE * spreads)


def detect_outlying_rows(x: Array, weights: Array) -> Array:
    """Return a (B, n) mask of the rows of `x`, (B, n, p), which have `weights`, (n,)."""
    return np.asarray(_detect_outliers(np.ascontiguousarray(x.mT), weights).any(axis=1))


def _compute_moments(columns: Array, weights: Array) -> tuple[Array, Array]:
    """Return the mean and SD, (B, p), of `columns`, (B, p, n), under frequency `weights`."""
    totals = weights.sum(axis=-1)
    means = np.vecdot(weights, columns) / totals
    squares = np.vecdot(weights, (columns - means[..., None]) ** 2)
    return means, np.sqrt(squares / np.maximum(totals - 1, 1))


def compute_resistant_scaling(x: Array, weights: Array) -> tuple[Array, Array]:
    """Return the center and scale, (B, p), of each column of `x`, with frequency `weights`, (n,).

    They are the mean and the SD, or the range of a two-valued column. A column's outlying values
    are omitted if they multiply its SD by more than `_MIN_SD_INFLATION`.
    """
    columns = np.ascontiguousarray(x.mT)
    centers, sds = _compute_moments(columns, weights)
    if (is_omitted := _detect_outliers(columns, weights)).any():
        inlier_centers, inlier_sds = _compute_moments(columns, weights * ~is_omitted)
        is_inflated = sds > _MIN_SD_INFLATION * inlier_sds
        centers, sds = np.where(is_inflated, [inlier_centers, inlier_sds], [centers, sds])
        columns = np.where(is_omitted & is_inflated[..., None], np.nan, columns)
    low, high = np.nanmin(columns, axis=-1), np.nanmax(columns, axis=-1)
    is_binary = ~((columns > low[..., None]) & (columns < high[..., None])).any(axis=-1)
    return centers, np.where(low == high, np.abs(high), np.where(is_binary, high - low, sds))
