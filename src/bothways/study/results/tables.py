"""Convert a study's results to long tables, with the grid's columns first."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from bothways.core.data import Array
from bothways.core.estimates import ESTIMATE_COLUMNS, NUMBER_PATTERN, mask_numbers
from bothways.core.threads import map_in_parallel, single_blas_thread, split_into_tiles
from bothways.report.frames import build_string_column
from bothways.study.definition.cells import name_extra_columns
from bothways.study.results.measures import Means, ResultBlock
from bothways.study.results.sources import CellGroup, ResultSource
from bothways.study.storage.chunks import NOT_RUN_CODE, TRUE_VALUE_INDEX, collect_value_types


class StringEncoder(dict[str, int]):
    """Assigns integer codes to strings, in order of first use."""

    def encode_names(self, names: Iterable[str]) -> Array:
        return np.array([self.setdefault(name, len(self)) for name in names], np.intp)

    def decode_names(self, codes: Array) -> Any:
        return build_string_column(list(self), codes)


def build_grid_table(cells: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """Return one row per cell. An omitted key is NaN, or "default" if a cell sets it to NaN."""
    grid = pd.DataFrame(list(cells))
    for key in grid.columns[grid.isna().any()]:
        omitted = np.array([key not in cell for cell in cells])
        if omitted.any() and grid[key][~omitted].isna().any():
            grid[key] = pd.Series([cell.get(key, "default") for cell in cells], dtype=object)
    if grid.duplicated().any():  # pandas equates None with NaN, and True with 1
        for key in grid:
            values = [cell.get(key, "default") for cell in cells]
            grid[key] = [str(v) if v is None or isinstance(v, bool) else v for v in values]
    return grid


def _prepend_grid_columns(
    grid: pd.DataFrame, cells: Array, columns: dict[str, Any]
) -> pd.DataFrame:
    return pd.DataFrame({name: grid[name].array.take(cells) for name in grid} | columns, copy=False)


def compute_moment_measures(
    groups: Sequence[CellGroup],
    exact: bool,
    compute_moments: Callable[[Callable[[], Iterable[ResultBlock]]], Means],
    compute_measures: Callable[[Means, bool], dict[str, tuple[Array, Array, Array]]],
) -> dict[str, Any]:
    """Map each measure's name to the values, MCSEs and counts of the series of `groups`."""

    def compute_group_moments(group: CellGroup) -> Means:
        blocks = iter(group.generate_blocks())
        leading_blocks = [block for _, block in zip(range(2), blocks)]
        # A single block is cached for the second pass. Several are reread, to bound memory use.
        return compute_moments(
            (lambda: leading_blocks) if len(leading_blocks) == 1 else group.generate_blocks
        )

    with single_blas_thread, np.errstate(all="ignore"):
        group_means = [compute_group_moments(groups[0])]
        mapper: Any = (
            map_in_parallel if _should_use_threads(groups[0], group_means[0], exact) else map
        )
        group_batches = [
            groups[1:][tile]
            for tile in split_into_tiles(len(groups) - 1, max(1, len(groups) // 16))
        ]
        group_means += chain.from_iterable(
            mapper(lambda batch: [compute_group_moments(group) for group in batch], group_batches)
        )
        return compute_measures(
            {
                k: np.concatenate([means[k].ravel() for means in group_means])
                for k in group_means[0]
            },
            exact,
        )


def build_measure_table(
    grid: pd.DataFrame, groups: Sequence[CellGroup], exact: bool, results: dict[str, Any]
) -> pd.DataFrame:
    """Return one row for each cell, term, method and measure with a nonzero replicate count."""
    terms, methods = StringEncoder(), StringEncoder()
    cell = np.concatenate([np.tile(group.cell_indices, len(group.series)) for group in groups])
    term = np.concatenate(
        [
            terms.encode_names(term for _, term in group.series).repeat(len(group.cell_indices))
            for group in groups
        ]
    )
    method = np.concatenate(
        [
            methods.encode_names(label for label, _ in group.series).repeat(len(group.cell_indices))
            for group in groups
        ]
    )
    order = np.lexsort((term, cell))
    value, mcse, count = np.array(list(results.values()), float)[..., order].transpose(1, 2, 0)
    row, measure = np.nonzero(count > 0)
    columns = {
        "term": terms.decode_names(term[order][row]),
        "method": methods.decode_names(method[order][row]),
        "measure": build_string_column(list(results), measure),
        "value": value[row, measure],
        "mcse": mcse[row, measure],
        "reps": count[row, measure].astype(np.int64) * (not exact),
    }
    return _prepend_grid_columns(grid, cell[order][row], columns)


def _should_use_threads(group: CellGroup, means: Means, exact: bool) -> bool:
    """Return whether the arrays are large enough for threads to outweigh GIL contention."""
    return (
        len(group.cell_indices) > 1 and len(group.series) > 1
        if exact
        else bool(means["#coverage" if "#coverage" in means else "#failure_rate"].sum() > 30_000)
    )


def convert_extra_column(values: Array) -> Any:
    types = collect_value_types(values)
    if types == {bool}:
        return pd.array(values, "boolean") if pd.isna(values).any() else values.astype(bool)
    return (
        values.astype(float)
        if types <= {float}
        else pd.array(values, "str" if types == {str} else object)
    )


def build_estimates_table(grid: pd.DataFrame, source: ResultSource) -> pd.DataFrame:
    """Return one row for each cell, replicate, term and method, with the extra outputs last."""
    terms, methods, statuses = StringEncoder(), StringEncoder(), StringEncoder()
    chunk_columns, extras = [], []
    for cell, label, chunk, ids in source.iterate_chunks():
        rep, term = np.nonzero(chunk.status_codes.T != NOT_RUN_CODE)
        chunk_columns.append(
            {
                "cell": np.full(len(rep), cell),
                **{name: values[rep] for name, values in ids.items()},
                "term": terms.encode_names(chunk.terms)[term],
                "method": methods.encode_names([label]).repeat(len(rep)),
                **{name: values[term, rep] for name, values in zip(ESTIMATE_COLUMNS, chunk.values)},
                "status": statuses.encode_names(chunk.statuses)[chunk.status_codes[term, rep]],
                "true_value": chunk.values[TRUE_VALUE_INDEX, term, rep],
            }
        )
        extras.append((len(rep), {name: array[term, rep] for name, array in chunk.extras.items()}))
    columns = {
        name: np.concatenate([chunk.pop(name) for chunk in chunk_columns])
        for name in list(chunk_columns[0])
    }
    order = np.argsort(
        (columns["cell"] * (columns["rep"].max() + 1) + columns["rep"]) * len(terms)
        + columns["term"],
        kind="stable",
    )
    for name, values in columns.items():
        columns[name] = values[order]
    for name, encoder in (("term", terms), ("method", methods), ("status", statuses)):
        columns[name] = encoder.decode_names(columns[name])
    cells, names = (
        columns.pop("cell"),
        dict.fromkeys(name for _, arrays in extras for name in arrays),
    )
    for name, column in name_extra_columns(names, [*grid, *columns]).items():
        parts = [arrays.get(name, np.full(count, np.nan)) for count, arrays in extras]
        columns[column] = convert_extra_column(np.concatenate(parts)[order])
    return _prepend_grid_columns(grid, cells, columns)


def _merge_messages(messages: Collection[str]) -> str:
    """Return the text of `messages`, which differ only in numbers, with "#" where they differ."""
    numbers = map(set, zip(*(NUMBER_PATTERN.findall(message) for message in messages)))
    replacements = (values.pop() if len(values) == 1 else "#" for values in numbers)
    return NUMBER_PATTERN.sub(lambda _: next(replacements, "#"), min(messages))


def build_failures_table(grid: pd.DataFrame, source: ResultSource) -> pd.DataFrame:
    """Return one row for each cell, method and group of messages that differ only in numbers."""
    statuses: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    totals, tracebacks = dict[tuple[int, int, str], float](), dict[tuple[int, int, str], str]()
    labels = list(source.labels)
    for cell, label, status, count, traceback in source.count_failures():
        statuses[label, pattern := mask_numbers(status)].add(status)
        key = cell, labels.index(label), pattern
        totals[key], tracebacks[key] = totals.get(key, 0) + count, tracebacks.get(key) or traceback
    messages = {key: _merge_messages(group) for key, group in statuses.items()}
    weight_column = {"probability": float} if source.is_exact else {"count": int}
    types = {"cell": int, "method": str, "message": str, **weight_column, "traceback": str}
    rows = [
        (
            cell,
            labels[index],
            messages[labels[index], pattern],
            total,
            tracebacks[cell, index, pattern],
        )
        for (cell, index, pattern), total in sorted(totals.items())
    ]
    table = pd.DataFrame(rows, columns=list(types)).astype(types)
    return _replace_cell_column(grid, table)


def build_timings_table(grid: pd.DataFrame, source: ResultSource) -> pd.DataFrame:
    rows = [(cell, label, chunk.seconds) for cell, label, chunk, _ in source.iterate_chunks()]
    return _replace_cell_column(grid, pd.DataFrame(rows, columns=["cell", "method", "seconds"]))


def _replace_cell_column(grid: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Replace the column `cell` of `table` by the grid's columns, which keep their names."""
    cells, names = table.pop("cell").to_numpy(), name_extra_columns(list(table), grid.columns)
    renamed = {names[name] if name in grid else name: table[name] for name in table}
    return _prepend_grid_columns(grid, cells, renamed)


def build_worst_coverage_table(summary: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Return the lowest coverage of each term and method, and of each level if there are several.

    The column `where` holds the grid value if there is one grid key, and a description otherwise.
    """
    rows = summary[summary["measure"] == "coverage"]
    groups, keys = [*{"level"} & set(keys), "term", "method"], [k for k in keys if k != "level"]
    rows = rows.loc[rows.groupby(groups, sort=False)["value"].idxmin()]
    descriptions = [", ".join(f"{k}={rows.at[i, k]}" for k in keys) for i in rows.index]
    table = rows[groups].assign(
        coverage=rows["value"], where=rows[keys[0]] if len(keys) == 1 else descriptions
    )
    return table.reset_index(drop=True)
