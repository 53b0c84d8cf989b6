"""Maximum-likelihood fits of generalized linear models, with infinite contrasts if separated."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bothways.core.data import Array, select_datasets
from bothways.numerics.glm import GeneralizedLinearModel
from bothways.numerics.least_squares import combine_basis_vectors, project_onto_basis
from bothways.numerics.newton import maximize_objective
from bothways.numerics.separation import (
    certify_finite_maximum,
    certify_separation,
    compute_null_basis,
    detect_undefined_contrasts,
    find_inestimable_contrasts,
    find_separation,
)
from bothways.numerics.targets import NormalPrior


class Solution[Model: GeneralizedLinearModel[Any]](NamedTuple):
    """`theta`, (N, p), maximizes `model`. `estimate`, (N, K), holds the contrasts.

    A contrast is ±∞ under separation, and NaN if the rows with nonzero weights do not identify it.
    `is_valid`, (N,), marks the fits that can be used. `drift` is that of `Optimum`.
    """

    model: Model
    theta: Array
    estimate: Array
    is_valid: Array
    drift: Array

    def compute_finite_estimate(self, contrasts: Array) -> Array:
        """Return `contrasts` at a point where separated rows have almost their limiting means."""
        theta = self.theta
        if self.model.is_stiff and self.drift.any():  # a regular fit has moved along `drift` itself
            eta, margins = (
                np.abs(combine_basis_vectors(self.model.q, v)) for v in (theta, self.drift)
            )
            # The retained rows' margins are rounding error, as are those of unsampled rows.
            scaled_margins = 1e5 * margins * (self.model.weights > 0)
            noise = np.maximum(scaled_margins, 1e-13 * margins)
            is_separated = margins > noise.max(axis=1, keepdims=True)
            distances = (30 + eta) / np.where(is_separated, margins, np.inf)
            theta = theta + distances.max(axis=1, keepdims=True) * self.drift
        return project_onto_basis(contrasts, theta)

    def mask_undefined_limits(self, resamples: Model, contrasts: Array) -> Array:
        """Return `estimate` for `resamples` of one design, with NaN where ±∞ has no unique sign."""
        estimate, q = self.estimate.copy(), resamples.q[0]
        index = np.flatnonzero(self.is_valid & np.isinf(estimate).any(axis=1))
        if not len(index):
            return estimate
        subset = resamples.select_datasets(index)
        if self.model.is_stiff:
            is_retained = self.model.weights[index] > 0
        else:
            rows = subset.compute_derivatives(self.theta[index])
            is_retained = rows.hessian + np.abs(rows.gradient) > 1e-8
        signs = subset.compute_recession_signs() * ((subset.weights > 0) & ~is_retained)
        for i, mask, row_signs in zip(index, is_retained, signs):
            if self.model.is_stiff:
                null_basis = find_separation(q, np.where(mask, 0, np.nan)).null_basis
                null_basis = null_basis[null_basis.any(axis=1)]
            else:
                null_basis = compute_null_basis(q * mask @ q.T)
            estimate[i, detect_undefined_contrasts(null_basis, q, row_signs, contrasts[0])] = np.nan
        return estimate


def fit_regular[Model: GeneralizedLinearModel[Any]](
    model: Model, start: Array, contrasts: Array, tolerance: float = 1e-7
) -> Solution[Model]:
    """Fit in an orthonormal basis. Fits without a certificate are invalid, and need `fit_stiff`."""
    optimum = maximize_objective(model, start, tolerance=tolerance, max_iterations=100)
    estimate, is_valid = (
        project_onto_basis(contrasts, optimum.theta),
        certify_finite_maximum(optimum),
    )
    if len(index := np.flatnonzero(~is_valid & optimum.converged)):
        subset, contrasts, drift = (
            model.select_datasets(index),
            select_datasets(contrasts, index),
            optimum.drift[index],
        )
        is_valid[index], is_infinite = certify_separation(
            subset, optimum.theta[index], drift, contrasts
        )
        limits = np.copysign(np.inf, project_onto_basis(contrasts, drift))
        if not subset.weights.all():
            design = subset.factor_gram((subset.weights > 0).astype(float), 1e-10)
            limits = np.where(find_inestimable_contrasts(design, contrasts), np.nan, limits)
        estimate[index] = np.where(is_infinite, limits, estimate[index])
    return Solution(model, optimum.theta, estimate, is_valid, optimum.drift)


def fit_stiff[Model: GeneralizedLinearModel[Any]](
    model: Model, start: Array, contrasts: Array
) -> Solution[Model]:
    """Fit a stiff model. The returned model omits the separated rows, whose likelihood tends to 1.

    Its prior acts only on the directions that the other rows leave free, so the maximum is unique.
    """
    optimum = maximize_objective(model, start, max_iterations=12)
    theta, is_valid = optimum.theta, certify_finite_maximum(optimum)
    count, p = theta.shape
    is_infinite = np.zeros((count, contrasts.shape[1]), bool)
    limits, directions = np.zeros(is_infinite.shape), np.zeros((count, p))
    if len(index := np.flatnonzero(~is_valid)):
        signs = np.where(model.weights > 0, model.compute_recession_signs(), np.nan)
        is_separated, null_bases = np.zeros(signs.shape, bool), np.zeros((count, p, p))
        for i in index:
            columns, dataset_contrasts = (
                select_datasets(model.q, [i])[0],
                select_datasets(contrasts, [i])[0],
            )
            is_separated[i], directions[i], null_bases[i] = find_separation(columns, signs[i])
            is_infinite[i] = _detect_overlap(dataset_contrasts, null_bases[i])
            limits[i] = np.copysign(np.inf, dataset_contrasts @ directions[i])
            if is_infinite[i].any() and np.isnan(signs[i]).any():
                unidentified = find_separation(columns, 0 * signs[i]).null_basis
                limits[i, _detect_overlap(dataset_contrasts, unidentified)] = np.nan
        prior = NormalPrior(null_bases, np.zeros((1, p)))
        model = replace(model.drop_rows(is_separated), prior=prior)
        optimum = maximize_objective(model.select_datasets(index), np.zeros((1, p)))
        theta[index], is_valid[index] = optimum.theta, optimum.converged
    estimate = np.where(is_infinite, limits, project_onto_basis(contrasts, theta))
    return Solution(model, theta, estimate, is_valid, directions)


def _detect_overlap(contrasts: Array, null_basis: Array) -> Array:
    """Return which `contrasts`, (K, p), are not orthogonal to the rows of `null_basis`."""
    overlap = np.linalg.norm(contrasts @ null_basis.T, axis=1)
    return np.asarray(overlap > 1e-11 * np.linalg.norm(contrasts, axis=1))
