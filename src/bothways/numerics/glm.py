"""Log likelihoods of N generalized linear models, as objectives for optimizers and samplers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from bothways.core.data import Array, select_datasets
from bothways.core.threads import split_into_tiles
from bothways.numerics.cholesky import Cholesky, extract_lower_triangle, unpack_triangle
from bothways.numerics.conditioning import factor_by_qr
from bothways.numerics.least_squares import (
    combine_basis_vectors,
    compute_gram_matrix,
    project_onto_basis,
)
from bothways.numerics.newton import Evaluation, Factorization
from bothways.numerics.patterns import Patterns
from bothways.numerics.row_samples import bound_cubic_remainder, compute_row_variances
from bothways.numerics.targets import NormalPrior


@dataclass(frozen=True)
class RowDerivatives:
    """The log likelihood summed over rows, and each row's gradient and negative Hessian in η."""

    log_likelihood: Array
    gradient: Array
    hessian: Array


class RowWeights(NamedTuple):
    """In resample d of data set b, the events are `events[b]`·`event_weights[:, d]`.

    The trials are `trials`·`trial_weights[:, d]`. `events` is (B, n), `trials` is (n,), and the
    weights are (n, D).
    """

    events: Array
    trials: Array
    event_weights: Array
    trial_weights: Array


class RowScorer(Protocol):
    """The derivatives of m covariate patterns in N resamples, in the dtype of their weights."""

    def select_resamples(self, index: Array) -> Self: ...

    def score_rows(self, eta: Array) -> tuple[Array, Array, Array | bool]:
        """Return the gradient, the negative Hessian, and where nuisance parameters have converged.

        `eta`, (m, B), is for B equal runs of consecutive resamples, and may be overwritten.
        """


type ScorerFactory = Callable[[Array, Array, Array, Array | None, RowWeights], RowScorer]


@dataclass(frozen=True)
class _StatelessScorer:
    compute_scores: Callable[[Array, Array, Array], tuple[Array, Array]]
    response: Array
    weights: Array

    def select_resamples(self, index: Array) -> Self:
        response, weights = self.response.take(index, axis=1), self.weights.take(index, axis=1)
        return replace(self, response=response, weights=weights)

    def score_rows(self, eta: Array) -> tuple[Array, Array, bool]:
        counts = (array.reshape(*eta.shape, -1) for array in (self.response, self.weights))
        gradient, hessian = self.compute_scores(eta[..., None], *counts)
        return gradient.reshape(len(eta), -1), hessian.reshape(len(eta), -1), True


class Nuisance(NamedTuple):
    """A nuisance parameter, scaled to have an information of 1.

    `scores`, (n,), is each row's gradient in it, and `cross_information`, (p,), is that with θ.
    """

    scores: Array
    cross_information: Array


