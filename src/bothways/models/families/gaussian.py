"""The linear model."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from bothways.core.data import Array
from bothways.models.absorbed.gaussian import AbsorbedGaussianFit
from bothways.models.absorbed.worlds import AbsorbedWorlds
from bothways.models.base import Estimand
from bothways.models.batches import Feature
from bothways.models.family import Family
from bothways.models.gaussian_fit import GaussianFit
from bothways.models.random_intercept_fit import RandomInterceptFit
from bothways.models.random_intercept_worlds import RandomInterceptWorlds
from bothways.models.weighting import compute_selection_scores
from bothways.models.worlds import AUTOCORRELATION, INFORMATIVE, Worlds
from bothways.numerics.units import compute_inverse_power

ERROR_SAMPLERS: dict[str, Callable[[np.random.Generator, Any], Array]] = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "t4": lambda rng, shape: rng.standard_t(4, shape),
    "skewed": lambda rng, shape: rng.standard_exponential(shape) - 1,
    "contaminated": lambda rng, shape: (
        rng.standard_normal(shape) * (1 + 9 * (rng.random(shape) < 0.1))
    ),
    "hetero": lambda rng, shape: rng.standard_normal(shape),  # `Linear` scales it by abs(x1)/3
}


class LinearWorlds(Worlds):
    reference_method = "ols"
    descriptions = frozendict(
        normal="normal errors with one variance",
        heavy_tails="t(4) errors",
        skewed="Exp(1) - 1 errors",
        leverage="normal errors with variance proportional to leverage",
        clustered="half of the error variance shared within each cluster",
        informative=INFORMATIVE,
        own_residuals="the data's own residuals with random signs",
    )
    data_dependent = ("own_residuals",)
    max_block_size = 256

    @property
    def parameter_count(self) -> int:
        return len(self.coefficients)

    def sample_errors(self, rng: np.random.Generator) -> Array:
        distribution = {"heavy_tails": "t4", "skewed": "skewed"}.get(self.world, "normal")
        return ERROR_SAMPLERS[distribution](rng, (self.block, len(self.residuals)))

    def sample_response(self, rng: np.random.Generator, eta: Array) -> Array:
        n, p, weights = len(eta), self.parameter_count, self.data.likelihood_weights
        roots = 1 if weights is None else np.sqrt(weights)
        if self.world == "own_residuals":
            cluster = np.arange(n) if self.data.cluster is None else self.data.cluster
            signs = rng.choice([-1.0, 1.0], (self.block, cluster.max() + 1))[:, cluster]
            return np.asarray(
                eta + signs * self.residuals / roots * compute_inverse_power(1 - self.leverage, 0.5)
            )
        errors = self.sample_errors(rng)
        if self.world == "leverage":
            errors *= np.sqrt(self.leverage * n / p)
        if self.world == "clustered":
            errors += self.sample_cluster_effects(rng)
        if self.world == "informative":
            scores = compute_selection_scores(self.data)
            errors = np.sqrt(0.8) * errors + np.sqrt(0.2) * scores / np.sqrt(np.mean(scores**2))
        if self.data.precision_weights is not None:
            errors /= roots
        variance = 2 if self.world in ("heavy_tails", "clustered") else 1
        errors *= np.sqrt((self.residuals @ self.residuals or 1) / (n - p) / variance)
        return np.asarray(eta + errors)


class AbsorbedLinearWorlds(AbsorbedWorlds, LinearWorlds):
    descriptions = LinearWorlds.descriptions | {
        "serial": f"errors with autocorrelation {AUTOCORRELATION} within each unit"
    }

    @property
    def parameter_count(self) -> int:
        return round(float(self.leverage.sum()))

    @cached_property
    def effects(self) -> Array:
        weights = self.data.likelihood_weights
        fitted = self.data.y[0] - self.residuals / (1 if weights is None else np.sqrt(weights))
        return np.asarray(fitted - Worlds.compute_linear_predictor(self))

    def sample_errors(self, rng: np.random.Generator) -> Array:
        is_serial = self.world == "serial"
        return self.sample_serial_errors(rng) if is_serial else super().sample_errors(rng)


_RANDOM_INTERCEPT_FIELDS = frozendict(
    default_prior="flat on the coefficients, log σ and log(σ² + n̄τ²), where τ is the group SD "
    "and n̄ the mean group size (Box and Tiao's prior)",
    estimator="generalized least squares",
    worlds_type=RandomInterceptWorlds,
    distribution="normal errors and a normal random intercept",
)

FAMILY = Family(
    "gaussian",
    "a linear regression",
    Estimand(),
    (
        "jackknife",
        "robust",
        "ols",
        "reml",
        "kenward_roger",
        "bayes",
        "pairs",
        "wild",
        "bayes_bootstrap",
        "huber",
        "bayes_t",
    ),
    "flat on the coefficients and proportional to 1/σ on the error scale",
    "least squares",
    fit_type=GaussianFit,
    worlds_type=LinearWorlds,
    distribution="normal errors with one variance",
    features=frozenset(Feature),
    fit_type_by_feature=frozendict(
        {Feature.ABSORBED: AbsorbedGaussianFit, Feature.RANDOM_INTERCEPT: RandomInterceptFit}
    ),
    fields_by_feature=frozendict(
        {
            Feature.ABSORBED: {"worlds_type": AbsorbedLinearWorlds},
            Feature.RANDOM_INTERCEPT: _RANDOM_INTERCEPT_FIELDS,
        }
    ),
)
