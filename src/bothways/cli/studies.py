"""The commands that run and summarise studies. Their docstrings are the text of --help."""

import re
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import bothways as bw
from bothways.cli import options
from bothways.cli.options import (
    INTEGER,
    Flag,
    InputPath,
    OutputOptions,
    ReaderOptions,
    RepeatedOption,
    TableOptions,
)
from bothways.cli.output import validate_output_paths
from bothways.cli.study_output import parse_measures, show_results
from bothways.core.errors import InputError
lazy from bothways.cli.study_file import connect_to_scheduler, open_study_file
lazy from bothways.core.estimates import ESTIMATE_COLUMNS
lazy from bothways.study.results.external import load_external_results


def run_study(
    file: Path,
    /,
    *,
    reps: Annotated[int | None, INTEGER] = None,
    exact: Flag = False,
    store: Path | None = None,
    workers: Annotated[int | None, INTEGER] = None,
    scheduler: str | None = None,
    until: RepeatedOption = None,
    shard: str | None = None,
    table: TableOptions | None = None,
    output: OutputOptions | None = None,
) -> None:
    """Run the study that a Python file defines.

    Parameters
    ----------
    file
        A Python file that sets study = bothways.Study(...).
    reps
        Replicates in each cell; 1000 by default.
    exact
        Enumerate every outcome in place of simulating.
    store
        A directory to keep results in, and to resume from.
    workers
        By default all cores.
    scheduler
        The address of a Dask scheduler.
    until
        Stop each cell at a Monte Carlo SE, as in coverage=0.005; reps is the cap.
    shard
        Run one part of the replicates, as in 3/100, counted from 0. Shards can share a store.
    """
    output = validate_output_paths(output, str(file))
    if exact and (reps is not None or store or scheduler or until or shard):
        raise InputError(
            "--exact simulates nothing, so it takes no --reps, --store, --scheduler, --until or "
            "--shard."
        )
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard or "")
    if shard is not None and not match:
        raise InputError(f'--shard takes an index and a count, as in 0/100, not "{shard}".')
    if shard and not store:
        raise InputError("--shard needs --store, the directory in which the shards are merged.")
    assignments = (text.partition("=") for text in options.split_names(until) or ())
    measures = parse_measures(table)  # invalid names are rejected before the run
    mcse_targets = {
        measures.get(measure, measure): options.parse_numbers(mcse, (1,), "--until coverage=0.005")[
            0
        ]
        for measure, _, mcse in assignments
    }
    with open_study_file(file) as study, connect_to_scheduler(scheduler) as executor:
        if exact:
            results = study.exact()
        else:
            results = study.run(
                1000 if reps is None else reps,
                store=store,
                workers=workers,
                executor=executor,
                until=mcse_targets or None,
                shard=(int(match[1]), int(match[2])) if match else None,
            )
    show_results(results, output, table)


def summarize_results(
    file: InputPath,
    /,
    *other_stores: Path,
    estimate: str | None = None,
    std_error: str | None = None,
    conf_low: str | None = None,
    conf_high: str | None = None,
    p_value: str | None = None,
    df: str | None = None,
    truth: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    null: float | None = None,
    level: float | None = None,
    method: str | None = None,
    term: str | None = None,
    by: Annotated[RepeatedOption, Parameter(consume_multiple=True)] = None,
    rep: str | None = None,
    reference: str | None = None,
    table: TableOptions | None = None,
    output: OutputOptions | None = None,
    reader: ReaderOptions | None = None,
) -> None:
    """Summarise simulation results that any program made, or a study's store.

    Parameters
    ----------
    file
        A table with one row for each replicate and method, or a store's directory.
    other_stores
        More stores of the same study, such as its shards, to merge with the first.
    estimate
        The column of estimates.
    std_error
        The column of standard errors.
    conf_low
        The column of lower limits.
    conf_high
        The column of upper limits.
    p_value
        The column of p-values.
    df
        Degrees of freedom: a number or a column.
    truth
        The true value: a number or a column.
    null
        What power is measured against.
    level
        The level of the named limits, or of those computed from --std-error; 0.95 by default.
    method
        The column of methods.
    term
        The column of terms.
    by
        The columns that identify a cell, separated by commas.
    rep
        The column of replicate numbers, by which methods are paired.
    reference
        The method that relative precision compares with.
    """
    output = validate_output_paths(output, file)
    if other_stores or Path(file).is_dir():
        if any(option is not None for option in (estimate, std_error, truth, null, df, by, level)):
            raise InputError("a store records its columns, truth and level. Give only --reference.")
        results = bw.load([file, *other_stores])
    else:
        columns = dict(zip(ESTIMATE_COLUMNS, (estimate, std_error, conf_low, conf_high, p_value)))
        columns |= {"method": method, "term": term, "rep": rep}
        df_source, truth_source = map(options.parse_number_or_name, (df, truth))
        cell_columns, reader_options = (
            options.split_names(by),
            (reader or ReaderOptions()).build_keywords(),
        )
        results = load_external_results(
            file,
            columns,
            df_source,
            truth_source,
            null,
            level,
            cell_columns,
            reader_options,
            displays_level=True,
        )
    show_results(results, output, table, reference)
