"""A change of variables for a posterior whose last coordinate s sets the others' variances.

With variances that are linear in e^(2s), the posterior is a funnel, and s is skewed. In the new
coordinates (z, t) it is nearly a standard normal, which suits both samplers.
"""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from bothways.core.data import Array
from bothways.numerics.targets import Target

QUANTILE_SCORE = 2  # the normal score of the quantiles of s that fix its skewness


@dataclass(frozen=True)
class Funnel:
    """The map from (z, t) to the coefficients `center` + (z·√variances) @ `basis`, and s.

    For B data sets, `center`, `intercepts` and `slopes` are (B, 1, p), and `basis` is (B, p, p).
    The variances are `intercepts` + `slopes`·e^(2s). `quantiles`, (B, 1, 3), are the values of s
    at t = −`QUANTILE_SCORE`, 0 and `QUANTILE_SCORE`.
    """

    center: Array
    basis: Array
    intercepts: Array
    slopes: Array
    quantiles: Array

    @classmethod
    def from_covariances(cls, center: Array, roots: Array, quantiles: Array) -> Self:
        """`roots`, (2, B, p, p), give the covariances R Rᵀ at the outer `quantiles`, (B, 3)."""
        rotation, ratios, _ = np.linalg.svd(np.linalg.solve(roots[0], roots[1]))
        low, high = np.exp(2 * quantiles[:, ::2]).T[..., None]
        slopes = np.clip((ratios**2 - 1) / (high - low), 0, 1 / low)
        arrays = center, 1 - slopes * low + 1e-6, slopes, quantiles
        center, intercepts, slopes, quantiles = (array[:, None] for array in arrays)
        return cls(center, (roots[0] @ rotation).mT, intercepts, slopes, quantiles)

    def select_datasets(self, index: Array) -> Self:
        return type(self)(*(getattr(self, each.name)[index] for each in fields(self)))

    def compute_variances(self, s: Array) -> Array:
        """Return the variances of z, (B, D, p), at `s`, (B, D, 1)."""
        dispersions = np.exp(2 * s.mT.clip(-20, 20))
        return np.asarray(self.slopes.mT * dispersions + self.intercepts.mT).mT

    def transform_last(self, t: Array) -> tuple[Array, Array, Array]:
        """Return s, a hyperbola in `t`, (B, D, 1), and its first two derivatives."""
        low, median, high = np.split(self.quantiles, 3, axis=2)
        slope = (high - low) / (2 * QUANTILE_SCORE)
        bend = ((high + low) / 2 - median) / (np.hypot(1, QUANTILE_SCORE) - 1)
        bend, root = np.clip(bend, -0.7 * slope, 0.7 * slope), np.sqrt(1 + t * t)
        s, derivative = slope * t + bend * (root - 1), slope + bend * t / root
        return median + s, derivative, bend / root**3

    def transform_points(self, points: Array) -> tuple[Array, Array]:
        """Return `points`, (B, D, p + 1), in the original coordinates, and the log Jacobian."""
        s, derivative, _ = self.transform_last(points[..., -1:])
        scales = np.sqrt(self.compute_variances(s))
        coefficients = self.basis.mT @ (points[..., :-1] * scales).mT + self.center.mT
        log_jacobian = np.log(scales.mT.astype(np.float32)).sum(axis=1) + np.log(derivative[..., 0])
        return np.concatenate([coefficients, s.mT], axis=1).mT, log_jacobian


@dataclass(frozen=True)
class FunnelTarget:
    """`target` in the coordinates of `funnel`."""

    target: Target
    funnel: Funnel

    def select_datasets(self, index: Array) -> Self:
        return type(self)(self.target.select_datasets(index), self.funnel.select_datasets(index))

    def compute_log_density(self, points: Array) -> Array:
        original, log_jacobian = self.funnel.transform_points(points)
        return np.asarray(self.target.compute_log_density(original) + log_jacobian)

    def compute_gradient(self, points: Array) -> Array:
        funnel = self.funnel
        s, derivative, curvature = funnel.transform_last(points[..., -1:])
        gradient = self.target.compute_gradient(funnel.transform_points(points)[0])
        variances = funnel.compute_variances(s)
        in_z = gradient[..., :-1] @ funnel.basis.mT * np.sqrt(variances)
        elasticities = 1 - funnel.intercepts / variances  # d log √variances / ds
        in_s = gradient[..., -1:] + np.vecdot(in_z * points[..., :-1] + 1, elasticities)[..., None]
        return np.concatenate([in_z, in_s * derivative + curvature / derivative], axis=-1)
