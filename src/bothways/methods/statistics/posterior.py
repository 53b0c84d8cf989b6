"""The posteriors of means and of correlations under normal models, independent across groups."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
from scipy import special
lazy from scipy import stats

from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.base import BuiltIn
from bothways.methods.percentiles import compute_percentile_interval
from bothways.models.observations import Observations
from bothways.models.statistics.moment_fit import MomentFit
from bothways.models.statistics.priors import Prior, WorkingPrior, parse_statistic_priors
from bothways.models.statistics.registry import get_statistic_fit
from bothways.models.statistics.scales import ATANH, find_single_terms
from bothways.numerics.draws import Draws
from bothways.numerics.statistic_posteriors import BehrensFisher, compute_correlation_log_likelihood
from bothways.numerics.t_likelihood import DistributionPrior, tabulate_posterior

_EXACT_FIELDS = ("std_error", "conf_low", "conf_high", "below", "above")


@dataclass(frozen=True)
class _MeanPosteriors:
    """Each group's mean is `means` + `scales` × t(`df`). The shapes are (G, B, 1) and (G,)."""

    means: Array
    scales: Array
    df: Array

    def sample_groups(self, rng: np.random.Generator, draw_count: int) -> Array:
        size = (*self.means.shape[:2], draw_count)
        return np.asarray(self.means + self.scales * rng.standard_t(self.df[:, None, None], size))

    def summarize_contrast(
        self, data: Observations, weights: Array, null: float, tail: float
    ) -> Any:
        """Return `_EXACT_FIELDS`, each (B, 1), for a sum of up to two means, or else None."""
        jacobian = data.compute_jacobian(weights, self.means)
        if data.has_quotient(weights) or len(jacobian) > 2:
            return None
        center, df = data.combine_groups(weights, self.means), self.df[list(jacobian)]
        scales = np.array([abs(slope) * self.scales[g] for g, slope in jacobian.items()])
        sd = np.linalg.norm(scales.T * np.sqrt(df / np.maximum(df - 2, 0)), axis=-1).T
        distance = -np.abs(null - center)
        if len(jacobian) == 1:
            quantile = special.stdtrit(df, tail) * scales[0]
            beyond = special.stdtr(df, distance / scales[0])
        else:
            distribution = BehrensFisher(scales, df[:, None])
            quantile = distribution.compute_lower_quantile(tail)
            beyond = distribution.compute_cdf(distance)
        tails = np.where(null < center, [beyond, 1 - beyond], [1 - beyond, beyond])
        return sd, center + quantile, center - quantile, *tails


class _CorrelationPosteriors:
    """Each group's posterior of atanh ρ, tabulated in cells. `means` is (G, B, 1)."""

    def __init__(self, correlations: Array, counts: Array, prior: Prior | None) -> None:
        prior = prior or DistributionPrior(stats.uniform(-1, 2))
        working_prior = DistributionPrior(WorkingPrior(prior, ATANH))
        self.means, self._sds = np.full((2, *correlations.shape), np.nan)
        self._tables = np.empty(correlations.shape[:2], object)
        for index in np.ndindex(self._tables.shape):
            z, n = float(np.arctanh(correlations[index][0])), int(counts[index[0]])
            self._tables[index] = np.full(2, np.nan), np.arange(2.0)
            if np.isfinite(z):
                compute = partial(compute_correlation_log_likelihood, observed_z=z, n=n)
                edges, mass = tabulate_posterior(working_prior, z, n**-0.5, n, compute)
                midpoints = np.tanh((edges[1:] + edges[:-1]) / 2)
                self.means[index] = mean = mass @ midpoints
                self._sds[index] = np.sqrt(mass @ (midpoints - mean) ** 2)
                self._tables[index] = np.tanh(edges), np.append(0, mass.cumsum())

    def sample_groups(self, rng: np.random.Generator, draw_count: int) -> Array:
        draws = [np.interp(rng.random(draw_count), cdf, edges) for edges, cdf in self._tables.flat]
        return np.reshape(draws, (*self._tables.shape, draw_count))

    def summarize_contrast(
        self, data: Observations, weights: Array, null: float, tail: float
    ) -> Any:
        """Return `_EXACT_FIELDS`, each (B, 1), for one group's correlation, or else None."""
        if not 0 <= (group := find_single_terms(weights[None])[0]) < data.group_count:
            return None
        low, high, below = np.transpose(
            [
                [*np.interp([tail, 1 - tail], cdf, edges), np.interp(null, edges, cdf / cdf[-1])]
                for edges, cdf in self._tables[group]
            ]
        )[..., None]
        return self._sds[group], low, high, below, 1 - below


type _Posteriors = _MeanPosteriors | _CorrelationPosteriors


def _sample_contrasts(
    fit: MomentFit, posteriors: _Posteriors, context: Context
) -> tuple[Array, Array]:
    """Return draws of the contrasts, (B, K, D), and of the reference group, (B, D)."""
    values = posteriors.sample_groups(context.stream.create_generator(), context.draws)
    return fit.combine_groups(values), values[0]


def _sample_first_dataset(fit: MomentFit, posteriors: _Posteriors, context: Context) -> Array:
    return np.asarray(_sample_contrasts(fit, posteriors, context)[0][0].T)


def summarize_statistic_posterior(
    data: Observations, context: Context, prior: Any, robust_posterior: BuiltIn
) -> Estimates:
    """Return exact summaries where they exist. Ratios and sums of many groups are sampled.

    `robust_posterior` is `bayes_robust` with the same `prior`.
    """
    data = data if data.cluster is None else replace(data, cluster=None)
    fit, priors = (
        cast(MomentFit, get_statistic_fit(data, context)),
        parse_statistic_priors(prior, data),
    )
    if priors and data.levels:
        raise InputError(
            'method "bayes" takes no prior together with by. Use bayes_robust, which takes a prior '
            "on any term."
        )
    posteriors: _Posteriors
    if data.is_correlation:
        posteriors = _CorrelationPosteriors(fit.group_estimates, data.unit_counts, priors.get(0))
    elif priors:  # for one mean, both posteriors are the prior times t(n − 1)
        return robust_posterior(data, context)
    else:
        scales = np.sqrt([fit.covariances[g, g] for g in range(data.group_count)])
        posteriors = _MeanPosteriors(
            fit.group_estimates, scales, np.maximum(data.unit_counts - 1, 1)
        )
    center = fit.combine_groups(posteriors.means)[..., 0]
    summaries = [
        posteriors.summarize_contrast(data, weights, null, context.tail)
        for weights, null in zip(context.contrasts, context.null)
    ]
    is_sampled = np.array([summary is None for summary in summaries])
    result = Estimates(center, *np.zeros((3, 1)))
    if is_sampled.any():
        values, reference = _sample_contrasts(fit, posteriors, context)
        result = compute_percentile_interval(center, Draws(values - center[..., None]), context)
        result = fit.flag_unbounded_quotients(
            result, fit.compute_sign_change_rate(reference), context.tail
        )
    fields: Any = {
        name: np.broadcast_to(getattr(result, name), center.shape).copy() for name in _EXACT_FIELDS
    }
    for index in np.flatnonzero(~is_sampled):
        for name, column in zip(_EXACT_FIELDS, summaries[index]):
            fields[name][:, index] = column[:, 0]
    return replace(
        result,
        **fields,
        mc_error=np.where(is_sampled, result.mc_error, 0),
        flags=tuple((mask & is_sampled, status) for mask, status in result.flags),
        draws=partial(_sample_first_dataset, fit, posteriors, replace(context, shared={})),
    )
