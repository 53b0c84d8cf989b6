"""Priors for a proportion: a Beta, a mixture of Betas, or any density."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.numerics.beta import compute_log_evidence
from bothways.numerics.posteriors import BetaPosterior, Posterior
from bothways.numerics.quadrature import INITIAL_EDGES, subdivide_panels, tabulate_posterior
from bothways.numerics.spikes import find_spike_edges, probe_round_numbers

_MAX_SHAPE = 1e14  # above this, the log density of a Beta has no significant digits
_SPIKE_HINT = "Give a narrow spike as a component of a mixture of Betas, [(weight, a, b), ...]."
_PRIOR_HINT = (
    "Give (a, b) for a Beta, [(weight, a, b), ...] for a mixture of Betas, "
    "a SciPy distribution, or a density function of p."
)


@dataclass(frozen=True)
class BetaMixture:
    """A prior that is a weighted sum of Beta densities. The weights need not sum to 1.

    Parameters
    ----------
    components : sequence of (weight, a, b)
        A nonnegative weight and two positive shapes for each Beta density.

    Raises
    ------
    InputError
        If a weight is negative, all weights are 0, or a shape is out of range.

    Examples
    --------
    >>> print(BetaMixture([(0.8, 2, 18), (0.2, 1, 1)]))
    0.8 Beta(2, 18) + 0.2 Beta(1, 1)
    """

    components: Sequence[tuple[float, float, float]]

    def __post_init__(self) -> None:
        components = [np.hstack(component).tolist() for component in self.components]
        if not components or any(len(component) != 3 for component in components):
            raise InputError(f"prior has an unsupported form: {self.components!r}. {_PRIOR_HINT}")
        for component in components:
            weight, a, b = (
                checks.validate_number("each number in the prior", value) for value in component
            )
            if a <= 0 or b <= 0:
                raise InputError(
                    f"the prior Beta({a:g}, {b:g}) is improper: a and b must be positive."
                )
            if min(a, b) > _MAX_SHAPE:
                raise InputError(
                    f"the prior Beta({a:g}, {b:g}) is too narrow to compute with. "
                    f"Scale a and b down until one of them is at most {_MAX_SHAPE:g}."
                )
            if weight < 0 or not any(component[0] for component in components):
                raise InputError(f"a weight in the prior is {weight:g}; it must be positive.")
        total = sum(component[0] for component in components)
        normalized = tuple((w / total, float(a), float(b)) for w, a, b in components if w)
        object.__setattr__(self, "components", normalized)

    def __str__(self) -> str:
        return " + ".join(
            f"{'' if w == 1 else f'{w:.3g} '}Beta({a:g}, {b:g})" for w, a, b in self.components
        )

    def compute_posterior(self, successes: Array, failures: Array) -> BetaPosterior:
        weights, a, b = np.transpose(self.components)
        new_a, new_b = a + successes[:, None], b + failures[:, None]
        log_evidence = compute_log_evidence(a, b, successes[:, None], failures[:, None])
        return BetaPosterior(new_a, new_b, np.log(weights) + log_evidence)


class DensityPrior:
    """A prior defined by a density function, which need not be normalized.

    `quantiles` are values of p at which to start panels. An unbounded density has mass within
    1e-16 of p = 1, which floats cannot resolve. Outside `_P_BOUNDS` the density is therefore
    extrapolated as a power of p or 1 − p.
    """

    _P_BOUNDS = (2.0**-330, 1 - 2.0**-50)

    def __init__(
        self,
        log_density: Callable[[Array], Array],
        quantiles: Iterable[float],
        name: str,
        scan_point_count: int,
    ) -> None:
        self._log_density, self._name = log_density, name
        probe_points = np.array([2.0**-330, 2.0**-320, 1 - 2.0**-45, 1 - 2.0**-50])
        slopes = (np.diff(log_density(probe_points)) / np.diff(special.logit(probe_points)))[[0, 2]]
        self._slopes = np.nan_to_num(slopes, posinf=0, neginf=0)
        if self._slopes[0] < -0.9999 or self._slopes[1] > 0.9999:
            boundary = 0 if self._slopes[0] < -0.9999 else 1
            raise InputError(f"the prior is improper: its integral is infinite at p = {boundary}.")
        spike_edges = find_spike_edges(self._evaluate_at_logit, scan_point_count)
        probe_edges, point_locations, point_log_densities = probe_round_numbers(log_density)
        quantile_edges = special.logit([p for p in quantiles if 0 < p < 1])
        edges = np.concatenate([INITIAL_EDGES, spike_edges, probe_edges, quantile_edges])
        left, right, log_mass = subdivide_panels(
            lambda t: self._evaluate_at_logit(t) + special.log_expit(t) + special.log_expit(-t),
            edges,
        )
        if not np.isfinite(log_mass.max()):
            raise InputError(
                "the prior is invalid: its density is 0 at every tested p in (0, 1). " + _SPIKE_HINT
            )
        is_singular = (right - left < 1e-12) & (log_mass > log_mass.max() - 6)
        has_mass = point_log_densities + np.log(np.spacing(point_locations)) > log_mass.max() - 6
        if singularities := [*special.expit(left[is_singular]), *point_locations[has_mass]]:
            raise InputError(
                f"the prior's integral is infinite at p = {singularities[0]:.6g}, or its density "
                f"has a spike there that is too narrow to integrate. {_SPIKE_HINT}"
            )
        self.total_mass = float(np.exp(special.logsumexp(log_mass)))
        self._edges = np.append(left[::2], right[-1])  # every panel was bisected at least once

    def __str__(self) -> str:
        return self._name

    def _evaluate_at_logit(self, t: Array) -> Array:
        p = np.clip(special.expit(t), *self._P_BOUNDS)
        log_values = self._log_density(p.ravel()).reshape(p.shape)
        is_tail = np.abs(t) > 10
        log_values[is_tail] += np.where(t[is_tail] < 0, *self._slopes) * (
            t[is_tail] - special.logit(p[is_tail])
        )
        return log_values

    def compute_posterior(self, successes: Array, failures: Array) -> Posterior:
        return tabulate_posterior(self._evaluate_at_logit, self._edges, successes, failures)


def parse_prior(prior: Any) -> BetaMixture | DensityPrior:
    """Convert any supported form of `prior`; None gives Beta(1, 1). Raise InputError if invalid."""
    if isinstance(prior, BetaMixture | DensityPrior):
        return prior
    if prior is None:
        return BetaMixture([(1, 1, 1)])
    if getattr(prior, "__name__", "") == "pdf" and _is_distribution(
        owner := getattr(prior, "__self__", None)
    ):
        prior = owner  # its quantiles locate spikes that no scan of the density would find
    with np.errstate(all="ignore"):
        if _is_distribution(prior):
            return _convert_distribution(prior)
        if callable(prior):
            name = f"the density {getattr(prior, '__name__', 'function')}"
            function = _vectorize_function(prior)
            scan_point_count = 2**21 if function is prior else 2**18  # scalar calls are slow
            log_density = partial(_evaluate_log_density, function, np.log)
            return DensityPrior(log_density, (), name, scan_point_count)
    if isinstance(prior, list | tuple | np.ndarray):
        if all(np.iterable(component) and not isinstance(component, str) for component in prior):
            return BetaMixture(list(prior))
        if len(prior) == 2:
            a, b = (checks.validate_number("each number in the prior", value) for value in prior)
            return BetaMixture([(1, a, b)])
    raise InputError(f"prior has an unsupported form: {prior!r}. {_PRIOR_HINT}")


def _is_distribution(value: Any) -> bool:
    return hasattr(value, "logpdf") and hasattr(value, "support")


def _convert_distribution(distribution: Any) -> BetaMixture | DensityPrior:
    name = getattr(getattr(distribution, "dist", None), "name", type(distribution).__name__)
    quantile_levels = special.ndtr(np.arange(-6, 6.5, 0.5))
    try:
        # The quantiles of a mixture can skip a narrow component, so use those of each component.
        components = getattr(distribution, "components", [distribution])
        quantiles = np.ravel(
            [
                (getattr(component, "ppf", None) or component.icdf)(quantile_levels)
                for component in components
            ]
        )
        support = tuple(distribution.support())
    except (TypeError, ValueError) as error:
        raise InputError(f"prior must be a distribution with its parameters set: {error}") from None
    if np.isnan(quantiles).any():
        raise InputError(f"the prior has NaN quantiles: check the parameters of {name}.")
    if name == "beta" and support == (0, 1):
        shapes = dict(zip("ab", distribution.args)) | distribution.kwds
        return BetaMixture([(1, shapes["a"], shapes["b"])])
    suffix = " truncated to (0, 1)" if support[0] < 0 or support[1] > 1 else ""
    function = _vectorize_function(distribution.logpdf)
    log_density = partial(_evaluate_log_density, function, np.asarray)
    prior = DensityPrior(log_density, quantiles, f"the {name} distribution{suffix}", 2**12)
    expected_mass = float(distribution.cdf(1.0) - distribution.cdf(0.0))
    if expected_mass - prior.total_mass > 1e-4 * expected_mass + 1e-12:
        raise InputError(
            f"the prior's distribution function gives (0, 1) a probability of {expected_mass:.6g}, "
            f"but the integral of its density is {prior.total_mass:.6g}. {_SPIKE_HINT}"
        )
    return prior


def _vectorize_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` if it accepts arrays, or else a picklable elementwise wrapper."""
    try:
        function(np.array([0.25, 0.5]))
    except Exception:
        return partial(_apply_elementwise, function)
    return function


def _apply_elementwise(function: Callable[[float], float], p: Array) -> Array:
    return np.fromiter(map(function, p.tolist()), float, len(p))


def _evaluate_log_density(
    function: Callable[..., Any], to_log: Callable[..., Any], p: Array
) -> Array:
    """Return `to_log(function(p))`. Raise InputError if `function` is not a valid density."""
    try:
        values = np.broadcast_to(np.asarray(function(p.copy()), float), p.shape)
    except Exception as error:
        raise InputError(f"the prior's density raised {error!r} for p in (0, 1).") from error
    log_values = to_log(values)
    is_pole = log_values == np.inf
    is_invalid = np.isnan(log_values) | (is_pole & (np.count_nonzero(is_pole) > is_pole.size / 2))
    if is_invalid.any():
        raise InputError(
            f"the prior is invalid: its density is {values[is_invalid][0]:g} "
            f"at p = {p[is_invalid][0]:.3g}."
        )
    return np.asarray(np.where(is_pole, -np.inf, log_values))  # a single point has no mass
