"""The parts of the wild bootstrap's statistics that depend on the signs v.

They are the numerators, direction·z, and the variance's term z·t, where z = Σvs and
t = Σv(Ωs − 2cm). The features s and Ωs − 2cm are (2, B + (B or 1), K, p, units), with those of u₀
before those of u₁.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from bothways.core.data import Array, sum_tuples
from bothways.core.threads import map_in_parallel
from bothways.numerics.weights import Weights

type FeatureFunction = Callable[[slice, Any], Array]

_MIN_REDUCED_COEFFICIENTS, _MIN_REDUCED_UNITS = 6, 200
# The largest SD of the omitted part of the variance, which is about 1, for a candidate within
# `_MAX_TAU` standard errors. That part is replaced by its mean, so the bias is about SD².
_MAX_OMITTED_SD, _MAX_TAU = 0.02, 4


def _select_coordinates(
    directions: Array, weights: Weights, compute_features: FeatureFunction
) -> tuple[Array, Array]:
    """Return an orthonormal basis, (K, r, p), of each direction and of most of its z·t.

    The mean of the remainder's coefficients in τ, (3, K), follows. With low leverage, or for a
    contrast of two levels of a factor, r is far below p.
    """

    def compute_grams(unit_tile: slice) -> tuple[Array, ...]:
        features = compute_features(unit_tile, np.float64)
        if (frequencies := weights.get_frequencies(unit_tile)) is not None:
            features = features * np.sqrt(frequencies)
        return features @ features.mT, features[0, :, None] @ features[1, None].mT

    grams, cross = sum_tuples(map_in_parallel(compute_grams, weights.unit_tiles))
    s_gram, t_gram = np.nan_to_num(grams[:, 0] + _MAX_TAU**2 * grams[:, 1])
    t_variances, axes = np.linalg.eigh(t_gram)
    s_variances = np.vecdot(axes, s_gram @ axes, axis=1)
    omitted_variances = 2 * np.abs(s_variances * t_variances).cumsum(axis=1)
    rank = int((omitted_variances > _MAX_OMITTED_SD**2).sum(axis=1).max())
    vectors = np.concatenate([directions[..., None], axes[..., ::-1][..., :rank]], axis=-1)
    complete = np.linalg.qr(vectors, mode="complete").Q
    omitted = complete[..., rank + 1 :]
    means = np.sum(omitted * (cross @ omitted), axis=(-2, -1))
    return complete[..., : rank + 1].mT, np.stack(
        [means[0, 0], means[0, 1] + means[1, 0], means[1, 1]]
    )


def fill_draws(
    directions: Array, weights: Weights, compute_features: FeatureFunction, out: Array
) -> None:
    """Fill `out`, (5, B, K, D), with both numerators, and the coefficients of z·t in τ."""
    basis, omitted_means = None, np.zeros((3, 1))
    if (
        out.shape[1] == 1
        and directions.shape[-1] >= _MIN_REDUCED_COEFFICIENTS
        and weights.unit_count >= _MIN_REDUCED_UNITS
    ):
        basis, omitted_means = _select_coordinates(directions[0], weights, compute_features)
        directions = np.matvec(basis, directions)

    def reduce_features(unit_tile: slice, dtype: Any) -> Array:
        features = compute_features(unit_tile, dtype)
        return features if basis is None else np.asarray(basis.astype(dtype) @ features)

    def reduce_sums(compute_sums: Any) -> list[Array]:
        z, t = (np.split(sums, [out.shape[1]]) for sums in compute_sums(out.dtype.type))
        products = [np.einsum("bkpd,bkpd->bkd", z[i], t[j]) for i in (0, 1) for j in (0, 1)]
        numerators = [np.einsum("bkp,bkpd->bkd", directions.astype(out.dtype), each) for each in z]
        return [*numerators, products[0], products[1] + products[2], products[3]]

    results = weights.map_sums(reduce_features, reduce_sums)
    for draw_tile, arrays in zip(weights.draw_tiles, results):
        for target, values in zip(out, arrays):
            target[..., draw_tile] = values
    if basis is not None:
        out[2:] += omitted_means[:, None, :, None]
