"""Bootstraps of a design with absorbed effects. Every draw estimates the effects again."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
lazy from scipy import sparse

from bothways.core.data import Array
from bothways.core.threads import map_in_parallel, split_into_tiles
from bothways.numerics.absorbed.design import AbsorbedDesign, compute_inverse_root
from bothways.numerics.absorbed.projection import build_row_matrix, invert_roots
from bothways.numerics.functional_refits import Transform
from bothways.numerics.least_squares import compute_gram_matrix
from bothways.numerics.separation import compute_null_basis, detect_undefined_contrasts
from bothways.numerics.weights import Weights

_ELEMENTS_PER_TILE = 2**18
_MAX_FEATURES = 2**25
# The ridge gives a contrast that a resample cannot estimate a variance ratio above the maximum.
_RIDGE = 1e-12
_MAX_VARIANCE_RATIO = 1e7
_MAX_ITERATIONS = 100


def _map_draws(function: Callable[[Array], Array], weights: Weights, size: int) -> Array:
    """Apply `function` to tiles of (draws, units) weights; it needs `size` elements for a draw."""
    tiles = split_into_tiles(weights.draw_count, max(_ELEMENTS_PER_TILE // size, 16))
    results = map_in_parallel(lambda tile: function(weights.sample_rows(tile)), tiles)
    return np.concatenate(list(results), axis=-1)


class _WeightedGram:
    """The Gram matrices of `columns`, (n, m), after reweighting and demeaning within levels.

    Each of `unit_indices`, (n,), gets one weight. `size` is the number of elements for a draw.
    """

    def __init__(
        self, design: AbsorbedDesign, columns: Array, unit_indices: Array, is_nested: bool
    ) -> None:
        self.columns, self.unit_indices = columns, unit_indices
        unit_count, m = int(unit_indices.max()) + 1, columns.shape[1]
        self.size = max(unit_count, m * m)
        self.features = self.level_sums = None
        if unit_count * m * m <= 2 * _MAX_FEATURES:
            sum_rows = build_row_matrix(np.ones(len(columns)), unit_indices, unit_count).T
            self.features = np.hstack(
                [sum_rows @ (columns[:, [j]] * columns[:, j:]) for j in range(m)]
            )
        upper = np.zeros((m, m), np.intp)
        upper[np.triu_indices(m)] = np.arange(m * (m + 1) // 2)
        self.packed_indices = np.maximum(upper, upper.T)
        if not is_nested:  # otherwise a level's rows share a weight, and their mean remains 0
            factors, level_values = design.projection.factors, design.projection.level_values
            values = np.column_stack([level_values, columns]) * level_values[:, None]
            indices = np.arange(m + 1) * factors.level_count + factors.levels[:, None]
            row_count = (m + 1) * factors.level_count
            self.level_sums = sparse.csr_array(
                (values.ravel(), (indices.ravel(), unit_indices.repeat(m + 1))),
                (row_count, unit_count),
            )
            self.size = max(self.size, row_count)

    def compute_matrices(self, weights: Array) -> Array:
        """Return (draws, m, m) matrices for `weights`, (units, draws)."""
        if self.features is None:
            gram = compute_gram_matrix(self.columns.T[None], weights[self.unit_indices].T)
        else:
            gram = (weights.T @ self.features).take(self.packed_indices, axis=1)
        if self.level_sums is not None:
            sums = np.ascontiguousarray((self.level_sums @ weights).T)
            sums = sums.reshape(len(gram), gram.shape[1] + 1, -1)
            sums[:, 1:] *= invert_roots(sums[:, :1])
            gram -= sums[:, 1:] @ sums[:, 1:].mT
        return np.asarray(gram)


def _build_columns(design: AbsorbedDesign, directions: Array) -> tuple[Array, Array]:
    """Return the basis Q, (n, m), and `directions`, (K, p), as unit vectors in it, (K, m)."""
    columns = np.hstack([design.projection.build_basis(), design.q.T])
    directions = directions * invert_roots(np.vecdot(directions, directions))[:, None]
    return columns, np.pad(directions, [(0, 0), (columns.shape[1] - len(design.q), 0)])


def _solve_normal_equations(gram: Array, gradient: Array, directions: Array) -> tuple[Array, Array]:
    """Return the steps, (D, m, B) like `gradient`, and a (D, K) mask of singular `directions`."""
    count = gradient.shape[2]
    right_sides = np.empty((*gradient.shape[:2], count + len(directions)))
    right_sides[..., :count], right_sides[..., count:] = gradient, directions.T
    solutions = np.linalg.solve(gram + _RIDGE * np.eye(gram.shape[1]), right_sides)
    variances = np.einsum("dmk,km->dk", solutions[..., count:], directions)
    return solutions[..., :count], np.abs(variances) > _MAX_VARIANCE_RATIO


def _normalize_weights(design: AbsorbedDesign, weights: Array) -> Array:
    """Return (units, draws) multipliers of the whitened rows, which include the frequencies."""
    frequencies = design.partition.frequencies
    return np.ascontiguousarray(
        (weights if frequencies is None else weights / frequencies).T, float
    )


def refit_least_squares(
    design: AbsorbedDesign,
    directions: Array,
    residuals: Array,
    weights: Weights,
    transform: Transform | None = None,
) -> Array:
    """Return the (B, K, draws) deviations in unscaled standard errors, or NaN if not estimable.

    The B data sets of `residuals`, (B, n), share the weights. With `transform`, B is 1, and its
    values of those deviations replace them.
    """
    columns, directions = _build_columns(design, directions)
    augmented, m = np.hstack([columns, residuals.T]), columns.shape[1]
    gram = _WeightedGram(design, augmented, design.partition.unit_indices, design.is_nested)

    def refit_tile(unit_weights: Array) -> Array:
        multipliers = _normalize_weights(design, unit_weights)
        matrices = gram.compute_matrices(multipliers)
        theta, is_inestimable = _solve_normal_equations(
            matrices[:, :m, :m], matrices[:, :m, m:], directions
        )
        deviations = (directions @ theta).T
        if transform:
            row_multipliers = multipliers[design.partition.unit_indices].T
            return transform(deviations[0].T, row_multipliers, is_inestimable).T[None]
        return np.asarray(np.where(is_inestimable.T, np.nan, deviations))

    return _map_draws(refit_tile, weights, gram.size + len(columns) * bool(transform))


def refit_poisson(
    design: AbsorbedDesign, directions: Array, events: Array, weights: Weights
) -> Array:
    """Return the deviations as `refit_least_squares` does, and ±∞ under separation.

    Given the other coefficients, each level's rate is its events over its exposure. Newton's
    method maximizes the likelihood with those rates substituted.
    """
    columns, directions = _build_columns(design, directions)
    factors, mean = design.projection.factors, design.projection.roots**2
    x = columns * invert_roots(mean)[:, None]
    gram = _WeightedGram(design, columns, np.arange(len(mean)), is_nested=False)
    sum_events, sum_means = (
        build_row_matrix(values, factors.levels, factors.level_count).T for values in (events, mean)
    )
    event_scores, mean_scores = x * events[:, None], x * mean[:, None]

    def detect_undefined(fitted: Array, is_included: Array) -> Array:
        """Return the contrasts without a unique sign, for one resample's `fitted` counts, (n,)."""
        sum_fitted = build_row_matrix(fitted, factors.levels, factors.level_count).T
        level_means = sum_fitted @ x / np.maximum(sum_fitted.sum(axis=1), 1e-300)[:, None]
        centered = (x - level_means[factors.levels])[is_included]
        is_separated = fitted[is_included] < 1e-6
        retained = centered * np.sqrt(mean[is_included] * ~is_separated)[:, None]
        null_basis = compute_null_basis(retained.T @ retained, 1e-8)
        return detect_undefined_contrasts(null_basis, centered.T, -1.0 * is_separated, directions)

    def refit_tile(unit_weights: Array) -> Array:
        row_weights = _normalize_weights(design, unit_weights)[design.partition.unit_indices]
        totals, observed = sum_events @ row_weights, row_weights.T @ event_scores
        theta, steps = np.zeros((2, *observed.shape))
        objective, active = np.full(len(theta), -np.inf), np.arange(len(theta))
        result = np.full((len(theta), len(directions)), np.nan)
        for iteration in range(_MAX_ITERATIONS):
            trial = theta[active] + steps[active]
            ratios = row_weights * np.exp(x @ trial.T) if iteration else row_weights.copy()
            exposure = np.where(totals > 0, sum_means @ ratios, 1)
            value = np.vecdot(observed[active], trial) - np.sum(totals * np.log(exposure), axis=0)
            is_better = np.isfinite(value) & (value >= objective[active] - 1e-9)
            ratios *= (totals / exposure)[factors.levels]
            ratios[:, ~is_better] = 0
            gradient = observed[active] - ratios.T @ mean_scores
            step, is_singular = _solve_normal_equations(
                gram.compute_matrices(ratios), gradient[..., None], directions
            )
            step = step[..., 0]
            if not iteration:
                is_inestimable = is_singular
            accepted = active[is_better]
            steps[active] /= 2
            theta[accepted], steps[accepted] = trial[is_better], step[is_better]
            objective[accepted] = value[is_better]
            # A contrast that still moves when the likelihood no longer rises is diverging.
            decrement, changes = np.vecdot(step, gradient), step @ directions.T
            is_moving = (np.abs(changes) > 0.03) & ~is_inestimable[active]
            is_done = is_better & (decrement < np.where(is_moving.any(axis=1), 1e-7, 1e-3))
            estimates = np.where(is_moving, changes * np.inf, (trial + step) @ directions.T)
            for i in np.flatnonzero(is_done & (np.abs(step).max(axis=1) > 0.03)):
                has_events = totals[factors.levels, i] > 0
                is_included = (row_weights[:, i] > 0) & has_events & (mean > 0)
                estimates[i, detect_undefined(ratios[:, i] * mean, is_included)] = np.nan
            result[active[is_done]] = estimates[is_done]
            if is_done.all():
                break
            if is_done.any():
                active = active[~is_done]
                row_weights, totals = (a.compress(~is_done, axis=1) for a in (row_weights, totals))
        return np.where(is_inestimable, np.nan, result).T

    return _map_draws(refit_tile, weights, gram.size)


