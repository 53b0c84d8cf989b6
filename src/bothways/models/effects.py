"""Population average effects on the response's scale.

Shapes: N coefficient vectors, n rows, p coefficients, S settings of the effect's column, C
comparisons of settings, G groups of rows, and T = G·C terms.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import Self

import numpy as np

from bothways.core.data import Array
from bothways.models.base import Estimand
from bothways.models.functionals import Functional, Scale
from bothways.models.links import IDENTITY, LOG, LOGIT, Link
from bothways.numerics.patterns import Patterns, find_patterns


@dataclass(frozen=True)
class EffectContrast:
    """A difference of means after `link`, reported on `scale`, or else the means themselves."""

    name: str
    link: Link
    scale: Scale
    estimand: Estimand
    name_template: str

    @property
    def is_difference(self) -> bool:
        return self.name == "difference"

    def build_estimand(self, family_link: Link) -> Estimand:
        """Return `estimand`, within the bounds that the family's means imply."""
        low, high = family_link.compute_mean(np.array([-inf, inf])).tolist()
        bounds = {"mean": (low, high), "difference": (low - high, high - low)}
        return replace(self.estimand, bounds=bounds.get(self.name, self.estimand.bounds))


_RATIO = Estimand(1.0, (0.0, inf), is_ratio=True)
EFFECT_CONTRASTS = {
    contrast.name: contrast
    for contrast in (
        EffectContrast("difference", IDENTITY, Scale(), Estimand(), "{} difference"),
        EffectContrast("ratio", LOG, Scale(LOG), _RATIO, "{} ratio"),
        EffectContrast("odds_ratio", LOGIT, Scale(LOG), _RATIO, "marginal odds ratio"),
        EffectContrast(
            "lift", LOG, Scale(LOG, -1.0), Estimand(0.0, (-1.0, inf)), "relative change in the {}"
        ),
        EffectContrast("mean", IDENTITY, Scale(), Estimand(has_default_test=False), "adjusted {}"),
    )
}


@dataclass(frozen=True)
class EffectLabel:
    """The parts of a term's name.

    `level` is compared with `reference`. A mean has no `reference`, and a derivative has neither.
    `group` is such as "sex=F", or "" for all rows.
    """

    level: str | None
    reference: str | None
    group: str


