"""A smooth function of means, which needs only weighted sums of each unit's features."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import combinations_with_replacement
from typing import Any, cast

import numpy as np

from bothways.core.data import Array
from bothways.core.streams import Stream
from bothways.core.threads import split_into_tiles
from bothways.models.observations import Observations, Stratum
from bothways.models.statistic_definition import ExpressionStatistic
from bothways.models.statistics.fit import Resamples, StatisticFit
from bothways.models.statistics.moments import (
    CANCELLATION_TOLERANCE,
    Gradient,
    Monomial,
    Standardization,
    list_monomials,
    scale_gradient,
)
from bothways.numerics.buckets import BucketedWeights, is_bucketed, sum_variance_shares
from bothways.numerics.weights import Scheme, Weights

type Covariances = dict[tuple[int, int], Array]  # by pair of groups (g, h) with g <= h


@dataclass(frozen=True)
class _StratumMoments:
    """`features` is (F, B, units), and its first row is 1.

    By group, `indices` gives the row of each monomial. `steps` caches the step sizes of the
    arithmetic's numerical derivatives.
    """

    statistic: ExpressionStatistic
    features: Array
    indices: dict[int, dict[Monomial, int]]
    standardizations: dict[int, Standardization]
    steps: dict[int, list[Array]] = field(default_factory=dict)

    @property
    def unit_count(self) -> int:
        return int(self.features.shape[-1])

    @cached_property
    def pairs(self) -> Array:
        """The indices of the features in each product, (2, P), without the constant."""
        return np.array(np.triu_indices(len(self.features) - 1)) + 1

    @cached_property
    def totals(self) -> Array:
        """The sums of the features and then of their products, (F + P, B, 1)."""
        by_dataset = self.features.swapaxes(0, 1)
        gram = by_dataset @ by_dataset.mT
        return np.vstack([self.features.sum(axis=-1), gram[:, *self.pairs].T])[..., None]

    def _compute_aggregates(self, group: int, sums: Array) -> tuple[Any, Any]:
        by_monomial = {monomial: sums[i] for monomial, i in self.indices[group].items()}
        compute = partial(self.standardizations[group].compute_aggregate, sums=by_monomial)
        values, gradients = zip(*map(compute, self.statistic.aggregates))
        return values, gradients

    def compute_values(self, sums: Array) -> dict[int, Array]:
        """Return each group's statistic, (B, D), from the features' `sums`, (F or more, B, D)."""
        return {
            group: self.statistic.combine_aggregates(self._compute_aggregates(group, sums)[0])
            for group in self.indices
        }

    def _collect_gradient(self, group: int, gradient: Gradient, shape: tuple[int, ...]) -> Array:
        """Return `gradient` as an array over the features without the constant, (F − 1, B, D)."""
        collected = np.zeros((len(self.features), *shape))
        for monomial, value in gradient:
            collected[self.indices[group][monomial]] += value
        return collected[1:]

    def _get_steps(self, group: int) -> list[Array]:
        """Return a step for each aggregate: small against its SE, large against its rounding."""
        if group not in self.steps:
            self.steps[group] = []
            for value, gradient in zip(*self._compute_aggregates(group, self.totals)):
                slopes = self._collect_gradient(group, gradient, value.shape)
                se = np.sqrt(self._compute_covariance(slopes, slopes, self.totals))
                step = np.maximum(1e-4 * se, 1e-9 * np.abs(value))
                self.steps[group].append(np.where(step > 0, step, 1e-9))
        return self.steps[group]

    def _compute_gradient(self, group: int, sums: Array) -> Array:
        values, gradients = self._compute_aggregates(group, sums)
        if (arithmetic := self.statistic.arithmetic) is None:
            return self._collect_gradient(group, gradients[0], sums.shape[1:])
        gradient: Gradient = []
        for index, step in enumerate(self._get_steps(group)):
            points = values[index] - step, values[index] + step
            low, high = (arithmetic([*values[:index], x, *values[index + 1 :]]) for x in points)
            gradient += scale_gradient(gradients[index], (high - low) / (points[1] - points[0]))
        return self._collect_gradient(group, gradient, sums.shape[1:])

    def _compute_covariance(self, first: Array, second: Array, sums: Array) -> Array:
        """Return the covariance of two linear forms in the features' sums, (B, D)."""
        n, feature_count = self.unit_count, len(self.features)
        is_used = [each.any(axis=(1, 2)) for each in (first, second)]
        total, magnitude = np.zeros((2, *sums.shape[1:]))
        for i, j, products in zip(*(self.pairs - 1), sums[feature_count:]):
            for a, b in {(i, j), (j, i)}:
                if is_used[0][a] and is_used[1][b]:
                    addend = first[a] * second[b] * products
                    total += addend
                    magnitude += np.abs(addend)
        means = [(each * sums[1:feature_count]).sum(axis=0) for each in (first, second)]
        total -= means[0] * means[1] / n
        total[np.abs(total) < CANCELLATION_TOLERANCE * magnitude] = 0
        return np.asarray(total * np.divide(n, n - 1))

    def compute_covariances(self, sums: Array) -> Covariances:
        """Return the covariances of the groups' influence values, from `sums`, (F + P, B, D)."""
        gradients = {group: self._compute_gradient(group, sums) for group in self.indices}
        return {
            (g, h): self._compute_covariance(gradients[g], gradients[h], sums)
            for g, h in combinations_with_replacement(gradients, 2)
        }

    def _compute_features(self, dataset: slice, has_products: bool, tile: slice, _: Any) -> Array:
        features = self.features[:, dataset, tile]
        if not has_products:
            return features
        products = features[self.pairs[0]] * features[self.pairs[1]]
        return np.vstack([features, products])

    def sample_sums(
        self, scheme: Scheme, draw_count: int, stream: Stream, has_products: bool
    ) -> tuple[Array, float]:
        """Return resampled `totals`, (F or F + P, B, D), and the relative error due to buckets."""
        # The layout counts the products either way, so that the draws do not depend on them.
        weights = Weights(scheme, self.unit_count, draw_count, stream, len(self.totals))

        def map_sums(driver: Weights | BucketedWeights, dataset: slice) -> Array:
            compute_features = partial(self._compute_features, dataset, has_products)
            tiles = driver.map_sums(compute_features, _compute_in_float64)
            return np.concatenate(list(tiles), axis=-1)

        if is_bucketed(weights):
            drivers = [
                BucketedWeights(weights, sum_variance_shares(x))
                for x in self.features.swapaxes(0, 1)
            ]
            sums = np.hstack([map_sums(each, slice(i, i + 1)) for i, each in enumerate(drivers)])
            relative_error = drivers[0].relative_error
        else:
            sums, relative_error = map_sums(weights, slice(None)), 0.0
        return sums if scheme == "multinomial" else sums * (
            self.unit_count / sums[0]
        ), relative_error

    def delete_units(self) -> dict[int, Array]:
        totals = self.totals[: len(self.features)]
        tiles = split_into_tiles(self.unit_count, 2**15)
        values = [self.compute_values(totals - self.features[..., tile]) for tile in tiles]
        return {group: np.hstack([each[group] for each in values]) for group in self.indices}


