"""Profile-likelihood limits and tests for linear contrasts, also with several local maxima.

The limits are the extremes of the contrast over the likelihood region. The test statistic uses the
maximum over the half-space beyond the null value, so that it agrees with the limits.
"""

from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from bothways.core.data import Array
from bothways.core.threads import map_in_parallel, split_into_tiles
from bothways.numerics.newton import (
    Objective,
    maximize_from_starts,
    maximize_objective,
    whiten_vectors,
)

_TOLERANCE = 1e-8
_MAX_ROOT = 39  # the p-value underflows beyond this root deviance


class Modes(NamedTuple):
    """The global maxima `theta`, (B, p), and local maxima `points`, (B, M, p), with `values`.

    Each profile is restarted from `restart_counts`, (B,), points. `rays`, (B, p), point toward
    other branches of the profile.
    """

    theta: Array
    points: Array
    values: Array
    rays: Array
    restart_counts: Array

    @classmethod
    def from_unique_maximum(cls, theta: Array) -> Modes:
        count = len(theta)
        values = np.full((count, 1), -np.inf)
        return cls(theta, theta[:, None], values, theta, np.zeros(count, int))


@runtime_checkable
class MultimodalObjective(Objective, Protocol):
    def generate_starts(self, theta: Array, count: int, constraint: Array | None = None) -> Array:
        """Return at least `count` starts, (N, M, p), around `theta` with equal constraint·θ."""

    def screen_starts(self, starts: Array, constraint: Array) -> Array:
        """Return points, or NaN, that lead to the same maxima as `starts` with less work."""


class _Profiles:
    """N profiles. A distance is normal·(θ − θ̂), in standard errors."""

    def __init__(
        self, objective: Objective, modes: Modes, maximum: Array, normal: Array, tangent: Array
    ) -> None:
        self.objective, self.modes, self.maximum = objective, modes, maximum
        self.normal, self.tangent = normal, tangent
        self.mode_distances = np.matvec(modes.points - modes.theta[:, None], normal)
        self.mode_roots = self._compute_root(maximum[:, None], modes.values)

    @staticmethod
    def _compute_root(maximum: Array, value: Array) -> Array:
        return np.asarray(np.sqrt(2 * np.maximum(maximum - value, 0)))

    def _follow_profiles(
        self, index: Array, theta: Array, tangent: Array, move: Array
    ) -> tuple[Array, Array, Array, Array, Array]:
        """Follow the profiles from `theta` by `move`, or to the trust radius if that is nearer.

        Returns the move taken, and the new point, tangent, root deviance and its derivative.
        """
        objective = self.objective.select_datasets(index)
        move = move / np.fmax(objective.measure_step(theta, move[:, None] * tangent)[1], 1)
        start = theta + move[:, None] * tangent
        optimum = maximize_objective(
            objective, start, self.normal[index], tolerance=_TOLERANCE, min_gain=_TOLERANCE
        )
        tangent = np.where(optimum.tangent.any(axis=1, keepdims=True), optimum.tangent, tangent)
        root = self._compute_root(self.maximum[index], optimum.value)
        root[~optimum.converged] = np.nan
        return move, optimum.theta, tangent, root, -optimum.slope / root

    def _restart_search(self, index: Array, theta: Array) -> tuple[Array, Array]:
        """Return the best point and root deviance from other starts at the distance of `theta`."""
        objective, normal = self.objective.select_datasets(index), self.normal[index]
        counts, level = self.modes.restart_counts[index], np.vecdot(normal, theta)
        mode, ray = self.modes.theta[index], self.modes.rays[index]
        scaled = [
            point * np.clip(np.nan_to_num(level / np.vecdot(normal, point)), 0, 20)[:, None]
            for point in (mode, ray)
        ]
        starts = np.stack([*scaled, 0 * mode, mode / 2, 2 * mode], axis=1)
        starts += (level[:, None] - np.matvec(starts, normal))[..., None] * self.tangent[
            index, None
        ]
        assert isinstance(objective, MultimodalObjective)
        if len(selected := np.flatnonzero(counts > starts.shape[1])):
            subset, count = objective.select_datasets(selected), counts.max() - starts.shape[1]
            generated = subset.generate_starts(theta[selected], count, normal[selected])
            extra = np.full((len(index), *generated.shape[1:]), np.nan)
            extra[selected] = generated
            starts = np.hstack([starts, extra])
        starts = objective.screen_starts(starts, normal)
        points, values = maximize_from_starts(
            objective, starts, normal, tolerance=_TOLERANCE, min_gain=_TOLERANCE, max_iterations=150
        )
        best = np.arange(len(index)), values.argmax(axis=1)
        return points[best], self._compute_root(self.maximum[index], values[best])

    def _trace_limit(
        self, index: Array, theta: Array, move: Array, z: float
    ) -> tuple[Array, Array]:
        """Solve root deviance = `z` by bracketed Newton steps outward from the interior `theta`."""
        limits, points = np.full(len(index), np.nan), theta.copy()
        position, tangent = np.arange(len(index)), self.tangent[index]
        distance = np.vecdot(self.normal[index], theta - self.modes.theta[index])
        low, high = distance, np.full(len(index), np.inf)
        can_switch_branch = (self.modes.restart_counts[index] > 0) & (not self.objective.is_stiff)
        for _ in range(200):
            move, theta, tangent, root, slope = self._follow_profiles(
                index[position], theta, tangent, move
            )
            distance = distance + move
            low, high = np.where(root < z, distance, low), np.where(root < z, high, distance)
            # An upper bound from a lower branch is invalid, and shows as a collapsed bracket.
            high[can_switch_branch[position] & (root < z - 1e-2) & (high - low < 1e-4)] = np.inf
            target = distance + (z - root) / slope
            is_bracketed = (target > low) & (target < np.minimum(high, 2 * distance))
            is_done = np.abs(root - z) < 1e-4
            limits[position[is_done]] = np.where(is_bracketed, target, distance)[is_done]
            points[position] = theta
            target = np.where(is_bracketed, target, np.minimum((low + high) / 2, 2 * distance))
            active = ~is_done & np.isfinite(theta).all(axis=1)
            position, theta, tangent, distance, low, high, move = (
                a[active]
                for a in (position, theta, tangent, distance, low, high, target - distance)
            )
            if not len(position):
                break
        return limits, points

    def find_limits(self, z: float, null_points: Array, null_roots: Array) -> Array:
        """Return the largest distance with root deviance `z`, given the result of `test_nulls`."""
        index = np.arange(len(self.maximum))
        points = np.hstack([self.modes.theta[:, None], self.modes.points, null_points[:, None]])
        roots = np.column_stack([np.zeros(len(index)), self.mode_roots, null_roots])
        distances = np.matvec(points - self.modes.theta[:, None], self.normal)
        # Differences below 1e-3 are copies of the global maximum.
        is_interior = (roots < z) & (distances > 1e-3) & (self.modes.restart_counts[:, None] > 0)
        farthest = np.where(is_interior, distances, 0).argmax(axis=1)
        move = z - roots[index, farthest]
        limits, theta = self._trace_limit(index, points[index, farthest], move, z)
        index = np.flatnonzero((self.modes.restart_counts > 0) & np.isfinite(limits))
        while len(index):
            points, roots = self._restart_search(index, theta[index])
            index, points = index[roots < z - 2e-4], points[roots < z - 2e-4]
            if len(index):
                previous = limits[index]
                found, theta[index] = self._trace_limit(index, points, np.zeros(len(index)), z)
                limits[index] = np.maximum(found, previous)
                index = index[found > previous]
        return limits

    def test_nulls(self, distance: Array) -> tuple[Array, Array]:
        """Return the best point at `distance` or beyond, and its root (NaN if `distance` < 0)."""
        theta, tangent, remaining = self.modes.theta.copy(), self.tangent.copy(), distance.copy()
        roots = np.where(distance >= 0, 0, np.nan)
        index = np.flatnonzero(distance > 0)
        for _ in range(500):
            if not len(index):
                break
            move, theta[index], tangent[index], roots[index], _ = self._follow_profiles(
                index, theta[index], tangent[index], remaining[index]
            )
            remaining[index] -= move
            index = index[(remaining[index] > 0) & (roots[index] < _MAX_ROOT)]
        roots[index] = np.nan
        index = np.flatnonzero((self.modes.restart_counts > 0) & (distance > 0) & (remaining == 0))
        while len(index):
            points, found = self._restart_search(index, theta[index])
            is_better = found < np.nan_to_num(roots[index], nan=np.inf) - 1e-4
            index = index[is_better]
            theta[index], roots[index] = points[is_better], found[is_better]
        beyond = np.where(self.mode_distances >= distance[:, None], self.mode_roots, np.inf)
        return theta, np.minimum(roots, beyond.min(axis=1))


