"""The posterior of a normal linear model with normal priors, as a mixture over σ.

Let φ be the deviation of the coordinates from least squares, in residual SDs. The priors are
rows·φ ~ N(offsets, I). Along the singular vectors of `rows` the coordinates are independent
given σ, so only log σ is integrated numerically.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.numerics.roots import find_root

_NODE_COUNT = 257


@dataclass(frozen=True)
class ScaleMixture:
    """The posterior of φ: `weights` is (B, nodes); `means` and `variances` are (B, p, nodes).

    Their coordinates are along the rows of `axes`, (B, p, p). `log_sigma` holds the nodes, in
    residual SDs. `log_mass`, (B,), is the log marginal likelihood up to a function of the df.
    """

    weights: Array
    means: Array
    variances: Array
    axes: Array
    log_sigma: Array
    log_mass: Array

    def compute_marginals(self, directions: Array) -> NormalMixture:
        """Return the marginal posteriors of `directions`, (B, K, p)."""
        loadings = directions @ self.axes.mT
        means, sds = loadings @ self.means, np.sqrt(loadings**2 @ self.variances)
        return NormalMixture(np.broadcast_to(self.weights[:, None], means.shape), means, sds)

    def sample_coordinates(self, rng: np.random.Generator, draw_count: int) -> Array:
        """Return (draw_count, p) draws of φ for the first data set: σ first, then φ given σ."""
        node_indices = rng.choice(self.weights.shape[1], draw_count, p=self.weights[0])
        means, variances = self.means[0].T[node_indices], self.variances[0].T[node_indices]
        return np.asarray(rng.normal(means, np.sqrt(variances)) @ self.axes[0])


@dataclass(frozen=True)
class NormalMixture:
    """Univariate normal mixtures, whose arrays are (B, K, nodes)."""

    weights: Array
    means: Array
    sds: Array

    def compute_moments(self) -> tuple[Array, Array]:
        """Return the mean and the standard deviation."""
        mean = np.vecdot(self.weights, self.means)
        second_moments = self.sds**2 + (self.means - mean[..., None]) ** 2
        return mean, np.sqrt(np.vecdot(self.weights, second_moments))

    def negate_values(self) -> NormalMixture:
        return NormalMixture(self.weights, -self.means, self.sds)

    def compute_cdf(self, x: Array) -> Array:
        z = (x[..., None] - self.means) / self.sds
        return np.asarray(np.vecdot(self.weights, special.ndtr(z)))

    def compute_quantile(self, level: float) -> Array:
        flat_arrays = [
            array.reshape(-1, _NODE_COUNT) for array in (self.weights, self.means, self.sds)
        ]
        component_quantiles = self.means + special.ndtri(level) * self.sds
        scale = self.sds.min(axis=-1)

        def compute_cdf_error(x: Array, index: Array, scale: Array) -> Array:
            return (
                NormalMixture(*(array[index] for array in flat_arrays)).compute_cdf(x * scale)
                - level
            )

        index = np.arange(scale.size).reshape(scale.shape)
        low, high = (
            component_quantiles.min(axis=-1) / scale,
            component_quantiles.max(axis=-1) / scale,
        )
        return np.asarray(
            scale * find_root(compute_cdf_error, low, high, index, scale, tolerance=1e-11)
        )


def build_scale_mixture(
    rows: Array, offsets: Array, df: Array | float, node_count: int = _NODE_COUNT
) -> ScaleMixture:
    """Return the posterior for J priors: `rows` is (B, J, p), `offsets` (B, J), `df` () or (B,)."""
    left, singular, axes = np.linalg.svd(rows)
    padding = ((0, 0), (0, rows.shape[2] - rows.shape[1]), (0, 0))
    s, d = np.pad(singular[..., None], padding), np.pad(left.mT @ offsets[..., None], padding)
    # A prior that conflicts with the data adds a second mode at σ near `prior_conflict`.
    prior_conflict = np.nan_to_num(np.abs(d) / s, posinf=0).max(axis=(1, 2))
    low, high = np.full(len(rows), -4.0), np.log1p(prior_conflict) + 4 + 30 / df
    for _ in range(4):
        log_sigma = np.linspace(low, high, node_count, axis=1)
        variance = np.exp(2 * log_sigma)
        inflation = 1 + variance[:, None] * s**2
        log_weights = -np.reshape(df, (-1, 1)) * (log_sigma + 0.5 / variance)
        log_weights -= 0.5 * (np.log(inflation) + d**2 / inflation).sum(axis=1)
        log_weights -= (peak := log_weights.max(axis=1))[:, None]
        step, has_mass = (high - low) / (node_count - 1), log_weights > -32
        low = np.where(has_mass, log_sigma, np.inf).min(axis=1) - step
        high = np.where(has_mass, log_sigma, -np.inf).max(axis=1) + step
    weights = np.exp(log_weights)
    variances = variance[:, None] / inflation
    total = weights.sum(axis=1)
    log_mass = peak + np.log(total * step)
    return ScaleMixture(
        weights / total[:, None], variances * s * d, variances, axes, log_sigma, log_mass
    )
