"""The sizes and outcomes of the groups in a regression's data, for the report."""

from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd

from bothways.analysis.term_wording import get_factor_name
from bothways.core.data import Array
from bothways.models.batches import Regression
from bothways.models.registry import get_family
from bothways.report import text
from bothways.report.document import Table
from bothways.tables.estimands import format_level
from bothways.tables.formula_functions.values import Factor
from bothways.tables.model_frame import ModelFrame

_MAX_LEVELS = 12
_MAX_FACTORS = 6


def _iterate_factors(model: ModelFrame) -> Iterator[tuple[str, pd.Categorical]]:
    """Yield the factors with few levels and the two-valued columns, with their names."""
    for expression in {each.text: each for term in model.formula_terms for each in term}.values():
        value = model.predictors[expression.text]
        name = get_factor_name(expression, value)
        if isinstance(value, Factor):
            if len(value.values.categories) <= _MAX_LEVELS:
                yield name, value.values
        elif type(value) is np.ndarray and value.ndim == 1:
            low, high = value.min(), value.max()
            if low < high and ((value == low) | (value == high)).all():
                yield name, pd.Categorical.from_codes((value == high).astype(np.int8), [low, high])


def _summarize_groups(data: Regression, codes: Array) -> dict[str, list[str]]:
    """Return formatted columns by header. Only frequency weights are applied."""
    family, y = get_family(data), data.y[0]

    def sum_by_group(values: Array | float) -> Array:
        copies = np.ones(len(y)) if data.frequencies is None else data.frequencies
        return np.bincount(codes, copies * values)

    def format_counts(counts: Array) -> list[str]:
        return [f"{count:,.{0 if count % 1 == 0 else 1}f}" for count in counts]

    sizes, totals = sum_by_group(1 if data.trials is None else data.trials), sum_by_group(y)
    columns = {"n": format_counts(sizes)}
    if data.cluster is not None:
        cluster_count = data.cluster.max() + 1
        pairs = np.unique(codes.astype(np.int64) * cluster_count + data.cluster)
        columns["clusters"] = format_counts(np.bincount(pairs // cluster_count))
    if family.has_trials:
        return columns | {
            "events": format_counts(totals),
            "share": [f"{p:.1%}" for p in totals / sizes],
        }
    if family.has_exposure:
        exposures = sizes if data.offset is None else sum_by_group(np.exp(data.offset))
        columns["events"] = format_counts(totals)
        if data.offset is not None:
            columns["exposure"] = list(map(text.format_significant, exposures))
        return columns | {"rate": list(map(text.format_significant, totals / exposures))}
    means = totals / sizes
    sds = np.sqrt(sum_by_group((y - means[codes]) ** 2) / (sizes - 1))
    decimals = text.count_decimal_places(y.std(), 3)
    return columns | {
        name: [text.format_fixed(value, decimals) for value in values]
        for name, values in {"mean": means, "SD": sds}.items()
    }


@np.errstate(all="ignore")
def build_group_table(model: ModelFrame, subject_terms: Collection[str]) -> Table:
    """Summarize all rows and each level of a few factors, those in `subject_terms` first."""
    data, subjects = model.data, " ".join(subject_terms)
    overall = _summarize_groups(data, np.zeros(data.y.shape[1], np.intp))
    rows = [["all", *(cells[0] for cells in overall.values())]]
    factors = sorted(_iterate_factors(model), key=lambda factor: factor[0] not in subjects)
    for name, values in factors[:_MAX_FACTORS]:
        used = values[model.predictor_rows].remove_unused_categories()
        labels = [f"{name} = {format_level(level)}" for level in used.categories]
        rows += map(list, zip(labels, *_summarize_groups(data, used.codes).values()))
    return Table(["group", *overall], rows)
