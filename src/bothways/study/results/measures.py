"""Performance measures and their Monte Carlo SEs, for simulated and for enumerated data sets.

Every measure is a function of the means of a few per-replicate features. The means are
accumulated block by block, so memory use is independent of the number of replicates. A second
pass computes the central moments.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from bothways.core.data import Array
from bothways.study.results.variance_ratios import (
    compute_log_ratio_variances,
    compute_normal_log_ratio_variances,
)

MEASURES = (
    "mean", "bias", "relative_bias", "variance", "empirical_se", "mse", "rmse", "model_se",
    "model_se_error", "coverage", "bias_eliminated_coverage", "width", "power",
    "relative_precision", "failure_rate",
)  # fmt: skip
RATE_MEASURES = ("coverage", "bias_eliminated_coverage", "power", "failure_rate")

Feature = tuple[Array, Array]  # the values, and a mask of the valid ones
Means = dict[str, Array]  # maps "feature" to its mean, and "#feature" to its valid count


@dataclass(frozen=True, eq=False)
class ResultBlock:
    """Arrays that broadcast to (S, C, R): S series (methods and terms), C cells, R data sets.

    `weight` is None in a simulation, and holds the outcome probabilities, (C, R), in an exact
    study. Values are NaN where a method failed or did not return them. `reference`, (S,), is the
    index of each series' reference series, or −1. With `complete`, data sets on which any method
    failed are NaN for all methods and are excluded.
    """

    estimate: Array
    std_error: Array
    conf_low: Array
    conf_high: Array
    rejected: Array
    truth: Array
    failed: Feature
    reference: Array
    complete: bool = False
    weight: Array | None = None

    def _get_rate_mask(self, values: Array) -> Array:
        """Return the data sets in a rate's denominator, which in exact studies includes NaNs."""
        is_valid = ~np.isnan(values)
        if self.weight is None or self.complete:
            return is_valid
        return np.asarray(
            is_valid.any(axis=-1, keepdims=True) | self.failed[0].all(axis=-1, keepdims=True)
        )

    def compute_coverage(self, value: Array) -> Feature:
        """Return whether each interval contains `value`."""
        is_valid, is_undefined = self._get_rate_mask(self.conf_low), np.isnan(value)
        is_covered = (self.conf_low <= value) & (value <= self.conf_high)
        return is_covered, is_valid & ~is_undefined if is_undefined.any() else is_valid

    @property
    def rejection(self) -> Feature:
        return self.rejected == 1, self._get_rate_mask(self.rejected)

    @property
    def width(self) -> Feature:
        width = np.where(self.conf_low == self.conf_high, 0, self.conf_high - self.conf_low)
        return width, ~np.isnan(width)

    @property
    def incomplete(self) -> Feature:
        """Whether a method failed, or returned an estimate or a test without an interval."""
        failed, is_present = self.failed
        has_result = ~(np.isnan(self.estimate) & np.isnan(self.rejected))
        return failed | (has_result & np.isnan(self.conf_low)), is_present

    @property
    def origin(self) -> Array:
        """The offset that is subtracted from the estimates before their variance is computed."""
        return np.where(np.isfinite(self.truth), self.truth, 0)

    def select_reference(self, feature: Feature) -> Feature:
        """Return `feature` for each series' reference, valid where both series are valid."""
        values, is_valid = (
            np.broadcast_to(a, (len(self.reference), *a.shape[1:])) for a in feature
        )
        is_paired = is_valid & is_valid[self.reference] & (self.reference >= 0)[:, None, None]
        return values[self.reference], is_paired


def _sum_weighted(values: Array, weight: Array | None) -> Array:
    if weight is None:
        return np.asarray(np.add.reduce(values, -1, np.int32 if values.dtype == bool else float))
    total = values[:, 0] @ weight.T if values.shape[1] == 1 else np.vecdot(values, weight)
    if np.isfinite(total).all():
        return np.asarray(total)
    return np.asarray((np.where(weight > 1e-17, values, 0) * weight).sum(axis=-1))  # 0 × ∞ is 0


