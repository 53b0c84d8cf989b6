"""The working scales of a statistic's t intervals: atanh for a correlation, and log for a ratio."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.models.observations import Observations


@dataclass(frozen=True)
class Scales:
    """Masks that broadcast to (B, K). A log is that of the value plus `shift`, 1 for a lift.

    The methods' arguments are (B, K), or (B, K, D) after `add_axis`.
    """

    is_atanh: Array
    is_log: Array
    shift: float

    def add_axis(self) -> Scales:
        return Scales(self.is_atanh[..., None], self.is_log[..., None], self.shift)

    def select_element(self, index: Any) -> Scales:
        return Scales(self.is_atanh[index], self.is_log[index], self.shift)

    def convert_to_working(self, values: Array) -> Array:
        """Values beyond a scale's domain become infinite."""
        if self.is_atanh.any():
            values = np.where(self.is_atanh, np.arctanh(np.clip(values, -1, 1)), values)
        if self.is_log.any():
            values = np.where(self.is_log, np.log(np.maximum(values + self.shift, 0)), values)
        return values

    def convert_from_working(self, values: Array) -> Array:
        values = np.where(self.is_atanh, np.tanh(values), values)
        return np.where(self.is_log, np.exp(values) - self.shift, values)

    def compute_slope(self, values: Array) -> Array:
        """Return the derivative of `convert_to_working`."""
        slope = np.where(self.is_atanh, 1 / (1 - values**2), 1) if self.is_atanh.any() else 1.0
        return np.where(self.is_log, 1 / np.abs(values + self.shift), slope)

    def convert_estimates(self, result: Estimates) -> Estimates:
        """Convert `result` from the working scale, with its errors by the delta method."""
        estimate, low, high = map(
            self.convert_from_working, (result.estimate, result.conf_low, result.conf_high)
        )
        limit_slopes = np.hypot(1 / self.compute_slope(low), 1 / self.compute_slope(high)) / 2**0.5
        return replace(
            result,
            estimate=estimate,
            std_error=result.std_error / self.compute_slope(estimate),
            conf_low=low,
            conf_high=high,
            mc_error=np.where(result.mc_error == 0, 0, result.mc_error * limit_slopes),
        )


ATANH = Scales(np.array(True), np.array(False), 0.0)


def find_single_terms(contrasts: Array) -> Array:
    """Return the index of the term that each contrast equals, or −1, (K,)."""
    is_single_term = (np.count_nonzero(contrasts, axis=1) == 1) & (contrasts.sum(axis=1) == 1)
    return np.where(is_single_term, contrasts.argmax(axis=1), -1)


def select_scales(data: Observations, contrasts: Array, estimate: Array) -> Scales:
    """Return the scales of `contrasts`. An `estimate` outside a scale's domain keeps its own."""
    terms, shift = find_single_terms(contrasts), float(data.contrast == "lift")
    is_correlation = data.statistic.bounds == (-1, 1)
    is_atanh = is_correlation & (terms >= 0) & (terms < data.group_count) & (np.abs(estimate) < 1)
    is_log = (data.contrast != "difference") & (terms >= data.group_count) & (estimate + shift > 0)
    return Scales(is_atanh, is_log, shift)


def get_contrast_bounds(data: Observations, contrasts: Array) -> Array:
    """Return the lowest and the highest possible value of each contrast, (2, K)."""
    bounds = [*(estimand.bounds for estimand in data.term_estimands), (-np.inf, np.inf)]
    return np.asarray(np.array(bounds)[find_single_terms(contrasts)].T)
