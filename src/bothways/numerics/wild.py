"""The wild bootstrap test with the null imposed, for every candidate null at once.

Let τ be the observed t statistic of a candidate. The restricted residuals are u₀ + τu₁, so a
bootstrap statistic is (n₀ + τn₁)/√(a + bτ + cτ²), and five coefficients per draw cover all τ.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bothways.core.data import Array, select_datasets, sum_tuples
from bothways.core.streams import Stream
from bothways.core.threads import map_in_parallel, split_into_tiles
from bothways.numerics.buckets import is_bucketed
from bothways.numerics.rounding import detect_dominant_residuals
from bothways.numerics.units import Units, compute_inverse_power, remove_projection
from bothways.numerics.weights import DATASETS_PER_GROUP, MAX_FLOAT32_FREQUENCY, Scheme, Weights
from bothways.numerics.wild_buckets import SignedBuckets
from bothways.numerics.wild_sums import fill_draws

_MIN_RADEMACHER_CLUSTERS = 12
_MAX_STATISTIC = 1e4  # an interval that extends this many standard errors is unbounded
# The expanded variance loses this factor of relative precision. Above the second, it is not used.
_MAX_FLOAT32_CANCELLATION = 1e3
_MAX_FLOAT64_CANCELLATION = 1e8


@dataclass(frozen=True)
class WildTests:
    """S tests, one for each data set and contrast. The arrays are (S, draws), in units of SE.

    `tolerance`, (S, 1), is the relative difference between squared statistics that counts as a tie.
    An interval that reaches `max_statistic`, (S, 1), is unbounded. `relative_error`, (S,), is that
    of the limits' distances from the estimate, and is due to buckets.
    """

    n0: Array
    n1: Array
    a: Array
    b: Array
    c: Array
    tolerance: Array
    max_statistic: Array
    relative_error: Array | float = 0.0

    def select_tests(self, index: Any) -> WildTests:
        arrays = [array[index] for array in (self.n0, self.n1, self.a, self.b, self.c)]
        tests = (index[0], 0) if isinstance(index, tuple) else index
        return WildTests(*arrays, *(array[tests] for array in (self.tolerance, self.max_statistic)))

    def compare_statistics(self, tau: Array) -> Array:
        """Return whether each bootstrap statistic is at least as extreme as `tau`."""
        tau = tau.astype(self.a.dtype)
        variance, numerator = self.c * tau, self.n1 * tau
        variance += self.b
        variance *= tau
        variance += self.a
        numerator += self.n0
        numerator *= numerator
        return np.asarray(numerator >= (1 - self.tolerance) * tau**2 * variance)

    def count_exceedances(self, tau: Array) -> Array:
        """Return the number of statistics that are at least as extreme as `tau`, (S,)."""
        return _count_draws(self.compare_statistics(tau[:, None]))

    def find_acceptance_limits(self, min_count: int) -> tuple[Array, Array]:
        """Return the largest and smallest τ that at least `min_count` statistics exceed."""
        if min_count < 1:
            return np.full(len(self.a), np.inf), np.full(len(self.a), -np.inf)
        # Each statistic's maximum over τ bounds the search.
        determinant = self.a * self.c - self.b**2 / 4
        max_squares = (
            self.n0**2 * self.c - self.n0 * self.n1 * self.b + self.n1**2 * self.a
        ) / determinant
        max_squares = np.where(determinant > 1e-5 * self.a * self.c, max_squares, np.inf)
        bound = np.sqrt(np.partition(max_squares, -min_count, axis=1)[:, -min_count].astype(float))
        bound = np.fmin(1.01 * bound, self.max_statistic[:, 0])
        return self._find_outermost_accepted(bound, min_count), self._find_outermost_accepted(
            -bound, min_count
        )

    def _find_outermost_accepted(self, bound: Array, min_count: int) -> Array:
        """Step from `bound` toward 0 until τ is accepted, then bisect; the set may have gaps."""
        inner, outer = bound.copy(), bound.copy()
        index, tests = np.arange(len(bound)), self
        exceeds_inner, exceeds_outer = np.zeros((2, *self.a.shape), bool)
        while len(index):
            outer[index], exceeds_outer[index] = inner[index], exceeds_inner[index]
            inner[index] *= np.where(np.abs(inner[index]) > 0.01, 0.88, 0)
            exceeds_inner[index] = exceeds = tests.compare_statistics(inner[index, None])
            rejected = (_count_draws(exceeds) < min_count) & (inner[index] != 0)
            if not rejected.all():
                index, tests = index[rejected], tests.select_tests(rejected)
        first = np.flatnonzero(outer == bound)
        exceeds_outer[first] = self.select_tests(first).compare_statistics(bound[first, None])
        # Bisection needs only the draws whose comparison changes within the last step.
        constant_count = _count_draws(exceeds_inner & exceeds_outer)
        test_indices, draw_indices = np.divmod(
            np.flatnonzero(exceeds_inner != exceeds_outer), self.a.shape[1]
        )
        changing_tests, is_bound_accepted = (
            self.select_tests((test_indices, draw_indices)),
            _count_draws(exceeds_outer) >= min_count,
        )
        for _ in range(22 if self.tolerance.min() > 1e-7 else 48):
            middle = (inner + outer) / 2
            changing_count = np.bincount(
                test_indices, changing_tests.compare_statistics(middle[test_indices]), len(bound)
            )
            accepted = constant_count + changing_count >= min_count
            inner, outer = (
                np.where(accepted, middle, inner),
                np.where(accepted, outer, middle),
            )
        return np.where(
            is_bound_accepted & (np.abs(bound) == self.max_statistic[:, 0]), bound * np.inf, inner
        )


def _count_draws(mask: Array) -> Array:
    """Return the number of true values in each row, faster than a sum does."""
    return np.asarray(np.bitwise_count(np.packbits(mask, axis=1)).sum(axis=1, dtype=np.int32))


def select_wild_scheme(has_clusters: bool, unit_count: int) -> Scheme:
    return "webb" if has_clusters and unit_count < _MIN_RADEMACHER_CLUSTERS else "rademacher"


def build_wild_tests(
    units: Units, directions: Array, se: Array, draw_count: int, stream: Stream
) -> WildTests:
    """Build the tests of `directions`, (B, K, p), with HC2 or CR2 standard errors `se`, (B, K)."""
    dataset_count, contrast_count, p = len(se), se.shape[1], units.q.shape[1]
    scheme = select_wild_scheme(units.starts is not None, units.unit_count)
    lengths = np.linalg.norm(directions, axis=-1, keepdims=True)
    leverage_odds = units.compute_inflation(1) * units.leverage[:, None]
    # The variance is a difference of terms as large as tr(Ω)‖z‖².
    trace = sum(
        np.vecdot((directions / lengths @ units.q[..., rows]) ** 2, leverage_odds[..., rows])
        for rows in split_into_tiles(units.q.shape[-1], 2**14)
    )
    copies = 1 if units.frequencies is None else units.frequencies
    z_squared = np.vecdot(leverage_odds, units.residuals[:, None] ** 2 * copies)
    z_squared = np.nan_to_num(z_squared * (lengths[..., 0] / se) ** 2, posinf=0)
    cancellation = trace * (1 + z_squared) + np.sqrt(z_squared)
    is_dominated = detect_dominant_residuals(units)[:, None]
    needs_float64 = (cancellation > _MAX_FLOAT32_CANCELLATION) | is_dominated
    if units.frequencies is not None:
        needs_float64 |= units.frequencies.max() > MAX_FLOAT32_FREQUENCY
    # With few units a bootstrap variance can nearly cancel, which requires float64.
    dtype = np.float64 if units.unit_count < 50 or needs_float64.any() else np.float32
    out = np.empty((5, dataset_count, contrast_count, draw_count), dtype)
    contrasts_per_tile = max(1, min(2**10 // (4 * p), 2**21 // units.q.shape[-1]))
    group_size = min(DATASETS_PER_GROUP, 2**9 // (p * min(p, contrasts_per_tile)))
    shares, errors = None, np.zeros(se.shape)
    if is_bucketed(Weights(scheme, units.unit_count, draw_count, stream, 1), dataset_count):
        shares, group_size, contrasts_per_tile = units.shares, 1, max(1, 2**10 // (4 * p))

    def run_job(job: tuple[slice, slice]) -> None:
        group, contrast_tile = job
        feature_count = 4 * p * min(p, contrasts_per_tile) * (group.stop - group.start)
        child = stream.derive_child(group.start)
        weights = Weights(
            scheme, units.unit_count, draw_count, child, feature_count, units.frequencies
        )
        unit_directions = select_datasets(directions / lengths, group)[:, contrast_tile]
        scale = (select_datasets(lengths, group)[:, contrast_tile, 0] / se[group, contrast_tile])[
            ..., None
        ]
        arguments = units.select_datasets(group), unit_directions, scale
        if shares is None:
            _fill_from_sums(*arguments, weights, out[:, group, contrast_tile])
        else:
            buckets = SignedBuckets(weights, shares[group.start])
            errors[group, contrast_tile] = _fill_from_buckets(
                *arguments, buckets, out[:, group, contrast_tile]
            )
        for i, k in np.argwhere(cancellation[group, contrast_tile] > _MAX_FLOAT64_CANCELLATION):
            dataset = units.select_datasets(slice(group.start + i, group.start + i + 1))
            target = out[:, group.start + i, contrast_tile.start + k]
            _fill_directly(
                dataset, unit_directions[i % len(unit_directions), k], scale[i, k], weights, target
            )

    jobs = [
        (group, contrast_tile)
        for group in split_into_tiles(dataset_count, group_size)
        for contrast_tile in split_into_tiles(contrast_count, contrasts_per_tile)
    ]
    list(map_in_parallel(run_job, jobs) if len(jobs) > 3 else map(run_job, jobs))
    n0, n1, a, b, c = out.reshape(5, dataset_count * contrast_count, draw_count)
    tolerance = np.where(is_dominated, 1e-14 * np.clip(cancellation, 10, 1e8), 1e-6).astype(dtype)
    max_statistic = np.broadcast_to(_MAX_STATISTIC * np.sqrt(np.fmax(trace, 1)), se.shape)
    columns = tolerance.reshape(-1, 1), max_statistic.reshape(-1, 1)
    return WildTests(n0, n1, a, b, c, *columns, errors.ravel())


def _fill_directly(
    units: Units, direction: Array, scale: Array, weights: Weights, out: Array
) -> None:
    """Fill `out`, (5, D), for one data set and contrast from each draw's own residuals.

    Identical units' signs enter through their mean, and their variance about it.
    """
    influence = direction[None, None] @ units.single_q
    adjusted = (influence * units.compute_inflation(0.5))[0, 0]
    restricted = _compute_restricted_residuals(units, influence, units.residuals[:, None] * scale)[
        :, 0
    ]
    unit_indices = units.get_unit_indices()
    copies = np.ones(len(unit_indices)) if units.frequencies is None else units.frequencies
    roots, (c0, c1) = np.sqrt(copies), adjusted * restricted[:, 0]
    for indices, weight_rows in weights.generate_rows(np.arange(weights.draw_count)):
        for tile in split_into_tiles(len(indices), 2**17 // len(unit_indices)):
            signs = weight_rows[tile][:, unit_indices] / roots
            errors = restricted * signs
            s0, s1 = units.sum_within_units(adjusted * remove_projection(units.q[0], errors))
            out[:2, indices[tile]] = errors @ (influence[0, 0] * roots)
            out[2:, indices[tile]] = np.vecdot(s0, s0), 2 * np.vecdot(s0, s1), np.vecdot(s1, s1)
            if units.frequencies is not None:
                out[2:, indices[tile]] += [c0**2, 2 * c0 * c1, c1**2] @ (copies - signs**2).T


def _fill_from_sums(
    units: Units, directions: Array, scale: Array, weights: Weights, out: Array
) -> None:
    """Fill `out`, (5, B, K, D), from weighted sums of per-unit features.

    Let ã be the HC2-adjusted influence, and s = Σqu, m = Σãq and c = Σãu within each unit. Weights
    v give the coordinates z = Σvs and the variance Σ(vc − m·z)² = Σv²c² + z·Σv(Ωs − 2cm).
    """
    copies = np.float64(1) if units.frequencies is None else units.frequencies
    units = replace(units, q=units.single_q)
    influence = directions @ units.q
    adjusted = influence * units.compute_inflation(0.5)
    restricted = _compute_restricted_residuals(units, influence, units.residuals[:, None] * scale)
    total_adjusted = adjusted if units.frequencies is None else adjusted * np.sqrt(copies)
    unit_scores = units.sum_within_units(adjusted * restricted)  # c: (2, B, K, units)

    def compute_moments(unit_tile: slice, values: Array, dtype: Any) -> Array:
        selected = units.select_units(unit_tile)
        first_row = unit_tile.start if units.starts is None else units.starts[unit_tile.start]
        rows = values[..., None, first_row : first_row + selected.q.shape[-1]].astype(dtype)
        return selected.sum_within_units(rows * selected.q[:, None].astype(dtype))

    def compute_omega(unit_tile: slice) -> Array:
        m = compute_moments(unit_tile, total_adjusted, np.float64)
        return np.asarray(m @ m.mT)

    omega = np.sum(list(map_in_parallel(compute_omega, weights.unit_tiles)), axis=0)

    def compute_features(unit_tile: slice, dtype: Any) -> Array:
        m, features = compute_moments(unit_tile, adjusted, dtype), []
        for i, count in enumerate([len(scale), len(influence)]):  # u₁ depends on x alone
            s = compute_moments(unit_tile, restricted[i, :count], dtype)
            c = unit_scores[i, :count, :, None, unit_tile].astype(dtype)
            features.append(np.stack([s, omega.astype(dtype) @ s - 2 * c * m]))
        return np.concatenate(features, axis=1)

    squares = np.stack(
        [unit_scores[0] ** 2, 2 * unit_scores[0] * unit_scores[1], unit_scores[1] ** 2]
    )

    fill_draws(directions, weights, compute_features, out)
    if weights.scheme == "webb":
        out[2:] += squares @ weights.generate_matrix().T ** 2
    else:
        out[2:] += (squares * copies).sum(axis=-1, keepdims=True)


def _fill_from_buckets(
    units: Units, directions: Array, scale: Array, buckets: SignedBuckets, out: Array
) -> Array:
    """Fill `out`, (5, 1, K, D), as `_fill_from_sums` does, and return the (K,) relative errors."""
    frequencies, units = units.frequencies, replace(units, q=units.single_q)

    def sum_tile(tile: slice) -> tuple[Array, ...]:
        selected, copies = units.select_units(tile), 1 if frequencies is None else frequencies[tile]
        q, indices = selected.q[0], selected.get_unit_indices()
        influence = directions @ selected.q
        adjusted = (influence * selected.compute_inflation(0.5))[0]
        residuals = selected.residuals[:, None] * scale
        restricted = _compute_restricted_residuals(selected, influence, residuals)[:, 0]
        scores = selected.sum_within_units(adjusted * restricted)
        row_scores = scores if selected.starts is None else scores[..., indices]
        moments = (selected.sum_within_units(q * row) for row in adjusted * np.sqrt(copies))
        return (
            buckets.sum_moments(
                tile.start + indices, np.stack([restricted, row_scores * adjusted]), q
            ),
            np.stack([m @ m.T for m in moments]),
            np.vecdot(scores[[0, 0, 1]] * copies, scores[[0, 1, 1]]) * [[1], [2], [1]],
            buckets.sum_products(tile, selected.sum_within_units(influence * restricted)),
        )

    tiles = split_into_tiles(units.unit_count, 2**14 * units.unit_count // units.q.shape[-1])
    moments, omega, squares, covariance = sum_tuples(map_in_parallel(sum_tile, tiles))
    s, products = moments.mT
    features = np.stack([s, omega @ s - 2 * products])
    buckets.match_covariance(features, np.vecmat(directions[0], s), covariance)
    errors = buckets.bound_relative_error(features[0, 0], features[1, 0], directions[0])
    fill_draws(directions, buckets.weights, lambda t, dtype: features[..., t].astype(dtype), out)
    out[2:] += squares[:, None, :, None]
    return errors


def _compute_restricted_residuals(units: Units, influence: Array, residuals: Array) -> Array:
    """Return u₀ and u₁, (2, B, K, m), times (I − H)^−½ for each unit's restricted hat block H."""
    u = np.stack(np.broadcast_arrays(residuals, influence))
    for rows, size in units.group_by_cluster_size():
        a, complement = influence[..., rows], units.complement[:, None, rows]
        if size == 1:
            u[..., rows] *= compute_inverse_power(complement + a**2, 0.5)
            continue
        a, complement = (array.reshape(*array.shape[:-1], -1, size, 1) for array in (a, complement))
        values, vectors = np.linalg.eigh(complement * np.eye(size) + a * a.mT)
        blocks = u[..., rows].reshape(*u.shape[:-1], -1, 1, size)
        blocks = blocks @ vectors * compute_inverse_power(values, 0.5)[..., None, :] @ vectors.mT
        u[..., rows] = blocks.reshape(*u.shape[:-1], -1)
    return u
