"""Hotelling's T² approximation (HTZ) to a sandwich covariance of q contrasts.

Unit g adds B_gᵀe to the estimates' error. With P_gh = B_gᵀB_h, the covariance V has the mean ΣP_gg,
and its entries have the total variance Σ tr(P_gh²) + tr(P_gh)². For g ≠ h, P_gh = −v_g v_hᵀ, where
the rows of v_g are the scores of unit g in the design's orthonormal basis.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from bothways.core.data import Array

# The terms with g ≠ h are omitted above this many operations or degrees of freedom. Their share is
# the mean leverage.
_MAX_OPERATIONS, _MAX_DF = 2**34, 10**4


@dataclass(frozen=True)
class AdjustedRows:
    """Each row's influence on q contrasts, (q, n), times powers of I − H_gg.

    For the sandwich with the leverage power k, `adjusted` has the power −k, `twice_adjusted` has
    1 − 2k, and `influence` has 0. `compute_scores` maps one row of them to a dense or sparse
    (units, columns) matrix, of which `rank` columns are dense. `frequencies` counts each unit.
    """

    influence: Array
    adjusted: Array
    twice_adjusted: Array
    sum_within_units: Callable[[Array], Array]
    compute_scores: Callable[[Array], Any]
    rank: int
    frequencies: Array | None


def compute_hotelling_moments(rows: AdjustedRows, contrasts: slice) -> tuple[Array, float]:
    """Return E[V], (q, q), and the df of the Wishart with the variance of V scaled by E[V]."""
    mean = rows.twice_adjusted[contrasts] @ rows.influence[contrasts].T
    variances, axes = np.linalg.eigh(mean)
    influence, adjusted, twice_adjusted = (
        (axes / np.sqrt(variances)).T @ values[contrasts]
        for values in (rows.influence, rows.adjusted, rows.twice_adjusted)
    )
    q, copies = len(mean), 1.0 if rows.frequencies is None else rows.frequencies
    traces = rows.sum_within_units(np.einsum("qn,qn->n", twice_adjusted, influence))
    total = np.sum(traces**2 / copies) + sum(
        np.sum(rows.sum_within_units(row * influence) ** 2 / copies) for row in twice_adjusted
    )
    operation_count = q * len(traces) * rows.rank * max(q * rows.rank, 2**8)
    if operation_count <= _MAX_OPERATIONS and q * (q + 1) <= _MAX_DF * total:
        scores = [rows.compute_scores(row / np.sqrt(copies)) for row in adjusted]
        total -= np.sum(sum((each * each).sum(axis=1) for each in scores) ** 2 / copies)
        for s, t in combinations_with_replacement(range(q), 2):
            gram, own_units = scores[s].T @ scores[t], (scores[s] * scores[t]).sum(axis=1)
            pair = (gram * (gram + gram.T)).sum() - np.sum(own_units**2 / copies)
            total += pair * (1 + (s != t))
    return mean, float(q * (q + 1) / total)
