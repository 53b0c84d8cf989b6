"""A common representation of rows and clusters as the independent units of a fit.

A cluster's rows are rotated to the singular vectors of its block of q. This diagonalizes its block
of the hat matrix and leaves at most p rows, with the same normal equations. CR2 is then HC2's
formula summed within clusters, and no n × n matrix is needed.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bothways.core.data import Array, select_datasets
from bothways.core.threads import split_into_tiles
from bothways.numerics.buckets import compute_score_shares

# Below this, 1 − leverage is computed from the other rows, since the subtraction loses digits.
SMALL_COMPLEMENT = 1e-3
_ELEMENTS_PER_TILE = 2**17  # of one data set's `q`, so that temporaries stay in the cache


@dataclass(frozen=True)
class Units:
    """The m rotated rows of a fit: `q` is (B, p, m), and the other arrays are (B, m).

    `complement` is 1 − `leverage` to full relative precision, and 0 at leverage 1. `starts` holds
    each cluster's first row index, with clusters sorted by size, or is None if each row is a unit.
    `frequencies`, (m,), is the number of identical units that each row represents. `residuals` and
    `leverage` are then those of one unit, and `q` is √frequencies times that of one unit.
    """

    q: Array
    residuals: Array
    leverage: Array
    complement: Array
    starts: Array | None = None
    frequencies: Array | None = None

    @property
    def unit_count(self) -> int:
        return int(self.q.shape[-1] if self.starts is None else len(self.starts))

    def sum_within_units(self, values: Array) -> Array:
        """Sum the last axis of `values` within units."""
        return values if self.starts is None else np.add.reduceat(values, self.starts, axis=-1)

    @property
    def single_q(self) -> Array:
        """`q` for one of the identical units of each row."""
        return self.q if self.frequencies is None else self.q / np.sqrt(self.frequencies)

    @cached_property
    def tiles(self) -> list[slice]:
        """Slices of the units, for sums that would otherwise need temporaries as large as `q`."""
        p, row_count = self.q.shape[1:]
        tile_rows = max(_ELEMENTS_PER_TILE // p, 4096)
        return split_into_tiles(self.unit_count, tile_rows * self.unit_count // row_count)

    @cached_property
    def shares(self) -> Array:
        """A bound on each unit's share of any contrast's variance or information, (B, units)."""
        datasets = map(self.select_datasets, split_into_tiles(len(self.residuals), 1))
        shares = [compute_score_shares(each._compute_scores, self.tiles) for each in datasets]
        copies = 1 if self.frequencies is None else self.frequencies
        leverage = self.sum_within_units(self.leverage * copies)
        return np.asarray(np.stack(shares) + leverage)

    def _compute_scores(self, units: slice) -> Array:
        """Return the first data set's scores, (p, units)."""
        selected = self.select_units(units)
        return selected.sum_within_units(selected.q[0] * selected.residuals[0])

    def compute_inflation(self, power: float) -> Array:
        """Return (1 − leverage)^−power, (B, 1, m), and 0 at leverage 1."""
        if power not in self._inflations:
            self._inflations[power] = compute_inverse_power(self.complement, power, 0)[:, None]
        return self._inflations[power]

    @cached_property
    def bucket_caches(self) -> list[dict[str, tuple[Array, Array, Array]]]:
        """Each data set's `cache` of `BucketedWeights`, which its refits share."""
        return [{} for _ in self.residuals]

    @cached_property
    def _inflations(self) -> dict[float, Array]:
        return {}

    def select_datasets(self, index: slice) -> Units:
        q, leverage, complement = (
            select_datasets(array, index) for array in (self.q, self.leverage, self.complement)
        )
        return Units(q, self.residuals[index], leverage, complement, self.starts, self.frequencies)

    def get_rows(self, units: slice) -> slice:
        """Return the rows of the contiguous units in the slice `units`."""
        if self.starts is None:
            return units
        stop = self.starts[units.stop] if units.stop < self.unit_count else None
        return slice(self.starts[units.start], stop)

    def select_units(self, units: slice) -> Units:
        """Return the contiguous units in the slice `units`, without their frequencies."""
        rows = self.get_rows(units)
        starts = None if self.starts is None else self.starts[units] - rows.start
        q, residuals = self.q[..., rows], self.residuals[:, rows]
        return Units(q, residuals, self.leverage[:, rows], self.complement[:, rows], starts)

    def reorder_units(self, order: Array) -> Units:
        """Return the units at the indices `order`. Clusters are then not sorted by size."""
        rows, starts = order, None
        if self.starts is not None:
            sizes = np.diff(self.starts, append=self.q.shape[-1])[order]
            starts = np.cumsum(sizes) - sizes
            rows = np.repeat(self.starts[order] - starts, sizes) + np.arange(sizes.sum())
        q, residuals, leverage, complement = (
            array.take(rows, axis=-1, mode="wrap")
            for array in (self.q, self.residuals, self.leverage, self.complement)
        )
        frequencies = None if self.frequencies is None else self.frequencies[order]
        return Units(q, residuals, leverage, complement, starts, frequencies)

    def get_unit_indices(self) -> Array:
        """Return the index of each rotated row's unit, (m,)."""
        rows = np.arange(self.q.shape[-1])
        return rows if self.starts is None else np.searchsorted(self.starts, rows, "right") - 1

    def group_by_cluster_size(self) -> list[tuple[slice, int]]:
        """Return a (row slice, cluster size) pair for each distinct cluster size."""
        rows = self.q.shape[-1]
        if self.starts is None:
            return [(slice(0, rows), 1)]
        sizes, first_indices = np.unique(np.diff(self.starts, append=rows), return_index=True)
        boundaries = [*self.starts[first_indices], rows]
        return [
            (slice(boundaries[i], boundaries[i + 1]), int(cluster_size))
            for i, cluster_size in enumerate(sizes)
        ]


