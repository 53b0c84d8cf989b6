"""Maximum likelihood and Firth's penalized likelihood."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from bothways.core.data import Array, select_datasets
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.base import BuiltIn, compute_t_tails, t_interval
from bothways.models.batches import ROW_FEATURES, Feature, Regression
from bothways.models.glm_fit import GlmFit, Subset, merge_subsets
from bothways.models.registry import GLM_FAMILIES, get_fit
from bothways.numerics.factor_design import build_factor_design
from bothways.numerics.firth import (
    FEW_RESTARTS,
    MIN_FACTOR_LEVELS,
    FirthObjective,
    detect_moderate_slopes,
    find_modes,
)
from bothways.numerics.least_squares import project_onto_basis
from bothways.numerics.logistic import LogisticModel
from bothways.numerics.newton import whiten_vectors
from bothways.numerics.outliers import detect_outlying_rows
from bothways.numerics.profile import Modes, profile_contrasts
from bothways.numerics.row_samples import MIN_ROWS
from bothways.numerics.surrogates import MIN_SURROGATE_ROWS, build_surrogate

_MAX_SURROGATE_LEVERAGE = 0.1
_MAX_DF_RATIO = 1.1  # beyond it, the standard error of quasi is 5% too small


@dataclass(frozen=True)
class MLE(BuiltIn):
    """Maximum likelihood with the Wald interval."""

    name = "mle"
    plain_name = "maximum likelihood"
    averaging = "delta"
    features = ROW_FEATURES | {Feature.ABSORBED}
    kinds = GLM_FAMILIES

    def __call__(self, data: Regression, context: Context) -> Estimates:
        fit = cast(GlmFit, get_fit(data, context))
        result = t_interval(fit.estimate, fit.unscaled_std_error, np.inf, context)
        return fit.flag_likelihood_assumptions(fit.flag_failures(result))


@dataclass(frozen=True)
class Quasi(BuiltIn):
    """Quasi-Poisson: the standard errors of `mle` times √(Pearson's χ²/(n − p)), with t(n − p)."""

    name = "quasi"
    assumption = "Assuming a variance proportional to the mean"
    averaging = "delta"
    features = MLE.features
    kinds = ("poisson",)

    def __call__(self, data: Regression, context: Context) -> Estimates:
        fit = cast(GlmFit, get_fit(data, context))
        chi_square, df = fit.compute_pearson_statistic()
        std_error = fit.unscaled_std_error * np.sqrt(chi_square / df)
        result = t_interval(fit.estimate, std_error, df, context)
        is_exact = chi_square <= 1e-20 * fit.response.sum(axis=1, keepdims=True)
        result = result.flag(is_exact, "caution: the model fits exactly").flag(
            df > _MAX_DF_RATIO * fit.informative_df,
            "caution: n - p counts levels with no events, so this is too narrow",
        )
        return fit.flag_failures(result)


@dataclass(frozen=True)
class Profile(BuiltIn):
    """Maximum likelihood with profile-likelihood limits."""

    name = "profile"
    features = ROW_FEATURES
    kinds = GLM_FAMILIES

    def __call__(self, data: Regression, context: Context) -> Estimates:
        fit = cast(GlmFit, get_fit(data, context))
        profiles = [
            profile_contrasts(
                solution.model,
                Modes.from_unique_maximum(solution.theta),
                subset.contrasts,
                solution.estimate - context.null,
                np.isfinite(solution.estimate) & solution.is_valid[:, None],
                context.z,
            )
            for subset, solution in fit.fits
        ]
        columns = (fit.merge_fits(list(arrays)) for arrays in zip(*profiles))
        result = _build_estimates(fit.estimate, fit.unscaled_std_error, *columns)
        return fit.flag_likelihood_assumptions(fit.flag_failures(result))


@dataclass(frozen=True)
class Firth(BuiltIn):
    """Firth's bias-reduced fit, finite even under separation, with penalized profile limits."""

    name = "firth"
    features = ROW_FEATURES
    kinds = ("binomial",)

    def __call__(self, data: Regression, context: Context) -> Estimates:
        fit = cast(GlmFit, get_fit(data, context))
        subsets = fit.partition_datasets()
        indices = [subset.indices for subset in subsets]
        results = [_fit_firth(fit, subset, context) for subset in subsets]
        is_dominated, estimate, *columns = (
            merge_subsets(indices, list(arrays)) for arrays in zip(*results)
        )
        result = _build_estimates(estimate, *columns).flag(
            is_dominated,
            "caution: rows with extreme x determine the penalty, which overrides the other rows; "
            "check for missing-value codes",
        )
        return result.flag(np.isnan(estimate), "failed: the fit did not converge", first=True)


def find_firth_modes(fit: GlmFit, subset: Subset) -> tuple[FirthObjective, Modes]:
    model, design = cast(LogisticModel, subset.model).merge_rows(fit.patterns), None
    if len(fit.data.x) == 1 and not model.is_stiff:
        design = build_factor_design(
            fit.data.x[0], subset.model.q[0], MIN_FACTOR_LEVELS, fit.patterns
        )
    objective = FirthObjective(model, design)
    modes = find_modes(objective, *_plan_restarts(fit, subset, objective))
    is_large = len(model) == 1 and model.design_rows >= MIN_SURROGATE_ROWS
    # A row with an extreme x can hold a maximum that only a few paths of the iteration reach.
    has_extreme_row = model.is_stiff or model.max_row_norm.max() ** 2 > _MAX_SURROGATE_LEVERAGE
    can_screen = is_large and not has_extreme_row and modes.restart_counts.any()
    if can_screen and (rows := build_surrogate(model, modes.theta)):
        objective = replace(objective, surrogate=FirthObjective(rows))
    return objective, modes


def _detect_regular_maximum(fit: GlmFit) -> Array:
    """Return a (B,) mask of fits without separation, in which no unit holds much information.

    Rare events alone make Newton's method slow, but add no maxima to the penalized likelihood.
    """
    to_coefficients = fit.basis.to_coefficients
    inflation = fit.coefficient_variances / np.vecdot(to_coefficients, to_coefficients)
    return np.asarray((inflation.max(axis=1) < 1e5) & (fit.units.leverage.max(axis=1) < 0.15))


def _plan_restarts(fit: GlmFit, subset: Subset, objective: FirthObjective) -> tuple[Array, Array]:
    """Return the maximum-likelihood fits in the basis of `subset`, and the numbers of restarts."""
    coefficients, has_diverged = [], []
    for fitted, solution in fit.fits:
        # A stiff fit omits the separated rows, so it needs a step in the separating direction.
        theta = solution.theta + 30 * solution.drift * fitted.model.is_stiff
        coefficients.append(project_onto_basis(fitted.to_coefficients, theta))
        has_diverged.append(solution.drift.any(axis=1) | fitted.model.is_stiff)
    selected = fit.merge_fits(coefficients)[subset.indices, :, None]
    rays = np.nan_to_num(np.linalg.solve(subset.to_coefficients, selected)[..., 0])
    p, n = subset.model.q.shape[1:]
    has_high_leverage = select_datasets(fit.basis.leverage, subset.indices).max(axis=1) > 0.25
    # The number of branches grows with the number of rows that can leave the penalty.
    many_restarts = int(np.clip(2**18 // (n * p * p), FEW_RESTARTS, 40))
    is_slow = fit.merge_fits(has_diverged)[subset.indices]
    if n >= MIN_ROWS and not subset.model.is_stiff and is_slow.any():
        is_slow = is_slow & ~_detect_regular_maximum(fit)[subset.indices]
    is_slow &= ~detect_moderate_slopes(objective, rays)
    return rays, np.where(is_slow, many_restarts, FEW_RESTARTS * has_high_leverage)


def _detect_dominant_penalty(fit: GlmFit, subset: Subset, modes: Modes, z: float) -> Array:
    """Return an (N, 1) mask of fits whose estimate or limits at `z` outlying rows determine.

    The penalty rewards information, and an outlying row has a lot only where its probability is
    moderate. At such a mode those rows hold most of the variance of some coefficient. Its standard
    error is below 1/8 of that at the likelihood's finite maximum, `modes.rays`, or below 1/√2 if
    the mode is also 1.5 standard errors from that maximum. Skewed predictors rarely reach either.
    """
    is_dominated = np.zeros((len(modes.theta), 1), bool)
    values = -np.sort(-modes.values, axis=1)
    is_distinct = np.diff(values, axis=1, prepend=np.inf) < -1e-6
    index, rank = np.nonzero(is_distinct & (values > values[:, :1] - z**2 / 2))
    if not len(index):
        return is_dominated
    theta = modes.points[index, np.argsort(-modes.values, axis=1)[index, rank]]
    model = subset.model.select_datasets(index)
    hessian = model.compute_derivatives(theta).hessian
    information = model.factor_information(hessian)[0]
    to_coefficients = select_datasets(subset.to_coefficients, index)
    directions = whiten_vectors(information, to_coefficients, len(index))
    variances = np.vecdot(directions, directions)
    likelihood_variances = fit.coefficient_variances[subset.indices[index]]
    shifts = project_onto_basis(to_coefficients, modes.rays[index] - theta)
    min_ratio = np.where(shifts**2 > 1.5**2 * likelihood_variances, 2, 8**2)
    is_candidate = np.isfinite(likelihood_variances) & (
        min_ratio * variances < likelihood_variances
    )
    if len(selected := np.flatnonzero(is_candidate.any(axis=1))):
        x = select_datasets(fit.data.x, subset.indices[index[selected]])
        weights = hessian[selected] * detect_outlying_rows(x, fit.row_weights[0])
        rows = whiten_vectors(information, model.q.mT, len(index))[selected]
        shares = np.matvec((directions[selected] @ rows.mT) ** 2, weights) / variances[selected]
        is_dominated[index[selected[(is_candidate[selected] & (shares > 0.5)).any(axis=1)]]] = True
    return is_dominated


def _fit_firth(fit: GlmFit, subset: Subset, context: Context) -> tuple[Array, ...]:
    """Return `_detect_dominant_penalty`, then the arguments of `_build_estimates`."""
    objective, modes = find_firth_modes(fit, subset)
    estimate = project_onto_basis(subset.contrasts, modes.theta)
    information = subset.model.evaluate(modes.theta).curvature
    se = np.linalg.norm(whiten_vectors(information, subset.contrasts, len(estimate)), axis=-1)
    gap, mask = estimate - context.null, np.isfinite(estimate)
    return (
        _detect_dominant_penalty(fit, subset, modes, context.z),
        estimate,
        se,
        *profile_contrasts(objective, modes, subset.contrasts, gap, mask, context.z),
    )


def _build_estimates(
    estimate: Array, se: Array, lower_width: Array, upper_width: Array, signed_root: Array
) -> Estimates:
    limits = estimate - lower_width, estimate + upper_width
    result = Estimates(estimate, se, *limits, *compute_t_tails(signed_root))
    return result.flag(np.isnan(lower_width + upper_width), "failed: a profile limit was not found")
