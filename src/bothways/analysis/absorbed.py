"""Notes on a regression with absorbed effects."""

import numpy as np
from scipy import special

from bothways.analysis.evaluator import MethodEvaluator
from bothways.core.errors import format_count, format_list
from bothways.methods.absorbed_costs import list_slow_methods
from bothways.models.absorbed.fit import AbsorbedFit
from bothways.models.absorbed.worlds import order_panel_rows
from bothways.models.registry import get_fit
from bothways.tables.model_frame import ModelFrame

_MIN_AUTOCORRELATION = 0.1


def build_absorbed_notes(evaluator: MethodEvaluator, model: ModelFrame) -> list[str]:
    if not isinstance(fit := get_fit(model.data, evaluator.context).coefficient_fit, AbsorbedFit):
        return []
    notes = _describe_uninformative_levels(fit, model.absorbed_names)
    if model.data.cluster is None:
        notes += _describe_serial_correlation(fit, model.absorbed_names)
    slow_names = list_slow_methods(model.data)
    if evaluator.uses_default_methods and model.data.second_cluster is None and slow_names:
        notes.append(
            f"The default methods leave out {format_list(slow_names)}, which would be slow with "
            "this many effects and rows."
        )
    return notes


def _describe_uninformative_levels(fit: AbsorbedFit, names: list[str]) -> list[str]:
    """Count the levels with one row or no events, whose rows their own effects fit exactly."""
    data, phrases = fit.data, []
    for name, codes in zip(names, data.absorbed):
        is_single = np.bincount(codes, data.frequencies) == 1
        is_empty = (np.bincount(codes, data.y[0]) == 0) & (fit.event_count is not None)
        masks = {"one row": is_single & ~is_empty, "no events": is_empty}
        phrases += [
            f"{format_count(mask.sum(), 'level')} of {name} with {reason}"
            for reason, mask in masks.items()
            if mask.any()
        ]
    note = (
        f"The effects fit {format_list(phrases)} exactly, so those rows do not inform the terms. "
        "They are counted as rows, as they are with dummies."
    )
    return [note] if phrases else []


def _describe_serial_correlation(fit: AbsorbedFit, names: list[str]) -> list[str]:
    """Test whether the products of a unit's consecutive residuals exceed those of other pairs.

    Independent errors are exchangeable, so both means are equally biased by the unit's effect.
    """
    index, order = order_panel_rows(fit.data)
    units, residuals = fit.data.absorbed[index][order], fit.residuals[0, order]
    sizes, squares = np.bincount(units), np.bincount(units, residuals**2)
    products = residuals[1:] * residuals[:-1] * (units[1:] == units[:-1])
    excess = np.bincount(units[1:], products, len(sizes))
    excess -= (np.bincount(units, residuals) ** 2 - squares) / sizes
    excess = excess[sizes > 2]
    if len(excess) < 5 or not excess.sum() > _MIN_AUTOCORRELATION * squares.sum():
        return []
    statistic = excess.mean() / excess.std(ddof=1) * np.sqrt(len(excess))
    if special.stdtr(len(excess) - 1, -statistic) > 0.005:
        return []
    return [
        f"The residuals are serially correlated within {names[index]}, which its effects do not "
        f'remove, so all these intervals may be too narrow; use cluster="{names[index]}".'
    ]
