"""Paired differences from a reference method, for the measures that are means of a feature."""

from collections.abc import Callable, Iterable

import numpy as np

from bothways.core.data import Array
from bothways.study.results.measures import Feature, Means, ResultBlock, compute_means

PAIRED_MEASURES = ("bias", "mse", "coverage", "width", "power")


def _compute_default_features(block: ResultBlock) -> dict[str, Feature]:
    error = block.estimate - block.truth
    is_valid = ~np.isnan(error)
    return {
        "bias": (error, is_valid),
        "mse": (error**2, is_valid),
        "coverage": block.compute_coverage(block.truth),
        "width": block.width,
        "power": block.rejection,
    }


def compute_paired_moments(
    iterate_blocks: Callable[[], Iterable[ResultBlock]],
    compute_features: Callable[[ResultBlock], dict[str, Feature]] = _compute_default_features,
) -> Means:
    """Return the means and variances of each series' paired differences from its reference."""

    def compute_differences(block: ResultBlock) -> dict[str, Feature]:
        feature_values = {}
        for name, feature in compute_features(block).items():
            reference_values, is_paired = block.select_reference(feature)
            feature_values[name] = np.subtract(feature[0], reference_values, dtype=float), is_paired
        return feature_values

    means = compute_means(iterate_blocks(), compute_differences)

    def compute_squared_deviations(block: ResultBlock) -> dict[str, Feature]:
        feature_values = compute_differences(block).items()
        return {
            f"var {k}": ((values - means[k][..., None]) ** 2, is_valid)
            for k, (values, is_valid) in feature_values
        }

    return means | compute_means(iterate_blocks(), compute_squared_deviations)


def compute_paired_failure_moments(iterate_blocks: Callable[[], Iterable[ResultBlock]]) -> Means:
    """As in `compute_moments`, a missing interval is a failure if the series has any interval."""
    interval_counts = compute_means(iterate_blocks(), lambda block: {"width": block.width})[
        "#width"
    ]

    def compute_failures(block: ResultBlock) -> dict[str, Feature]:
        is_failed = np.where(interval_counts[..., None] > 0, block.incomplete[0], block.failed[0])
        return {"failure_rate": (is_failed, block.failed[1])}

    return compute_paired_moments(iterate_blocks, compute_failures)


def compute_paired_measures(means: Means, exact: bool) -> dict[str, tuple[Array, Array, Array]]:
    """Map each paired measure's name to its mean difference, Monte Carlo SE and replicate count."""
    return {
        name: (
            means[name],
            np.zeros(len(means[name]))
            if exact
            else np.sqrt(means[f"var {name}"] / (means[f"#{name}"] - 1)),
            means[f"#{name}"],
        )
        for name in means
        if f"var {name}" in means
    }