@dataclass(frozen=True, eq=False, kw_only=True)
class AverageEffect(Functional):
    """Contrasts of the mean prediction, with `column` set to each of its levels in every row.

    `x`, (n, p), is the design, and `settings`, (S, n or 1, c), replaces its columns at
    `column_indices`, (c,). `comparisons` is (C, S). `weights`, (G, n), sum to 1 in each group.
    `link` and `mean_name` are the family's, and `offset` is (n,) or 0.
    `labels` has one entry for each term. `column_unit` is 1 for levels, and 2 SD for a slope.
    """

    column: str
    column_unit: float
    contrast: EffectContrast
    labels: tuple[EffectLabel, ...]
    link: Link
    mean_name: str
    x: Array
    offset: Array | float
    column_indices: Array
    settings: Array
    comparisons: Array
    weights: Array

    @property
    def is_logarithmic(self) -> bool:
        return self.contrast.link != IDENTITY

    @property
    def has_constant_jacobian(self) -> bool:
        return self.link == self.contrast.link == IDENTITY

    @property
    def quantity(self) -> str:
        """The name of what each term is, such as "risk ratio"."""
        return self.contrast.name_template.format(self.mean_name)

    @cached_property
    def _is_fixed(self) -> Array:
        """A (p,) mask of the coefficients whose columns are the same in all settings."""
        return np.isin(np.arange(self.x.shape[1]), self.column_indices, invert=True)

    @property
    def uses_fixed_columns(self) -> bool:
        """False if the other columns and the offset cancel, as in a linear model's difference."""
        return self.contrast.name == "mean" or not self.link == self.contrast.link == IDENTITY

    def _compute_fixed_part(self, coefficients: Array) -> Array | float:
        if not self.uses_fixed_columns:
            return 0.0
        return np.asarray((coefficients * self._is_fixed) @ self.x.T + self.offset)

    def _compute_rows(self, coefficients: Array, fixed_part: Array | float, index: int) -> Array:
        """Return each row's prediction in the setting `index`, (N, n or 1)."""
        change = coefficients[:, self.column_indices] @ self.settings[index].T
        return self.link.compute_mean(fixed_part + change)

    def _differentiate_mean(self, coefficients: Array, rows: Array, index: int) -> Array:
        """Return the derivative of each group's mean of `rows`, (N, G, p)."""
        weighted = self.link.compute_slope(rows)[:, None] * self.weights
        jacobian = weighted @ self.x * self.uses_fixed_columns
        setting = self.settings[index]
        totals = weighted.sum(axis=-1, keepdims=True) if len(setting) == 1 else weighted
        jacobian[..., self.column_indices] = totals @ setting
        return np.asarray(jacobian)

    def select_rows(self, rows: Array | slice, multipliers: Array | float = 1) -> Self:
        if self.matrix is not None:
            return self
        weights = self.weights[:, rows] * multipliers
        with np.errstate(invalid="ignore"):  # a group without rows has no estimate
            weights /= weights.sum(axis=1, keepdims=True)
        return replace(
            self,
            x=self.x[rows],
            offset=np.broadcast_to(self.offset, len(self.x))[rows],
            settings=self.settings if self.settings.shape[1] == 1 else self.settings[:, rows],
            weights=weights,
        )

    def _detect_unknown_means(self, multipliers: Array, is_unknown: Array) -> Array:
        """Return an (N, S) mask of the settings whose predictions the resampled rows leave free."""
        is_unknown, masks = is_unknown[:, self.column_indices], []
        for setting in self.settings:
            values = (
                np.abs(setting) + np.abs(self.x[:, self.column_indices]) * self.uses_fixed_columns
            )
            is_used = multipliers @ values > 0
            masks.append((is_unknown & is_used).any(axis=1))
        return np.stack(masks, axis=-1)

    def compute_values(
        self, coefficients: Array, multipliers: Array | None = None, is_unknown: Array | None = None
    ) -> Array:
        if self.matrix is not None:
            return super().compute_values(coefficients)
        means = self._compute_means(coefficients, multipliers)
        if multipliers is not None and is_unknown is not None and is_unknown.any():
            is_free = self._detect_unknown_means(multipliers, is_unknown)
            means = np.where(is_free[:, None], np.nan, means)
        return self.compare_means(means)

    @cached_property
    def _patterns(self) -> Patterns:
        """The sets of rows with the same predictions and weights."""
        n = len(self.x)
        settings = list(self.settings) if self.settings.shape[1] == n else []
        columns = np.hstack([self.x[:, self._is_fixed], *settings, self.weights.T])
        return find_patterns(columns, np.broadcast_to(self.offset, n))

    def _compute_means(self, coefficients: Array, multipliers: Array | None) -> Array:
        """Return the mean predictions, (N, G, S)."""
        effect = self
        if multipliers is None:
            multipliers = np.ones((1, len(self.x)))
        elif self.link != IDENTITY and (patterns := self._patterns).is_merged:
            effect = replace(
                self.select_rows(patterns.rows), weights=self.weights[:, patterns.rows]
            )
            multipliers = patterns.sum_products(np.ones((1, len(self.x))), multipliers.T).T
        multipliers = multipliers.astype(float, "C", copy=False)
        fixed_part = effect._compute_fixed_part(coefficients)
        totals = [
            (multipliers * effect._compute_rows(coefficients, fixed_part, index)) @ effect.weights.T
            for index in range(len(self.settings))
        ]
        return np.asarray(np.stack(totals, axis=-1) / (multipliers @ effect.weights.T)[..., None])

    def detect_equal_bounds(
        self, coefficients: Array, multipliers: Array | None, tolerance: float
    ) -> Array:
        """Return an (N, T) mask of the ratios 0/0 and the odds ratios ∞/∞, within `tolerance`."""
        means = self._compute_means(coefficients, multipliers)
        is_one = (means > 1 - tolerance) & (self.contrast.link == LOGIT)
        bounds = np.subtract(is_one, means < tolerance, dtype=float)
        return np.asarray(np.abs(bounds @ np.abs(self.comparisons.T)) == 2).reshape(len(means), -1)

    def predict_rows(self, coefficients: Array, rows: Array | slice) -> Array:
        """Return the prediction for each of `rows` in each setting, (N, S, rows)."""
        effect = self.select_rows(rows)
        fixed_part = effect._compute_fixed_part(coefficients)
        values = np.empty((len(coefficients), len(self.settings), len(effect.x)))
        for index in range(len(self.settings)):
            values[:, index] = effect._compute_rows(coefficients, fixed_part, index)
        return values

    def compare_means(self, means: Array) -> Array:
        """Return the working values, (N, T), of the mean predictions `means`, (N, G, S)."""
        linked = self.contrast.link.transform_mean(means)
        # An infinite value must reach only the comparisons that use it.
        values = np.stack([linked[..., row != 0] @ row[row != 0] for row in self.comparisons], -1)
        return values.reshape(len(means), -1)

    def compute_derivatives(self, coefficients: Array) -> tuple[Array, Array]:
        fixed_part, (n, p) = self._compute_fixed_part(coefficients), self.x.shape
        shape = len(coefficients), len(self.weights), len(self.comparisons)
        jacobian, influence = np.zeros((*shape, p)), np.zeros((*shape, n))
        for index, signs in enumerate(self.comparisons.T):
            rows = self._compute_rows(coefficients, fixed_part, index)
            means = (rows[:, None] * self.weights).sum(axis=-1, keepdims=True)
            slope = self.contrast.link.compute_slope(means)
            derivative = self._differentiate_mean(coefficients, rows, index) / slope
            deviations = (rows[:, None] - means) * (self.weights / slope)
            for comparison in np.flatnonzero(signs):
                jacobian[:, :, comparison] += signs[comparison] * derivative
                influence[:, :, comparison] += signs[comparison] * deviations
        return jacobian.reshape(shape[0], -1, p), influence.reshape(shape[0], -1, n)

    def _compute_row_contrasts(self, signs: Array) -> Array:
        """Return the combination `signs`, (S,), of the settings, (n or 1, c)."""
        return np.tensordot(signs[signs != 0], self.settings[signs != 0], 1)

    def find_inputs(self) -> Array:
        mask = np.zeros((len(self.comparisons), self.x.shape[1]), bool)
        for row, signs in zip(mask, self.comparisons):
            row[self.column_indices] = self._compute_row_contrasts(signs).any(axis=0)
        return np.tile(mask, (len(self.weights), 1))

    def linearize_if_constant(self) -> Self:
        """Set `matrix` if every row of a group has the same effect, whatever the coefficients."""
        is_mean = self.contrast.name == "mean"
        if (
            self.link != self.contrast.link
            or self.link == LOGIT
            or (is_mean and np.any(self.offset))
        ):
            return self
        matrix = np.zeros((len(self.weights), len(self.comparisons), self.x.shape[1]))
        for comparison, signs in enumerate(self.comparisons):
            rows, columns = self._compute_row_contrasts(signs), self.column_indices
            if is_mean:
                full_rows = self.x.copy()
                full_rows[:, columns] = rows
                rows, columns = full_rows, np.arange(self.x.shape[1])
            for group, weights in enumerate(self.weights):
                members = rows if len(rows) == 1 else rows[weights > 0]
                if (np.ptp(members, axis=0) > 1e-9 * np.abs(members[0])).any():
                    return self
                matrix[group, comparison, columns] = members[0]
        return replace(self, matrix=matrix.reshape(len(self.terms), -1))


