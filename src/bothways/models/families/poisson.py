"""Poisson regression with the log link."""

from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.models.absorbed.poisson import AbsorbedPoissonSolver
from bothways.models.absorbed.worlds import AbsorbedWorlds
from bothways.models.base import Estimand
from bothways.models.batches import Feature
from bothways.models.family import Family
from bothways.models.glm_fit import GlmFit
from bothways.models.links import LOG
from bothways.models.weighting import compute_selection_scores
from bothways.models.worlds import AUTOCORRELATION, INFORMATIVE, Worlds
from bothways.numerics.absorbed.poisson import fit_poisson
from bothways.numerics.absorbed.projection import Factors
from bothways.numerics.glm import GeneralizedLinearModel, RowDerivatives
from bothways.numerics.least_squares import project_onto_basis
from bothways.numerics.targets import MAX_FLOAT32_EVENTS, sum_over_rows


class PoissonModel(GeneralizedLinearModel):
    """A row's log likelihood is response·η − weights·exp(η), so weights multiply both fields."""

    def differentiate_rows(self, eta: Array, response: Array, weights: Array) -> RowDerivatives:
        mean = weights * np.exp(np.clip(eta, -600, 600))
        return RowDerivatives(np.vecdot(response, eta) - mean.sum(axis=-1), response - mean, mean)

    def compute_scores(self, eta: Array, response: Array, weights: Array) -> tuple[Array, Array]:
        mean = weights * np.exp(eta, out=eta)
        return response - mean, mean

    def compute_log_density(self, points: Array) -> Array:
        """Use float32 where its error, about 3e-7 for each event, is negligible."""
        if self.is_stiff:
            return super().compute_log_density(points)
        assert self.prior is not None
        log_exposure = np.log(self.weights[0]) + (0 if self.offset is None else self.offset[0])
        dtype = np.float32 if self.response.sum(axis=1).max() <= MAX_FLOAT32_EVENTS else np.float64
        log_exposure = log_exposure.astype(dtype)

        def sum_means(eta: Array, rows: slice) -> Array:
            eta += log_exposure[rows, None]
            return np.asarray(np.exp(eta, out=eta).sum(axis=1))

        linear = np.matvec(points, project_onto_basis(self.q, self.response))
        total = sum_over_rows(points, self.q.astype(dtype, copy=False), sum_means)
        return np.asarray(linear - total + self.prior.compute_log_density(points))

    def compute_recession_signs(self) -> Array:
        return np.asarray(-1.0 * (self.response == 0))


class PoissonFit(GlmFit):
    likelihood_type: ClassVar[type[GeneralizedLinearModel[Any]]] = PoissonModel

    @cached_property
    def null_coordinates(self) -> Array:
        """The model with one rate for all rows."""
        offset = np.zeros(self.data.y.shape[1]) if self.offset is None else self.offset
        log_events = np.log(np.where(self.event_count > 0, self.event_count, 0.5))
        log_rate = log_events - special.logsumexp(offset, b=self.row_weights.reshape(offset.shape))
        return np.asarray(log_rate[:, None] * self.basis.q.sum(axis=2))

    @cached_property
    def has_extreme_counts(self) -> bool:
        """The regular kernels treat means below 1e-8 as 0, and square the range of the means."""
        positive = self.response[self.response > 0]
        return bool(positive.min(initial=1) < 1e-4 or positive.max(initial=1) > 1e7)

    @property
    def event_count(self) -> Array:
        return np.asarray(self.response.sum(axis=1))

    @property
    def overdispersion(self) -> Array:
        return self._compute_overdispersion(min_ratio=1.2, max_p_value=0.01)

    def flag_likelihood_assumptions(self, result: Estimates) -> Estimates:
        has_fractions = (self.data.y % 1 != 0).any(axis=1, keepdims=True)
        if self.data.precision_weights is not None:  # y may be a count per exposure
            is_integer = np.isclose(self.response, self.response.round(), rtol=1e-9, atol=1e-6)
            has_fractions &= ~is_integer.all(axis=1, keepdims=True)
        return result.flag(has_fractions, "failed: needs integer counts").flag(
            self.overdispersion > 1, "caution: the counts are overdispersed, so this is too narrow"
        )


