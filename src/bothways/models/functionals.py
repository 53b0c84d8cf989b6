"""Functions of a regression's p coefficients, whose T values are reported in their place."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.models.base import Estimand
from bothways.models.links import IDENTITY, Link


@dataclass(frozen=True)
class Scale:
    """A reported value is `link`'s mean at the working value, plus `shift`.

    Intervals, tests and linear contrasts are on the working scale.
    """

    link: Link = IDENTITY
    shift: float = 0.0

    def convert_to_working(self, values: Array) -> Array:
        return self.link.transform_mean(values - self.shift)

    def convert_to_reported(self, values: Array) -> Array:
        return self.link.compute_mean(values) + self.shift

    def compute_slope(self, working: Any) -> Array:
        """Return the derivative of the reported value in the working value."""
        return self.link.compute_slope(self.link.compute_mean(working))

    def convert_estimates(self, result: Estimates) -> Estimates:
        """Return `result` on the reported scale. Standard errors follow by the delta method."""
        if self == Scale():
            return result
        slope = self.compute_slope(result.estimate)
        fields: Any = {
            name: self.convert_to_reported(getattr(result, name))
            for name in ("estimate", "conf_low", "conf_high")
        }
        return replace(
            result,
            **fields,
            std_error=result.std_error * slope,
            mc_error=result.mc_error * slope,
            draws=result.draws and partial(self._convert_draws, result.draws),
        )

    def _convert_draws(self, generate_draws: Any) -> Array:
        return self.convert_to_reported(generate_draws())


@dataclass(frozen=True, eq=False, kw_only=True)
class Functional:
    """The T `terms`, with the `estimand` and the `scale` that they share.

    If the working values are linear in the coefficients, they are `matrix`, (T, p), times those,
    and every method can estimate them. Otherwise `matrix` is None, and a subclass overrides the
    methods. With `is_simultaneous`, intervals and p-values hold for all terms together.
    """

    terms: tuple[str, ...]
    estimand: Estimand
    matrix: Array | None = None
    scale: Scale = Scale()
    is_simultaneous: bool = False

    @property
    def is_logarithmic(self) -> bool:
        """Whether the working values are logarithms of ratios."""
        return False

    @property
    def has_constant_jacobian(self) -> bool:
        return self.matrix is not None

    def convert_to_working(self) -> Self:
        """Return the functional that reports working values, unbounded and one at a time."""
        return replace(self, estimand=Estimand(), scale=Scale(), is_simultaneous=False)

    def select_rows(self, rows: Array | slice, multipliers: Array | float = 1) -> Self:
        """Return the functional for the data's `rows`, with their weights times `multipliers`."""
        return self

    def compute_values(
        self, coefficients: Array, multipliers: Array | None = None, is_unknown: Array | None = None
    ) -> Array:
        """Return the working values, (N, T), at `coefficients`, (N, p).

        `multipliers`, (N, n), are resampling weights on the rows. `is_unknown`, (N, p), marks the
        coefficients that the resampled rows do not identify; a term that needs one is NaN.
        """
        assert self.matrix is not None
        return np.asarray(coefficients @ self.matrix.T)

    def compute_derivatives(self, coefficients: Array) -> tuple[Array, Array]:
        """Differentiate in the coefficients, (N, T, p), and in `multipliers`, (N, T, n)."""
        raise NotImplementedError

    def find_inputs(self) -> Array:
        """Return a (T, p) mask of the coefficients that each term depends on directly."""
        assert self.matrix is not None
        return np.asarray(self.matrix != 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class TermSelection(Functional):
    """The coefficients at `indices`."""

    indices: tuple[int, ...]
