"""Newton's method with step halving, for N objectives at once."""

from typing import NamedTuple, Protocol, Self

import numpy as np

from bothways.core.data import Array

_FAST_ITERATIONS = 6  # an ordinary fit converges within this many


class Factorization(Protocol):
    """Factors L Lᵀ of N positive semi-definite matrices. `right` has shape (p, ..., N)."""

    def solve_forward(self, right: Array) -> Array:
        """Return L⁻¹ right."""

    def solve(self, right: Array) -> Array:
        """Return (L Lᵀ)⁻¹ right."""


class Evaluation(NamedTuple):
    """The value (N,), gradient (N, p) and negative Hessian of an objective.

    `rcond`, (N,), estimates the reciprocal condition number of the negative Hessian.
    """

    value: Array
    gradient: Array
    curvature: Factorization
    rcond: Array


class Objective(Protocol):
    """N functions of p parameters."""

    def __len__(self) -> int: ...

    def select_datasets(self, index: Array) -> Self: ...

    def evaluate(self, theta: Array, exact: bool = False) -> Evaluation:
        """Evaluate at `theta`, (N, p) or (1, p). Unless `exact`, the Hessian may be approximate."""

    def measure_step(self, theta: Array, step: Array) -> tuple[Array, Array]:
        """Return the size of `step` for the convergence test, and its ratio to the trust radius."""

    @property
    def design_size(self) -> int:
        """The number of entries in one design matrix, which determines the batch size."""

    @property
    def is_stiff(self) -> bool:
        """Whether a step can gain almost nothing far from the maximum."""


class Optimum(NamedTuple):
    """N maxima. `step_size` and `rcond` are those of the last Newton step.

    `drift` is the displacement in the late iterations, which estimates a direction of recession.
    Under a constraint, `tangent` and `slope` are the derivatives of `theta` and `value` with
    respect to the constrained value.
    """

    theta: Array
    value: Array
    converged: Array
    step_size: Array
    rcond: Array
    drift: Array
    tangent: Array
    slope: Array


def maximize_objective(
    objective: Objective,
    start: Array,
    constraint: Array | None = None,
    *,
    tolerance: float = 1e-7,
    min_gain: float = 1e-11,
    max_iterations: int = 1000,
) -> Optimum:
    """Iterate until the step size is below `tolerance`, or the predicted gain below `min_gain`.

    Without a finite maximum, the iterates diverge until the gain is below `min_gain`, and the
    other coordinates converge to their limits. Stiff objectives ignore `min_gain`.

    `start` is (N, p), or (1, p) for all. With `constraint`, (N, p), constraint·θ stays constant.
    """
    count, min_gain = len(objective), 0 if objective.is_stiff else min_gain
    theta = np.array(np.broadcast_to(start, (count, start.shape[1])))
    index, checkpoint = np.arange(count), None
    step, tangent = np.zeros((2, *theta.shape))
    best_value, maximum = np.full((2, count), -np.inf)
    size, newton_size, rcond, slope = np.zeros((4, count))
    converged = np.zeros(count, bool)
    for iteration in range(max_iterations):
        point, needs_exact_step = theta.take(index, axis=0), iteration >= _FAST_ITERATIONS
        value, gradient, curvature, point_rcond = objective.evaluate(
            point if iteration else start, exact=needs_exact_step
        )
        accepted = value >= best_value - 1e-11 * (1 + np.abs(best_value))
        selection = slice(None) if accepted.all() else accepted  # a slice avoids copies
        updated = index[selection]
        if constraint is None:
            proposal = curvature.solve(gradient.T).T
        else:
            normal = constraint[index]
            direction = curvature.solve(normal.T).T
            direction /= np.vecdot(normal, direction)[:, None]
            direction[~np.isfinite(direction)] = 0
            multiplier = np.vecdot(gradient, direction)
            gradient = gradient - multiplier[:, None] * normal
            proposal = curvature.solve(gradient.T).T
            proposal -= np.vecdot(normal, proposal)[:, None] * direction
            tangent[updated], slope[updated] = direction[selection], multiplier[selection]
        gain = np.einsum("np,np->n", gradient, proposal) / 2
        proposal_size, radius_ratio = objective.measure_step(point, proposal)
        shrinkage = np.fmax(radius_ratio, 1)
        # Small steps that no longer decrease are rounding error.
        is_stagnant = needs_exact_step & (proposal_size < 1e-5) & (proposal_size >= size)
        size = np.where(accepted, proposal_size / shrinkage, size / 2)
        # Rejected points backtrack by half of the last step.
        move = -step / 2
        move[selection] = proposal[selection] / shrinkage[selection, None]
        theta[index], step = point + move, move
        step[~accepted] *= -1
        best_value[selection] = value[selection]
        maximum[index] = np.where(accepted, value + gain, best_value)
        newton_size[updated] = proposal_size[selection]
        rcond[updated] = np.broadcast_to(point_rcond, index.shape)[selection]
        if iteration == _FAST_ITERATIONS:
            checkpoint = theta.copy()
        is_flat = accepted & ((gain <= min_gain) | is_stagnant)
        active = (size > tolerance) & ~is_flat
        if not active.all():
            converged[index] = ~active & (is_flat | (newton_size[index] < 1e-2))
            remaining = np.flatnonzero(active)
            index, step = index.take(remaining), step.take(remaining, axis=0)
            size, best_value = size.take(remaining), best_value.take(remaining)
            if not len(index):
                break
            objective = objective.select_datasets(remaining)
    converged &= np.isfinite(theta.sum(axis=1) + maximum)
    drift = np.zeros(theta.shape) if checkpoint is None else theta - checkpoint
    return Optimum(theta, maximum, converged, newton_size, rcond, drift, tangent, slope)


def maximize_from_starts(
    objective: Objective,
    starts: Array,
    constraint: Array | None = None,
    *,
    tolerance: float,
    min_gain: float,
    max_iterations: int = 1000,
) -> tuple[Array, Array]:
    """Return the local maxima reached from `starts`, (N, M, p), and their values, (N, M).

    A value is −∞ where the start is NaN or the iteration fails.
    """
    points, values = starts.copy(), np.full(starts.shape[:2], -np.inf)
    valid = np.nonzero(np.isfinite(starts).all(axis=2))
    if len(valid[0]):
        optimum = maximize_objective(
            objective.select_datasets(valid[0]),
            starts[valid],
            None if constraint is None else constraint[valid[0]],
            tolerance=tolerance,
            min_gain=min_gain,
            max_iterations=max_iterations,
        )
        points[valid] = optimum.theta
        values[valid] = np.where(optimum.converged, optimum.value, -np.inf)
    return points, values


def whiten_vectors(curvature: Factorization, vectors: Array, count: int) -> Array:
    """Return `vectors`, (`count` or 1, K, p), in coordinates where `curvature` is the identity."""
    return curvature.solve_forward(np.broadcast_to(vectors, (count, *vectors.shape[1:])).T).T
