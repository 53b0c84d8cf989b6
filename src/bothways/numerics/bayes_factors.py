"""Bayes factors against θ = 0 and tipping priors, for a t likelihood with a standard error of 1.

The estimate is `t`, and `df` may be infinite. Priors are in units of the standard error.
"""

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.numerics.t_likelihood import DistributionPrior, build_cell_edges

_MAX_DF = 1e12  # t with more degrees of freedom is normal to rounding error
_STEP = 0.25  # of the trapezoid rule in log g, whose error is then below 1e-9


def _compute_log_kernel(values: Array | float, df: float) -> Array:
    df = min(df, _MAX_DF)
    return np.asarray(-(df + 1) / 2 * np.log1p(np.square(values) / df))


def compute_cauchy_log_factor(t: float, df: float, scales: Array) -> Array:
    """Return Rouder's log BF₁₀ for each Cauchy scale s in `scales`.

    BF₁₀ = E[f(t/√(1 + s²g))/√(1 + s²g)]/f(t), with g ~ InvGamma(½, ½) and f the t density.
    """
    max_log_g = max(np.log1p(t * t) - 2 * np.log(scales.min()), 0) + 22
    log_g = np.arange(-5, max_log_g, _STEP)
    log_weights = np.log(_STEP / np.sqrt(2 * np.pi)) - (log_g + np.exp(-log_g)) / 2
    variances = 1 + scales[:, None] ** 2 * np.exp(log_g)
    log_terms = _compute_log_kernel(t / np.sqrt(variances), df) - np.log(variances) / 2
    log_marginal = np.logaddexp.reduce(log_terms + log_weights, axis=1)
    return np.asarray(log_marginal - _compute_log_kernel(t, df))


def _build_precision_grid(max_distance: float, df: float) -> tuple[Array, Array]:
    """Return nodes and log weights for w ~ Gamma(df/2, rate df/2), as in t = N(0, 1/w).

    The nodes cover the posterior of w for any residual up to `max_distance`.
    """
    df = min(df, _MAX_DF)
    sd = np.sqrt(2 / df)
    low = -np.log1p(max_distance**2 / df) - 8 * sd - 40 / (df + 1)
    high = min(8 * sd, np.log1p(100 / df))
    log_w = np.linspace(low, high, int(min((high - low) / min(sd / 1.5, 0.4), 20_000)) + 2)
    log_weights = df / 2 * (log_w - np.expm1(log_w))
    return np.exp(log_w), log_weights - np.logaddexp.reduce(log_weights)


def _compute_log_normal(values: Array | float, variances: Array) -> Array:
    return np.asarray(-(np.square(values) / variances + np.log(variances)) / 2)


def compute_normal_log_factor(t: float, df: float, mean: float, sds: Array) -> Array:
    """Return log BF₁₀ under the prior N(`mean`, sd²), for each of `sds`."""
    w, log_weights = _build_precision_grid(abs(t - mean), df)
    log_terms = log_weights + _compute_log_normal(t - mean, sds[:, None] ** 2 + 1 / w)
    log_mode = np.logaddexp.reduce(log_weights + np.log(w) / 2)
    return np.asarray(
        np.logaddexp.reduce(log_terms, axis=1) - log_mode - _compute_log_kernel(t, df)
    )


def _tabulate_prior(
    prior: DistributionPrior, estimate: float, se: float, df: float
) -> tuple[Array, Array]:
    """Return the midpoints and the log prior masses of cells that also resolve the likelihood."""
    edges = build_cell_edges(prior, estimate, se, min(df, _MAX_DF), 2000)
    midpoints = (edges[1:] + edges[:-1]) / 2
    log_mass = prior.compute_log_density(midpoints) + np.log(np.diff(edges))
    log_mass = np.nan_to_num(log_mass, nan=-np.inf, posinf=-np.inf)
    return midpoints, log_mass - np.logaddexp.reduce(log_mass)


def compute_distribution_log_factor(
    prior: DistributionPrior, estimate: float, se: float, df: float, t: float
) -> float:
    """Return log ∫ prior(θ) f((`estimate` − θ)/`se`) dθ / f(`t`), with θ in the prior's units."""
    midpoints, log_mass = _tabulate_prior(prior, estimate, se, df)
    log_terms = log_mass + _compute_log_kernel((estimate - midpoints) / se, df)
    return float(np.logaddexp.reduce(log_terms) - _compute_log_kernel(t, df))


def compute_predictive_tail(
    prior: tuple[float, float] | DistributionPrior, estimate: float, se: float, df: float
) -> float:
    """Return the two-sided prior predictive probability of an estimate as extreme as `estimate`."""
    if isinstance(prior, tuple):
        distance = abs(estimate - prior[0]) / se
        w, log_weights = _build_precision_grid(distance, df)
        z = distance / np.sqrt((prior[1] / se) ** 2 + 1 / w)
        return float(2 * np.exp(log_weights) @ special.ndtr(-z))
    midpoints, log_mass = _tabulate_prior(prior, estimate, se, df)
    tails = special.stdtr(df, np.outer([1, -1], (estimate - midpoints) / se))
    return float(2 * (tails @ np.exp(log_mass)).min())


def find_tipping_sd(t: float, df: float, tail: float) -> float:
    """Return the SD of the prior N(0, sd²) at which the posterior mass across 0 equals `tail`.

    It is NaN if that mass exceeds `tail` under a flat prior.
    """
    if not special.stdtr(df, -abs(t)) < tail < 0.5:
        return np.nan
    w, log_weights = _build_precision_grid(abs(t), df)

    def compute_excess(log_sds: Array) -> Array:
        variances = np.exp(2 * log_sds)[:, None]
        log_terms = log_weights + _compute_log_normal(t, variances + 1 / w)
        weights = np.exp(log_terms - log_terms.max(axis=1, keepdims=True))
        masses = special.ndtr(-abs(t) * w * np.sqrt(variances / (1 + w * variances)))
        return np.asarray(np.vecdot(weights, masses) / weights.sum(axis=1) - tail)

    # Each pass brackets the largest root on a finer grid, which is faster than a scalar search.
    grid = np.linspace(-np.log1p(abs(t)) - 6, np.log1p(abs(t)) + 12, 17)
    for _ in range(3):
        excess = compute_excess(grid)
        index = min(int(np.flatnonzero(excess > 0).max(initial=0)), len(grid) - 2)
        low, high = grid[index : index + 2]
        grid = np.linspace(low, high, len(grid))
    return float(np.exp(np.interp(0, -excess[index : index + 2], [low, high])))
