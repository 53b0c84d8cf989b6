"""A prior combined with the jackknife's t likelihood."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special
lazy from scipy import stats

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.base import Sampled
from bothways.methods.percentiles import summarize_posterior_draws
from bothways.methods.robust_effects import sample_effects
from bothways.methods.sandwich import Jackknife
from bothways.methods.statistics.robust_likelihood import summarize_robust_posterior
from bothways.models.batches import Regression
from bothways.models.fit import Fit
from bothways.models.functional_fit import FunctionalFit
from bothways.models.observations import Observations
from bothways.models.priors import (
    Priors,
    build_prior_problems,
    list_prior_terms,
    parse_prior_distributions,
)
from bothways.models.registry import get_fit
from bothways.models.statistic_definition import STATISTIC_KINDS
from bothways.models.two_way import compute_jackknife_influence
from bothways.numerics.scale_mixture import build_scale_mixture
from bothways.numerics.t_likelihood import (
    DistributionPrior,
    sample_several_priors,
    summarize_one_prior,
)

_UNUSABLE_STATUS = "failed: a term with a prior has no finite estimate and standard error"


@dataclass(frozen=True)
class BayesRobust(Sampled):
    """The posterior from a prior and the jackknife's t likelihood; under a flat prior, `jackknife`.

    This is Müller's sandwich posterior with a small-sample correction: the estimates are
    N(θ, V/w), for the jackknife's covariance V over a², and w ~ Gamma(df/2, rate df/2). For a
    statistic, V and df are those of `t`, or if it is not smooth, the bootstrap's and n − 1.
    """

    prior: Priors | None = None

    name = "bayes_robust"
    kinds = (*Jackknife.kinds, *STATISTIC_KINDS)
    features = Jackknife.features
    school = "bayesian"
    handles_clusters = True
    averaging = "fit"

    def __call__(self, data: Regression | Observations, context: Context) -> Estimates:
        context = replace(context, draws=self.draws or context.draws)
        if isinstance(data, Observations):
            return summarize_robust_posterior(data, context, self.prior, _summarize_posterior)
        flat, fit = Jackknife()(data, context), get_fit(data, context)
        if not (priors := parse_prior_distributions(self.prior, list_prior_terms(data))):
            return flat
        df = np.broadcast_to(Jackknife().compute_df(fit), flat.estimate.shape)
        if isinstance(fit, FunctionalFit) and min(priors) < len(data.terms):
            return _summarize_effect_draws(priors, fit, df, flat, context)
        prior_fits = [get_fit(*problem) for problem in build_prior_problems(data, list(priors))]
        estimates, roots = _build_likelihood(prior_fits, fit, flat.std_error)
        return _summarize_posterior(list(priors.values()), estimates, roots, df, flat, context)


def _summarize_effect_draws(
    priors: dict[int, Any], fit: FunctionalFit, df: Array, flat: Estimates, context: Context
) -> Estimates:
    """Evaluate nonlinear effects at draws of the coefficients, some of which have `priors`.

    Any priors on effects then multiply a t likelihood that is matched to those draws.
    """
    p = len(fit.data.terms)
    coefficient_priors = {index: prior for index, prior in priors.items() if index < p}
    effect_priors = {index - p: prior for index, prior in priors.items() if index >= p}
    prior_contrasts = np.eye(fit.contrasts.shape[1])[list(effect_priors)]
    values, errors, is_reliable = sample_effects(
        coefficient_priors, prior_contrasts, fit, df, context
    )
    center = np.nan_to_num(np.median(values, axis=-1), posinf=0, neginf=0)
    deviations = values - center[..., None]
    result = summarize_posterior_draws(
        center[..., -1], deviations[..., -1, :], is_reliable, context, errors
    )
    is_unusable = np.isnan(values).all(axis=-1).any(axis=-1)
    result = replace(
        result,
        estimate=np.where(is_unusable, flat.estimate, result.estimate),
        draws=None,  # each contrast has its own df, so its draws are not joint with the others'
        flags=(*flat.flags, (is_unusable, _UNUSABLE_STATUS), *result.flags),
    )
    if not effect_priors:
        return result
    low, high = np.quantile(deviations, [0.025, 0.975], axis=-1)
    scales = (high - low) / (2 * special.stdtrit(df, 0.975)[..., None])
    clipped = np.nan_to_num(np.clip(deviations, low[..., None], high[..., None]))
    roots = np.linalg.qr(clipped.mT, mode="r").mT
    roots = np.nan_to_num(roots * (scales / np.linalg.norm(roots, axis=-1))[..., None])
    posterior = _summarize_posterior(
        list(effect_priors.values()), center, roots, df, result, context
    )
    return replace(posterior, mc_error=np.hypot(posterior.mc_error, result.mc_error))


def _summarize_posterior(
    priors: list[Any], estimates: Array, roots: Array, df: Array, flat: Estimates, context: Context
) -> Estimates:
    """Return the posterior for the likelihood of `_build_likelihood`, with the flags of `flat`."""
    is_usable = np.isfinite(estimates).all(axis=-1) & roots.any(axis=-1).all(axis=-1)
    estimates[~is_usable], roots[~is_usable] = 0, np.eye(len(priors) + 1)
    is_normal = all(isinstance(prior, tuple) for prior in priors)
    summarize = _summarize_normal_priors if is_normal else _summarize_distributions
    result = summarize(priors, estimates, roots, df, context)
    result = replace(
        result,
        estimate=np.where(is_usable, result.estimate, flat.estimate),
        flags=flat.flags + result.flags,
    )
    return result.flag(~is_usable, _UNUSABLE_STATUS)


def _build_likelihood(prior_fits: list[Fit], fit: Fit, std_error: Array) -> tuple[Array, Array]:
    """Return, for each contrast, the estimates of the J terms with priors and of that contrast.

    These are (B, K, J + 1). The square roots of their scale matrices are (B, K, J + 1, J + 1).
    """
    values = np.hstack([compute_jackknife_influence(each) for each in (*prior_fits, fit)])
    values = np.nan_to_num(values, posinf=0, neginf=0)
    norms = np.linalg.norm(values, axis=-1)
    values /= np.where(norms > 0, norms, 1)[..., None]
    prior_count = sum(len(each.contrasts) for each in prior_fits)
    indices = np.array([[*range(prior_count), k] for k in range(prior_count, values.shape[1])])
    variances, axes = np.linalg.eigh((values @ values.mT)[:, indices[..., None], indices[:, None]])
    scales = norms[:, indices] * (std_error / norms[:, prior_count:])[..., None]
    roots = scales[..., None] * axes * np.sqrt(variances * (variances > 1e-14))[..., None, :]
    estimates = np.hstack([each.estimate for each in (*prior_fits, fit)])
    return estimates[:, indices], np.nan_to_num(roots)


def _summarize_normal_priors(
    priors: list[Any], estimates: Array, roots: Array, df: Array, context: Context
) -> Estimates:
    (means, sds), estimate = np.transpose(priors), estimates[..., -1]
    roots, offsets = np.concatenate(roots), np.concatenate((means - estimates[..., :-1]) / sds)
    mixture = build_scale_mixture(roots[:, :-1] / sds[:, None], offsets, df.ravel())
    deviation = mixture.compute_marginals(roots[:, -1:])
    negated, gap = deviation.negate_values(), (context.null - estimate).reshape(-1, 1)
    mean, sd, low, high, below, above = np.reshape(
        [
            *deviation.compute_moments(),
            deviation.compute_quantile(context.tail),
            -negated.compute_quantile(context.tail),
            deviation.compute_cdf(gap),
            negated.compute_cdf(-gap),
        ],
        (6, *estimate.shape),
    )
    return Estimates(estimate + mean, sd, estimate + low, estimate + high, below, above)


def _summarize_distributions(
    priors: list[Any], estimates: Array, roots: Array, df: Array, context: Context
) -> Estimates:
    """Integrate one prior by quadrature, and sample for several."""
    priors = [DistributionPrior(stats.norm(*p)) if isinstance(p, tuple) else p for p in priors]
    indices = list(np.ndindex(df.shape))
    if len(priors) == 1:
        summaries = [
            summarize_one_prior(
                priors[0], estimates[i], roots[i], df.item(i), context.tail, context.null.item(i[1])
            )
            for i in indices
        ]
        columns: Any = np.transpose(summaries).reshape(6, *df.shape)
        return Estimates(*columns)
    deviations, is_reliable = np.empty((*df.shape, context.draws)), np.empty(df.shape, bool)
    for i in indices:
        stream = context.stream.derive_child(*i)
        draws, is_reliable[i] = sample_several_priors(
            priors, estimates[i], roots[i], df.item(i), context.draws, stream
        )
        deviations[i] = draws[:, 0]
    # Each contrast has its own df, so its draws are not joint with the others'.
    result = summarize_posterior_draws(estimates[..., -1], deviations, is_reliable, context)
    return replace(result, draws=None)
