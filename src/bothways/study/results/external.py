"""Summaries of simulation results from another program."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.core.estimates import ESTIMATE_COLUMNS, Estimates
from bothways.core.protocols import Context
from bothways.methods.reported_estimates import complete_estimates
from bothways.report.metadata import Metadata, get_versions
from bothways.study.definition.cells import Cell
from bothways.study.definition.specification import (
    parse_term_values,
    resolve_null_values,
    select_term_values,
)
from bothways.study.results.results import Results
from bothways.study.results.sources import ReplicateSource
from bothways.study.storage.chunks import NOT_RUN_CODE, ChunkSpan, ResultChunk
from bothways.tables.source import open_table
from bothways.tables.table import Table


def summarize(
    frame: Any,
    *,
    estimate: str | None = None,
    std_error: str | None = None,
    conf_low: str | None = None,
    conf_high: str | None = None,
    p_value: str | None = None,
    df: str | float | None = None,
    truth: str | float | Mapping[str, float] | None = None,
    null: float | Mapping[str, float] | None = None,
    level: float | None = None,
    method: str | None = None,
    term: str | None = None,
    by: str | Sequence[str] | None = None,
    rep: str | None = None,
    reference: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    missing: Any = None,
    skip_rows: str | Iterable[int] | None = None,
) -> pd.DataFrame:
    """Compute every performance measure and its Monte Carlo SE from a table of replicates.

    The Monte Carlo SEs are rsimsum's. Those of `empirical_se`, `model_se_error` and
    `relative_precision` assume normal estimates.

    Parameters
    ----------
    frame : data frame, dict of arrays or path
    estimate, std_error, conf_low, conf_high, p_value, method, term, rep : str, optional
        Column names. A column that already has one of these names is used by default.
        Methods are paired by `rep`, never by row; without it there is no relative precision.
    df : str or float, optional
        Degrees of freedom for limits that are computed from `std_error`.
    truth : str, float or mapping by term, optional
        The true value, or the name of a column of true values.
    null : float or mapping by term, optional
        As for `Study`.
    level : float, optional
        The level of limits that are computed from `std_error`, and of tests from `p_value`; 0.95
        by default. It cannot change stored limits: name `std_error` to recompute them.
    by : str or list of str, optional
        The columns that identify a cell.
    reference : str, optional
        The method that `relative_precision` compares with; by default the first in sorted order.
    sheet, encoding, decimal : str, optional
        Options for reading a file.
    missing : dict or list, optional
        Codes for a missing value: by column, as in {"age": [99, -9]}, or a list for all columns.
    skip_rows : list of int or str, optional
        A file's rows to leave out, numbered as in a spreadsheet: [2, 3], "14-17" or "14-".

    Returns
    -------
    DataFrame
        The `by` columns, then `term, method, measure, value, mcse, reps`.

    Raises
    ------
    InputError
        If a column is missing or invalid, a replicate is duplicated, or `level` cannot apply.

    Examples
    --------
    >>> table = summarize({"b": [0.4, 0.6, 0.8]}, estimate="b", truth=0.5)
    >>> table.set_index("measure").loc["bias", ["value", "mcse"]].astype(float).round(3).tolist()
    [0.1, 0.115]
    """
    column_names = dict(zip(ESTIMATE_COLUMNS, (estimate, std_error, conf_low, conf_high, p_value)))
    column_names |= {"method": method, "term": term, "rep": rep}
    read_options: dict[str, Any] = {"sheet": sheet, "encoding": encoding, "decimal": decimal}
    read_options |= {"missing": missing, "skip_rows": skip_rows}
    results = load_external_results(frame, column_names, df, truth, null, level, by, read_options)
    return results.summary(reference=None if reference is None else str(reference))


def load_external_results(
    frame: Any,
    column_names: dict[str, str | None],
    df: str | float | None,
    truth: Any,
    null: Any,
    level: float | None,
    by: str | Sequence[str] | None,
    read_options: dict[str, Any],
    *,
    displays_level: bool = False,
) -> Results:
    """Convert another program's table to Results. `column_names` maps each role to a column.

    With `displays_level`, `level` also labels the named limits in the caller's output.
    """
    has_level, level = level is not None, checks.validate_level(0.95 if level is None else level)
    by = [by] if isinstance(by, str) else list(by or ())
    required_columns = [
        name for name in (*column_names.values(), df, truth, *by) if isinstance(name, str)
    ]
    table = open_table(frame, required_columns, **read_options)
    roles = {role: name for role, name in column_names.items() if name is not None}
    roles |= {
        k: k
        for k in column_names.keys() - roles
        if k in table.column_names and k not in required_columns
    }
    numeric_names = (*map(roles.get, ESTIMATE_COLUMNS), df, truth)
    table.declare_numeric_columns(name for name in numeric_names if isinstance(name, str))
    if not roles.keys() & set(ESTIMATE_COLUMNS):
        raise InputError("name the column of estimates, limits or p-values, as in estimate='b'.")
    if ("conf_low" in roles) != ("conf_high" in roles):
        raise InputError("give both conf_low and conf_high, or neither.")
    if has_level and "conf_low" in roles:
        has_named_limits = (
            column_names["conf_low"] is not None or column_names["conf_high"] is not None
        )
        if column_names["std_error"] is not None and not has_named_limits:
            del roles["conf_low"], roles["conf_high"]
        elif not (has_named_limits and (displays_level or _has_rows_without_limits(table, roles))):
            raise InputError(
                f'level={level:g} cannot change the stored limits "{roles["conf_low"]}" and '
                f'"{roles["conf_high"]}". Omit level to use them, or name std_error and not the '
                "limits to recompute them at that level."
            )

    def encode_labels(role: str, default: str) -> tuple[Array, list[str]]:
        if role not in roles:
            return np.zeros(len(table), int), [default]
        codes, levels = _encode_column(table, roles[role])
        return codes, [str(level) for level in levels]

    default_term = (
        next(iter(truth)) if isinstance(truth, Mapping) and len(truth) == 1 else "estimate"
    )
    (method, methods), (term, terms) = (
        encode_labels("method", "method"),
        encode_labels("term", default_term),
    )
    nulls = resolve_null_values(parse_term_values("null", null), terms)[term]
    if isinstance(truth, str):
        truths = table.parse_numbers(truth)
    else:
        truth_by_term = parse_term_values("truth", truth)
        if isinstance(truth_by_term, dict) and set(terms) - truth_by_term.keys():
            for name in truth_by_term:
                checks.validate_choice("term in truth", name, terms)
        truths = select_term_values(truth_by_term, terms)[term]
    estimates = _read_estimates(table, roles, df, method, Context(np.eye(1), nulls[:, None], level))
    all_rows = ResultChunk.from_estimates(
        estimates, [""], truths[:, None], nulls[:, None], range(len(table))
    )

    factors = [_encode_column(table, name, allow_missing=table.is_typed) for name in by]
    combinations, cell_codes = np.unique(
        [np.zeros(len(table), int), *(level_codes for level_codes, _ in factors)],
        axis=1,
        return_inverse=True,
    )
    cells = [
        Cell.from_values({k: factor[1][i] for k, factor, i in zip(by, factors, level_codes[1:])})
        for level_codes in combinations.T
    ]
    reps = _encode_column(table, roles["rep"])[0] if "rep" in roles else None
    spans: dict[tuple[str, str], list[ChunkSpan]] = {}
    replicate_counts = []
    for cell, row_indices in zip(cells, _group_indices(cell_codes.ravel())):
        replicate_indices = _compute_replicate_indices(table, row_indices, method, term, reps)
        replicate_counts.append(int(replicate_indices.max()) + 1)
        for method_indices in _group_indices(method[row_indices]):
            method_rows = row_indices[method_indices]
            term_codes, term_indices = np.unique(term[method_rows], return_inverse=True)
            values = np.full((len(all_rows.values), len(term_codes), replicate_counts[-1]), np.nan)
            codes = np.full(values.shape[1:], NOT_RUN_CODE, np.int32)
            values[:, term_indices, replicate_indices[method_indices]] = all_rows.values[
                :, 0, method_rows
            ]
            codes[term_indices, replicate_indices[method_indices]] = all_rows.status_codes[
                0, method_rows
            ]
            chunk = ResultChunk(
                0, tuple(terms[i] for i in term_codes), values, codes, all_rows.statuses
            )
            spans[cell.key, methods[method[method_rows[0]]]] = [chunk.create_span()]
    metadata = Metadata(
        methods=dict.fromkeys(methods, "Computed by another program."),
        schools=dict.fromkeys(methods, "user"),
        level=level,
        versions=get_versions(),
        scenario=table.source_name,
        truth="not given" if truth is None else str(truth),
        null="no effect" if null is None else str(null),
        reps=(min(replicate_counts), max(replicate_counts)),
    )
    source = ReplicateSource(
        [cell.key for cell in cells], methods, replicate_counts, spans, paired=reps is not None
    )
    cell_labels = [cell.labels for cell in cells]
    notes = table.notes + table.build_column_notes(suspects_codes=False)
    return Results(cell_labels, source, metadata, notes, assume_normality=True)


def _has_rows_without_limits(table: Table, roles: dict[str, str]) -> bool:
    """Return whether any row has a `std_error` or `p_value` and no limits, and so needs `level`."""
    missing = np.isnan(table.parse_numbers(roles["conf_low"], require_finite=False))
    return any(
        (missing & ~np.isnan(table.parse_numbers(roles[role], require_finite=False))).any()
        for role in roles.keys() & {"std_error", "p_value"}
    )


def _read_estimates(
    table: Table, roles: dict[str, str], df: Any, method: Array, context: Context
) -> Estimates:
    def read_column(name: str | None) -> Array:
        return (
            np.full((len(table), 1), np.nan)
            if name is None
            else table.parse_numbers(name, require_finite=False)[:, None]
        )

    estimate, std_error, low, high, p_value = (
        read_column(roles.get(role)) for role in ESTIMATE_COLUMNS
    )
    dfs = read_column(df) if df is None or isinstance(df, str) else np.array(float(df))
    if np.any(dfs <= 0):
        raise InputError(f"df must be positive, got {np.nanmin(dfs):g}.")
    stored_estimates = Estimates(estimate, std_error, low, high, p_value=p_value)
    if "status" in table.column_names:  # as in a bothways study's own estimates
        failed = table.get_raw_column("status").astype(str).str.startswith("failed").to_numpy(bool)
        stored_estimates = stored_estimates.flag(failed[:, None], "failed: by its status")

    def is_expected(values: Array) -> Array:
        """Return whether each row's method has a non-NaN value in any row of `values`."""
        return np.asarray(np.bincount(method, ~np.isnan(values[:, 0]))[method, None] > 0)

    columns = {"estimate": estimate, "std_error": std_error, "conf_low": low, "df": dfs}
    masks = {name: is_expected(np.broadcast_to(v, low.shape)) for name, v in columns.items()}
    return complete_estimates(stored_estimates, masks, dfs, context)


