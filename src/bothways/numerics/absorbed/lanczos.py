"""Functions of a block-diagonal matrix with eigenvalues in [0, 1], applied to one vector."""

from collections.abc import Callable, Sequence

import numpy as np

from bothways.core.data import Array
from bothways.numerics.absorbed.projection import invert_roots

_TOLERANCE = 1e-10
_SHIFT = 1e-10  # makes the residual of a singular block converge
_MAX_ITERATIONS = 1000

type SpectralFunction = Callable[[Array], Array]


def apply_matrix_functions(
    multiply: Callable[[Array], Array],
    vector: Array,
    starts: Array,
    functions: Sequence[SpectralFunction],
) -> Array:
    """Return f(M) `vector` for each of `functions`, where `multiply(v)` is M v.

    The blocks of M begin at `starts`. Each runs its own Lanczos recurrence, until the conjugate
    gradient residual of (M + shift)⁻¹ `vector` is negligible. One that does not converge is NaN.
    """
    sizes = np.diff(starts, append=len(vector))
    norms = np.sqrt(np.add.reduceat(vector**2, starts))
    basis, diagonals, off_diagonals = [vector * invert_roots(norms**2).repeat(sizes)], [], []
    is_active, step_counts = norms > 0, np.zeros(len(starts), int)
    beta, pivot, residual = np.zeros(len(starts)), np.ones(len(starts)), np.ones(len(starts))
    while is_active.any() and len(basis) <= _MAX_ITERATIONS:
        product = multiply(basis[-1])
        if len(basis) > 1:
            product -= beta.repeat(sizes) * basis[-2]
        alpha = np.add.reduceat(product * basis[-1], starts)
        product -= alpha.repeat(sizes) * basis[-1]
        pivot = alpha + _SHIFT - beta**2 / pivot
        beta = np.sqrt(np.add.reduceat(product**2, starts))
        residual *= np.abs(beta / pivot)
        step_counts += is_active
        is_active &= (residual > _TOLERANCE) & (beta > 1e-14)
        beta *= is_active
        diagonals.append(alpha)
        off_diagonals.append(beta)
        basis.append(product * invert_roots(beta**2).repeat(sizes))
    coordinates = np.zeros((len(functions), len(diagonals), len(starts)))
    for count in np.unique(step_counts[step_counts > 0]):
        blocks, index = np.flatnonzero(step_counts == count), np.arange(count)
        matrices = np.zeros((len(blocks), count, count))
        matrices[:, index, index] = np.transpose(diagonals[:count])[blocks]
        matrices[:, index[1:], index[:-1]] = np.transpose(off_diagonals[:count])[blocks, :-1]
        eigenvalues, vectors = np.linalg.eigh(matrices)
        for target, function in zip(coordinates, functions):
            first_components: Array = vectors[:, 0]
            weights: Array = function(eigenvalues) * first_components
            solutions: Array = np.matvec(vectors, weights)
            target[:count, blocks] = solutions.T
    coordinates *= np.where(is_active, np.nan, norms)
    result = np.zeros((len(functions), len(vector)))
    for step, basis_vector in enumerate(basis[:-1]):
        result += coordinates[:, step].repeat(sizes, axis=1) * basis_vector
    return result
