"""Variances under two-way clusters, from one sandwich for each of three partitions."""

from collections.abc import Callable

import numpy as np

from bothways.core.data import Array
from bothways.models.fit import Fit


def compute_two_way_df(fit: Fit) -> int:
    return min(each.unit_count for each in fit.partition_fits[:2]) - 1


def compute_two_way_variances(
    fit: Fit, compute_std_error: Callable[[Fit], Array]
) -> tuple[Array, Array]:
    """Return V_G + V_H − V_I, which can be negative, and max(V_G, V_H), each (B, K)."""
    first, second, intersection = (compute_std_error(each) ** 2 for each in fit.partition_fits)
    return first + second - intersection, np.maximum(first, second)


def _compute_deletion_se(fit: Fit) -> Array:
    """Return √V_J. Deleting 1 of J units moves an average by J/(J − 1) times its influence."""
    ratio = fit.unit_count / (fit.unit_count - 1)
    return np.asarray(fit.compute_sandwich_se(1, ratio) * np.sqrt(ratio))


def compute_two_way_jackknife_se(fit: Fit) -> Array:
    """Return √max(V_G + V_H − V_I, V_G, V_H), where V_J = (J − 1)/J Σ(β₋ⱼ − β)²."""
    variances = compute_two_way_variances(fit, _compute_deletion_se)
    return np.asarray(np.sqrt(np.maximum(*variances)))


def compute_jackknife_influence(fit: Fit) -> Array:
    """Return (B, K, units) values whose cross products are the jackknife's covariance.

    Under two-way clusters they have the two-way variances and the correlations of V_G + V_H,
    since V_G + V_H − V_I need not be positive definite.
    """
    if fit.data.second_cluster is None:
        return fit.compute_influence(1)
    values = np.concatenate([each.compute_influence(1) for each in fit.partition_fits[:2]], axis=-1)
    scale = compute_two_way_jackknife_se(fit) / np.linalg.norm(values, axis=-1)
    return np.asarray(values * scale[..., None])
