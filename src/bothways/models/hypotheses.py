"""Type II hypotheses on a formula's terms, and the parts of a fit that their tests need."""

from collections.abc import Sequence
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse

from bothways.core.data import Array
from bothways.models.absorbed.fit import AbsorbedFit
from bothways.models.fit import Fit
from bothways.numerics.hotelling import AdjustedRows


class Hypothesis(NamedTuple):
    """The coefficients at `indices` are 0, in the model without those at `containing_indices`.

    The latter belong to the interactions that contain the tested term.
    """

    indices: Sequence[int]
    containing_indices: Sequence[int]


def build_hypothesis_rows(fit: Fit, hypothesis: Hypothesis) -> Array:
    """Return (q, p) contrasts with uncorrelated estimates of unit variance, under the model.

    They are uncorrelated with the containing terms too. `fit` is that of the coefficients. The
    rotation depends only on the span of the design, and so on no reference level.
    """
    indices, directions = [*hypothesis.containing_indices, *hypothesis.indices], fit.directions[0]
    factor = np.linalg.qr(directions[indices].T, mode="r")
    rows = np.linalg.solve(factor.T, np.eye(len(directions))[indices])[-len(hypothesis.indices) :]
    predictions = fit.data.x[0] @ (directions @ (rows @ directions).T)
    return np.asarray(np.linalg.eigh(predictions.T @ predictions).eigenvectors.T @ rows)


@singledispatch
def build_adjusted_rows(fit: Fit, leverage_power: float) -> AdjustedRows:
    """Return the rows behind the sandwich of the first data set's contrasts."""
    units = fit.units
    influence = fit.directions[0] @ units.q[0]
    return AdjustedRows(
        influence,
        influence * units.compute_inflation(leverage_power)[0],
        influence * units.compute_inflation(2 * leverage_power - 1)[0],
        units.sum_within_units,
        lambda row: units.sum_within_units(units.q[0] * row).T,
        units.q.shape[1],
        units.frequencies,
    )


@build_adjusted_rows.register
def _build_absorbed_rows(fit: AbsorbedFit, leverage_power: float) -> AdjustedRows:
    design, by_power = fit.designs[0], fit.adjusted_influence[0].by_power

    def compute_scores(row: Array) -> Any:
        level_scores, scores = design.compute_scores(row)
        return scores if design.is_nested else sparse.hstack([level_scores, scores], format="csr")

    return AdjustedRows(
        by_power[0],
        by_power[leverage_power],
        by_power[2 * leverage_power - 1],
        fit.partition.sum_within_units,
        compute_scores,
        # A sparse product is about 16 times as slow as a dense one.
        (fit.projection.factors.column_count + len(design.q)) * (1 if design.is_nested else 4),
        fit.unit_frequencies,
    )
