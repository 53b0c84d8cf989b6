"""The rows from which the remainder of an expansion is estimated."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bothways.core.data import Array
from bothways.core.streams import Stream
from bothways.core.threads import split_into_tiles

MIN_ROWS = 5000  # with more rows and low leverage, fits do not search for further modes
MIN_EXPANDED_ROWS = 2500
MIN_SAMPLE_SIZE = 256
_MIN_REDUCTION = 3  # the smallest useful ratio of rows to sampled rows, at an equal cost for each
# The remainder's target sampling error in standard errors, for each attempt to pass the check.
TOLERANCES = 0.007, 0.003, 0.001


class RowSample(NamedTuple):
    """The sampled `rows`, (m,), and the reciprocals of their inclusion probabilities.

    `is_exact`, (n,), marks the rows with a probability of 1.
    """

    rows: Array
    factors: Array
    is_exact: Array


def compute_inclusion_probabilities(magnitudes: Array, attempt: int) -> Array:
    """Return probabilities, (n,), proportional to `magnitudes`, that meet `TOLERANCES[attempt]`."""
    finite, tolerance = np.sort(np.append(magnitudes[magnitudes < 1], 1e-300)), TOLERANCES[attempt]
    totals, squares = finite.cumsum(), (finite**2).cumsum()
    # Rows above a threshold c are exact, and the others add a variance of Σm(c − m).
    index = np.searchsorted(finite * totals - squares, tolerance**2, "right") - 1
    total = max(totals[index], 1e-300)
    threshold = min((tolerance**2 + squares[index]) / total, total / (MIN_SAMPLE_SIZE * 4**attempt))
    return np.asarray(np.fmin(magnitudes / threshold, 1))


def sample_rows(
    probabilities: Array, attempt: int, stream: Stream, row_cost: float = 1
) -> RowSample | None:
    """Include each row independently, or return None if that saves no work at `row_cost`."""
    if not _MIN_REDUCTION * row_cost * probabilities.sum() < len(probabilities):
        return None
    rng = stream.derive_child("sample", attempt).create_generator()
    rows = np.flatnonzero(rng.random(len(probabilities)) < probabilities)
    return RowSample(rows, 1 / probabilities[rows], probabilities == 1)


def generate_row_samples(magnitudes: Array, stream: Stream) -> Iterator[RowSample]:
    """Yield ever larger samples, while they save work.

    `magnitudes`, (n,), is the typical effect of each row's remainder on the estimates, in standard
    errors. A row with an infinite one is exact.
    """
    for attempt in range(len(TOLERANCES)):
        probabilities = compute_inclusion_probabilities(magnitudes, attempt)
        if (sample := sample_rows(probabilities, attempt, stream)) is None:
            return
        yield sample


def compute_row_variances(q: Array, covariance: Array) -> Array:
    """Return the variance of θ·q in each row, (n,), if θ has the `covariance`."""
    variances = np.empty(q.shape[1])
    for rows in split_into_tiles(len(variances), 2**13):
        np.einsum("pn,pn->n", covariance @ q[:, rows], q[:, rows], out=variances[rows])
    return np.asarray(np.maximum(variances, 0, out=variances))


def bound_cubic_remainder(hessian: Array, variances: Array) -> Array:
    """Return the typical remainder of each row's gradient in η, if η has these `variances`."""
    return np.asarray(hessian * variances * np.exp(np.minimum(variances, 50)))
