"""Whether a likelihood has a finite maximum, and which contrasts are infinite if it has none.

Row i has sign sᵢ = ±1 if its likelihood increases as ηᵢ → ±∞, and 0 if it has a finite maximum.
A direction d separates if sᵢ·qᵢ·d ≥ 0 where sᵢ ≠ 0, qᵢ·d = 0 elsewhere, and some qᵢ·d ≠ 0.
By Stiemke's lemma, none exists exactly if Σλᵢqᵢ = 0 for some λ with sᵢλᵢ > 0 where sᵢ ≠ 0.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy import optimize

from bothways.core.data import Array
from bothways.numerics.cholesky import Cholesky
from bothways.numerics.glm import GeneralizedLinearModel
from bothways.numerics.least_squares import combine_basis_vectors, project_onto_basis
from bothways.numerics.newton import Optimum

_MIN_RCOND = 1e-6
_TIE_TOLERANCE = 1e-13  # relative distance from a hyperplane that counts as rounding error


class Separation(NamedTuple):
    """A mask of the separated rows, (n,), and a separating `direction`, (p,).

    The nonzero rows of `null_basis`, (p, p), span the directions that the other rows leave free.
    """

    rows: Array
    direction: Array
    null_basis: Array


def certify_finite_maximum(optimum: Optimum) -> Array:
    """Return which maxima are provably finite and well conditioned.

    For residuals r, weights w and Newton step Δ, λ = r − w·Δη satisfies Σλᵢqᵢ = 0. It has the
    signs of r if all |Δηᵢ| < 1, because |rᵢ| ≥ wᵢ where sᵢ ≠ 0.
    """
    return np.asarray(optimum.converged & (optimum.step_size < 0.1) & (optimum.rcond > _MIN_RCOND))


def find_inestimable_contrasts(factors: Cholesky, contrasts: Array) -> Array:
    """Return an (N, K) mask of `contrasts`, (N or 1, K, p), outside the range of `factors`."""
    return factors.detect_inestimable(contrasts).swapaxes(1, 2).reshape(factors.pivots.shape[1], -1)


def certify_separation(
    model: GeneralizedLinearModel, theta: Array, drift: Array, contrasts: Array
) -> tuple[Array, Array]:
    """Check that the rows that `theta` fits exactly are the separated rows, with an orthonormal q.

    They are if `drift`, projected on the other rows' null space, separates all of them, and the
    other rows have a finite maximum. Returns that mask, (N,), and the infinite contrasts, (N, K).
    """
    rows = model.compute_derivatives(theta)
    is_retained = rows.hessian + np.abs(rows.gradient) > 1e-8
    weights = rows.hessian * is_retained
    information = model.factor_gram(weights)
    pivots = information.pivots
    is_pivot = pivots > _MIN_RCOND * pivots.max(axis=0)
    design = model.factor_gram(is_retained.astype(float), 1e-10)
    is_certified = (is_pivot == (design.pivots > 1e-10)).all(axis=0)

    step = information.solve(project_onto_basis(model.q, rows.gradient * is_retained).T).T
    is_certified &= (np.abs(combine_basis_vectors(model.q, step)) * is_retained).max(axis=1) < 1e-2

    scale = np.linalg.norm(drift, axis=1, keepdims=True) * model.max_row_norm[:, None]
    margins = combine_basis_vectors(model.q, drift)
    for _ in range(2):  # one step of iterative refinement
        drift = drift - design.solve(project_onto_basis(model.q, margins * is_retained).T).T
        margins = combine_basis_vectors(model.q, drift)
    is_tied = np.abs(margins) <= _TIE_TOLERANCE * scale
    is_separated = (margins * model.compute_recession_signs() > 1e-9 * scale) | (model.weights == 0)
    is_certified &= np.where(is_retained, is_tied, is_separated).all(axis=1)
    return is_certified, find_inestimable_contrasts(design, contrasts)


def detect_undefined_contrasts(
    null_basis: Array, q: Array, signs: Array, contrasts: Array
) -> Array:
    """Return which `contrasts`, (K, p), take both signs over the separating directions.

    `signs`, (n,), is sᵢ for the separated rows of `q`, (p, n), and 0 for the others, which leave
    the span of the orthonormal `null_basis`, (d, p), free. By Farkas's lemma, a contrast has one
    sign exactly if, on that span, it or its negative is a non-negative combination of the sᵢqᵢ.
    """
    is_undefined = np.zeros(len(contrasts), bool)
    if len(null_basis) < 2 or not signs.any():
        return is_undefined
    generators = null_basis @ q[:, signs != 0] * signs[signs != 0]
    targets = contrasts @ null_basis.T
    lengths = np.linalg.norm(generators, axis=0)
    generators[np.abs(generators) < 1e-9 * lengths] = 0
    norms = np.linalg.norm(targets, axis=1)
    is_free = norms > 1e-4 * np.linalg.norm(contrasts, axis=1)
    # Most contrasts are a multiple of one row, which needs no solver.
    is_parallel = np.abs(targets @ generators) > (1 - 1e-12) * np.outer(norms, lengths)
    for k in np.flatnonzero(is_free & ~is_parallel.any(axis=1)):
        is_undefined[k] = all(
            optimize.nnls(generators, sign * targets[k], maxiter=100 * generators.size)[1]
            > 1e-4 * norms[k]
            for sign in (1, -1)
        )
    return is_undefined


def compute_null_basis(gram: Array, tolerance: float = 1e-10) -> Array:
    """Return the eigenvectors of `gram`, (p, p), with eigenvalues below `tolerance`, as rows.

    Only the lower triangle is read.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    return np.asarray(eigenvectors.T[eigenvalues < tolerance])


