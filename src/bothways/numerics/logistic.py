"""The binomial family with the logit link."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.threads import split_into_tiles
from bothways.numerics.glm import GeneralizedLinearModel, RowDerivatives
from bothways.numerics.least_squares import project_onto_basis
from bothways.numerics.targets import sum_logarithms, sum_over_rows

_MAX_FLOAT32_TRIALS = 200  # in one row, which then has an error of about 1e-4 in log density


@dataclass(frozen=True)
class LogisticRows(RowDerivatives):
    """`mean` and `variance` are those of one trial."""

    mean: Array
    variance: Array


@dataclass(frozen=True)
class LogisticModel(GeneralizedLinearModel[LogisticRows]):
    """`response` counts events and `weights` counts trials. Resampling weights multiply both."""

    has_trials = True

    def differentiate_rows(self, eta: Array, response: Array, weights: Array) -> LogisticRows:
        differentiate = _differentiate_accurately if self.is_stiff else _differentiate_in_place
        return differentiate(eta, response, weights)

    def compute_scores(self, eta: Array, response: Array, weights: Array) -> tuple[Array, Array]:
        odds = np.exp(eta, out=eta)
        denominator = odds + 1
        odds /= denominator
        hessian = weights * odds
        return response - hessian, np.divide(hessian, denominator, out=hessian)

    def compute_recession_signs(self) -> Array:
        return np.asarray((self.response == self.weights).astype(float) - (self.response == 0))

    @cached_property
    def _sampler_arrays(self) -> tuple[Array, Array, Array]:
        """`q`, the trials and the score at θ = 0.

        The first two are float32, unless counts would magnify its rounding error.
        """
        dtype = np.float32 if self.weights.max() <= _MAX_FLOAT32_TRIALS else np.float64
        score_at_zero = project_onto_basis(self.q, self.response - self.weights / 2)
        return self.q.astype(dtype), self.weights[0].astype(dtype), score_at_zero

    def compute_log_density(self, points: Array) -> Array:
        """y·η − m·log(1 + e^η) = (y − m/2)·η − m·(|η|/2 + log(1 + e^−|η|))."""
        if self.is_stiff or self.offset is not None:
            return super().compute_log_density(points)
        assert self.prior is not None
        q, trials, score_at_zero = self._sampler_arrays
        is_binary = bool((trials == 1).all())

        def sum_nonlinear_terms(eta: Array, rows: slice) -> Array:
            absolute_sum = trials[rows] @ np.abs(eta, out=eta)
            np.exp(np.negative(eta, out=eta), out=eta)
            eta += 1
            return np.asarray(
                absolute_sum / 2 + sum_logarithms(eta, None if is_binary else trials[rows])
            )

        linear = (points.astype(q.dtype) @ score_at_zero[..., None])[..., 0]
        nonlinear = sum_over_rows(points, q, sum_nonlinear_terms)
        return np.asarray(linear - nonlinear + self.prior.compute_log_density(points))

    def compute_gradient(self, points: Array) -> Array:
        """y − m·μ = (y − m/2) − (m/2)·tanh(η/2)."""
        if self.is_stiff or self.offset is not None:
            return super().compute_gradient(points)
        assert self.prior is not None
        q, trials, score_at_zero = self._sampler_arrays
        total = self.prior.compute_gradient(points) + score_at_zero[:, None]
        half_points = (points / 2).astype(q.dtype)
        for rows in split_into_tiles(q.shape[2], 1024):
            half_eta = half_points @ q[..., rows]
            tanh = np.tanh(half_eta)
            weighted_basis = q[..., rows] * (trials[rows] / 2)
            total -= tanh @ weighted_basis.mT
        return np.asarray(total)


def _differentiate_in_place(eta: Array, events: Array, trials: Array) -> LogisticRows:
    """Use one exp and one log for each row. The absolute rounding error is about ε·m·|η|."""
    odds = np.abs(eta)
    value = np.vecdot(events, eta) - (np.vecdot(trials, eta) + np.vecdot(trials, odds)) / 2
    np.exp(np.negative(odds, out=odds), out=odds)  # of the less likely outcome
    max_probability = np.reciprocal(odds + 1)
    value += np.vecdot(trials, np.log(max_probability))
    variance = np.multiply(odds, max_probability, out=odds)
    variance *= max_probability
    max_probability -= 0.5
    mean = np.copysign(max_probability, eta, out=eta)
    mean += 0.5
    return LogisticRows(value, events - trials * mean, trials * variance, mean, variance)


def _differentiate_accurately(eta: Array, events: Array, trials: Array) -> LogisticRows:
    """Keep a small relative error for any η and any count."""
    odds = np.exp(np.clip(eta, -600, 600))  # the Hessian must not underflow
    complement = 1 / (1 + odds)
    mean = odds * complement
    residuals, variance = events * complement - (trials - events) * mean, mean * complement
    value = _compute_relative_log_likelihood(eta, events, trials)
    return LogisticRows(value, residuals, trials * variance, mean, variance)


def _compute_relative_log_likelihood(eta: Array, events: Array, trials: Array) -> Array:
    """Sum the rows' log likelihoods, less their maxima so that large counts do not cancel.

    With proportion p ≤ ½ and δ = η − logit(p), a row gives y·δ − m·log(1 + p·(e^δ − 1)).
    """
    is_mirrored = 2 * events > trials
    events = np.where(is_mirrored, trials - events, events)
    eta = np.where(is_mirrored, -eta, eta)
    terms = trials * special.log_expit(-eta)
    if events.any():
        proportion = events / trials
        delta = eta - special.logit(proportion)
        log_ratio = np.log1p(proportion * np.expm1(np.minimum(delta, 700)))
        log_ratio += np.maximum(delta - 700, 0)
        terms = np.where(events > 0, events * delta - trials * log_ratio, terms)
    return np.asarray(terms.sum(axis=-1))
