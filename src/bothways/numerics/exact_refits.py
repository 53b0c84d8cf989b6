"""Weighted refits from the original rows, for resamples that are nearly singular in the basis."""

from dataclasses import dataclass, replace

import numpy as np

from bothways.core.data import Array, select_datasets
from bothways.core.threads import map_in_parallel, split_into_tiles

_RANK_TOLERANCE = 1e-13


@dataclass(frozen=True)
class RefitProblem:
    """The rows of B least-squares problems, before any change of basis.

    `x` is (B, n, p), `y` is (B, n), and `q`, (B, p, n), is the orthonormal basis of `x`.
    `unit_indices`, (n,), maps rows to units. `contrasts` is (K, p) and `estimates` is (B, K).
    """

    x: Array
    y: Array
    q: Array
    unit_indices: Array
    contrasts: Array
    estimates: Array

    def reorder_units(self, order: Array) -> RefitProblem:
        """Return the problem in which unit i is this one's unit `order[i]`."""
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order))
        return replace(self, unit_indices=ranks[self.unit_indices])

    def detect_false_singularity(self, datasets: slice, null_vectors: Array) -> Array:
        """Return a (B, D) mask of `null_vectors`, (B, D, p), that are only approximately null.

        The normal equations lose any direction whose values on the sampled rows are below about
        1e-4. In an exactly singular resample, those values are rounding error.
        """
        q = select_datasets(self.q, datasets)
        mask = np.zeros(null_vectors.shape[:2], bool)
        singular = np.flatnonzero(null_vectors.any(axis=(0, 2)))
        for tile in split_into_tiles(len(singular), 2**17 // (len(mask) * q.shape[-1])):
            values = np.abs(null_vectors[:, singular[tile]] @ q)
            mask[:, singular[tile]] = ((values > _RANK_TOLERANCE) & (values < 1e-4)).any(axis=-1)
        return mask

    def compute_deviations(self, dataset: int, weights: Array) -> Array:
        """Return refits under `weights`, (D, units), minus the estimates: (K, D), or NaN."""
        augmented = np.column_stack([self.x[dataset % len(self.x)], self.y[dataset]])

        def solve_tile(draws: slice) -> Array:
            roots = np.sqrt(weights[draws][:, self.unit_indices, None], dtype=float)
            factor = np.linalg.qr(roots * augmented, mode="r")[:, : augmented.shape[1] - 1]
            norms = np.linalg.norm(factor[..., :-1], axis=1, keepdims=True)
            norms[norms == 0] = 1
            left, singular, right = np.linalg.svd(factor[..., :-1] / norms)
            is_null = singular[:, None] < _RANK_TOLERANCE
            loadings = self.contrasts / norms @ right.mT
            coordinates = (
                factor[:, None, :, -1] @ left / np.where(is_null, np.inf, singular[:, None])
            )
            is_estimable = np.vecdot(loadings**2, is_null) <= 1e-12 * np.vecdot(loadings, loadings)
            return np.asarray(np.where(is_estimable, np.vecdot(loadings, coordinates), np.nan))

        refits = map_in_parallel(
            solve_tile, split_into_tiles(len(weights), 2**18 // augmented.size)
        )
        return np.asarray((np.concatenate(list(refits)) - self.estimates[dataset]).T)