class AbsorbedPoissonFit(AbsorbedPoissonSolver, PoissonFit):
    """The solver's estimates, with the diagnostics of `PoissonFit`."""


class PoissonWorlds(Worlds):
    reference_method = "bayes"
    descriptions = frozendict(
        fitted="the fitted model is true",
        no_effect="every slope is zero",
        overdispersed="negative binomial counts, with variance mean + mean^2",
        clustered="a lognormal factor with mean 1 and log SD 0.5 shared within each cluster",
        informative=INFORMATIVE,
    )

    def compute_row_information(self, mean: Array) -> Array:
        """Return the expected information on η of rows with `mean`, in the fitted model."""
        return mean

    def sample_rates(self, rng: np.random.Generator, mean: Array) -> Array:
        """Return independent rates with expectation `mean`, given which the counts are Poisson."""
        return rng.exponential(mean) if self.world == "overdispersed" else mean

    def sample_response(self, rng: np.random.Generator, eta: Array) -> Array:
        mean = np.broadcast_to(np.exp(eta), (self.block, eta.shape[-1]))
        if self.world == "informative":
            scores = compute_selection_scores(self.data, self.compute_row_information(mean[0]))
            mean = mean * (1 + 0.5 * scores)
        mean = self.sample_rates(rng, mean)
        if self.world == "clustered":
            mean = mean * np.exp(0.5 * self.sample_cluster_effects(rng) - 0.125)
        if (weights := self.data.precision_weights) is not None:  # y is a count per exposure
            return np.asarray(rng.poisson(mean * weights) / weights)
        return np.asarray(rng.poisson(mean))


class AbsorbedPoissonWorlds(AbsorbedWorlds, PoissonWorlds):
    reference_method = "jackknife"
    descriptions = PoissonWorlds.descriptions | {
        "serial": "a lognormal factor with mean 1, log SD 0.5 and autocorrelation "
        f"{AUTOCORRELATION} within each unit"
    }

    @cached_property
    def true_coefficients(self) -> Array:
        """A separated term has no finite estimate, so its true value is 0."""
        coefficients = np.nan_to_num(self.coefficients, posinf=0, neginf=0)
        return np.asarray(coefficients * (self.world != "no_effect"))

    @cached_property
    def effects(self) -> Array:
        """A level with no events has an effect of −∞, and so has no events in any world."""
        eta, weights = Worlds.compute_linear_predictor(self), self.data.likelihood_weights
        weights = np.ones(len(eta)) if weights is None else weights
        factors, events = Factors(self.data.absorbed), self.data.y[0] * weights
        with np.errstate(all="ignore"):
            solution = fit_poisson(factors, np.empty((0, len(eta))), events, eta + np.log(weights))
            return np.asarray(np.log(solution.mean / weights) - eta)

    def sample_response(self, rng: np.random.Generator, eta: Array) -> Array:
        if self.world == "serial":
            eta = eta + 0.5 * self.sample_serial_errors(rng) - 0.125
        return super().sample_response(rng, eta)


def _find_negative_response(y: Array, trials: Array) -> tuple[int, str] | None:
    return (int(np.argmax(y < 0)), "a count cannot be negative") if (y < 0).any() else None


FAMILY = Family(
    "poisson",
    "a Poisson regression",
    Estimand(exp_names=("rate", "rate ratio")),
    ("jackknife", "robust", "quasi", "mle", "pairs", "bayes", "bayes_bootstrap"),
    "normal with SD 2.5 in log rate on each coefficient of the centred and scaled model, around "
    "the model with one rate",
    fit_type=PoissonFit,
    worlds_type=PoissonWorlds,
    features=frozenset({Feature.OFFSET, Feature.WEIGHTS, Feature.TWO_WAY, Feature.ABSORBED}),
    fit_type_by_feature=frozendict({Feature.ABSORBED: AbsorbedPoissonFit}),
    fields_by_feature=frozendict({Feature.ABSORBED: {"worlds_type": AbsorbedPoissonWorlds}}),
    distribution="Poisson counts",
    link=LOG,
    mean_name="rate",
    has_exposure=True,
    find_invalid_response=_find_negative_response,
)
