"""Logistic regression. `numerics.logistic` has its likelihood, with tuned kernels."""

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.models.base import Estimand
from bothways.models.batches import Feature
from bothways.models.family import Family
from bothways.models.glm_fit import GlmFit
from bothways.models.links import LOGIT
from bothways.models.validation import find_invalid_count
from bothways.models.weighting import compute_selection_scores
from bothways.models.worlds import INFORMATIVE, Worlds
from bothways.numerics.logistic import LogisticModel
from bothways.numerics.units import Units, build_units


class BinomialFit(GlmFit):
    likelihood_type = LogisticModel

    @property
    def event_count(self) -> Array:
        """The count of the rarer outcome."""
        events = self.response.sum(axis=1)
        return np.asarray(np.minimum(events, self.row_weights.sum() - events))

    @property
    def overdispersion(self) -> Array:
        """Binary rows carry no information about it."""
        if self.data.trials is None:
            return super().overdispersion
        return self._compute_overdispersion(min_ratio=1.5, max_p_value=0.001)

    def _build_units(self, q: Array, amplification: Array) -> Units:
        """Without clusters the unit is the trial, and a row represents all of its trials."""
        events, trials = self.response, self.row_weights
        if self.data.cluster is not None or not self._has_grouped_trials:
            return super()._build_units(q, amplification)
        mean = self.merge_fits([rows.mean for rows in self._rows])
        hessian = self.merge_fits([rows.hessian for rows in self._rows])
        squares = events * (1 - mean) ** 2 + (trials - events) * mean**2
        residual_norms = np.where(hessian > 0, np.sqrt(squares * trials / hessian), 0)
        return build_units(q, residual_norms, None, self.data.observations_per_row, amplification)

    @property
    def _has_grouped_trials(self) -> bool:
        return self.data.trials is not None and bool(self.data.trials.max() > 1)

    def count_row_units(self, index: int) -> Array | None:
        """The unit is the trial, so a row's two outcomes are resampled separately."""
        data = self.data
        if data.trials is None or not self._has_grouped_trials:
            return data.frequencies
        counts = np.stack([data.y[index], data.trials - data.y[index]])
        return counts if data.frequencies is None else counts * data.frequencies


class LogisticWorlds(Worlds):
    reference_method = "firth"
    descriptions = frozendict(
        fitted="the fitted model is true",
        no_effect="every slope is zero",
        strong="every slope is doubled",
        rare="the odds of the rarer outcome are a quarter of the fitted ones",
        clustered="half of the error variance shared within each cluster",
        informative=INFORMATIVE,
    )

    def sample_response(self, rng: np.random.Generator, eta: Array) -> Array:
        probabilities = special.expit(eta)
        if self.world == "informative":
            variances = np.maximum(probabilities * (1 - probabilities), 1e-12)
            shift = variances * compute_selection_scores(self.data, variances)
            probabilities = np.clip(probabilities + 0.9 * shift, 0, 1)
        if self.world == "clustered":
            # A probit cluster effect correlates rows and preserves their marginal probabilities.
            probits = np.sqrt(2) * special.ndtri(probabilities) + self.sample_cluster_effects(rng)
            probabilities = special.ndtr(probits)
        trials = 1 if self.data.trials is None else self.data.trials.astype(np.int64)
        return rng.binomial(trials, probabilities, (self.block, len(eta)))


FAMILY = Family(
    "binomial",
    "a logistic regression",
    Estimand(exp_names=("odds", "odds ratio")),
    ("firth", "mle", "pairs", "bayes", "bayes_bootstrap"),
    "N(0, 2.5²) in log odds on each coefficient of the centred and scaled model",
    fit_type=BinomialFit,
    worlds_type=LogisticWorlds,
    features=frozenset({Feature.OFFSET, Feature.WEIGHTS, Feature.TWO_WAY}),
    distribution="that the logistic model holds",
    link=LOGIT,
    mean_name="risk",
    has_trials=True,
    find_invalid_response=find_invalid_count,
)
