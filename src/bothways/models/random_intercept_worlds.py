"""The stress test of a random intercept."""

from functools import cached_property

import numpy as np

from bothways.core.data import Array
from bothways.models.random_intercept_fit import RandomInterceptFit
from bothways.models.worlds import AUTOCORRELATION, Worlds, correlate_serially
from bothways.numerics.least_squares import build_orthonormal_basis
from bothways.numerics.random_intercept import Grouping


class RandomInterceptWorlds(Worlds):
    """Every world has the fitted coefficients, and about the fitted variances."""

    reference_method = "reml"
    descriptions = frozendict(
        fitted="the fitted model, with normal group effects and errors",
        random_slopes="half of the residual variance comes from slopes that differ between groups",
        serial=f"errors with autocorrelation {AUTOCORRELATION} in each group's row order",
        unequal_variances="group effects and errors with variances proportional to leverage",
        heavy_tails="t(4) group effects and errors",
        clustered="half of the group variance shared within each cluster",
    )
    max_block_size = 256

    @cached_property
    def _fit(self) -> RandomInterceptFit:
        return RandomInterceptFit(self.data, np.eye(len(self.coefficients)))

    @cached_property
    def _slope_columns(self) -> Array:
        """The standardized columns that vary within groups, (columns, n)."""
        x, grouping = self.data.x[0].T, Grouping(self._fit.grouping.codes, None)
        deviations = grouping.subtract_projections(x, grouping.project_rows(x))
        x = x[np.abs(deviations).max(axis=1) > 1e-12 * np.abs(x).max(axis=1)]
        return np.asarray((x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True))

    @property
    def names(self) -> list[str]:
        is_excluded = {
            "random_slopes": not len(self._slope_columns),
            "clustered": not self.data.has_unmodelled_clusters,
        }
        return [name for name in self.descriptions if not is_excluded.get(name)]

    def sample_response(self, rng: np.random.Generator, eta: Array) -> Array:
        reml, codes = self._fit.reml, self._fit.grouping.codes
        group_count = codes.max() + 1

        def sample_values(count: int) -> Array:
            if self.world == "heavy_tails":
                return np.asarray(rng.standard_t(4, (self.block, count)) / np.sqrt(2))
            return rng.standard_normal((self.block, count))

        effects, errors = sample_values(group_count)[:, codes], sample_values(len(codes))
        if self.world == "serial":
            errors = correlate_serially(errors, codes, np.argsort(codes, kind="stable"))
        if self.world == "unequal_variances":
            leverage = build_orthonormal_basis(self.data.x).leverage[0]
            group_leverage = np.bincount(codes, leverage) / np.bincount(codes)
            errors *= np.sqrt(leverage / leverage.mean())
            effects *= np.sqrt(group_leverage / group_leverage.mean())[codes]
        if self.world == "clustered":
            effects = (effects + self.sample_cluster_effects(rng)) / np.sqrt(2)
        weights = np.ones(1) if self.data.weights is None else self.data.weights
        errors /= np.sqrt(weights)
        if self.world == "random_slopes":
            slopes = sum(sample_values(group_count)[:, codes] * x for x in self._slope_columns)
            slope_sd = np.sqrt(np.mean(1 / weights) / len(self._slope_columns))
            errors = (errors + slope_sd * slopes) / np.sqrt(2)
        return np.asarray(eta + reml.sigma * (np.sqrt(reml.ratio) * effects + errors))