@dataclass(frozen=True, eq=False, kw_only=True)
class AverageDerivative(AverageEffect):
    """The mean slope of the prediction in `column`. The one setting is the design's derivative."""

    @property
    def quantity(self) -> str:
        return f"average slope of the {self.mean_name}"

    @cached_property
    def _is_fixed(self) -> Array:
        """No column is replaced."""
        return np.ones(self.x.shape[1], bool)

    def _compute_fixed_part(self, coefficients: Array) -> Array | float:
        """Return dμ/dη in each row."""
        if self.link == IDENTITY:
            return 1.0
        return self.link.compute_slope(self._predict_means(coefficients))

    def _predict_means(self, coefficients: Array) -> Array:
        return self.link.compute_mean(coefficients @ self.x.T + self.offset)

    def _compute_rows(self, coefficients: Array, fixed_part: Array | float, index: int) -> Array:
        return np.asarray(fixed_part * (coefficients[:, self.column_indices] @ self.settings[0].T))

    def _differentiate_mean(self, coefficients: Array, rows: Array, index: int) -> Array:
        means = self._predict_means(coefficients)
        changes = self._compute_rows(coefficients, self.link.compute_curvature(means), 0)
        jacobian = (changes[:, None] * self.weights) @ self.x
        setting = np.broadcast_to(self.settings[0], (len(self.x), len(self.column_indices)))
        slopes = self.link.compute_slope(means)[:, None] * self.weights
        jacobian[..., self.column_indices] += slopes @ setting
        return np.asarray(jacobian)
