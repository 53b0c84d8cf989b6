"""Priors on a statistic's terms, and their distributions on the working scales."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special
lazy from scipy import stats

from bothways.core.data import Array
from bothways.core.errors import InputError, format_list
from bothways.models.observations import Observations
from bothways.models.priors import parse_prior_distributions
from bothways.models.statistics.scales import Scales
from bothways.numerics.t_likelihood import DistributionPrior

type Prior = tuple[float, float] | DistributionPrior

_MAX_WORKING_VALUE = 18.0  # tanh rounds to 1 beyond it


def name_prior_terms(prior: Any, data: Observations) -> Mapping[str, Any] | None:
    """Return `prior` by term. An unnamed prior is that of the only term or contrast."""
    if prior is None or isinstance(prior, Mapping):
        return (
            prior and {data.term_aliases.get(str(key), key): prior[key] for key in prior}
        ) or None
    if data.group_count > 2:
        raise InputError(
            f"prior must name its terms, which are {format_list(data.terms)}, as in "
            f'prior={{"{data.terms[-1]}": (mean, sd)}}.'
        )
    return {data.terms[-1]: prior}


def parse_statistic_priors(prior: Any, data: Observations) -> dict[int, Prior]:
    """Return each prior by its term's index, in order."""
    return parse_prior_distributions(name_prior_terms(prior, data), data.terms)


class WorkingPrior:
    """A `prior` truncated to the domain of a scalar `scale`, and transformed to that scale.

    It has the methods of a frozen SciPy distribution that `DistributionPrior` calls.
    """

    def __init__(self, prior: Prior, scale: Scales) -> None:
        self._prior = DistributionPrior(stats.norm(*prior)) if isinstance(prior, tuple) else prior
        self._scale, domain = scale, scale.convert_from_working(np.array([-np.inf, np.inf]))
        self._start, stop = self._prior.distribution.cdf(domain)
        self._mass, self._end = stop - self._start, 1 - stop
        if not self._mass > 1e-6:
            raise InputError(
                f"the prior has almost no probability between {domain[0]:g} and {domain[1]:g}, "
                "where its term lies. Give the prior in the units of that term."
            )

    def _convert_scores(self, scores: Array) -> Array:
        values = self._scale.convert_to_working(self._prior.compute_quantiles(scores))
        bound = _MAX_WORKING_VALUE if self._scale.is_atanh else 700
        return np.asarray(np.clip(values, -bound, bound))

    def ppf(self, level: Any) -> Array:
        return self._convert_scores(special.ndtri(self._start + level * self._mass))

    def isf(self, level: Any) -> Array:
        return self._convert_scores(-special.ndtri(self._end + level * self._mass))

    def median(self) -> Array:
        return self.ppf(0.5)

    def support(self) -> Array:
        return self._scale.convert_to_working(np.array(self._prior.distribution.support()))

    def cdf(self, x: Array) -> Array:
        probability = self._prior.distribution.cdf(self._scale.convert_from_working(x))
        return np.asarray((probability - self._start) / self._mass)

    def logpdf(self, x: Array) -> Array:
        values = self._scale.convert_from_working(x)
        slope = self._scale.compute_slope(values)
        return np.asarray(self._prior.compute_log_density(values) - np.log(slope * self._mass))


def convert_prior(prior: Prior, scale: Scales) -> Prior:
    """Return `prior` on the scalar working `scale`."""
    is_transformed = scale.is_atanh or scale.is_log
    return DistributionPrior(WorkingPrior(prior, scale)) if is_transformed else prior
