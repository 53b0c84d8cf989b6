"""What the three kinds of weight mean for residuals and for simulated data."""

from dataclasses import replace

import numpy as np

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.models.batches import Regression
from bothways.numerics.absorbed.projection import Factors, Projection


def count_expanded_rows(frequencies: Array, operation: str, alternative: str) -> Array:
    """Return `frequencies` as integers. Raise InputError if `operation` cannot expand so many."""
    if frequencies.sum() > checks.MAX_EXPANDED_ROWS:
        raise InputError(
            f"{operation} expands the rows, and the frequency weights sum to "
            f"{frequencies.sum():,.0f}, above its limit of {checks.MAX_EXPANDED_ROWS:,}. "
            f"{alternative}"
        )
    return frequencies.astype(np.intp)


def expand_frequencies(data: Regression, has_trials: bool) -> Regression:
    """Return equivalent data with unit weights, in which each observation has its own response.

    If the family `has_trials`, a row's copies become its trials, and the rows are not expanded.
    """
    frequencies = data.frequencies
    assert frequencies is not None
    if has_trials:
        data = replace(data, y=data.y * frequencies, trials=data.observations_per_row)
    else:
        counts = count_expanded_rows(
            frequencies, "a stress test", "Run it on a sample of the expanded rows."
        )
        rows = np.arange(len(counts)).repeat(counts)
        data = data.select_rows(rows, 1 / counts[rows])
    return replace(data, weights=np.ones(data.y.shape[1]), weight_type="precision")


def unwhiten_residuals(data: Regression, whitened: Array) -> tuple[Array, Array]:
    """Return the residuals without the weights' scaling, and their relative precisions, both (n,).

    The precisions sum to the number of expanded rows. Sampling weights give equal precisions.
    """
    if (weights := data.likelihood_weights) is None:
        return whitened, np.ones(len(whitened))
    if data.frequencies is None:
        weights = weights / weights.mean()
    precisions = np.ones(len(whitened)) if data.has_sampling_weights else weights
    return whitened / np.sqrt(weights), precisions


def compute_selection_scores(data: Regression, variances: Array | float = 1) -> Array:
    """Return scores u in [−1, 1], (n,), that increase with the weights, given x and any effects.

    Σ weights·trials·`variances`·u·x = 0. So adding a multiple of `variances`·u to the mean of y
    biases an unweighted fit, and leaves the population's coefficients unchanged. The scores are 0
    if x determines the weights' ranks.
    """
    assert data.likelihood_weights is not None
    weights, x = data.likelihood_weights, data.x[0]
    ranks = np.searchsorted(np.sort(weights), weights) / len(weights)
    roots = np.sqrt(weights * variances * (1 if data.trials is None else data.trials))
    if data.absorbed:
        demeaned = Projection(Factors(data.absorbed), roots**2).remove_effects(
            np.vstack([ranks, x.T])
        )
        ranks, x = demeaned[0] * (roots > 0), demeaned[1:].T
    q = np.linalg.qr(x * roots[:, None]).Q
    scores = ranks - q @ (q.T @ (ranks * roots)) / np.where(roots > 0, roots, np.inf)
    magnitude = np.abs(scores).max()
    return np.asarray(scores / magnitude if magnitude > 1e-6 else 0 * scores)
