"""Fits that give outliers less weight. Under skewed errors they do not estimate the mean."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from bothways.core import checks
from bothways.core.data import select_datasets
from bothways.core.errors import InputError
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.core.threads import split_into_tiles
from bothways.methods.base import BuiltIn, Sampled, t_interval
from bothways.methods.percentiles import summarize_posterior_draws
from bothways.models.batches import ROW_FEATURES, Feature, Regression
from bothways.models.gaussian_fit import IMPRECISE, MAX_RELATIVE_ERROR, GaussianFit
from bothways.models.priors import Priors, build_gaussian_prior
from bothways.models.registry import get_fit
from bothways.numerics.least_squares import project_onto_basis
from bothways.numerics.student import StudentModel, sample_student_posterior
from bothways.numerics.weights import MAX_FLOAT32_FREQUENCY

_ZERO_SCALE = "failed: so many rows fit exactly that the scale is zero"


@dataclass(frozen=True)
class Huber(BuiltIn):
    """Huber's M-estimate with the MAD scale and, by default, k = 1.345."""

    k: float = 1.345

    name = "huber"
    has_vote = False
    assumption = "Giving outliers less weight (no vote: with skewed errors this is not the mean)"
    averaging = "delta"
    features = ROW_FEATURES | {Feature.ABSORBED}
    kinds = ("gaussian",)

    def __post_init__(self) -> None:
        if checks.validate_number("k", self.k) <= 0:
            raise InputError(f"Huber's k must be positive, not {self.k}.")

    def __call__(self, data: Regression, context: Context) -> Estimates:
        fit = cast(GaussianFit, get_fit(data, context))
        huber = fit.fit_huber(self.k)
        estimate = fit.estimate + project_onto_basis(fit.directions, huber.shift)
        result = t_interval(estimate, huber.sd * fit.unscaled_std_error, np.inf, context)
        resolution = np.where(huber.converged, 1e-14, 1e-9) * np.abs(fit.y).max(axis=1)[:, None]
        is_resolved = MAX_RELATIVE_ERROR * result.std_error > fit.rounding_error
        return (
            result.flag(not is_resolved.all() and fit.has_extreme_y, IMPRECISE)
            .flag(~((huber.sd > resolution) & is_resolved), _ZERO_SCALE)
            .flag(~huber.converged, "caution: the fit did not converge")
        )


@dataclass(frozen=True)
class BayesT(Sampled):
    """The posterior under Student-t errors, by default with 4 degrees of freedom."""

    prior: Priors | None = None
    df: float = 4

    name = "bayes_t"
    is_percentile = True
    has_vote = False
    assumption = Huber.assumption
    averaging = "draws"
    features = ROW_FEATURES
    kinds = ("gaussian",)
    school = "bayesian"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < checks.validate_number("df", self.df) <= 1000:
            raise InputError(f"df must be above 0 and at most 1000, not {self.df}.")

    def __call__(self, data: Regression, context: Context) -> Estimates:
        fit = cast(GaussianFit, get_fit(data, context))
        sigma, (n, p), draw_count = (
            fit.solution.sigma,
            data.x.shape[1:],
            self.draws or context.draws,
        )
        (q, residuals), frequencies = fit.expanded_rows, data.frequencies
        needs_float64 = frequencies is not None and frequencies.max() > MAX_FLOAT32_FREQUENCY
        model = StudentModel(
            q,
            np.nan_to_num(residuals / sigma),
            build_gaussian_prior(self.prior, fit),
            self.df,
            np.float64 if needs_float64 else np.float32,
            frequencies,
        )
        deviations = np.empty((*fit.estimate.shape, draw_count))
        is_reliable, is_proper = np.empty((2, len(data), 1), bool)
        errors = np.empty((len(data), 1))
        for tile in split_into_tiles(len(data), 2**18 // (p * max(draw_count, n))):
            (theta, is_reliable[tile, 0], errors[tile, 0]), is_proper[tile, 0] = (
                sample_student_posterior(
                    model.select_datasets(np.arange(len(data))[tile]),
                    draw_count,
                    context.stream.derive_child(tile.start),
                )
            )
            deviations[tile] = select_datasets(fit.directions, tile) * sigma[tile, None] @ theta.mT
        result = summarize_posterior_draws(fit.estimate, deviations, is_reliable, context, errors)
        # Under a flat prior the tails are those of t(n − p), for any error distribution.
        if self.prior is None and fit.solution.df <= 2:
            result = replace(result, std_error=np.array(np.inf))
        result = result.flag(~is_proper, _ZERO_SCALE, first=True).flag(fit.has_extreme_x, IMPRECISE)
        return result.flag(not is_proper.all() and fit.has_extreme_y, IMPRECISE, first=True)
