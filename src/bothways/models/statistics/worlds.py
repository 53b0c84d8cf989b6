"""Scenarios (worlds) for a statistic's stress test.

Each world is a finite population, so its true values are exact. A data set is a sample of its
units, with as many in each stratum as were observed.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bothways.core.data import Array
from bothways.core.row_subsets import select_rows
from bothways.core.streams import Stream
from bothways.models.observations import Observations
from bothways.models.statistic_definition import ExpressionStatistic
from bothways.models.statistics.function_fit import FunctionFit
from bothways.models.statistics.group_rows import GroupRows
from bothways.models.worlds import compute_block_size

DESCRIPTIONS = {
    "observed": "the observed rows are the population",
    "normal": "normal values, with each group's observed means and covariances",
    "skewed": "the same, from exponential values",
    "heavy_tailed": "the same, from a multivariate t with 5 degrees of freedom",
}
_MIN_POPULATION_ROWS = 2**16
_MIN_FUNCTION_POPULATION_ROWS = 2**11  # a user's function may take quadratic memory
_POPULATION_WEIGHT = 2.0**20  # so large that n − 1 and interpolation do not affect a true value


def _sample_shape(world: str, rng: np.random.Generator, shape: tuple[int, int]) -> Array:
    """Return (columns, rows) values with a variance of 1."""
    if world == "skewed":
        return rng.standard_exponential(shape)
    values = rng.standard_normal(shape)
    return values if world == "normal" else values * np.sqrt(3 / rng.chisquare(5, shape[1]))


def _raise_correlation(values: Array, power: float) -> tuple[Array, Array]:
    """Return a power of the correlation matrix of `values`, (C, n), and their z-scores."""
    sds = values.std(axis=1, keepdims=True)
    scores = (values - values.mean(axis=1, keepdims=True)) / np.where(sds > 0, sds, 1)
    variances, axes = np.linalg.eigh(scores @ scores.T / values.shape[1])
    is_spanned = variances > 1e-12
    return axes[:, is_spanned] * variances[is_spanned] ** power @ axes[:, is_spanned].T, scores


def _estimate_icc(data: Observations, values: Array) -> float:
    """Return the mean correlation of two rows of a cluster, over the columns of `values`."""
    assert data.cluster is not None
    scores, sizes = np.empty_like(values), np.bincount(data.cluster)
    for rows in data.group_rows:
        scores[:, rows] = _raise_correlation(values[:, rows], 1)[1]
    products = [np.sum(np.bincount(data.cluster, row) ** 2) - row @ row for row in scores]
    return float(np.clip(np.mean(products) / max(sizes @ (sizes - 1), 1), 0, 1))


def _match_population(
    data: Observations, population: Observations, values: Array, world: str
) -> Array:
    """Return values for the rows of `population`, with the moments of `values`, (C, n)."""
    rng = Stream(0).derive_child(world).create_generator()
    matched = _sample_shape(world, rng, (len(values), population.row_count))
    if (cluster := population.cluster) is not None:
        icc = _estimate_icc(data, values)
        effects = _sample_shape(world, rng, (len(values), cluster.max() + 1))[:, cluster]
        matched = np.sqrt(icc) * effects + np.sqrt(1 - icc) * matched
    for rows, population_rows in zip(data.group_rows, population.group_rows):
        observed = values[:, rows]
        whitening, scores = _raise_correlation(matched[:, population_rows], -0.5)
        scores = _raise_correlation(observed, 0.5)[0] @ whitening @ scores
        matched[:, population_rows] = (observed.mean(axis=1) + observed.std(axis=1) * scores.T).T
    return matched


@dataclass(frozen=True, eq=False)
class StatisticWorlds:
    """A scenario whose grid key `world` selects one of `DESCRIPTIONS`.

    For a user's function, `simulated_columns` are the columns of the frame that are replaced.
    """

    data: Observations
    simulated_columns: tuple[Any, ...] = ()
    world: str = "observed"

    @property
    def kind(self) -> str:
        return self.data.kind

    @property
    def _is_expression(self) -> bool:
        return isinstance(self.data.statistic, ExpressionStatistic)

    @property
    def is_thread_safe(self) -> bool:
        return self._is_expression

    @property
    def block(self) -> int:
        is_stackable = self._is_expression and self.data.cluster is None
        return compute_block_size(self.data.row_count, 32) if is_stackable else 1

    @cached_property
    def _population(self) -> Observations:
        data = self.data
        if self.world == "observed":
            return data
        row_count = _MIN_POPULATION_ROWS if self._is_expression else _MIN_FUNCTION_POPULATION_ROWS
        copies, rows = np.indices((-(-row_count // data.row_count), data.row_count)).reshape(2, -1)
        cluster = data.cluster
        population = _select_observations(
            data, rows, None if cluster is None else cluster[rows] + copies * (cluster.max() + 1)
        )
        source, columns = data.values[0], list(self.simulated_columns)
        values = np.asarray(source[columns], float).T if columns else np.atleast_2d(source)
        matched = _match_population(data, population, values.astype(float), self.world)
        if columns:
            population.values[0][columns] = matched.T
            return population
        return replace(population, values=matched[None] if self._is_expression else (matched[0],))

    @cached_property
    def truth(self) -> dict[str, float]:
        population, statistic = self._population, self.data.statistic
        with np.errstate(all="ignore"):
            if isinstance(statistic, ExpressionStatistic):
                values: Any = [
                    _compute_true_value(statistic, population.values[0][:, None, rows], count)
                    for rows, count in zip(population.group_rows, self.data.row_counts)
                ]
            else:
                values = FunctionFit(population, np.eye(len(population.terms))).group_estimates
            return {
                term: population.combine_groups(weights, values).item()
                for term, weights in zip(population.terms, np.eye(len(population.terms)))
            }

    @cached_property
    def _cluster_rows(self) -> tuple[Array, list[Array]]:
        """The population's row indices by cluster, and each stratum's cluster codes."""
        population = self._population
        assert population.cluster is not None
        order = np.argsort(population.cluster, kind="stable")
        rows = np.split(order, np.bincount(population.cluster).cumsum()[:-1])
        is_stratified = len(population.strata) > 1
        selections = population.group_rows if is_stratified else [slice(None)]
        codes = [np.unique(population.cluster[each]) for each in selections]
        return np.fromiter(rows, object), codes

    def draw(self, rng: np.random.Generator) -> Observations:
        """Return a block of samples, whose methods share their resamples as in an analysis."""
        sample = self._sample_rows(rng) if self.data.cluster is None else self._sample_clusters(rng)
        return replace(sample, stream=Stream(int(rng.integers(2**63))))

    def _sample_rows(self, rng: np.random.Generator) -> Observations:
        data, population = self.data, self._population
        pools = [population.row_count] if data.group is None else population.group_rows
        rows = np.hstack([rng.choice(x, (self.block, n)) for x, n in zip(pools, data.row_counts)])
        sample = _select_observations(population, rows[0], None)
        if self._is_expression:
            return replace(sample, values=population.values[0][:, rows].swapaxes(0, 1))
        return sample

    def _sample_clusters(self, rng: np.random.Generator) -> Observations:
        """Sample whole clusters, until every group has a row."""
        rows_by_cluster, pools = self._cluster_rows
        while True:
            codes = [rng.choice(x, each.unit_count) for x, each in zip(pools, self.data.strata)]
            rows = list(rows_by_cluster[np.concatenate(codes)])
            cluster = np.arange(len(rows)).repeat(list(map(len, rows)))
            sample = _select_observations(self._population, np.concatenate(rows), cluster)
            if sample.row_counts.all():
                return sample


def _select_observations(data: Observations, rows: Array, cluster: Array | None) -> Observations:
    is_array = isinstance(data.values, np.ndarray)
    return replace(
        data,
        values=data.values[..., rows] if is_array else (select_rows(data.values[0], rows),),
        group=None if data.group is None else data.group[rows],
        cluster=cluster,
    )


def _compute_true_value(statistic: ExpressionStatistic, values: Array, row_count: int) -> Array:
    """Return the statistic of the population `values`, (C, 1, N), with sums of `row_count` rows."""
    weights = np.full((1, values.shape[-1]), _POPULATION_WEIGHT)
    aggregates = GroupRows(values, statistic.aggregates).compute_aggregates(weights)
    return statistic.combine_aggregates(
        [
            value / weights.sum() * row_count if aggregate.name == "sum" else value
            for aggregate, value in zip(statistic.aggregates, aggregates)
        ]
    )
