"""Prior sensitivity, prior–data conflict, Bayes factors and densities, for proportions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bothways.analysis.evidence import BayesFactor
from bothways.analysis.verdict import ClaimEvidence
from bothways.core.data import Array
from bothways.core.errors import format_list
from bothways.core.estimates import ESTIMATE_COLUMNS
from bothways.core.protocols import Context
from bothways.methods import Bayes, BetaMixture
from bothways.methods.evaluate import evaluate_method
from bothways.methods.proportion.priors import DensityPrior, parse_prior
from bothways.methods.two_proportions.posterior import parse_group_priors
from bothways.models.batches import Batch, Counts

STANDARD_PRIORS = {
    "uniform, Beta(1, 1)": (1, 1),
    "Jeffreys, Beta(1/2, 1/2)": (0.5, 0.5),
    "neutral, Beta(1/3, 1/3)": (1 / 3, 1 / 3),
    "central, Beta(2, 2)": (2, 2),
}


def build_sensitivity_table(data: Batch, context: Context, priors: dict[str, Any]) -> pd.DataFrame:
    """Return each data set's posterior summary under each of `priors`."""
    context = replace(context, contrasts=np.ones((1, 1)), null=np.array([np.nan]), shared={})
    estimates = [evaluate_method(Bayes(prior), data, context) for prior in priors.values()]
    columns = {
        name: np.hstack(
            [np.broadcast_to(getattr(each, name), (len(data), 1)) for each in estimates]
        ).ravel()
        for name in ESTIMATE_COLUMNS[:4]
    }
    return pd.DataFrame({"prior": list(priors) * len(data), **columns})


def compute_log_marginal(
    prior: BetaMixture | DensityPrior, y: float, n: float, multiples: Array
) -> Array:
    """Return log ∫ pʸ(1 − p)ⁿ⁻ʸ prior(p) dp, with the prior's scale times each of `multiples`.

    A multiple k divides a Beta's shapes by k². Other priors have no scale, and give NaN.
    """

    def compute_for_multiple(multiple: float) -> float:
        scaled = prior
        if multiple != 1:
            if not isinstance(prior, BetaMixture):
                return np.nan
            shapes = np.array(prior.components) / [1, multiple**2, multiple**2]
            scaled = BetaMixture(shapes.tolist())
        log_evidence = scaled.compute_posterior(np.array([y, 0]), np.array([n - y, 0])).log_evidence
        return float(log_evidence[0] - log_evidence[1])

    return np.array([compute_for_multiple(multiple) for multiple in multiples])


def build_binomial_factor(
    successes: float, failures: float, null_logit: float, prior: Any, suffix: str = ""
) -> BayesFactor:
    """Return the Bayes factor of `prior` against one proportion. `suffix` says what it is on."""
    parsed, n = parse_prior(prior), successes + failures
    log_null = sum(
        count * special.log_expit(t)
        for count, t in ((successes, null_logit), (failures, -null_logit))
        if count
    )
    return BayesFactor(
        f"{parsed}{suffix}",
        lambda multiples: compute_log_marginal(parsed, successes, n, multiples) - log_null,
    )


def build_count_factor(data: Counts, evidence: ClaimEvidence, prior: Any) -> BayesFactor:
    """Return the ratio of exact marginal likelihoods. Two groups share Beta(1, 1) under H₀."""
    y, n = (np.atleast_1d(counts[evidence.index[0]]) for counts in (data.successes, data.trials))
    null = evidence.claim.null
    if data.group_count == 1:
        return build_binomial_factor(y[0], n[0] - y[0], special.logit(null), prior)
    if null != evidence.estimand.null:
        return BayesFactor.from_reason("it is defined only against equal proportions")
    priors = parse_group_priors(prior)

    def compute_log(multiples: Array) -> Array:
        log_marginals = [compute_log_marginal(*group, multiples) for group in zip(priors, y, n)]
        log_null = compute_log_marginal(parse_prior(None), y.sum(), n.sum(), multiples)
        return np.asarray(np.sum(log_marginals, axis=0) - log_null)

    names = dict.fromkeys(map(str, priors))
    return BayesFactor(format_list(names) + " on each group" * (len(names) == 1), compute_log)


@np.errstate(all="ignore")
def detect_low_predictive(
    compute_log_predictive: Callable[[Array], Array],
    compute_mean_quantiles: Callable[[Array], Array],
    y: Array,
) -> Array:
    """Return a mask of the counts `y` with a very low prior predictive probability.

    The threshold is 1/25 of the probability that three quarters of the prior's predicted counts
    exceed; for a normal shape that is 2.8 SDs from the mean. A flat prior never conflicts.
    `compute_mean_quantiles` maps levels to (levels, len(y)) prior quantiles of the mean count.
    """
    predicted = np.round(compute_mean_quantiles((np.arange(8) + 0.5) / 8))
    reference = np.quantile(list(map(compute_log_predictive, predicted)), 0.25, axis=0)
    return np.asarray(compute_log_predictive(y) < reference - np.log(25))


def detect_conflicts(prior: BetaMixture | DensityPrior, y: Array, n: Array) -> Array:
    """Return a mask of the counts, `y` out of `n`, that `prior` makes very unlikely."""

    def compute_log_predictive(y: Array) -> Array:
        return np.asarray(
            prior.compute_posterior(y, n - y).log_evidence - special.betaln(y + 1, n - y + 1)
        )

    def compute_mean_quantiles(levels: Array) -> Array:
        logits = prior.compute_posterior(0 * levels, 0 * levels).compute_quantile(levels)
        return np.asarray(special.expit(logits)[:, None] * n)

    return detect_low_predictive(compute_log_predictive, compute_mean_quantiles, y)


def compute_densities(prior: BetaMixture | DensityPrior, y: float, n: float) -> pd.DataFrame:
    """Return the prior, normalised likelihood and posterior, where the last two have mass."""
    with np.errstate(all="ignore"):
        distributions = {
            "prior": prior.compute_posterior(np.zeros(1), np.zeros(1)),
            "likelihood": BetaMixture([(1, 1, 1)]).compute_posterior(
                np.array([y]), np.array([n - y])
            ),
            "posterior": prior.compute_posterior(np.array([y]), np.array([n - y])),
        }
        extremes = special.expit(
            [
                distributions[name].compute_quantile(s)
                for name in ("likelihood", "posterior")
                for s in (2e-4, 1 - 2e-4)
            ]
        )
        p = np.linspace(
            max(0, extremes.min() - np.ptp(extremes) / 8),
            min(1, extremes.max() + np.ptp(extremes) / 8),
            402,
        )[1:-1]
        log_densities = {
            name: distribution.select_datasets(np.zeros(len(p), int)).compute_log_density(
                special.logit(p)
            )
            for name, distribution in distributions.items()
        }
        return pd.DataFrame(log_densities, index=p).apply(np.exp)
