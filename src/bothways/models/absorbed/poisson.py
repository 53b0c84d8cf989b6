"""Poisson regression with absorbed effects."""

from functools import cached_property

import numpy as np

from bothways.core.data import Array, select_datasets
from bothways.models.absorbed.fit import AbsorbedFit
from bothways.models.glm_fit import GlmFit
from bothways.numerics.absorbed.design import AbsorbedDesign
from bothways.numerics.absorbed.poisson import PoissonSolution, fit_poisson
from bothways.numerics.absorbed.projection import invert_roots
from bothways.numerics.absorbed.resampling import refit_poisson
from bothways.numerics.weights import Weights


class AbsorbedPoissonSolver(AbsorbedFit, GlmFit):
    """The estimates of a Poisson fit, computed in the coordinates of `basis`.

    A level with no events has an effect of −∞. Its rows count in the degrees of freedom, as they
    do with dummies, and contribute nothing else.
    """

    @cached_property
    def solutions(self) -> list[PoissonSolution]:
        factors, columns = self.projection.factors, self.basis.q / self.projection.roots
        log_exposure = np.log(self.row_weights[0]) + (0 if self.offset is None else self.offset[0])
        return [
            fit_poisson(factors, select_datasets(columns, [index])[0], events, log_exposure)
            for index, events in enumerate(self.response)
        ]

    @cached_property
    def _contrasts_in_basis(self) -> Array:
        contrasts = self.contrasts @ self.basis.to_coefficients
        return np.broadcast_to(contrasts, (len(self.data), *contrasts.shape[1:]))

    @cached_property
    def estimate(self) -> Array:
        return np.stack(list(map(_estimate_contrasts, self.solutions, self._contrasts_in_basis)))

    @cached_property
    def is_separated(self) -> Array:
        return np.asarray(~np.isfinite(self.estimate))

    @cached_property
    def has_converged(self) -> Array:
        """A row with an extreme x can appear to be separated, so that result is not trusted."""
        is_valid = np.array([each.has_converged for each in self.solutions])
        has_drift = np.array([len(each.drifts) > 0 for each in self.solutions])
        return np.asarray(
            is_valid & ~(has_drift & self.is_extreme) if has_drift.any() else is_valid
        )

    @cached_property
    def directions(self) -> Array:
        to_coefficients = np.stack([each.to_coefficients for each in self.solutions])
        return np.asarray(self._contrasts_in_basis @ to_coefficients)

    @cached_property
    def residuals(self) -> Array:
        """The Pearson residuals."""
        mean = np.stack([each.mean for each in self.solutions])
        return np.asarray((self.response - mean) * invert_roots(mean))

    @cached_property
    def informative_df(self) -> Array:
        counts = [self.count_observations(each.mean > 0) for each in self.solutions]
        ranks = [each.projection.rank + each.q.any(axis=1).sum() for each in self.solutions]
        return np.asarray(np.subtract(counts, ranks)[:, None])

    @cached_property
    def designs(self) -> list[AbsorbedDesign]:
        return [AbsorbedDesign(each.projection, each.q, self.partition) for each in self.solutions]

    def refit_datasets(self, group: slice, weights: Weights) -> Array:
        return refit_poisson(*self.get_design(group.start), self.response[group][0], weights)[None]


def _estimate_contrasts(solution: PoissonSolution, contrasts: Array) -> Array:
    """Return ±∞ for a contrast that diverges, and NaN for one that only separated rows inform."""

    def compute_signs(vector: Array) -> Array:
        products = contrasts @ vector
        tolerance = 1e-6 * np.linalg.norm(contrasts, axis=1) * np.linalg.norm(vector)
        return np.asarray(np.sign(products) * (np.abs(products) > tolerance))

    limits = np.full(len(contrasts), np.nan)
    for signs in map(compute_signs, solution.drifts[::-1]):
        limits = np.where(signs, signs * np.inf, limits)
    is_inestimable = np.any(list(map(compute_signs, solution.null_vectors)), axis=0)
    return np.where(is_inestimable, limits, contrasts @ solution.coefficients)
