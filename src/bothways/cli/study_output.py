"""Output of a study's results: the overview, the long summary, or a table for a paper."""

from contextlib import suppress
from typing import Any

import bothways as bw
from bothways.cli.options import OutputOptions, TableOptions, split_names
from bothways.cli.output import export_table, save_files
lazy from bothways.report.document import Table, render_text
lazy from bothways.report.study_view import format_failures, select_summary_rows
lazy from bothways.study.results.custom_measures import resolve_measures


def parse_measures(options: TableOptions | None) -> dict[str, Any]:
    """Return the validated measures by name. "name=expression" defines a `Measure`."""
    measures: list[Any] = []
    for text in (options and options.measure) or ():
        name, separator, expression = text.partition("=")
        if separator:
            *names, name = name.split(",")
            measures += [*map(str.strip, names), bw.Measure(name.strip(), expression.strip())]
        else:
            measures += split_names([text]) or ()
    return dict(zip(resolve_measures(measures), measures)) if measures else {}


def show_results(
    results: bw.Results,
    output: OutputOptions,
    options: TableOptions | None = None,
    reference: str | None = None,
) -> None:
    """Print the table that `options` select, and save the requested files."""
    options, measures = options or TableOptions(), parse_measures(options)
    results = results if options.filter is None else results.filter_replicates(options.filter)
    terms, methods = split_names(options.terms), split_names(options.methods)
    assignments = (text.partition("=") for text in options.where or ())
    where = {key.strip(): split_names([values]) for key, _, values in assignments}
    summary_options: dict[str, Any] = {"reference": reference, "complete": options.complete}
    has_layout = options.rows or options.columns or options.percent or not options.mcse
    has_selection = measures or terms or methods or where or options.complete
    is_wide = (
        has_layout
        or options.digits is not None
        or (has_selection and output.format not in ("csv", "json"))
    )
    if is_wide:
        table = results.build_table(
            list(measures.values()) or "coverage",
            rows=split_names(options.rows),
            columns=split_names(options.columns),
            term=terms,
            methods=methods,
            where=where,
            percent=options.percent,
            digits=options.digits,
            mcse=options.mcse,
            **summary_options,
        )
    else:
        table = results.summary(list(measures.values()) or None, **summary_options)
        table = select_summary_rows(table, list(measures), terms, methods, where).sort_index()
    measure = next(iter(measures.values()), None)
    save_files(results, results, output, measure=measure, term=terms, methods=methods, where=where)
    if output.format == "table" and not is_wide:
        print(results)
    else:
        notes = [*format_failures(results.failures), *results.notes]
        export_table(
            _format_wide_table(table, output.format) if is_wide else table, output.format, notes
        )


def _format_wide_table(table: Any, format_name: str) -> Any:
    """Return the table's source, or for CSV and JSON a DataFrame with one header row."""
    if format_name in ("latex", "markdown"):
        return table.to_latex() if format_name == "latex" else table.to_markdown()
    flat = table.flatten_labels()
    if format_name == "table":
        return (
            render_text([Table(list(flat), flat.to_numpy().tolist(), table.index.nlevels)]) + "\n"
        )
    for index in range(table.index.nlevels, flat.shape[1]):
        with suppress(ValueError):  # entries without an MCSE are numbers
            flat.isetitem(index, flat.iloc[:, index].replace("", "nan").astype(float))
    return flat
