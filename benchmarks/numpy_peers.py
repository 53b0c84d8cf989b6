"""Tuned peers in NumPy and SciPy alone. Each `compute_*_limits` returns shape (terms, 2)."""

import numpy as np
from scipy import optimize, special, stats

QUANTILE_LEVELS = [0.025, 0.975]


def _compute_batch_sizes(draws, x):
    """Split `draws` into batches that fit the CPU cache, which is faster than a single gather."""
    size = max(1, 2**18 // x.size)
    return [min(size, draws - start) for start in range(0, draws, size)]


def _solve_normal_equations(left, right, term_count):
    moments = left.swapaxes(-1, -2) @ right
    return np.linalg.solve(
        moments[..., :term_count, :term_count], moments[..., :term_count, term_count:]
    )[..., 0]


def sample_pairs_fits(x, y, draws, rng=None):
    rng, augmented = rng or np.random.default_rng(0), np.column_stack([x, y])
    gathered = (
        augmented.take(rng.integers(0, len(y), (size, len(y))), axis=0)
        for size in _compute_batch_sizes(draws, x)
    )
    return np.vstack([_solve_normal_equations(rows, rows, x.shape[1]) for rows in gathered])


def compute_pairs_limits(x, y, draws, rng=None):
    return np.quantile(sample_pairs_fits(x, y, draws, rng), QUANTILE_LEVELS, axis=0).T


def compute_basic_limits(x, y, draws):
    return 2 * np.linalg.lstsq(x, y)[0][:, None] - compute_pairs_limits(x, y, draws)[:, ::-1]


def compute_bca_limits(x, y, draws):
    fits, influence = sample_pairs_fits(x, y, draws), np.linalg.solve(x.T @ x, x.T)
    fit = influence @ y
    influence_values = influence * (y - x @ fit) / (1 - np.einsum("np,pn->n", x, influence))
    influence_values -= influence_values.mean(axis=1, keepdims=True)
    acceleration = (influence_values**3).sum(axis=1) / (influence_values**2).sum(axis=1) ** 1.5 / 6
    bias = special.ndtri((fits < fit).mean(axis=0))
    z = bias + special.ndtri(QUANTILE_LEVELS)[:, None]
    quantile_levels = special.ndtr(bias + z / (1 - acceleration * z))
    return np.array(
        [np.quantile(column, levels) for column, levels in zip(fits.T, quantile_levels.T)]
    )


def compute_scipy_pairs_limits(x, y, draws):
    augmented = np.column_stack([x, y])

    def compute_coefficients(index, axis):
        rows = augmented.take(index, axis=0)
        return _solve_normal_equations(rows, rows, x.shape[1]).T

    options = {
        "n_resamples": draws,
        "batch": _compute_batch_sizes(draws, x)[0],
        "method": "percentile",
        "rng": 0,
    }
    return np.transpose(
        stats.bootstrap(
            (np.arange(len(y)),), compute_coefficients, vectorized=True, **options
        ).confidence_interval
    )


def compute_bayes_bootstrap_limits(x, y, draws):
    rng, augmented = np.random.default_rng(0), np.column_stack([x, y])
    weights = (
        rng.standard_exponential((size, len(y), 1)) for size in _compute_batch_sizes(draws, x)
    )
    return np.quantile(
        np.vstack([_solve_normal_equations(augmented * w, augmented, x.shape[1]) for w in weights]),
        QUANTILE_LEVELS,
        axis=0,
    ).T


def compute_residual_limits(x, y, draws):
    rng, influence = np.random.default_rng(0), np.linalg.solve(x.T @ x, x.T)
    fit = influence @ y
    residuals = (y - x @ fit) * np.sqrt(len(y) / (len(y) - len(fit)))
    deviations = [
        residuals.take(rng.integers(0, len(y), (size, len(y)))) @ influence.T
        for size in _compute_batch_sizes(draws, y)
    ]
    return np.quantile(fit + np.vstack(deviations), QUANTILE_LEVELS, axis=0).T


def compute_profile_limits(x, y, firth):
    """Find each limit by Brent's method, with Newton's method for the other coefficients."""

    def maximize_likelihood(coefficients, free_indices):
        for _ in range(100):
            mean = special.expit(x @ coefficients)
            weights = mean * (1 - mean)
            information = (x.T * weights) @ x
            leverage = weights * ((x @ np.linalg.inv(information)) * x).sum(axis=1) if firth else 0
            score = x.T @ (y - mean + leverage * (0.5 - mean))
            step = np.linalg.solve(
                information[np.ix_(free_indices, free_indices)], score[free_indices]
            )
            if np.abs(step).max() < 1e-6:
                break
            coefficients[free_indices] += step
        penalty = np.linalg.slogdet(information)[1] / 2 if firth else 0
        return np.log(np.where(y, mean, 1 - mean)).sum() + penalty, information

    indices, fit = np.arange(x.shape[1]), np.zeros(x.shape[1])
    max_log_likelihood, information = maximize_likelihood(fit, indices)
    limits = []
    for j, se in enumerate(np.sqrt(np.diag(np.linalg.inv(information)))):
        start = fit.copy()

        def compute_residual(value, j=j, start=start):
            start[j] = value
            return np.sqrt(
                2 * (max_log_likelihood - maximize_likelihood(start, indices[indices != j])[0])
            ) - special.ndtri(0.975)

        limits.append(
            [
                optimize.brentq(
                    compute_residual, fit[j] + sign * se, fit[j] + 3 * sign * se, xtol=1e-7
                )
                for sign in (-1, 1)
            ]
        )
    return np.array(limits)
