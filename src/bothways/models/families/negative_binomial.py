"""Negative binomial regression. `numerics.negative_binomial` has its likelihood."""

from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.streams import Stream
from bothways.models.batches import ROW_FEATURES, Feature
from bothways.models.families import poisson
from bothways.models.glm_fit import Subset
from bothways.models.worlds import INFORMATIVE
from bothways.numerics.expansions.posterior import PosteriorSample
from bothways.numerics.glm import GeneralizedLinearModel
from bothways.numerics.negative_binomial import POISSON_SIZE, NegativeBinomialModel
from bothways.numerics.negative_binomial_posterior import sample_joint_posterior


class NegativeBinomialFit(poisson.PoissonFit):
    """Standard errors treat θ as fixed at its estimate; refits and profiles re-estimate it."""

    likelihood_type = NegativeBinomialModel

    def _attach_counts(self, subset: Subset) -> Subset:
        model = cast(NegativeBinomialModel, subset.model)
        return subset._replace(model=model.attach_counts(self.data.y[subset.indices]))

    def select_regular(self, index: Array) -> Subset:
        return self._attach_counts(super().select_regular(index))

    def select_stiff(self, index: Array) -> Subset:
        return self._attach_counts(super().select_stiff(index))

    def prepare_refit_model(
        self, model: GeneralizedLinearModel[Any], index: Array
    ) -> GeneralizedLinearModel[Any]:
        size = np.minimum(self.size[index], POISSON_SIZE)
        return replace(cast(NegativeBinomialModel, model), start_size=size)

    def sample_posterior(
        self, model: GeneralizedLinearModel[Any], mode: Array, draw_count: int, stream: Stream
    ) -> PosteriorSample:
        model = cast(NegativeBinomialModel, model)
        return sample_joint_posterior(model, self.patterns, mode, draw_count, stream)

    @cached_property
    def _rows(self) -> list[Any]:
        """Use the expected information, as IRLS does."""
        observed = [(fit.model, fit.model.compute_derivatives(fit.theta)) for _, fit in self.fits]
        return [
            replace(rows, hessian=model.weights / (1 / rows.mean + 1 / rows.size[:, None]))
            for model, rows in observed
        ]

    @cached_property
    def size(self) -> Array:
        """The maximum-likelihood estimate of θ, (B,)."""
        size = self.merge_fits([rows.size for rows in self._rows])
        return np.where(size == POISSON_SIZE, np.inf, size)

    @property
    def overdispersion(self) -> Array:
        """θ accounts for it."""
        return np.full((len(self.data), 1), np.nan)

    def flag_likelihood_assumptions(self, result: Estimates) -> Estimates:
        """Averages of counts vary less than the single counts that the likelihood of θ assumes."""
        has_fractions = (self.data.y % 1 != 0).any(axis=1, keepdims=True)
        status = "caution: theta is overestimated from averaged counts; use totals and an offset"
        return super().flag_likelihood_assumptions(result).flag(has_fractions, status)

    @property
    def nuisance_parameters(self) -> dict[str, float]:
        return {"theta": float(self.size[0])}

    def describe_nuisance_parameters(self) -> list[str]:
        prefix = "The variance is mean + mean^2/theta, and maximum likelihood gives theta ="
        if np.isinf(size := self.size[0]):
            return [
                f"{prefix} infinity: the counts vary no more than Poisson counts, so the fit is "
                "that of a Poisson regression."
            ]
        return [f"{prefix} {size:.4g}. A smaller theta means more overdispersion."]


class NegativeBinomialWorlds(poisson.PoissonWorlds):
    descriptions = frozendict(
        fitted="the fitted model is true",
        no_effect="every slope is zero",
        poisson="Poisson counts, with theta infinite",
        linear_variance="the variance is proportional to the mean, and at least twice the mean",
        zero_inflated="30% of the counts are structural zeros, with the means unchanged",
        clustered=poisson.PoissonWorlds.descriptions["clustered"],
        informative=INFORMATIVE,
    )

    @cached_property
    def size(self) -> float:
        return float(NegativeBinomialFit(self.data, np.eye(len(self.coefficients))).size[0])

    def compute_row_information(self, mean: Array) -> Array:
        return mean / (1 + mean / self.size)

    def sample_rates(self, rng: np.random.Generator, mean: Array) -> Array:
        """A row with precision weight w is the average of w counts."""
        weights = 1 if self.data.precision_weights is None else self.data.precision_weights
        if self.world == "zero_inflated":
            mean = mean * (rng.random(mean.shape) < 0.7) / 0.7
        if self.world == "linear_variance":
            scale = max(mean[0].mean() / self.size, 1) / weights
            return np.asarray(rng.gamma(mean / scale, scale))
        if self.world == "poisson" or np.isinf(self.size):
            return mean
        return np.asarray(rng.gamma(self.size * weights, mean / (self.size * weights)))


FAMILY = replace(
    poisson.FAMILY,
    kind="negative_binomial",
    subject="a negative binomial regression",
    default_methods=("jackknife", "robust", "mle", "pairs", "bayes", "bayes_bootstrap"),
    default_prior=f"{poisson.FAMILY.default_prior}, and exponential with mean 1 on 1/√θ",
    fit_type=NegativeBinomialFit,
    worlds_type=NegativeBinomialWorlds,
    distribution="negative binomial counts",
    features=ROW_FEATURES | {Feature.TWO_WAY},
    fit_type_by_feature=frozendict(),
)
