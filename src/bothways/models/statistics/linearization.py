"""Rank statistics of many units, as functions of weighted sums, which buckets can resample.

Near a quantile, a resample's distribution function is the observed one shifted on the arcsine
scale. So one sum, the weight below that quantile, gives the resampled quantile's index. A trimmed
mean is a winsorized mean plus a correction from those shifts, and Spearman's correlation is linear
in its influence values. `LinearizedStratum.is_accurate` checks that no unit dominates those sums.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from bothways.core.data import Array
from bothways.core.streams import Stream
from bothways.models.observations import Observations, Stratum
from bothways.models.statistic_definition import MOMENT_AGGREGATES, Aggregate, ExpressionStatistic
from bothways.models.statistics.moments import Standardization, list_monomials
from bothways.numerics.buckets import MAX_MATCHED_FEATURES, BucketedWeights, sum_variance_shares
from bothways.numerics.weights import Scheme, Weights

MIN_LINEARIZED_UNITS = 10_000
_MAX_VARIANCE_SHARE = 0.005  # of one unit, in a sum on which an approximation depends


def _shift_position(position: float, count: int, observed: float, resampled: Array) -> Array:
    """Return the index that moves to `position` if the `observed` fraction below it changes."""
    own, before, after = (
        np.arcsin(np.sqrt(np.clip(each, 0, 1))) for each in (position / count, observed, resampled)
    )
    return np.asarray(count * np.sin(np.clip(own + before - after, 0, np.pi / 2)) ** 2)


def _compute_upper_sums(codes: Array, values: Array) -> Array:
    """Return, for each row, the mean of `values` times 1 for higher `codes` and ½ for equal."""
    sums = np.bincount(codes, values)
    return np.asarray((sums.sum() - sums.cumsum() + sums / 2)[codes] / len(codes))


class _LinearizedGroup:
    """`features` are a group's per-row values, of which the first is 1.

    `approximated` indexes those that enter an approximation.
    """

    def __init__(self, values: Array, aggregates: tuple[Aggregate, ...]) -> None:
        self._values, self._monomials = values, list_monomials(aggregates)
        self._standardization = Standardization.from_values(values[:, None])
        moments = np.empty((len(self._monomials), 1, values.shape[1]))
        self._standardization.fill_features(values[:, None], self._monomials, moments)
        self.features, self.approximated = list(moments[:, 0]), list[int]()
        self._functions = list(map(self._add_aggregate, aggregates))

    def compute_aggregates(self, sums: Array) -> list[Array]:
        """Return each aggregate, (1, D), from the features' weighted `sums`, (F, 1, D)."""
        return [function(sums) for function in self._functions]

    def _add_feature(self, values: Array, is_approximated: bool = True) -> int:
        self.approximated += [len(self.features)] * is_approximated
        self.features.append(np.asarray(values, float))
        return len(self.features) - 1

    def _add_aggregate(self, aggregate: Aggregate) -> Callable[[Array], Array]:
        if aggregate.name in MOMENT_AGGREGATES:
            return partial(self._compute_moment, aggregate)
        columns = self._values[list(aggregate.columns)]
        if aggregate.name == "spearman":
            return self._add_spearman(columns)
        order = np.argsort(columns[0], kind="stable")
        add = self._add_quantile if aggregate.name == "quantile" else self._add_trimmed_mean
        return add(columns[0], order, aggregate.parameter)

    def _compute_moment(self, aggregate: Aggregate, sums: Array) -> Array:
        by_monomial = dict(zip(self._monomials, sums))
        return self._standardization.compute_aggregate(aggregate, by_monomial)[0]

    def _add_position(self, order: Array, position: float) -> Callable[[Array], Array]:
        """Return the function that gives the observed index at `position` of a resample."""
        is_below, count = np.zeros(len(order)), round(position)
        is_below[order[:count]] = 1
        index, n = self._add_feature(is_below), len(order)
        return lambda sums: _shift_position(position, n, count / n, sums[index] / sums[0])

    def _add_quantile(self, values: Array, order: Array, level: float) -> Callable[[Array], Array]:
        values, (fraction, rank) = values[order], np.modf((len(values) - 1) * level)
        shift = self._add_position(order, rank + 0.5)

        def compute_quantile(sums: Array) -> Array:
            indices = np.minimum(shift(sums), len(values) - 2).astype(np.intp)
            return np.asarray(values[indices] + fraction * np.diff(values)[indices])

        return compute_quantile

    def _add_trimmed_mean(
        self, values: Array, order: Array, fraction: float
    ) -> Callable[[Array], Array]:
        n, center = len(values), values[order[len(values) // 2]]
        cut, sorted_values = int(fraction * n * (1 + 1e-12)), values[order] - center
        ends = [(-1, cut, sorted_values[cut]), (1, n - cut, sorted_values[n - cut - 1])]
        index = self._add_feature(np.clip(values - center, ends[0][2], ends[1][2]), False)
        shifts = [self._add_position(order, position) for _, position, _ in ends if cut]
        # The integral of the sorted values, accumulated outward so that outliers do not cancel.
        integral = np.concatenate(
            [-sorted_values[: n // 2][::-1].cumsum()[::-1], [0], sorted_values[n // 2 :].cumsum()]
        )

        def compute_trimmed_mean(sums: Array) -> Array:
            total = n * sums[index] / sums[0]
            for (sign, position, end), shift in zip(ends, shifts):
                shifted = shift(sums)
                area = np.interp(shifted, np.arange(n + 1), integral) - integral[position]
                total += sign * (area - (shifted - position) * end) - cut * end
            return np.asarray(center + total / (n - 2 * cut))

        return compute_trimmed_mean

    def _add_spearman(self, columns: Array) -> Callable[[Array], Array]:
        x_codes, y_codes = (np.unique_inverse(column)[1] for column in columns)
        u, v = (0.5 - _compute_upper_sums(c, np.ones(len(c))) for c in (x_codes, y_codes))
        uu, vv = np.mean(u * u), np.mean(v * v)
        rho = np.mean(u * v) / np.sqrt(uu * vv)
        influence = u * v + _compute_upper_sums(x_codes, v) + _compute_upper_sums(y_codes, u)
        influence /= np.sqrt(uu * vv)
        influence -= rho * (u * u / 2 + _compute_upper_sums(x_codes, u)) / uu
        influence -= rho * (v * v / 2 + _compute_upper_sums(y_codes, v)) / vv
        index = self._add_feature(influence - influence.mean())
        return lambda sums: np.clip(rho + sums[index] / sums[0], -1, 1)


class LinearizedStratum:
    """The statistic of each group in `stratum` of a batch of one, from sums over its units."""

    def __init__(
        self, data: Observations, statistic: ExpressionStatistic, stratum: Stratum
    ) -> None:
        self._statistic, self._groups = statistic, {}
        features, self.is_accurate = [np.ones(stratum.unit_count)], True
        for index, codes in stratum.unit_codes.items():
            group = _LinearizedGroup(
                data.values[0][:, data.group_rows[index]], statistic.aggregates
            )
            sums = group.features
            if codes is not None:
                sums = [np.bincount(codes, row, stratum.unit_count) for row in sums]
            for row in group.approximated:
                squares = np.square(sums[row] - sums[0] * group.features[row].mean())
                self.is_accurate &= bool(squares.max() < _MAX_VARIANCE_SHARE * squares.sum())
            self._groups[index] = group, slice(len(features), len(features) + len(sums))
            features += sums
        self.features = np.array(features)[:, None]
        self.is_accurate &= len(features) <= MAX_MATCHED_FEATURES

    def compute_values(self, sums: Array) -> dict[int, Array]:
        """Return each group's statistic, (1, D), from weighted `sums` of `features`, (F, 1, D)."""
        return {
            index: self._statistic.combine_aggregates(group.compute_aggregates(sums[rows]))
            for index, (group, rows) in self._groups.items()
        }

    def sample_groups(self, scheme: Scheme, draw_count: int, stream: Stream) -> dict[int, Array]:
        feature_count, _, unit_count = self.features.shape
        driver = BucketedWeights(
            Weights(scheme, unit_count, draw_count, stream, feature_count),
            sum_variance_shares(self.features[:, 0]),
        )
        tiles = driver.map_sums(lambda tile, _: self.features[..., tile], lambda f: f(np.float64))
        sums = np.concatenate(list(tiles), axis=-1)
        return self.compute_values(sums * (unit_count / sums[0]))

    def delete_units(self) -> dict[int, Array]:
        return self.compute_values(self.features.sum(axis=-1, keepdims=True) - self.features)
