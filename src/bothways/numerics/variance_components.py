"""Intervals for the variances of one random-intercept fit.

Each result is (3, 3). Its rows are the group SD τ, the residual SD σ and the intraclass
correlation λ/(1 + λ); its columns are the estimate and the two limits.
"""

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.numerics.random_intercept import RemlFit
from bothways.numerics.random_intercept_posterior import (
    CoefficientPriors,
    build_ratio_posterior,
    condition_on_priors,
)
from bothways.numerics.roots import find_root
from bothways.numerics.scale_mixture import build_scale_mixture

_NODE_COUNT = 257


def compute_profile_intervals(fit: RemlFit, level: float) -> Array:
    """Return the REML estimates and the extremes over the restricted likelihood's region."""
    problem = fit.problem

    def compute_deviance(log_inflation: Array) -> Array:
        return np.asarray(
            problem.compute_profile(problem.convert_to_ratio(log_inflation)[None])[0][0]
        )

    mode, critical_value = np.log1p(problem.mean_size * fit.ratio), special.chdtri(1, 1 - level)
    cutoff = compute_deviance(mode) + critical_value
    high = problem.max_log_inflation + 2 * critical_value + 10
    # The region can have several parts, so its outermost crossings are bracketed on a grid.
    grid = np.sort(np.append(high * np.linspace(0, 1, 65) ** 2, mode))
    inside = np.flatnonzero(compute_deviance(grid) <= cutoff)[[0, -1]]
    outside = np.clip(inside + np.array([-1, 1]), 0, len(grid) - 1)
    with np.errstate(divide="ignore"):  # at λ = 0 the bracket is one point
        start, stop = find_root(lambda s: compute_deviance(s) - cutoff, grid[inside], grid[outside])
    fractions = (1 - np.cos(np.linspace(0, np.pi, _NODE_COUNT))) / 2
    ratio = problem.convert_to_ratio(start + (stop - start) * fractions)
    deviance, sigma = (array[0] for array in problem.compute_profile(ratio[None]))
    is_inside = deviance < cutoff + 1e-6
    ratio, sigma = ratio[is_inside], sigma[is_inside]
    slack = np.maximum(cutoff - deviance[is_inside], 0) / problem.df
    # Multiplying σ² by exp(η) adds df·(η + exp(−η) − 1) to the deviance.
    bounds = np.array([[-1], [1]]) * (2 * slack + 2 * np.sqrt(slack) + 1e-9)
    eta = find_root(lambda eta, slack: eta + np.expm1(-eta) - slack, 0, bounds, slack)
    sigma = sigma * np.exp(eta / 2)
    values = np.sqrt(ratio) * sigma, sigma, ratio / (1 + ratio)
    estimates = np.sqrt(fit.ratio) * fit.sigma, fit.sigma, fit.ratio / (1 + fit.ratio)
    return np.array([[e[0], each.min(), each.max()] for e, each in zip(estimates, values)])


def compute_posterior_intervals(fit: RemlFit, priors: CoefficientPriors, level: float) -> Array:
    """Return the posterior medians and the equal-tailed limits."""
    problem, levels = fit.problem, np.array([0.5, (1 - level) / 2, (1 + level) / 2])
    posterior = build_ratio_posterior(problem, fit.ratio, priors, _NODE_COUNT)
    ratio, weights = posterior.ratio[0], posterior.weights[0]
    if priors.indices:
        fits = map(problem.fit_conditional, problem.split_ratios(posterior.ratio))
        mixtures = [condition_on_priors(problem, each, priors, _NODE_COUNT) for each in fits]
    else:  # σ over its estimate has the same posterior at every λ
        mixtures = [build_scale_mixture(np.ones((1, 0, 1)), np.ones((1, 0)), problem.df)]
    log_sigma, masses = np.concatenate(
        [(each.log_sigma, each.weights) for each in mixtures], axis=1
    )
    log_sigma = log_sigma + np.log(problem.compute_profile(posterior.ratio)[1].T)
    masses = np.broadcast_to(masses, log_sigma.shape)
    cumulative, last_index = masses.cumsum(axis=1) - masses / 2, masses.shape[1] - 1
    rows, step = np.arange(len(ratio)), log_sigma[:, 1] - log_sigma[:, 0]

    def compute_quantiles(log_values: Array) -> Array:
        """Invert the mixture of the distribution functions given λ, each interpolated linearly."""

        def compute_error(x: Array, level: Array) -> Array:
            position = np.clip((x[:, None] - log_values[:, 0]) / step, 0, last_index)
            index = np.minimum(position.astype(int), last_index - 1)
            below, above = cumulative[rows, index], cumulative[rows, index + 1]
            return np.asarray((below + (position - index) * (above - below)) @ weights - level)

        return np.exp(find_root(compute_error, log_values.min(), log_values.max(), levels))

    s = np.interp(levels, weights.cumsum() - weights / 2, posterior.log_inflation[0])
    quantiles = problem.convert_to_ratio(s)
    log_tau = log_sigma + np.log(ratio)[:, None] / 2
    return np.array([*map(compute_quantiles, (log_tau, log_sigma)), quantiles / (1 + quantiles)])