def compute_wild_coefficients(
    design: AbsorbedDesign, influence: Array, adjusted: Array, residuals: Array, weights: Weights
) -> Array:
    """Return the arrays n0, n1, a, b and c of `WildTests`, (5, B, draws), for one contrast.

    `influence` has unit length, `adjusted` is its HC2 adjustment, and `residuals`, (B, n), give
    standard errors of 1. Under weights v, the units' scores are cv − V(adjusted) V(u)ᵀ v.
    """
    partition = design.partition
    dtype = np.float32 if partition.unit_count > 500 else np.float64
    restricted = [
        design.apply_functions(vector, [compute_inverse_root], influence)[0]
        for vector in (influence, *residuals)
    ]
    numerators = partition.sum_within_units(influence * np.array(restricted)).astype(dtype)
    own_scores = partition.sum_within_units(adjusted * np.array(restricted)).astype(dtype)
    left_scores = design.compute_scores(adjusted)

    def generate_factors(vector: Array) -> Iterator[list[Any]]:
        """Yield the matrices of each part of V(adjusted) V(`vector`)ᵀ, from right to left."""
        pairs = list(zip(left_scores, design.compute_scores(vector)))
        for left, right in pairs[design.is_nested :]:
            factors = [left @ right.T] if left.size > partition.unit_count**2 else [left, right.T]
            yield [each.astype(dtype, copy=False) for each in factors[::-1]]

    factors = [list(generate_factors(vector)) for vector in restricted]

    def compute_tile(unit_weights: Array) -> Array:
        v = np.ascontiguousarray(unit_weights.T, dtype)
        scores = own_scores[..., None] * v
        for target, parts in zip(scores, factors):
            for matrices in parts:
                target -= reduce(lambda product, matrix: matrix @ product, matrices, v)
        s0, s1, n = scores[1:], scores[:1], numerators @ v
        a, b, c = (np.einsum("bgd,bgd->bd", *pair) for pair in [(s0, s0), (s0, s1), (s1, s1)])
        return np.array(np.broadcast_arrays(n[1:], n[:1], a, 2 * b, c), float)

    return _map_draws(compute_tile, weights, partition.unit_count * len(residuals))