def compute_inverse_power(values: Array, power: float, cutoff: float = 1e-10) -> Array:
    """Return values^−power, and 0 for values up to `cutoff`, as in a pseudo-inverse."""
    is_positive = values > cutoff
    powers = np.where(is_positive, values, 1.0)
    powers **= power  # NumPy has fast paths for ½ and 1, but not for −½
    return np.asarray(np.divide(is_positive, powers, out=powers))


def remove_projection(q: Array, vectors: Array) -> Array:
    """Return the residuals of `vectors`, (..., m), on `q`, (p, m).

    The second pass removes the error that the first leaves in the span of `q`.
    """
    for _ in range(2):
        vectors = vectors - vectors @ q.T @ q
    return vectors


def rank_clusters(cluster: Array) -> Array:
    """Return the unit index of each row of `cluster`, (n,). Units are clusters sorted by size."""
    sizes = np.bincount(cluster)
    ranks = np.argsort(np.argsort(sizes, kind="stable")).astype(np.min_scalar_type(len(sizes)))
    return np.asarray(ranks[cluster])


def build_units(
    q: Array,
    residuals: Array,
    cluster: Array | None,
    copies: Array | None = None,
    amplification: Array | None = None,
) -> Units:
    """Build the units of a fit with the orthonormal basis `q`, (B, p, n).

    A row with `copies`, (n,), represents that many identical rows: its `q` and `residuals` are
    √copies times theirs. `amplification`, (B, p, p), is that of `Basis`. It sets the tolerance for
    a leverage of 1.
    """
    if cluster is None:
        leverage = np.einsum("bpn,bpn->bn", q, q) / (1 if copies is None else copies)
        residuals = residuals if copies is None else residuals / np.sqrt(copies)
        units = Units(q, residuals, leverage, 1 - leverage, None, copies)
    else:
        units = _rotate_clusters(q, residuals, cluster)
    is_high = units.complement < SMALL_COMPLEMENT
    if not is_high.any():
        return units
    if cluster is not None and np.bincount(cluster).max() > q.shape[1]:
        if len(q) == 1:  # a cluster's own fixed effect is 0 on all other rows, and needs no SVD
            high_unit_indices = units.get_unit_indices()[is_high[0], None]
            outside_values = (
                units.q[0].T[is_high[0]] @ q[0] * (rank_clusters(cluster) != high_unit_indices)
            )
            if np.vecdot(outside_values, outside_values).max() < 1e-24:
                return replace(units, complement=np.where(is_high, 0, units.complement))
        units = _rotate_clusters(q, residuals, cluster, use_svd=True)
    return _refine_high_leverage(units, amplification)


