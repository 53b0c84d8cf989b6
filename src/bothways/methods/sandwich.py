"""Standard errors that allow any variance, and any correlation within clusters."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.base import BuiltIn, t_interval
from bothways.models.batches import Feature, Regression
from bothways.models.fit import Fit
from bothways.models.registry import FAMILIES, get_fit
from bothways.models.two_way import (
    compute_two_way_df,
    compute_two_way_jackknife_se,
    compute_two_way_variances,
)


class Sandwich(BuiltIn):
    """A t interval whose residuals are divided by (1 − leverage)^`leverage_power`."""

    kinds = tuple(FAMILIES)
    handles_clusters = True
    averaging = "fit"
    features = frozenset(Feature) - {Feature.TWO_WAY}
    leverage_power: ClassVar[float] = 0

    def compute_variance_factor(self, n: float, p: int, cluster_count: int | None) -> float:
        return 1

    def compute_df(self, fit: Fit) -> Array | float:
        if fit.data.second_cluster is not None:
            return compute_two_way_df(fit)
        if fit.data.cluster is None:
            return fit.data.observation_count - fit.parameter_count
        return fit.unit_count - 1

    def compute_std_error(self, fit: Fit) -> Array:
        data = fit.data
        cluster_count = None if data.cluster is None else fit.unit_count
        factor = self.compute_variance_factor(
            data.observation_count, fit.parameter_count, cluster_count
        )
        return np.asarray(fit.compute_sandwich_se(self.leverage_power) * np.sqrt(factor))

    def compute_two_way_std_error(self, fit: Fit) -> Array:
        """Return NaN where the variance is negative."""
        return np.asarray(np.sqrt(compute_two_way_variances(fit, self.compute_std_error)[0]))

    def __call__(self, data: Regression, context: Context) -> Estimates:
        fit = get_fit(data, context)
        estimate, is_two_way = fit.estimate, data.second_cluster is not None
        se = self.compute_two_way_std_error(fit) if is_two_way else self.compute_std_error(fit)
        result = t_interval(estimate, se, self.compute_df(fit), context)
        result = result.flag(
            is_two_way and np.isnan(se), "failed: the two-way variance is negative"
        )
        omits_units = self.leverage_power == 1
        for each in fit.partition_fits[:2]:
            result = each.flag_residual_variance(result, self.leverage_power, omits_units)
        return fit.flag_failures(result)


@dataclass(frozen=True)
class Jackknife(Sandwich):
    """Hansen's adjusted jackknife over rows or clusters; two-way, the largest of three SEs."""

    name = "jackknife"
    features = frozenset(Feature)
    leverage_power = 1

    def compute_std_error(self, fit: Fit) -> Array:
        """Divide by a, where a² is the variance's upward bias if the model's variances hold."""
        bias = np.sqrt(fit.jackknife_moments.mean) / fit.unscaled_std_error
        return fit.compute_sandwich_se(1, np.where(bias > 1e-6, bias, 1))

    def compute_two_way_std_error(self, fit: Fit) -> Array:
        return compute_two_way_jackknife_se(fit)

    def compute_df(self, fit: Fit) -> Array | float:
        if fit.data.second_cluster is not None:
            return compute_two_way_df(fit)
        return np.nan_to_num(fit.jackknife_moments.df, nan=1)


@dataclass(frozen=True)
class Robust(Sandwich):
    """HC2 with Bell–McCaffrey degrees of freedom; with clusters, CR2 with Satterthwaite's."""

    name = "robust"
    leverage_power = 0.5

    def compute_df(self, fit: Fit) -> Array:
        return np.nan_to_num(fit.robust_df, nan=1)


@dataclass(frozen=True)
class HC0(Sandwich):
    """White's sandwich; with clusters, CR0."""

    name = "hc0"
    features = frozenset(Feature)


@dataclass(frozen=True)
class HC1(Sandwich):
    """HC0's variance times n/(n − p); with G clusters, CR1's G/(G − 1) · (n − 1)/(n − p)."""

    name = "hc1"
    features = frozenset(Feature)

    def compute_variance_factor(self, n: float, p: int, cluster_count: int | None) -> float:
        unit_count = cluster_count or n
        return float(np.divide(unit_count / (unit_count - 1) * (n - 1), n - p))


@dataclass(frozen=True)
class HC2(Sandwich):
    """Residuals over √(1 − leverage); with clusters, CR2."""

    name = "hc2"
    leverage_power = 0.5


@dataclass(frozen=True)
class HC3(Sandwich):
    """Residuals over 1 − leverage; with clusters, the jackknife over clusters."""

    name = "hc3"
    leverage_power = 1

    def compute_variance_factor(self, n: float, p: int, cluster_count: int | None) -> float:
        return (cluster_count - 1) / cluster_count if cluster_count else 1
