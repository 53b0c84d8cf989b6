"""A logistic likelihood on few rows that resembles one on many, for finding its local maxima.

Rows of high leverage and each column's extremes are included. The others are sampled, and get
fractional responses with which the two likelihoods have the same gradient at a given point.
"""

from dataclasses import replace

import numpy as np

from bothways.core.data import Array
from bothways.core.streams import Stream
from bothways.numerics.logistic import LogisticModel
from bothways.numerics.newton import whiten_vectors

MIN_SURROGATE_ROWS = 10_000
_MIN_INFORMATIVE_SHARE = 0.05  # near separation, the rows that matter change with the point
_ROWS_PER_CRITERION = 400
_EXTREME_ROWS = 40  # of each column; the probability of the others is inverse to their rank


def build_surrogate(model: LogisticModel, theta: Array) -> LogisticModel | None:
    """Return the surrogate of one data set's `model` near `theta`, (1, p), if it has one."""
    full = model.compute_derivatives(theta)
    if not full.hessian.mean() ** 2 > _MIN_INFORMATIVE_SHARE * np.mean(full.hessian**2):
        return None
    z = whiten_vectors(model.factor_information(full.hessian)[0], model.q.mT, 1)[0]
    hessian, variances = full.hessian[0], np.vecdot(z, z)
    criteria = np.stack([np.ones(len(z)), hessian, variances, hessian * variances])
    probabilities = _ROWS_PER_CRITERION / criteria.sum(axis=1) @ criteria
    for column in model.q[0]:
        distances = np.abs(column - np.median(column))
        ranks = len(z) - np.searchsorted(np.sort(distances), distances)
        np.maximum(probabilities, _EXTREME_ROWS / ranks, out=probabilities)
    probabilities = np.fmin(probabilities, 1)
    rows = np.flatnonzero(Stream(0).create_generator().random(len(z)) < probabilities)
    sample, is_sampled = model.select_rows(rows, 1 / probabilities[None, rows]), probabilities < 1
    weights = hessian[rows] / probabilities[rows] * is_sampled[rows]
    score = (full.gradient[0] * is_sampled) @ z
    step = np.linalg.lstsq(z[rows].T * weights @ z[rows], score, 1e-9)[0]
    response = sample.weights * full.mean[:, rows] + weights * (z[rows] @ step)
    response = np.where(is_sampled[rows], response.clip(0, sample.weights), sample.response)
    return replace(sample, response=response)
