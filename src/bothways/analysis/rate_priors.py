"""Prior–data conflict, Bayes factors and densities, for rates."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import special

from bothways.analysis.evidence import BayesFactor
from bothways.analysis.prior_checks import build_binomial_factor, detect_low_predictive
from bothways.core.data import Array
from bothways.core.errors import format_list
from bothways.methods.rates.posterior import GammaPrior
from bothways.numerics.beta import compute_log_kernel
from bothways.numerics.margins import LogGamma, LogitBeta
from bothways.numerics.roots import find_root

# A rate has units, so only priors with a rate parameter of 0 can be standard.
STANDARD_PRIORS = frozendict(
    {
        "Jeffreys, Gamma(1/2, 0)": GammaPrior(0.5),
        "neutral, Gamma(1/3, 0)": GammaPrior(1 / 3),
        "flat, Gamma(1, 0)": GammaPrior(1),
    }
)


def compute_log_predictive(shape: Array | float, rate: Array | float, y: Array, t: Array) -> Array:
    """Return the negative binomial log probability of `y` events in the exposure `t`."""
    log_coefficient = -special.betaln(shape, y + 1) - np.log(shape + y)
    return np.asarray(log_coefficient + compute_log_kernel(shape, y, np.log(rate / t)))


def build_rate_factor(y: Array, t: Array, null: float, prior: GammaPrior) -> BayesFactor:
    """Return the Bayes factor against the rate `null`. A multiple k divides the prior by k²."""
    if not prior.rate:
        return BayesFactor.from_reason(
            f"the prior {prior} is improper; give one with a positive rate"
        )
    log_null = special.xlogy(y, null * t) - null * t - special.gammaln(y + 1)
    return BayesFactor(
        str(prior),
        lambda k: compute_log_predictive(prior.shape / k**2, prior.rate / k**2, y, t) - log_null,
    )


def build_ratio_factor(
    y: Array, t: Array, null: float, priors: Sequence[GammaPrior]
) -> BayesFactor:
    """Return the Bayes factor against the ratio `null`, given the total count.

    Proper priors imply a prior on the first group's share of the events. Otherwise that share has
    Beta(1, 1). `y` and `t` are (2,).
    """
    (a1, b1), (a2, b2), null_logit = *priors, np.log(null * t[0] / t[1])
    if not (b1 and b2):
        return build_binomial_factor(y[0], y[1], null_logit, None, " on group 1's share of events")
    shift = np.log(t[0] / b1) - np.log(t[1] / b2)
    log_null = compute_log_kernel(y[0], y[1], np.maximum(null_logit, -1e300))

    def compute_log(k: float) -> float:
        return float(_integrate_likelihood(y, a1 / k**2, a2 / k**2, shift) - log_null)

    names = dict.fromkeys(map(str, priors))
    description = format_list(names) + " on each rate" * (len(names) == 1)
    return BayesFactor(description, np.vectorize(compute_log))


def _integrate_likelihood(y: Array, a: float, b: float, shift: float) -> Array:
    """Return the log mean binomial kernel at logit p = s + `shift`, for expit(s) ~ Beta(a, b).

    The integrand is log-concave, and the trapezoid rule is applied in arcsinh of the distance from
    its mode. The prior's constant is integrated in the same way.
    """

    def integrate_kernel(y1: float, y2: float) -> Array:
        def compute_slope(s: Array) -> Array:
            p, q = special.expit([s, s + shift]), special.expit([-s, -s - shift])
            return np.asarray(a * q[0] - b * p[0] + y1 * q[1] - y2 * p[1])

        mode, x = find_root(compute_slope, -800, 800), np.linspace(-16, 16, 3201)
        variances = special.expit([mode, mode + shift]) * special.expit([-mode, -mode - shift])
        scale = 1 / np.sqrt(1 + variances @ [a + b, y1 + y2])
        s = mode + scale * np.sinh(x)
        log_prior = LogitBeta(np.asarray(a), np.asarray(b)).compute_log_kernel(s)
        log_values = log_prior + compute_log_kernel(y1, y2, s + shift)
        return np.asarray(special.logsumexp(log_values, b=scale * np.cosh(x)))

    return np.asarray(integrate_kernel(y[0], y[1]) - integrate_kernel(0, 0))


def detect_conflicts(prior: GammaPrior, y: Array, t: Array) -> Array:
    """Return a mask of the counts that `prior` makes very unlikely. An improper one never does."""
    if not prior.rate:
        return np.zeros(len(y), bool)
    distribution = LogGamma(*map(np.asarray, prior))
    return detect_low_predictive(
        lambda counts: compute_log_predictive(*prior, counts, t),
        lambda levels: np.exp(distribution.compute_quantile(levels))[:, None] * t,
        y,
    )


@np.errstate(all="ignore")
def compute_densities(prior: GammaPrior, y: float, t: float) -> pd.DataFrame:
    """Return a proper prior, the normalised likelihood and the posterior, on a grid of rates."""
    parameters = {"likelihood": (y + 1, t), "posterior": (prior.shape + y, prior.rate + t)}
    shapes, rate_parameters = np.transpose([*parameters.values()])
    limits = np.exp(LogGamma(shapes, rate_parameters).compute_quantile(np.c_[[2e-4, 1 - 2e-4]]))
    padding = np.ptp(limits) / 8
    rates = np.linspace(max(0, limits.min() - padding), limits.max() + padding, 402)[1:-1]
    densities, proper_prior = {}, {"prior": (prior.shape, prior.rate)} if prior.rate else {}
    for name, (shape, rate) in (proper_prior | parameters).items():
        log_maximum = shape * np.log(shape) - shape - special.gammaln(shape)
        log_kernel = LogGamma(np.asarray(shape), np.asarray(rate)).compute_log_kernel(np.log(rates))
        densities[name] = np.exp(log_kernel + log_maximum) / rates
    return pd.DataFrame(densities, index=rates)
