"""Posteriors under a multivariate t likelihood and independent priors of any continuous form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special
lazy from scipy import optimize

from bothways.core.data import Array
from bothways.core.streams import Stream
from bothways.numerics.importance import Proposal, sample_posterior
from bothways.numerics.roots import find_root

_SCORES = np.linspace(-7, 7, 801)  # normal scores of the cell edges


@dataclass(frozen=True)
class DistributionPrior:
    """A continuous SciPy `distribution`, with the frozen or the newer interface."""

    distribution: Any

    def compute_quantiles(self, scores: Array) -> Array:
        """Return the quantiles at Φ(`scores`), accurately in both tails."""
        prior, tail = self.distribution, special.ndtr(-np.abs(scores))
        lower, upper = (
            (prior.ppf, prior.isf) if hasattr(prior, "ppf") else (prior.icdf, prior.iccdf)
        )
        return np.asarray(np.where(scores < 0, lower(tail), upper(tail)))

    def compute_log_density(self, values: Array) -> Array:
        return np.asarray(self.distribution.logpdf(values))


def build_cell_edges(
    prior: DistributionPrior, estimate: float, se: float, df: float, gap_count: int
) -> Array:
    """Return quantiles of the prior and of the t likelihood, and `gap_count` points between."""
    tail = np.sign(_SCORES) * special.stdtrit(df, special.ndtr(-np.abs(_SCORES)))
    quantiles = np.union1d(prior.compute_quantiles(_SCORES), estimate - se * tail)
    return np.union1d(quantiles, np.linspace(estimate, prior.distribution.median(), gap_count))


def tabulate_posterior(
    prior: DistributionPrior,
    estimate: float,
    se: float,
    df: float,
    compute_log_likelihood: Callable[[Array], Array] | None = None,
) -> tuple[Array, Array]:
    """Return the cell edges and cell masses of prior × t, or × a likelihood of similar shape.

    The first cells end at quantiles of either factor, and the later ones at the posterior's.
    """
    fixed, edges = (build_cell_edges(prior, estimate, se, df, count) for count in (0, 100))
    for iteration in range(3):
        midpoints = (edges[1:] + edges[:-1]) / 2
        log_mass = prior.compute_log_density(midpoints) + np.log(np.diff(edges))
        if compute_log_likelihood is None:
            log_mass -= (df + 1) / 2 * np.log1p(((midpoints - estimate) / se) ** 2 / df)
        else:
            log_mass += compute_log_likelihood(midpoints)
        mass = special.softmax(np.nan_to_num(log_mass, nan=-np.inf, posinf=-np.inf))
        if iteration < 2:
            quantiles = np.interp(special.ndtr(_SCORES), np.append(0, mass.cumsum()), edges)
            edges = np.union1d(
                np.append(fixed, np.clip(prior.distribution.support(), *fixed[[0, -1]])), quantiles
            )
    return edges, mass


def summarize_one_prior(
    prior: DistributionPrior, estimates: Array, root: Array, df: float, tail: float, null: float
) -> tuple[float, ...]:
    """Return the second parameter's mean, SD, limits, and probabilities below and above `null`.

    The first parameter has the `prior`. The likelihood has center `estimates`, (2,), and the
    scale matrix `root` @ `root`.T. Given the first, the second is t with `df` + 1.
    """
    se, own_se = np.linalg.norm(root, axis=1)
    edges, mass = tabulate_posterior(prior, estimates[0], se, df)
    slope = root[0] @ root[1] / se**2
    residual_se = np.linalg.norm(root[1] - slope * root[0])
    edges = edges - estimates[0]
    is_kept = mass > 1e-15
    deviations, weights = ((edges[1:] + edges[:-1]) / 2)[is_kept], mass[is_kept]
    means = estimates[1] + slope * deviations
    scales = residual_se * np.sqrt((df + (deviations / se) ** 2) / (df + 1))
    mean = weights @ means
    sd = np.sqrt(weights @ ((means - mean) ** 2 + scales**2 * (df + 1) / max(df - 1, 1e-300)))
    levels = np.array([tail, 1 - tail])
    if residual_se < 1e-3 * own_se:  # the second parameter is a multiple of the first
        order = slice(None, None, 1 if slope > 0 else -1)
        values, cdf = (estimates[1] + slope * edges)[order], np.append(0, mass[order].cumsum())
        sd = np.sqrt(weights @ (means - mean) ** 2)
        limits, below = np.interp(levels, cdf, values), np.interp(null, values, cdf / cdf[-1])
        return mean, sd, *limits, below, 1 - below

    def compute_cdf(x: Array) -> Array:
        return np.asarray(special.stdtr(df + 1, (x[:, None] - means) / scales) @ weights)

    quantiles = means + special.stdtrit(df + 1, levels)[:, None] * scales
    low, high = quantiles.min(axis=1) / own_se, quantiles.max(axis=1) / own_se
    limits = own_se * find_root(
        lambda x, level: compute_cdf(x * own_se) - level, low, high, levels, tolerance=1e-7
    )
    below = compute_cdf(np.array([null]))[0]
    return mean, sd, *limits, below, 1 - below


@dataclass(frozen=True)
class _ScoreTarget:
    """The posterior of the J parameters' normal scores, whose prior is standard normal."""

    priors: Sequence[DistributionPrior]
    estimates: Array
    precision: Array
    df: float

    def compute_deviations(self, points: Array) -> Array:
        columns = [prior.compute_quantiles(points[..., j]) for j, prior in enumerate(self.priors)]
        return np.asarray(np.stack(columns, axis=-1) - self.estimates)

    def compute_log_density(self, points: Array) -> Array:
        deviations = self.compute_deviations(points)
        distance = np.vecdot(deviations @ self.precision, deviations)
        log_likelihood = -(self.df + len(self.priors)) / 2 * np.log1p(distance / self.df)
        return np.asarray(np.nan_to_num(log_likelihood - np.vecdot(points, points) / 2, nan=-1e300))

    def compute_gradient(self, points: Array) -> Array:
        deviations = self.compute_deviations(points)
        slopes = (self.compute_deviations(points + 1e-6) - deviations) * 1e6
        whitened = deviations @ self.precision
        factor = (self.df + len(self.priors)) / (self.df + np.vecdot(whitened, deviations))
        return np.asarray(np.nan_to_num(-factor[..., None] * whitened * slopes - points))

    def select_datasets(self, index: Array) -> Self:
        return self


