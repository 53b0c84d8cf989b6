"""Sandwich variances for contrasts, whose `directions` in the basis are (B, K, p)."""

from typing import NamedTuple

import numpy as np

from bothways.core.data import Array, select_datasets, sum_tuples
from bothways.core.threads import map_in_parallel
from bothways.numerics.units import SMALL_COMPLEMENT, Units, remove_projection


def compute_influence_values(units: Units, directions: Array, power: float) -> Array:
    """Return each unit's influence on each contrast, (B, K, units).

    Residuals are divided by (1 − leverage)^`power`. The squares sum to HC0, HC2 and HC3 at powers
    0, ½ and 1. At power 1, the values are the leave-one-out changes in the estimate.
    """
    values = directions @ units.q
    factors = units.residuals[:, None] * units.compute_inflation(power)
    out = values if len(values) == len(factors) else None
    return units.sum_within_units(np.multiply(values, factors, out=out))


def sum_squared_influence(units: Units, directions: Array, power: float) -> Array:
    """Return the sandwich variances, (B, K), without holding all units' influence values."""

    def sum_tile(tile: slice) -> tuple[Array]:
        values = compute_influence_values(units.select_units(tile), directions, power)
        return (np.vecdot(values, values),)

    return sum_tuples(map_in_parallel(sum_tile, units.tiles))[0]


class SandwichMoments(NamedTuple):
    """The `mean` tr(G) of a sandwich variance eᵀGe, and Satterthwaite's `df`, tr(G)²/tr(G²)."""

    mean: Array
    df: Array


def compute_sandwich_moments(units: Units, directions: Array, power: float) -> SandwichMoments:
    """Return the (B, K) moments for errors with variance 1; `power` ½ is Bell and McCaffrey's.

    G = diag(w) − VᵀV is units × units, but both traces need only the p × p matrix V Vᵀ.
    The difference cancels for a unit with leverage near 1, so its row of G is computed directly.
    """
    is_high = (units.complement > 0) & (units.complement < SMALL_COMPLEMENT)
    high_terms = np.zeros((2, max(len(directions), len(units.q)), directions.shape[1]))
    is_omitted = np.zeros(is_high.shape, bool)
    for index in np.flatnonzero(is_high.any(axis=1)):
        unit_indices = units.get_unit_indices()
        membership = np.unique(unit_indices[is_high[index]])[:, None] == unit_indices
        is_omitted[index] = membership.any(axis=0)
        for target in range(high_terms.shape[1]) if len(units.q) == 1 else [index]:
            dataset = units.select_datasets(slice(target, target + 1))
            for k, direction in enumerate(select_datasets(directions, [target])[0]):
                adjusted = direction @ dataset.q[0] * units.compute_inflation(power)[index, 0]
                high_terms[:, target, k] = _sum_high_leverage_terms(dataset, adjusted, membership)

    def sum_tile(tile: slice) -> list[Array]:
        selected = units.select_units(tile)
        inflation = selected.compute_inflation(power) * ~is_omitted[:, None, units.get_rows(tile)]
        copies = None if units.frequencies is None else units.frequencies[tile]

        def sum_contrast(index: int) -> tuple[Array, Array, Array]:
            adjusted = directions[:, index, None] @ selected.q * inflation
            return _sum_moment_terms(selected, adjusted, copies)

        map_function = map_in_parallel if selected.q.size > 50_000 else map
        terms = zip(*map_function(sum_contrast, range(directions.shape[1])))
        return [np.stack(each, axis=1) for each in terms]

    trace, diagonal_terms, v_gram = sum_tuples(map_in_parallel(sum_tile, units.tiles))
    trace += high_terms[0]
    trace_of_square = diagonal_terms + (v_gram**2).sum(axis=(2, 3)) + high_terms[1]
    return SandwichMoments(trace, (trace**2 / trace_of_square).clip(1))


def _sum_moment_terms(
    units: Units, adjusted: Array, copies: Array | None
) -> tuple[Array, Array, Array]:
    """Return tr(G), the terms of tr(G²) in w, and V Vᵀ, for the influence `adjusted`, (B, 1, m)."""
    squares = adjusted[:, 0] ** 2
    w, explained = (units.sum_within_units(a) for a in (squares, squares * units.leverage))
    single_w = w if copies is None else w / copies
    v = units.sum_within_units(units.q * (adjusted if copies is None else adjusted / copies**0.5))
    # Unlike @, np.dot releases the GIL even when its result is small.
    v_gram = np.dot(v[0], v[0].T)[None] if len(v) == 1 else v @ v.mT
    return (w - explained).sum(axis=-1), np.vecdot(single_w, w - 2 * explained), v_gram


def _sum_high_leverage_terms(
    units: Units, adjusted: Array, membership: Array
) -> tuple[float, float]:
    """Return the terms of tr(G) and tr(G²) with the units in `membership`, (units, m)."""
    projected = remove_projection(units.q[0], membership * adjusted)
    adjusted = adjusted * ~membership.any(axis=0)
    within, between = projected @ projected.T, units.sum_within_units(projected * adjusted)
    copies = 1.0 if units.frequencies is None else units.frequencies
    return float(np.trace(within)), (within**2).sum() + 2 * (between**2 / copies).sum()


def detect_full_leverage(units: Units, directions: Array, tolerance: float = 1e-6) -> Array:
    """Return a (B, K) mask of contrasts that depend on a row with 1 − leverage ≤ `tolerance`."""
    has_full_leverage = units.complement <= tolerance
    if not has_full_leverage.any():
        return np.zeros(directions.shape[:2], bool)
    row_indices = np.flatnonzero(has_full_leverage.any(axis=0))
    affected_variance = (
        (directions @ units.q[..., row_indices]) ** 2 * has_full_leverage[:, None, row_indices]
    ).sum(axis=-1)
    return np.asarray(affected_variance > 1e-6 * (directions**2).sum(axis=-1))


def project_onto_exact_rows(units: Units, directions: Array, is_exact: Array) -> Array:
    """Return the part of `directions` that only the rows in `is_exact`, (B, m), determine.

    Its squared norm is the part of the model-based variance that no other row's residual reflects.
    A row that fits exactly by chance, among others that do not, contributes nothing.
    """
    rows = np.flatnonzero(is_exact.any(axis=0))
    q = np.nan_to_num(units.q[..., rows] * is_exact[:, None, rows])
    leverages, vectors = np.linalg.eigh(q @ q.mT)
    vectors *= leverages[:, None] > 1 - 1e-9
    return np.asarray(directions @ vectors @ vectors.mT)
