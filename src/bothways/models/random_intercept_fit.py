"""The random-intercept model: least squares on rows whitened at the REML variances."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from bothways.core.data import Array
from bothways.core.errors import InputError, format_count
from bothways.core.estimates import Estimates
from bothways.models.gaussian_fit import GaussianFit
from bothways.numerics.random_intercept import (
    GroupedProblem,
    Grouping,
    RemlFit,
    build_grouped_problem,
    fit_reml,
)

_MIN_BETWEEN_DF = 5
_CORRECTIONS = {
    "the terms leave no degrees of freedom between groups": (
        "Remove (1 | ...), or the terms that identify the groups."
    ),
    "the terms leave no degrees of freedom within groups": (
        "Remove (1 | ...) and give its column as cluster, or use fewer terms."
    ),
    "the residuals do not vary within groups": "Analyse one row for each group.",
}


class RandomInterceptFit(GaussianFit):
    """Generalized least squares. The sandwiches and bootstraps hold the variance ratio fixed."""

    is_linear = False
    contrast_free_properties = (
        *GaussianFit.contrast_free_properties,
        *("grouping", "_pooled_fit", "_problem", "reml"),
    )

    @cached_property
    def grouping(self) -> Grouping:
        assert self.data.groups is not None
        return Grouping(self.data.groups, self.data.weights)

    @cached_property
    def _pooled_fit(self) -> GaussianFit:
        return GaussianFit(replace(self.data, groups=None), self.contrasts)

    @cached_property
    def _problem(self) -> GroupedProblem:
        basis, solution = self._pooled_fit.basis, self._pooled_fit.solution
        df = self.data.observation_count - self.data.x.shape[2]
        return build_grouped_problem(
            self.grouping, basis.q, solution.residuals, solution.coefficients,
            basis.to_coefficients, df,
        )  # fmt: skip

    @cached_property
    def _failures(self) -> dict[str, Array]:
        """A (B,) mask for each reason why the variances can be unidentified."""
        problem, y = self._problem, self._pooled_fit.y
        is_constant = problem.within_sum_of_squares <= 1e-27 * np.vecdot(y, y)
        masks = problem.between_df < 1, problem.df - problem.between_df < 1, is_constant
        return dict(zip(_CORRECTIONS, masks))

    @cached_property
    def reml(self) -> RemlFit:
        """The fit of the variances. Failed data sets get a placeholder that keeps it finite."""
        is_failed, problem = np.any([*self._failures.values()], axis=0), self._problem
        placeholder = 1 + np.vecdot(problem.y, problem.y)
        sum_of_squares = np.where(is_failed, placeholder, problem.within_sum_of_squares)
        return fit_reml(replace(problem, within_sum_of_squares=sum_of_squares))

    def _whiten_rows(self, values: Array) -> Array:
        """Shrink the group means of `values`, (B, columns, n), by 1/√(1 + n_g λ)."""
        shrinkage = 1 - (1 + self.reml.ratio[:, None, None] * self.grouping.sizes) ** -0.5
        projections = self.grouping.project_rows(values)
        return self.grouping.subtract_projections(values, shrinkage * projections)

    @cached_property
    def x(self) -> Array:
        return self._whiten_rows(self._pooled_fit.x.mT).mT

    @cached_property
    def y(self) -> Array:
        return self._whiten_rows(self._pooled_fit.y[:, None])[:, 0]

    @property
    def model_std_error(self) -> Array:
        """The standard errors if the REML variances were known, (B, K)."""
        return np.asarray(self.reml.sigma[:, None] * self.unscaled_std_error)

    def describe_nuisance_parameters(self) -> list[str]:
        notes, weights = [], self.data.weights
        if self.reml.ratio[0] == 0:
            notes.append(
                "The REML estimate of the group variance is 0, so the coefficients are those of "
                "least squares. reml then treats the rows as independent, while bayes averages "
                "over every plausible variance."
            )
        if (df := self._problem.between_df[0]) < _MIN_BETWEEN_DF:
            notes.append(
                f"The group variance rests on {format_count(df, 'degree')} of freedom, so it and "
                "any term that compares groups are very uncertain."
            )
        if weights is not None and self.data.frequencies is None:
            notes.append("residual_sd and icc are those of a row with weight 1.")
        return notes

    def validate_identification(self) -> None:
        for reason, mask in self._failures.items():
            if mask.any():
                raise InputError(
                    f"the random intercept is not identified: {reason}. {_CORRECTIONS[reason]}"
                )

    def flag_rounding_error(self, result: Estimates) -> Estimates:
        for reason, mask in self._failures.items():
            result = result.flag(mask[:, None], f"failed: {reason}")
        return super().flag_rounding_error(result)