def _rotate_clusters(q: Array, residuals: Array, cluster: Array, use_svd: bool = False) -> Units:
    sizes = np.bincount(cluster)
    order = np.argsort(rank_clusters(cluster), kind="stable")
    rotated_q, rotated_residuals, leverages = [], [], []
    offset = 0
    for cluster_size, cluster_count in zip(*np.unique(sizes, return_counts=True)):
        rows = order[offset : offset + cluster_size * cluster_count].reshape(
            cluster_count, cluster_size
        )
        offset += int(cluster_size * cluster_count)
        blocks, block_residuals = q.take(rows, axis=2).swapaxes(1, 2), residuals[:, rows][..., None]
        if use_svd or cluster_size <= q.shape[1]:
            vectors, singular_values, right_vectors = np.linalg.svd(blocks, full_matrices=False)
            block_residuals = (right_vectors @ block_residuals)[..., 0]
        else:  # much faster, but singular values below 1e-8 are lost
            eigenvalues, vectors = np.linalg.eigh(blocks @ blocks.mT)
            singular_values = np.sqrt(np.maximum(eigenvalues, 1e-18))
            block_residuals = (vectors.mT @ (blocks @ block_residuals))[..., 0] / singular_values
        rotated_q.append((singular_values[..., None] * vectors.mT).reshape(len(q), -1, q.shape[1]))
        rotated_residuals.append(block_residuals.reshape(len(residuals), -1))
        leverages.append(singular_values.reshape(len(q), -1) ** 2)
    row_counts, leverage = np.minimum(np.sort(sizes), q.shape[1]), np.hstack(leverages)
    return Units(
        np.ascontiguousarray(np.concatenate(rotated_q, axis=1).mT),
        np.hstack(rotated_residuals),
        leverage,
        1 - leverage,
        np.cumsum(row_counts) - row_counts,
    )


def _refine_high_leverage(units: Units, amplification: Array | None) -> Units:
    """Recompute 1 − leverage and the residual of each row whose leverage is near 1.

    With u the row of I − H, they are ‖u‖² and u·e. The absolute error of u is about ε, so this
    resolves 1 − leverage down to about 1e-24.
    """
    q, residuals, complement = units.q.copy(), units.residuals.copy(), units.complement.copy()
    unit_indices = units.get_unit_indices()
    for index in np.flatnonzero((complement < SMALL_COMPLEMENT).any(axis=1)):
        datasets = slice(None) if len(q) == 1 else slice(index, index + 1)
        rows = np.flatnonzero(complement[index] < SMALL_COMPLEMENT)
        annihilator = np.zeros((len(rows), q.shape[-1]))
        annihilator[range(len(rows)), rows] = 1
        annihilator = remove_projection(q[index], annihilator)
        # Leverages that round to the same value leave a cluster's rotation undetermined.
        for unit in np.flatnonzero(np.bincount(unit_indices[rows]) > 1):
            members = unit_indices[rows] == unit
            rotation = np.linalg.svd(annihilator[members], full_matrices=False)[0]
            annihilator[members] = rotation.T @ annihilator[members]
            q[index][:, rows[members]] = q[index][:, rows[members]] @ rotation
        norms, tolerance = np.linalg.norm(annihilator, axis=1), 1e-12
        if units.starts is not None:
            # If q is not quite orthonormal, a cluster's rotation mixes in rows of lower leverage.
            defect = np.abs(q[index] @ q[index].T - np.eye(q.shape[1])).max()
            tolerance += 3 * defect / SMALL_COMPLEMENT**0.5
        if amplification is not None:
            tolerance += 1e-14 * np.abs(amplification[index] @ q[index][:, rows]).sum(axis=0)
        complement[index, rows] = np.where(norms > tolerance, norms**2, 0)
        if units.frequencies is None:  # otherwise `residuals` holds root mean squares
            refined = units.residuals[datasets] @ annihilator.T
            residuals[datasets, rows] = np.where(norms > tolerance, refined, 0)
    return Units(q, residuals, units.leverage, complement, units.starts, units.frequencies)
