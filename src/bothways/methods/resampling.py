"""Bootstraps that refit under random weights on the rows, or on whole clusters."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.base import Sampled
from bothways.methods.percentiles import compute_percentile_interval, rescale_draws
from bothways.methods.statistics.bootstraps import EXTREME_LIMIT_STATUS, bootstrap_statistic
from bothways.models.batches import ROW_FEATURES, Feature, Regression
from bothways.models.fit import Fit
from bothways.models.observations import Observations
from bothways.models.registry import FAMILIES, get_fit
from bothways.models.statistic_definition import STATISTIC_KINDS
from bothways.models.statistics.fit import StatisticFit
from bothways.numerics.draws import Draws
from bothways.numerics.weights import Scheme

FEW_CLUSTERS = 10
MIN_ROWS = 10


def flag_small_sample(result: Estimates, data: Regression, min_clusters: int = 0) -> Estimates:
    """Flag a bootstrap of fewer than `MIN_ROWS` rows or trials, or `min_clusters` clusters."""
    if data.cluster is not None:
        status = f"caution: too narrow with fewer than {min_clusters} clusters"
        result = result.flag(data.cluster.max() + 1 < min_clusters, status)
    status = f"caution: unreliable with fewer than {MIN_ROWS} rows"
    return result.flag(data.observation_count < MIN_ROWS, status)


class _WeightedBootstrap(Sampled):
    kinds: ClassVar[tuple[str, ...]] = (*FAMILIES, *STATISTIC_KINDS)
    handles_clusters = True
    averaging = "fit"
    features = ROW_FEATURES | {Feature.ABSORBED, Feature.RANDOM_INTERCEPT}
    scheme: ClassVar[Scheme] = "multinomial"

    def compute_interval(
        self, fit: Fit | StatisticFit, deviations: Draws, context: Context
    ) -> Estimates:
        return compute_percentile_interval(fit.center, deviations, context)

    def __call__(self, data: Regression | Observations, context: Context) -> Estimates:
        if isinstance(data, Observations):
            context = replace(context, draws=self.draws or context.draws)
            return bootstrap_statistic(self.compute_interval, self.scheme, MIN_ROWS, data, context)
        fit = get_fit(data, context)
        deviations = fit.resample_contrasts(
            self.scheme, self.draws or context.draws, context.stream
        )
        result = replace(self.compute_interval(fit, deviations, context), estimate=fit.estimate)
        if omits_units := self.scheme == "multinomial":
            result = fit.flag_resampling_precision(result, deviations.values.dtype)
        result = fit.flag_failures(fit.flag_residual_variance(result, omits_units=omits_units))
        return flag_small_sample(result, data, FEW_CLUSTERS)


@dataclass(frozen=True)
class Pairs(_WeightedBootstrap):
    """The percentile interval of refits to rows drawn with replacement."""

    name = "pairs"
    is_percentile = True


@dataclass(frozen=True)
class PairsBasic(_WeightedBootstrap):
    """The pairs bootstrap's percentile interval, reflected about the estimate."""

    name = "pairs_basic"
    kinds = ("gaussian", *STATISTIC_KINDS)

    def compute_interval(
        self, fit: Fit | StatisticFit, deviations: Draws, context: Context
    ) -> Estimates:
        reflected = Draws(-deviations.values, deviations.scale, deviations.tolerance)
        result = compute_percentile_interval(fit.center, reflected, context)
        draws = partial(rescale_draws, fit.center[0], deviations.scale[0], deviations.values[0].T)
        return replace(result, draws=draws if context.detail else None)


def _compute_acceleration(fit: Fit) -> Array:
    copies = fit.unit_frequencies
    copies = np.ones(fit.unit_count) if copies is None else copies
    influence_values = fit.compute_influence(1) / np.sqrt(copies)
    influence_values -= np.expand_dims(influence_values @ copies, -1) / copies.sum()
    influence_values /= np.expand_dims(np.sqrt(influence_values**2 @ copies), -1)
    squares, weighted_values = influence_values**2, influence_values * copies
    skewness = np.vecdot(squares, weighted_values)
    return np.asarray(np.nan_to_num(skewness / 6))


@dataclass(frozen=True)
class PairsBCa(_WeightedBootstrap):
    """The bias-corrected and accelerated pairs bootstrap, with the jackknife's acceleration."""

    name = "pairs_bca"
    kinds = ("gaussian", *STATISTIC_KINDS)

    def compute_interval(
        self, fit: Fit | StatisticFit, deviations: Draws, context: Context
    ) -> Estimates:
        acceleration = _compute_acceleration(fit) if isinstance(fit, Fit) else fit.acceleration
        # A resample that reproduces the data ties with the estimate, and counts half.
        values, count = deviations.values, deviations.valid_count
        tie = (deviations.tolerance / 2 * deviations.sd / deviations.scale).astype(values.dtype)
        rank = (
            (values < -tie[..., None]).sum(axis=-1) + (values <= tie[..., None]).sum(axis=-1)
        ) / 2
        bias = special.ndtri(np.clip(rank, 0.5, count - 0.5) / count)
        shifted_z = np.stack([bias - context.z, bias + context.z])
        denominator = np.maximum(1 - acceleration * shifted_z, 1e-3)
        adjusted_z = bias + shifted_z / denominator
        low_level, high_level = special.ndtr(adjusted_z)
        slopes = np.exp((bias**2 - adjusted_z**2) / 2) * (1 + denominator**-2)
        result = compute_percentile_interval(
            fit.center, deviations, context, (low_level, high_level), (slopes[0], slopes[1])
        )

        def invert_adjustment(level: Array) -> Array:
            z = special.ndtri(level) - bias
            return np.asarray(z / np.maximum(1 + acceleration * z, 1e-3) - bias)

        below, above = special.ndtr(
            [invert_adjustment(result.below), -invert_adjustment(1 - result.above)]
        )
        return replace(result, below=below, above=above).flag(
            np.minimum(low_level, 1 - high_level) * (count + 1) < 1,
            EXTREME_LIMIT_STATUS,
        )


@dataclass(frozen=True)
class BayesBootstrap(_WeightedBootstrap):
    """Rubin's Bayesian bootstrap: equal tails of refits under flat Dirichlet weights."""

    name = "bayes_bootstrap"
    is_percentile = True
    school = "bayesian"
    scheme = "exponential"