def compute_means(
    blocks: Iterable[ResultBlock], compute_features: Callable[[ResultBlock], dict[str, Feature]]
) -> Means:
    """Return each feature's mean and count, (S, C), over the data sets where it is valid."""
    sums: dict[str, Any] = {}
    for block in blocks:
        weight, (series_count, cell_count, dataset_count) = block.weight, block.estimate.shape
        full_count = np.full((series_count, cell_count), dataset_count)
        if weight is not None:
            full_count = np.ones((series_count, len(weight)))
        feature_values = compute_features(block)
        # Most features share one of a few masks, and most masks are all true.
        masks = {id(is_valid): is_valid for _, is_valid in feature_values.values()}
        counts = {
            key: _sum_weighted(
                np.broadcast_to(is_valid, (series_count, is_valid.shape[1], dataset_count)), weight
            )
            for key, is_valid in masks.items()
            if not is_valid.all()
        }
        for name, (values, is_valid) in feature_values.items():
            count = counts.get(id(is_valid), full_count)
            if count is not full_count:
                values = np.where(is_valid, values, values.dtype.type(0))
            for key, block_sum in ((name, _sum_weighted(values, weight)), (f"#{name}", count)):
                sums[key] = sums[key] + block_sum if key in sums else block_sum
    return {k: total if k[0] == "#" else total / sums[f"#{k}"] for k, total in sums.items()}


def compute_moments(iterate_blocks: Callable[[], Iterable[ResultBlock]]) -> Means:
    """Return the feature means that the measures need. `iterate_blocks` is called twice."""
    last_block: list[ResultBlock] = []

    @lru_cache(maxsize=1)
    def compute_raw_features(block: ResultBlock) -> dict[str, Feature]:
        last_block[:] = [block]
        has_estimate = ~np.isnan(block.estimate)
        features = {
            "estimate": (block.estimate, has_estimate),
            "se2": (block.std_error**2, ~np.isnan(block.std_error)),
            "width": block.width,
            "coverage": block.compute_coverage(block.truth),
            "power": block.rejection,
            "failure_rate": block.failed,
            "incomplete": block.incomplete,
        }
        if block.weight is None:
            error, has_error = (
                block.estimate - block.origin,
                has_estimate & np.isfinite(block.truth),
            )
            features |= {
                "error": (error, has_estimate),
                "bias": (error, has_error),
                "mse": (error**2, has_error),
                "relative": (error / block.truth, has_error & (block.truth != 0)),
            }
        return features

    means = compute_means(iterate_blocks(), compute_raw_features)
    exact = last_block[0].weight is not None

    def compute_centered_features(block: ResultBlock) -> dict[str, Feature]:
        has_estimate = compute_raw_features(block)["estimate"][1]
        center = means["estimate"][..., None] if exact else block.origin + means["error"][..., None]
        deviation = block.estimate - center
        features = {
            "moment2": (np.square(deviation, out=deviation if exact else None), has_estimate),
            "centered coverage": block.compute_coverage(center),
        }
        if not exact:
            for name, (values, is_valid) in compute_raw_features(block).items():
                if name in ("estimate", "se2", "width", "mse", "relative"):
                    features[f"var {name}"] = (values - means[name][..., None]) ** 2, is_valid
            reference_values, is_paired = block.select_reference((deviation, has_estimate))
            features["moment4"] = features["moment2"][0] ** 2, has_estimate
            pairs = {
                "x": deviation,
                "y": reference_values,
                "xx": features["moment2"][0],
                "yy": reference_values**2,
                "xy": deviation * reference_values,
            }
            pairs["xxyy"] = pairs["xx"] * pairs["yy"]
            features |= {name: (values, is_paired) for name, values in pairs.items()}
            se2, has_se = compute_raw_features(block)["se2"]
            features["cov se2 moment2"] = (
                (se2 - means["se2"][..., None]) * features["moment2"][0],
                has_se & has_estimate,
            )
            features["centered se2"] = se2 - means["se2"][..., None], features["cov se2 moment2"][1]
        return features

    means |= compute_means(iterate_blocks(), compute_centered_features)
    reference = last_block[0].reference
    # A method that gives an interval anywhere in a cell is expected to give one in every replicate.
    means["failure_rate"] = np.where(
        means["#width"] > 0, means["incomplete"], means["failure_rate"]
    )
    if exact:  # the true value is constant in a cell, so bias and MSE follow from the moments
        truth = last_block[0].truth[..., 0]
        means["bias"] = means["estimate"] - truth
        means["mse"] = np.where(
            np.isinf(means["bias"]), np.inf, means["moment2"] + means["bias"] ** 2
        )
        means["relative"] = means["bias"] / truth
        means["#bias"] = means["#estimate"] * np.isfinite(truth)
        means["#relative"] = means["#bias"] * (truth != 0)
        means["#xy"] = means["#estimate"] * (reference >= 0)[:, None]
    else:
        means["reference moment2"], means["reference moment4"] = (
            means["moment2"][reference],
            means["moment4"][reference],
        )
    bessel_factor = np.where(
        means["#moment2"] > 1, means["#moment2"] / (means["#moment2"] - 1), np.nan
    )
    means["variance"] = means["moment2"] * (1 if exact else bessel_factor)
    means["reference variance"] = means["variance"][reference]
    means["#reference"] = means["#estimate"][reference]
    means["is reference"] = np.broadcast_to(
        (reference == np.arange(len(reference)))[:, None], means["mse"].shape
    )
    return means