def sample_several_priors(
    priors: Sequence[DistributionPrior],
    estimates: Array,
    root: Array,
    df: float,
    draw_count: int,
    stream: Stream,
) -> tuple[Array, bool]:
    """Return (D, m) draws of the last m parameters less their estimates, and their convergence.

    The first J have the `priors`. The other arguments are as for `summarize_one_prior`.
    """
    count, inverse = len(priors), np.linalg.pinv(root[: len(priors)])
    target = _ScoreTarget(priors, estimates[:count], inverse.T @ inverse, df)
    # The prior's center and the likelihood's can each have a mode.
    scores = [special.ndtri(prior.distribution.cdf(x)) for prior, x in zip(priors, estimates)]
    modes = np.array(
        [
            optimize.minimize(
                lambda z: -target.compute_log_density(z),
                start,
                jac=lambda z: -target.compute_gradient(z),
            ).x
            for start in (np.zeros(count), np.clip(scores, -6, 6))
        ]
    )
    slopes = (target.compute_deviations(modes + 1e-6) - target.compute_deviations(modes)) * 1e6
    covariances = np.linalg.inv(
        np.eye(count) + slopes[:, None] * target.precision * slopes[..., None]
    )
    proposal = Proposal(modes[None], covariances[None])
    points, is_reliable = sample_posterior(target, proposal, draw_count, stream)
    coordinates = target.compute_deviations(points[0]) @ inverse.T
    reported_root = root[count:]
    residual_root = reported_root - reported_root @ inverse @ root[:count]
    residual_se, se = (np.linalg.norm(each, axis=1) for each in (residual_root, reported_root))
    residual_root[residual_se <= 1e-6 * se] = 0
    rng = stream.derive_child("residual").create_generator()
    variances = (df + np.vecdot(coordinates, coordinates)) / rng.chisquare(df + count, draw_count)
    noise = rng.standard_normal(coordinates.shape) * np.sqrt(variances)[:, None]
    return coordinates @ reported_root.T + noise @ residual_root.T, bool(is_reliable[0])