def _encode_column(table: Table, name: str, allow_missing: bool = False) -> tuple[Array, list[Any]]:
    """Return codes and sorted levels. With `allow_missing`, NaN has code −1 and level None."""
    codes, levels = pd.factorize(table.parse_labels(name), sort=True)
    if allow_missing:
        return codes, [*levels.tolist(), None]
    if (codes < 0).any():
        raise InputError(
            f"{table.format_location(name, int(np.argmin(codes)))} is empty. Fill it or remove the "
            "row."
        )
    return codes, levels.tolist()


def _group_indices(codes: Array) -> list[Array]:
    """Return the indices of each distinct value of `codes`."""
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)


def _compute_replicate_indices(
    table: Table, row_indices: Array, method: Array, term: Array, reps: Array | None
) -> Array:
    """Return the zero-based replicate index of each of one cell's `row_indices`."""
    series = pd.Series(method[row_indices] * (term.max() + 1) + term[row_indices])
    if reps is None:
        return np.asarray(series.groupby(series).cumcount())
    replicate_indices = np.unique(reps[row_indices], return_inverse=True)[1]
    is_duplicate = (series * len(row_indices) + replicate_indices).duplicated().to_numpy()
    if is_duplicate.any():
        raise InputError(
            f"{table.format_row(int(row_indices[is_duplicate.argmax()]))} repeats a replicate of "
            "the same method and term. Name the columns that identify the rows with by, method or "
            "term."
        )
    return replicate_indices