def compute_measures(
    means: Means, exact: bool, assume_normality: bool = False
) -> dict[str, tuple[Array, Array, Array]]:
    """Map each measure's name to its value, Monte Carlo SE and replicate count.

    `assume_normality` selects rsimsum's Monte Carlo SEs for the measures that depend on the
    empirical SE.
    """
    sd, model_se = np.sqrt(means["variance"]), np.sqrt(means["se2"])
    ratio = np.where(means["is reference"], 1, means["reference variance"] / means["variance"])
    se_count = np.minimum(means["#se2"], means["#estimate"])
    values = {
        "mean": (means["estimate"], means["#estimate"]),
        "bias": (means["bias"], means["#bias"]),
        "relative_bias": (means["relative"], means["#relative"]),
        "variance": (means["variance"], means["#estimate"]),
        "empirical_se": (sd, means["#estimate"]),
        "mse": (means["mse"], means["#bias"]),
        "rmse": (np.sqrt(means["mse"]), means["#bias"]),
        "model_se": (model_se, means["#se2"]),
        "model_se_error": (100 * (model_se / sd - 1), se_count),
        "coverage": (means["coverage"], means["#coverage"]),
        "bias_eliminated_coverage": (means["centered coverage"], means["#centered coverage"]),
        "width": (means["width"], means["#width"]),
        "power": (means["power"], means["#power"]),
        "relative_precision": (100 * (ratio - 1), means["#xy"]),
        "failure_rate": (means["failure_rate"], means["#failure_rate"]),
    }
    for name in RATE_MEASURES:  # a sum of probabilities can round to just over 1
        values[name] = np.minimum(values[name][0], 1), values[name][1]
    if exact:
        return {name: (value, np.zeros(len(sd)), count) for name, (value, count) in values.items()}

    def compute_mean_mcse(name: str) -> Array:
        return np.asarray(np.sqrt(means[f"var {name}"] / (means[f"#{name}"] - 1)))

    df = means["#estimate"] - 1
    variance_mcse = np.sqrt(
        np.maximum(means["moment4"] - means["moment2"] ** 2 * (df - 2) / df, 0) / (df + 1)
    )
    if assume_normality:
        empirical_se_mcse = sd / np.sqrt(2 * df)
        se_ratio_variance, precision_variance = compute_normal_log_ratio_variances(means)
    else:
        empirical_se_mcse = np.where(sd == 0, 0, variance_mcse / (2 * sd))
        se_ratio_variance, precision_variance = compute_log_ratio_variances(means)
    precision_mcse = 100 * ratio * np.sqrt(np.maximum(precision_variance, 0))
    relative_error = np.sqrt(np.maximum(se_ratio_variance, 0)) / 2
    mcses = {
        "mean": compute_mean_mcse("estimate"),
        "bias": sd / np.sqrt(means["#bias"]),
        "relative_bias": compute_mean_mcse("relative"),
        "variance": variance_mcse,
        "empirical_se": empirical_se_mcse,
        "mse": compute_mean_mcse("mse"),
        "rmse": np.where(
            means["mse"] == 0, 0, compute_mean_mcse("mse") / (2 * np.sqrt(means["mse"]))
        ),
        "model_se": np.where(model_se == 0, 0, compute_mean_mcse("se2") / (2 * model_se)),
        "model_se_error": 100 * model_se / sd * relative_error,
        "width": compute_mean_mcse("width"),
        "relative_precision": np.where(means["is reference"], 0, precision_mcse),
        **{
            name: np.sqrt(values[name][0] * (1 - values[name][0]) / values[name][1])
            for name in RATE_MEASURES
        },
    }
    return {name: (value, mcses[name], count) for name, (value, count) in values.items()}