def _compute_in_float64(compute_sums: Callable[[Any], Array]) -> Array:
    return compute_sums(np.float64)


def _build_stratum_moments(data: Observations, stratum: Stratum) -> _StratumMoments:
    statistic = cast(ExpressionStatistic, data.statistic)
    monomials = list_monomials(statistic.aggregates)
    start = int(data.cluster is not None)  # without clusters, the constant is also the row count
    features = np.empty(
        (start + len(monomials) * len(stratum.unit_codes), len(data), stratum.unit_count)
    )
    features[0], indices, standardizations = 1, {}, {}
    for group, codes in stratum.unit_codes.items():
        values = data.values.swapaxes(0, 1)
        values = values if data.group is None else values.take(data.group_rows[group], axis=-1)
        standardizations[group] = Standardization.from_values(values)
        block = features[start : start + len(monomials)]
        rows = block if codes is None else np.empty((len(monomials), *values.shape[1:]))
        standardizations[group].fill_features(values, monomials, rows)
        if codes is not None:
            for index in np.ndindex(block.shape[:2]):
                block[index] = np.bincount(codes, rows[index], stratum.unit_count)
        indices[group] = {monomial: start + i for i, monomial in enumerate(monomials)}
        start += len(monomials)
    return _StratumMoments(statistic, features, indices, standardizations)


