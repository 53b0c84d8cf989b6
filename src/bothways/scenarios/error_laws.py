"""The `errors` field of a scenario: the name of a built-in law, or a SciPy distribution."""

from contextlib import suppress
from typing import Any

import numpy as np

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.models.families.gaussian import ERROR_SAMPLERS


def _compute_center(distribution: Any) -> float:
    """Return the mean, or the median where the mean is not finite."""
    mean = float(distribution.mean())
    return mean if np.isfinite(mean) else float(distribution.median())


def validate_error_law(errors: Any) -> None:
    if isinstance(errors, str):
        checks.validate_choice("errors", errors, ERROR_SAMPLERS)
        return
    with suppress(AttributeError, TypeError, ValueError):
        if np.isfinite(_compute_center(errors)) and {"rvs", "sample"} & set(dir(errors)):
            return
    raise InputError(
        'errors must be a name such as "t4", or a univariate SciPy distribution with valid '
        f"parameters such as stats.t(3), not {errors!r}."
    )


def sample_errors(errors: Any, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Draw from the law `errors`. A distribution is centered, so that the true intercept holds."""
    if isinstance(errors, str):
        return ERROR_SAMPLERS[errors](rng, shape)
    if hasattr(errors, "rvs"):
        draws = errors.rvs(size=shape, random_state=rng)
    else:
        draws = errors.sample(shape, rng=rng)
    return np.asarray(draws, float) - _compute_center(errors)


def validate_icc(icc: Any) -> None:
    if not 0 <= checks.validate_number("icc", icc) < 1:
        raise InputError(f"icc must be at least 0 and below 1, got {icc!r}.")


def sample_clustered_errors(
    errors: Any, rng: np.random.Generator, dataset_count: int, cluster: Array, icc: float
) -> Array:
    """Return √icc·u + √(1 − icc)·e for the (n,) codes `cluster`, with u shared in each cluster."""
    shared = sample_errors(errors, rng, (dataset_count, cluster.max() + 1))[:, cluster]
    individual = sample_errors(errors, rng, shared.shape)
    return np.asarray(np.sqrt(icc) * shared + np.sqrt(1 - icc) * individual)
