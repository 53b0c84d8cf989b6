"""The exact posteriors of a difference of normal means and of a bivariate normal correlation."""

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.numerics.roots import find_root


class BehrensFisher:
    """The distribution of a sum of two t variables, with `scales`, (2, B, K), and `df`, (2, K).

    The variable with the smaller scale is integrated out, over a grid of its normal scores.
    """

    def __init__(self, scales: Array, df: Array) -> None:
        order = np.argsort(scales, axis=0)
        scores = np.linspace(-7, 7, 101 if df.min() > 4 else 801)
        nodes = -np.sign(scores) * special.stdtrit(df[..., None], special.ndtr(-np.abs(scores)))
        smaller, self._scale = np.take_along_axis(scales, order, axis=0)
        contrast_indices = np.arange(df.shape[1])
        self._df, self._min_df = df[order[1], contrast_indices], df.min(axis=0)
        ratios = np.nan_to_num(smaller / self._scale)
        self._offsets = ratios[..., None] * nodes[order[0], contrast_indices]
        self._weights = special.softmax(-(scores**2) / 2)

    def _compute_standard_cdf(self, x: Array, index: Array) -> Array:
        offsets = self._offsets.reshape(-1, len(self._weights))[index]
        df = self._df.ravel()[index][..., None]
        return np.asarray(special.stdtr(df, x[..., None] - offsets) @ self._weights)

    def compute_cdf(self, x: Array) -> Array:
        return self._compute_standard_cdf(x / self._scale, np.arange(x.size).reshape(x.shape))

    def compute_lower_quantile(self, level: float) -> Array:
        """Return the quantile at a `level` below ½."""
        index = np.arange(self._scale.size).reshape(self._scale.shape)
        root = find_root(
            lambda x, index: (
                special.ndtri(self._compute_standard_cdf(x, index)) - special.ndtri(level)
            ),
            2 * special.stdtrit(self._min_df, level / 2),
            special.stdtrit(self._df, level),
            index,
            tolerance=1e-10,
        )
        return np.asarray(root * self._scale)


def _compute_log_cosh(x: Array) -> Array:
    magnitude = np.abs(x)
    return np.where(magnitude < 20, np.log1p(2 * np.sinh(x / 2) ** 2), magnitude - np.log(2))


def compute_correlation_log_likelihood(z: Array, observed_z: float, n: float) -> Array:
    """Return the log density of a sample correlation of `n` pairs, up to a constant in ρ.

    `z` is atanh ρ, and `observed_z` is atanh r. This is Hotelling's form of the density, in which
    1 − ρr = cosh(z − `observed_z`) / (cosh z cosh `observed_z`).
    """
    x = (1 + np.tanh(z) * np.tanh(observed_z)) / 2
    if n < 30:
        series = special.hyp2f1(0.5, 0.5, n - 0.5, x)
    else:  # SciPy overflows near x = 1 for large n, where the power series converges fast
        k = np.arange(12)
        coefficients = np.cumprod(np.append(1, (k + 0.5) ** 2 / (k + n - 0.5) / (k + 1)))
        series = np.polynomial.polynomial.polyval(x, coefficients)
    log_kernel = -0.5 * _compute_log_cosh(z) - (n - 1.5) * _compute_log_cosh(z - observed_z)
    return np.asarray(log_kernel + np.log(series))


def compute_correlation_log_factor(r: float, n: float, null: float, widths: Array) -> Array:
    """Return log BF₁₀ against ρ = `null`, under Beta(1/κ, 1/κ) on (−1, 1) for κ in `widths`."""
    observed_z, steps = np.arctanh(r), np.linspace(-6, 6, 1201)
    z = observed_z + np.sinh(steps) / np.sqrt(n)
    log_ratios = compute_correlation_log_likelihood(z, observed_z, n)
    log_ratios -= compute_correlation_log_likelihood(np.arctanh([null]), observed_z, n)
    shapes = 1 / widths[:, None]
    log_priors = -2 * shapes * _compute_log_cosh(z) - special.betaln(0.5, shapes)
    cell_widths = np.cosh(steps) * (steps[1] - steps[0]) / np.sqrt(n)
    return np.asarray(special.logsumexp(log_ratios + log_priors, axis=1, b=cell_widths))
