"""Independent priors on coefficients, given in the user's units."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError, build_unknown_name_error
from bothways.core.protocols import Context
from bothways.models.batches import Batch, Regression, get_functional, get_reported_terms
from bothways.models.effects import AverageEffect
from bothways.models.gaussian_fit import GaussianFit
from bothways.models.glm_fit import GlmFit
from bothways.numerics.least_squares import project_onto_basis
from bothways.numerics.outliers import compute_resistant_scaling
from bothways.numerics.t_likelihood import DistributionPrior
from bothways.numerics.targets import NormalPrior

type Priors = Mapping[str, Any]  # by term: (mean, sd), or a continuous SciPy distribution

DEFAULT_GLM_SD = 2.5


def _parse_prior(term: str, prior: Any) -> tuple[float, float] | DistributionPrior:
    """Return the mean and SD of a normal prior, or else the distribution."""
    name = f'the prior for "{term}"'
    if hasattr(prior, "logpdf") and (hasattr(prior, "icdf") or hasattr(prior, "dist")):
        distribution = DistributionPrior(prior)
        quantiles = distribution.compute_quantiles(np.array([0.0, 1, -6, -2, 3, 6]))
        if np.shape(prior.median()) or not np.isfinite(quantiles).all():
            raise InputError(f"{name} must be one distribution with valid parameters.")
        prior = quantiles[0], quantiles[1] - quantiles[0]
        if not np.allclose((quantiles[2:] - prior[0]) / prior[1], [-6, -2, 3, 6], rtol=1e-9):
            return distribution
    if not isinstance(prior, Sequence | np.ndarray) or np.shape(prior) != (2,):
        raise InputError(
            f"{name} must be a pair (mean, sd) or a continuous SciPy distribution with its "
            f"parameters, not {prior!r}."
        )
    mean, sd = (checks.validate_number(name, value) for value in prior)
    if sd <= 0:
        raise InputError(f'the prior SD for "{term}" must be positive, not {sd:g}.')
    return mean, sd


def parse_prior_distributions(
    prior: Any, terms: Sequence[str]
) -> dict[int, tuple[float, float] | DistributionPrior]:
    """Return each prior by its term's index, in order."""
    if prior is None:
        prior = {}
    if not isinstance(prior, Mapping):
        raise InputError(f'prior must be a mapping such as {{"x": (mean, sd)}}, not {prior!r}.')
    index_by_key = {term.replace(" ", ""): i for i, term in enumerate(terms)}
    priors = {}
    for term, value in prior.items():
        key = str(term).replace(" ", "").replace("^", "**")
        if term not in terms and key not in index_by_key:
            raise build_unknown_name_error("term in the prior", term, terms)
        priors[terms.index(term) if term in terms else index_by_key[key]] = _parse_prior(
            term, value
        )
    return dict(sorted(priors.items()))


def list_prior_terms(data: Batch) -> list[str]:
    """Return the names that a prior can have: the coefficients', and then any effects'.

    A single effect is "effect". An effect with a coefficient's name, x, is "effect x".
    """
    if not isinstance(effect := get_functional(data), AverageEffect):
        return list(data.terms)
    names = ["effect"] if len(effect.terms) == 1 else effect.terms
    return [*data.terms, *(f"effect {name}" if name in data.terms else name for name in names)]


def list_prior_indices(data: Batch, term: str) -> list[int]:
    """Index `list_prior_terms` for the reported `term`, and for a coefficient that equals it."""
    if term not in (terms := get_reported_terms(data)):
        return []
    if (effect := get_functional(data)) is None:
        return [terms.index(term)]
    indices = [len(data.terms) + terms.index(term)]
    row = np.zeros(1) if effect.matrix is None else effect.matrix[terms.index(term)]
    return indices + [int(row.argmax())] * bool(row.sum() == np.count_nonzero(row) == 1)


def build_prior_problems(data: Regression, indices: list[int]) -> list[tuple[Regression, Context]]:
    """Return the problems whose contrasts are the terms at `indices` of `list_prior_terms`.

    The coefficients come first, and then the effects on their working scale.
    """
    p, functional = len(data.terms), data.functional
    effect_data = replace(data, functional=functional and functional.convert_to_working())
    selections = (
        (data.drop_functional(), [index for index in indices if index < p]),
        (effect_data, [index - p for index in indices if index >= p]),
    )
    return [
        (batch, Context(np.eye(len(get_reported_terms(batch)))[rows], np.zeros(len(rows))))
        for batch, rows in selections
        if rows
    ]


def has_only_normal_priors(prior: Any, data: Regression) -> bool:
    """Return whether each prior is normal and on a coefficient, as all Bayesian methods allow."""
    priors = parse_prior_distributions(prior, list_prior_terms(data))
    return all(isinstance(each, tuple) and i < len(data.terms) for i, each in priors.items())


def parse_priors(prior: Any, terms: Sequence[str]) -> tuple[list[int], Array, Array]:
    """Return the indices, means and SDs of the terms that have a prior, which must be normal."""
    priors: dict[int, Any] = parse_prior_distributions(prior, terms)
    for index, each in priors.items():
        if not isinstance(each, tuple):
            raise InputError(
                f'the prior for "{terms[index]}" is not normal, and only the method bayes_robust '
                "takes other distributions."
            )
    means, sds = np.reshape(list(priors.values()), (-1, 2)).T
    return list(priors), means, sds


def build_gaussian_prior(prior: Priors | None, fit: GaussianFit) -> NormalPrior:
    """Return the prior on the coordinates' deviation from least squares, in residual SDs."""
    indices, means, sds = parse_priors(prior, fit.data.terms)
    rows = fit.basis.to_coefficients[:, indices] / sds[:, None] * fit.solution.sigma[..., None]
    return NormalPrior(rows, (means - fit.solution.coefficients[:, indices]) / sds)


def build_glm_prior(prior: Priors | None, fit: GlmFit) -> NormalPrior:
    """Return the prior on the coefficients. Terms not in `prior` get `DEFAULT_GLM_SD`.

    That default applies to the centered and scaled model, around `fit.null_coordinates`.
    """
    x, weights = fit.data.x, fit.row_weights[0]
    weights = weights * (fit.data.observation_count / weights.sum())
    identity = np.eye(x.shape[2])
    centers, scales = compute_resistant_scaling(x, weights)
    rows = scales[:, None] * identity
    if fit.basis.intercept_index is not None:
        rows[:, fit.basis.intercept_index] = centers
    rows /= DEFAULT_GLM_SD
    offsets = project_onto_basis(
        rows, project_onto_basis(fit.basis.to_coefficients, fit.null_coordinates)
    )
    indices, means, sds = parse_priors(prior, fit.data.terms)
    rows[:, indices], offsets[:, indices] = identity[indices] / sds[:, None], means / sds
    return NormalPrior(rows, offsets)