def profile_contrasts(
    objective: Objective, modes: Modes, contrasts: Array, gap: Array, mask: Array, z: float
) -> tuple[Array, Array, Array]:
    """Profile the `contrasts`, (B or 1, K, p), in `mask`, whose null values are `gap` below them.

    Returns the distances to the lower and upper limits at root deviance `z`, and the signed root
    deviance of the null value. Each is (B, K).
    """
    contrasts = np.broadcast_to(contrasts, (*mask.shape, modes.theta.shape[1]))
    normals = np.concatenate([-contrasts, contrasts], axis=1)
    null_distances = np.concatenate([gap, -gap], axis=1)
    maximum, _, curvature, _ = objective.evaluate(modes.theta)
    tangents = curvature.solve(normals.T).T
    errors = np.linalg.norm(whiten_vectors(curvature, normals, len(mask)), axis=-1)
    datasets, columns = np.nonzero(np.tile(mask, 2))
    limits, roots = np.full((2, *errors.shape), np.nan)

    def profile_tile(tile: slice) -> None:
        index = datasets[tile], columns[tile]
        error = errors[index]
        profiles = _Profiles(
            objective.select_datasets(index[0]),
            Modes(*(array[index[0]] for array in modes)),
            maximum[index[0]],
            normals[index] / error[:, None],
            tangents[index] / error[:, None],
        )
        null_points, roots[index] = profiles.test_nulls(null_distances[index] / error)
        limits[index] = error * profiles.find_limits(z, null_points, roots[index])

    list(
        map_in_parallel(
            profile_tile, split_into_tiles(len(datasets), 2**18 // objective.design_size)
        )
    )
    # A limit beyond the null value is a point of that half-space with root deviance z.
    roots = np.where(limits > null_distances, np.minimum(roots, z), roots)
    lower, upper = np.hsplit(limits, 2)
    root_below, root_above = np.hsplit(roots, 2)
    return lower, upper, np.where(gap > 0, root_below, -root_above)