@dataclass(frozen=True)
class GeneralizedLinearModel[Rows: RowDerivatives = RowDerivatives](ABC):
    """The log likelihood of η = θ·q + offset, plus an optional log prior.

    A family implements the two abstract methods. `response` is (N, n). `weights` and `offset` are
    (N or 1, n), and a typical nonzero weight is at least 1. `q` is (N or 1, p, n).

    A regular model has an orthonormal `q`, whose `max_row_norm` gives |Δη| ≤ max_row_norm·|Δθ|.
    Its optional `products` are the packed products of a shared q: all Hessians are then one GEMM.
    A stiff model has the `q` of `standardize_columns`, and uses neither field.
    """

    q: Array
    response: Array
    weights: Array
    max_row_norm: Array
    offset: Array | None = None
    prior: NormalPrior | None = None
    products: Array | None = None
    is_stiff: bool = False

    has_trials: ClassVar[bool] = False  # whether `weights` is an upper bound of `response`

    @abstractmethod
    def differentiate_rows(self, eta: Array, response: Array, weights: Array) -> Rows:
        """The arguments broadcast, with rows on the last axis. `eta` may be overwritten."""

    @abstractmethod
    def compute_recession_signs(self) -> Array:
        """Return ±1 for rows whose likelihood increases as η → ±∞, and 0 for the others, (N, n).

        Where the sign is not 0, the gradient must be at least the negative Hessian in size.
        """

    def compute_scores(self, eta: Array, response: Array, weights: Array) -> tuple[Array, Array]:
        """Return the `gradient` and `hessian` of `differentiate_rows`, perhaps with less work."""
        rows = self.differentiate_rows(eta, response, weights)
        return rows.gradient, rows.hessian

    def prepare_scoring(self, patterns: Patterns) -> ScorerFactory:
        """Return a function that creates the scorer of some data sets' resamples.

        It takes their indices; the patterns' response, weights and optional mask of those that are
        not separated, each (m, N); and the rows' weights.
        """

        def create_scorer(
            _: Array, response: Array, weights: Array, is_retained: Array | None, __: RowWeights
        ) -> RowScorer:
            if is_retained is not None:
                response *= is_retained
                weights *= is_retained
            return _StatelessScorer(self.compute_scores, response, weights)

        return create_scorer

    def __len__(self) -> int:
        return len(self.response)

    @property
    def design_size(self) -> int:
        return int(self.q[0].size)

    def select_datasets(self, index: Array) -> Self:
        return replace(
            self,
            q=select_datasets(self.q, index),
            response=self.response[index],
            weights=select_datasets(self.weights, index),
            max_row_norm=select_datasets(self.max_row_norm, index),
            offset=None if self.offset is None else select_datasets(self.offset, index),
            prior=self.prior and self.prior.select_datasets(index),
        )

    @property
    def design_rows(self) -> int:
        return int(self.q.shape[2])

    def select_rows(self, rows: Array, multipliers: Array) -> Self:
        """Return one data set's `rows`, (m,), with their weights times `multipliers`, (N, m)."""
        return replace(
            self,
            q=self.q.take(rows, axis=2),
            response=self.response[:, rows] * multipliers,
            weights=self.weights[:, rows] * multipliers,
            offset=None if self.offset is None else self.offset[:, rows],
        )

    def merge_rows(self, patterns: Patterns) -> Self:
        """Return the model with a row for each pattern. It must have no nuisance parameter."""
        return replace(
            self,
            q=patterns.select_columns(self.q),
            response=patterns.sum_rows(self.response),
            weights=patterns.sum_rows(self.weights),
            offset=None if self.offset is None else patterns.select_columns(self.offset),
        )

    def fix_nuisance(self, theta: Array) -> tuple[GeneralizedLinearModel[Any], Nuisance]:
        """Return one data set's model with any nuisance parameter at its estimate for `theta`."""
        return self, Nuisance(np.zeros(self.design_rows), np.zeros(theta.shape[1]))

    def measure_rows(self, center: Array, covariance: Array) -> Array:
        variances = compute_row_variances(self.q[0], covariance)
        hessian = self.compute_derivatives(center[None]).hessian[0]
        return np.asarray(bound_cubic_remainder(hessian, variances) * np.sqrt(variances))

    def drop_rows(self, mask: Array) -> Self:
        return replace(self, response=self.response * ~mask, weights=self.weights * ~mask)

    def compute_derivatives(self, theta: Array) -> Rows:
        eta = combine_basis_vectors(self.q, theta)
        eta = eta if self.offset is None else eta + self.offset
        return self.differentiate_rows(eta, self.response, self.weights)

    def factor_gram(self, weights: Array, tolerance: float = 1e-12) -> Cholesky:
        """Factor q diag(weights) qᵀ plus the prior's precision.

        Pivots below `tolerance` times their diagonal entry are dropped.
        """
        if self.products is None:
            precision = 0 if self.prior is None else self.prior.precision
            return Cholesky(
                extract_lower_triangle(compute_gram_matrix(self.q, weights) + precision),
                1e-22,
                tolerance,
            )
        return Cholesky(
            unpack_triangle(self.products @ weights.T, self.q.shape[1]), 1e-22, tolerance
        )

    def factor_information(self, hessian: Array) -> tuple[Factorization, Array]:
        """Return the information's factors and reciprocal condition number, from the rows'."""
        if self.is_stiff:
            prior_rows = [] if self.prior is None else [self.prior.rows]
            return factor_by_qr((self.q * np.sqrt(hessian)[:, None]).mT, *prior_rows)
        factors = self.factor_gram(hessian)
        return factors, factors.pivots.min(axis=0) / factors.pivots.max(axis=0)

    def evaluate(self, theta: Array, exact: bool = False) -> Evaluation:
        rows = self.compute_derivatives(theta)
        value, gradient = rows.log_likelihood, project_onto_basis(self.q, rows.gradient)
        if self.prior is not None:
            value = value + self.prior.compute_log_density(theta[:, None])[:, 0]
            gradient = gradient + self.prior.compute_gradient(theta[:, None])[:, 0]
        return Evaluation(value, gradient, *self.factor_information(rows.hessian))

    def measure_step(self, theta: Array, step: Array) -> tuple[Array, Array]:
        """The size bounds Δη, relative to η if stiff. The trust radius lets η double."""
        if self.is_stiff:
            changes = np.abs(combine_basis_vectors(self.q, step)) / (
                5 + np.abs(combine_basis_vectors(self.q, theta))
            )
            ratio = np.where(self.weights > 0, changes, 0).max(axis=1)
            return 5 * ratio, ratio
        size, max_eta = (
            np.sqrt(np.einsum("np,np->n", vector, vector)) * self.max_row_norm
            for vector in (step, theta)
        )
        return size, size / (5 + max_eta)

    def _differentiate_tile(self, points: Array, tile: slice) -> Rows:
        eta = points @ self.q[..., tile]
        eta = eta if self.offset is None else eta + self.offset[:, None, tile]
        counts = self.response[:, None, tile], self.weights[:, None, tile]
        return self.differentiate_rows(eta, *counts)

    def compute_log_density(self, points: Array) -> Array:
        assert self.prior is not None
        total = self.prior.compute_log_density(points)
        for tile in split_into_tiles(self.q.shape[2], 2**18 // total.size):
            total += self._differentiate_tile(points, tile).log_likelihood
        return total

    def compute_gradient(self, points: Array) -> Array:
        assert self.prior is not None
        total = self.prior.compute_gradient(points)
        for tile in split_into_tiles(self.q.shape[2], 1024):
            total += self._differentiate_tile(points, tile).gradient @ self.q[..., tile].mT
        return total