def find_separation(columns: Array, signs: Array) -> Separation:
    """Find all separated rows of one design, (p, n), by non-negative least squares.

    Rows with a NaN in `signs` are ignored. For orthonormal signed rows A, the residual d of
    min |Aᵀλ| over λ ≥ 1 is 0 without separation. Otherwise it separates, and |d| ≥ 1.
    """
    p = len(columns)
    is_retained, direction = ~np.isnan(signs), np.zeros(p)
    for depth in range(len(signs) + 1):
        indices = np.flatnonzero(is_retained)
        to_columns, basis, condition, null_basis = _orthonormalize_rows(columns.T[indices])
        if not basis.size:
            break
        row_signs = signs[indices, None]
        constraints = np.vstack([basis * np.where(row_signs < 0, -1, 1), -basis * (row_signs == 0)])
        total = constraints.sum(axis=0)
        # Relax each constraint by its rounding error, so that ties remain ties.
        slack = min(_TIE_TOLERANCE / 10 * condition, 1e-5) * np.abs(basis).max()
        constraints = constraints[constraints.any(axis=1)] + slack * total
        multipliers, norm = optimize.nnls(constraints.T, -total, maxiter=100 * len(constraints))
        if norm < 0.5:
            break
        residual = total + multipliers @ constraints
        margins = basis @ residual * row_signs[:, 0]
        is_retained[indices[margins > 1e-2 * margins.max()]] = False
        increment = to_columns @ residual
        direction += 1e-4**depth * increment / np.linalg.norm(increment)
    return Separation(~is_retained & ~np.isnan(signs), direction, null_basis)


def _orthonormalize_rows(rows: Array) -> tuple[Array, Array, float, Array]:
    """Equilibrate `rows`, (m, p), by positive factors, and orthonormalize its columns.

    Returns the transformation (p, rank), the basis (m, rank), the condition number and the
    null space as orthonormal rows padded with zeros, (p, p).
    """
    p = rows.shape[1]
    rows = rows / np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-300)
    scales = np.abs(rows).max(axis=0, initial=0)
    scales[scales == 0] = 1
    padded = np.vstack([rows / scales, np.zeros((p, p))])
    _, singular_values, vectors = np.linalg.svd(padded, full_matrices=False)
    rank = np.count_nonzero(singular_values > _TIE_TOLERANCE / 10 * singular_values[0])
    to_columns = (vectors[:rank] / scales).T / singular_values[:rank]
    null_basis = np.zeros((p, p))
    if rank < p:
        null_vectors = np.where(np.abs(vectors[rank:]) > 1e-14, vectors[rank:], 0)
        null_basis[rank:] = np.linalg.qr((null_vectors / scales).T)[0].T
    condition = singular_values[0] / singular_values[rank - 1] if rank else 1
    return to_columns, rows @ to_columns, condition, null_basis