class MomentFit(StatisticFit):
    """A fit whose standard errors come from the influence function, in every resample too."""

    @cached_property
    def _strata(self) -> list[_StratumMoments]:
        return [_build_stratum_moments(self.data, stratum) for stratum in self.data.strata]

    @cached_property
    def group_estimates(self) -> Array:
        by_stratum = (each.compute_values(each.totals).values() for each in self._strata)
        return np.array([value for values in by_stratum for value in values])

    @cached_property
    def _covariances_by_stratum(self) -> list[Covariances]:
        return [each.compute_covariances(each.totals) for each in self._strata]

    @cached_property
    def covariances(self) -> Covariances:
        return {pair: x for each in self._covariances_by_stratum for pair, x in each.items()}

    def compute_variances(self, values: Array, covariances: Covariances) -> Array:
        """Return the contrasts' variances, (B, K, D), at the groups' `values`, (G, B, D)."""
        variances = np.zeros((len(self.data), len(self.contrasts), values.shape[-1]))
        for index, weights in enumerate(self.contrasts):
            jacobian, magnitude = self.data.compute_jacobian(weights, values), 0.0
            for g, h in combinations_with_replacement(jacobian, 2):
                if (g, h) in covariances:
                    addend = (1 + (g != h)) * jacobian[g] * jacobian[h] * covariances[g, h]
                    variances[:, index] += addend
                    magnitude += np.abs(addend)
            variances[:, index] *= variances[:, index] >= CANCELLATION_TOLERANCE * magnitude
        return variances

    @cached_property
    def std_error(self) -> Array:
        return np.sqrt(self.compute_variances(self.group_estimates, self.covariances)[..., 0])

    @cached_property
    def df(self) -> Array:
        """Welch's degrees of freedom, (B, K). Where clusters span groups, the fewest less 1."""
        smallest = np.broadcast_to(np.maximum(self.unit_counts - 1.0, 1), self.estimate.shape)
        if len(self._strata) == 1:
            return smallest
        reciprocal = sum(
            (self.compute_variances(self.group_estimates, each)[..., 0] / self.std_error**2) ** 2
            / max(count - 1, 1)
            for each, count in zip(self._covariances_by_stratum, self.data.unit_counts)
        )
        return np.where(reciprocal > 0, 1 / reciprocal, smallest)

    def compute_covariance_root(self, contrasts: Array, draw_count: int, stream: Stream) -> Array:
        group_count = self.data.group_count
        covariance = np.zeros((len(self.data), group_count, group_count))
        for (g, h), values in self.covariances.items():
            covariance[:, g, h] = covariance[:, h, g] = np.nan_to_num(values[:, 0], posinf=0)
        sds = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))[..., None]
        variances, axes = np.linalg.eigh(np.nan_to_num(covariance / sds / sds.mT))
        jacobian = np.zeros((len(self.data), len(contrasts), group_count))
        for index, weights in enumerate(contrasts):
            for g, slope in self.data.compute_jacobian(
                weights, self.group_estimates[..., 0]
            ).items():
                jacobian[:, index, g] = slope
        return np.asarray(jacobian @ (sds * axes * np.sqrt(np.maximum(variances, 0))[:, None]))

    def detect_constant_groups(self) -> Array:
        return np.array([self.covariances[g, g][:, 0] == 0 for g in range(self.data.group_count)])

    def _sample_groups(
        self, scheme: Scheme, draw_count: int, stream: Stream, is_studentized: bool = False
    ) -> Resamples:
        is_studentized |= scheme == "multinomial" and self.data.stream is not None
        covariances: Covariances = {}
        values, relative_error = list[Array](), 0.0
        for index, each in enumerate(self._strata):
            sums, error = each.sample_sums(
                scheme, draw_count, stream.derive_child(index), is_studentized
            )
            values += each.compute_values(sums).values()
            covariances |= each.compute_covariances(sums) if is_studentized else {}
            relative_error = max(relative_error, error)
        return Resamples(scheme, np.array(values), covariances, relative_error)

    def resample_with_covariances(self, draw_count: int, stream: Stream) -> Resamples:
        if self.data.stream is None:
            return self._sample_groups("multinomial", draw_count, stream, is_studentized=True)
        return self.resample_groups("multinomial", draw_count, stream)

    def _delete_units(self, stratum_index: int) -> dict[int, Array]:
        return self._strata[stratum_index].delete_units()
