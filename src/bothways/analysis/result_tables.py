"""Build a comparison's long tables, ordered by data set, then contrast, then method."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bothways.analysis.evaluator import MethodEvaluator
from bothways.analysis.verdict import build_evidence, build_term_claim, list_subjects
from bothways.core.data import Array
from bothways.core.estimates import ESTIMATE_COLUMNS
from bothways.methods import Bayes, T
from bothways.methods.base import BuiltIn
from bothways.models.batches import Batch, Regression
from bothways.models.observations import Observations
from bothways.models.registry import get_family
from bothways.report.comparison_view import MethodRow, Panel
from bothways.report.frames import build_string_column


def build_estimate_table(evaluator: MethodEvaluator) -> pd.DataFrame:
    selection, codes, statuses = slice(len(evaluator.terms)), [], list[str]()
    for estimates in evaluator.estimates.values():
        method_codes, method_statuses = estimates.encode_statuses(evaluator.shape)
        codes.append(method_codes + len(statuses))
        statuses += method_statuses
    columns = _build_label_columns(evaluator, "term", evaluator.terms)
    is_primary = columns.pop("primary")
    columns |= {
        name: _stack_field(evaluator, name, selection) for name in (*ESTIMATE_COLUMNS, "mc_error")
    }
    status = build_string_column(statuses, _stack_arrays(codes, evaluator.shape, selection))
    return pd.DataFrame(columns | {"primary": is_primary, "status": status}, copy=False)


def build_ratio_columns(table: pd.DataFrame, is_ratio: Array, ratio_name: str) -> dict[str, Array]:
    """Return the exponentials of the estimates and limits, or NaN where `is_ratio` is false."""
    prefix = ratio_name.replace(" ", "_")
    names = {prefix: "estimate", f"{prefix}_low": "conf_low", f"{prefix}_high": "conf_high"}
    with np.errstate(over="ignore"):
        return {new: np.where(is_ratio, np.exp(table[old]), np.nan) for new, old in names.items()}


def build_panels(evaluator: MethodEvaluator, group_labels: Sequence[str]) -> list[Panel]:
    """Return the printed results for each group, or else for each distinct claim or each term."""
    subjects = list_subjects(evaluator)
    indices = [(0, index) for index in subjects]
    if group_labels:
        indices = [(dataset_index, 0) for dataset_index in range(len(group_labels))]
    panels = []
    for index in indices:
        claim = subjects.get(index[1]) or build_term_claim(evaluator, index[1])
        evidence = build_evidence(evaluator, claim, index)
        results = evidence.results
        if evaluator.requested_primary_label is None:
            results = [evidence.primary, *results]
        rows = [
            MethodRow(
                [getattr(result, name) for name in ESTIMATE_COLUMNS],
                result.label,
                result.method.school,
                result.status,
                _describe_assumption(result.method, evaluator.data),
                equal.label if (equal := result.find_equal(results[:i])) else "",
            )
            for i, result in enumerate(results)
        ]
        title = claim.term
        if claim.is_range:
            title += " (p tests the range)"
        elif claim.null != evidence.estimand.null and not np.isnan(claim.null):
            title += f" (p tests {evidence.format_null()})"
        title = group_labels[index[0]] if group_labels else title
        scale_name = evidence.scale_name if evidence.estimand.scale else ""
        interval_name = f"{evidence.format_level()} interval" * claim.is_range
        panels.append(Panel(title, rows, evidence.rounding, scale_name, interval_name))
    return panels


def _describe_assumption(method: Any, data: Batch) -> str:
    if not isinstance(data, Regression | Observations):
        return str(getattr(method, "assumption", ""))
    if not isinstance(method, BuiltIn):
        return "Your own methods"
    if isinstance(data, Observations):
        return "Assuming normality" if isinstance(method, T | Bayes) else "For any distribution"
    if method.handles_clusters:
        return "Allowing any variance" + ", and dependence within clusters" * (
            data.cluster is not None
        )
    return method.assumption or f"Assuming {get_family(data).distribution}"


def build_claim_table(evaluator: MethodEvaluator) -> pd.DataFrame:
    claims, selection = evaluator.claims, evaluator.claim_indices
    labels = _build_label_columns(evaluator, "claim", [claim.text for claim in claims])
    estimate, conf_low, conf_high, below, above, p_value = (
        _stack_field(evaluator, name, selection)
        for name in ("estimate", "conf_low", "conf_high", "below", "above", "p_value")
    )
    null, upper, side = (
        np.tile(np.repeat(values, len(evaluator.methods)), len(evaluator.data))
        for values in (
            [getattr(claim, name) for claim in claims] for name in ("null", "upper", "side")
        )
    )
    is_upper_tail = np.where(side == 0, estimate > null, side > 0)
    return pd.DataFrame(
        {
            "claim": labels["claim"],
            "method": labels["method"],
            "supported": ((side >= 0) & (conf_low > null) & ~(conf_high >= upper))
            | ((side <= 0) & (conf_high < null)),
            "probability": np.where(
                labels["school"] == "bayesian", np.where(is_upper_tail, above, below), np.nan
            ),
            "p_value": p_value,
        }
    )


def _stack_arrays(
    arrays: Sequence[Array], shape: tuple[int, int], selection: slice | list[int]
) -> Array:
    """Flatten `arrays`, one for each method and each broadcastable to `shape`, to a column."""
    return np.stack([np.broadcast_to(array, shape)[:, selection] for array in arrays], -1).ravel()


def _stack_field(evaluator: MethodEvaluator, name: str, selection: slice | list[int]) -> Array:
    arrays = [getattr(estimates, name) for estimates in evaluator.estimates.values()]
    return _stack_arrays(arrays, evaluator.shape, selection)


def _build_label_columns(
    evaluator: MethodEvaluator, column_name: str, contrast_labels: Sequence[str]
) -> dict[str, Any]:
    methods = evaluator.methods
    shape = (len(evaluator.data), len(contrast_labels), len(methods))
    contrast_indices, method_indices = (
        np.broadcast_to(indices, shape).ravel() for indices in np.indices(shape, sparse=True)[1:]
    )
    is_primary = np.array([label == evaluator.requested_primary_label for label in methods])
    return {
        column_name: build_string_column(contrast_labels, contrast_indices),
        "method": build_string_column(list(methods), method_indices),
        "school": build_string_column(
            [method.school for method in methods.values()], method_indices
        ),
        "primary": is_primary[method_indices],
    }
