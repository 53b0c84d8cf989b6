"""What the contrasts of proportions, of rates and of paired proportions share.

Swapping the groups negates a contrast on its working scale. So a lower limit and a one-sided
test also give the upper limit and the opposite test.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.core.streams import Stream
from bothways.methods.base import BuiltIn
from bothways.models.count_batches import CountBatch
from bothways.models.group_contrast import CountTable, GroupContrast
from bothways.models.registry import GROUP_CONTRASTS
from bothways.numerics.contrasts import ContrastDistribution


class ContrastInterval(BuiltIn, ABC):
    """Subclasses define a lower limit and a one-sided test, on the working scale."""

    @abstractmethod
    def compute_lower_limit(self, table: CountTable, context: Context) -> Array: ...

    @abstractmethod
    def compute_p_value(self, table: CountTable, null: Array) -> Array:
        """Return the p-value of the hypothesis that the contrast is at most `null`."""

    def __call__(self, data: CountBatch, context: Context) -> Estimates:
        contrast = GROUP_CONTRASTS[data.kind]
        table, swapped = contrast.build_tables(data)
        low, high = (
            self.compute_lower_limit(table, context),
            -self.compute_lower_limit(swapped, context),
        )
        result = Estimates(
            *contrast.compute_estimate(table),
            contrast.convert_to_natural_scale(low),
            contrast.convert_to_natural_scale(high),
        )
        if context.has_tests:
            null = contrast.convert_to_working_scale(context.null)
            result = replace(
                result,
                below=self.compute_p_value(table, null),
                above=self.compute_p_value(swapped, -null),
            )
        return result.flag(np.isnan(low) | np.isnan(high), "failed: undefined with a zero cell")


class NormalContrast(ContrastInterval):
    """An estimate ± z standard errors, on the working scale."""

    def estimate_contrast(self, table: CountTable) -> tuple[Array, Array]:
        """Return the estimate and its SE: by default the sample's, for the first of `kinds`."""
        return _compute_finite_estimate(self.kinds[0], table)

    def compute_lower_limit(self, table: CountTable, context: Context) -> Array:
        value, std_error = self.estimate_contrast(table)
        return np.asarray(value - context.z * std_error)

    def compute_p_value(self, table: CountTable, null: Array) -> Array:
        value, std_error = self.estimate_contrast(table)
        return np.asarray(np.where(value == null, 0.5, special.ndtr((null - value) / std_error)))


@dataclass(frozen=True)
class WaldContrast(NormalContrast):
    """Wald's interval for the contrast `kind`."""

    kind: str

    def estimate_contrast(self, table: CountTable) -> tuple[Array, Array]:
        return _compute_finite_estimate(self.kind, table)


def _compute_finite_estimate(kind: str, table: CountTable) -> tuple[Array, Array]:
    value, std_error = GROUP_CONTRASTS[kind].compute_sample_value(*table)
    return np.where(np.isfinite(std_error), value, np.nan), std_error


def summarize_contrast(
    posterior: ContrastDistribution, kind: str, context: Context, sd: Array | None = None
) -> Estimates:
    """Return the posterior mean (the median for a ratio), SD and equal-tailed interval.

    `sd` is on the natural scale, and by default that of `posterior.approximate_moments`.
    """
    contrast, swapped = GROUP_CONTRASTS[kind], posterior.swap_groups()
    compute_quantile = (
        ContrastDistribution.interpolate_quantile
        if context.is_enumeration
        else ContrastDistribution.compute_quantile
    )
    low, high = compute_quantile(posterior, context.tail), -compute_quantile(swapped, context.tail)
    mean, working_sd = posterior.approximate_moments()
    center = compute_quantile(posterior, 0.5) if contrast.estimand.is_ratio else mean
    estimate, low, high = (
        contrast.convert_to_natural_scale(value)[:, None] for value in (center, low, high)
    )
    draws = partial(_sample_contrast, contrast, posterior, context.draws, context.stream)
    std_error = (working_sd if sd is None else sd)[:, None]
    result = Estimates(estimate, std_error, low, high, draws=draws if context.detail else None)
    if context.has_tests:
        indices = np.arange(len(mean))
        nulls = [np.full(len(mean), c) for c in contrast.convert_to_working_scale(context.null)]
        below = np.column_stack([posterior.compute_cdf(null, indices) for null in nulls])
        above = np.column_stack([swapped.compute_cdf(-null, indices) for null in nulls])
        result = replace(result, below=below, above=above)
    return result


def _sample_contrast(
    contrast: GroupContrast, posterior: ContrastDistribution, draw_count: int, stream: Stream
) -> Array:
    return contrast.convert_to_natural_scale(
        posterior.sample_first_dataset(stream.create_generator(), draw_count)
    )
