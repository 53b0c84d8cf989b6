"""Output of results. With an export format, notes go to standard error."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bothways.cli.options import AnalysisOptions, OutputOptions
from bothways.core.errors import InputError
from bothways.core.files import validate_report_path
lazy from bothways.analysis.comparison import Comparison
lazy from bothways.report import comparison_layout, comparison_tables
lazy from bothways.report.document import Paragraph, render_text
lazy from bothways.report.exports import EXPORTS
lazy from bothways.report.figures.canvas import save_figure
lazy from bothways.report.progress import print_notice
lazy from bothways.report.term_tests import build_test_parts
lazy from bothways.report.text import escape_control_characters


def validate_output_paths(output: OutputOptions | None, *input_paths: str) -> OutputOptions:
    """Return `output` or the defaults. Reject an invalid path before any computation starts."""
    output = output or OutputOptions()
    if output.plot and output.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f'the figure "{output.plot}" must end in .png, .svg or .pdf.')
    if output.report:
        validate_report_path(output.report)
    if output.title is not None and not output.report:
        raise InputError(f'--title "{output.title}" is for a report. Add --report FILE.html.')
    if output.kind is not None and not output.plot:
        raise InputError(f'--kind "{output.kind}" is for a figure. Add --plot FILE.png.')
    for path in filter(None, (output.plot, output.report)):
        if not path.expanduser().parent.is_dir():
            raise InputError(
                f'cannot write "{path}": the directory "{path.parent}" does not exist.'
            )
        if path.resolve() in (Path(input_path).resolve() for input_path in input_paths):
            raise InputError(f'"{path}" is the input file. Choose another name for the output.')
    return output


def show_comparison(
    result: Comparison, analysis: AnalysisOptions, output: OutputOptions, reps: int = 1000
) -> None:
    """Print the table that `analysis.show` selects, and save the requested files."""
    shows_stress = analysis.show == "stress"
    table = None if shows_stress else getattr(result, analysis.show)
    stress = result.stress(reps) if analysis.stress or shows_stress else None
    save_files(stress if shows_stress else result, result, output)
    if output.format != "table":
        table = stress.summary() if stress and shows_stress else table
        export_table(table, output.format, result.notes)
    elif analysis.show == "table":
        print(f"{result}\n\n{stress}" if stress else result)
    elif shows_stress:
        print(stress)
    elif analysis.show == "tests":
        print(render_text(build_test_parts(result.tests)))
    elif analysis.show == "variance_components":
        print(render_text(comparison_tables.build_variance_parts(result._build_view())))
    else:
        view = result._build_view(len(result.table))
        builders = {
            "claims": comparison_tables.build_claim_table,
            "evidence": comparison_tables.build_evidence_table,
            "sensitivity": comparison_tables.build_sensitivity_table,
        }
        parts = comparison_layout.build_verdict_parts(view)
        parts.append(Paragraph(f"{view.title}. {view.subject}"))
        if analysis.show in builders:
            parts.append(builders[analysis.show](getattr(result, analysis.show)))
        print(render_text([*parts, *comparison_layout.build_note_parts(view)]))


def save_files(
    plot_source: Any, report_source: Any, output: OutputOptions, **plot_options: Any
) -> None:
    if output.plot:
        save_figure(plot_source.plot(output.kind, **plot_options), output.plot)
    if output.report:
        report_source.report(output.report, title=output.title)


def export_table(table: Any, format_name: str, notes: Sequence[str]) -> None:
    """Write `table`, or its source text, to standard output."""
    for note in notes:
        print_notice(note)
    if isinstance(sys.stdout, io.TextIOWrapper):  # exports are UTF-8 in every locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    text = table if isinstance(table, str) else EXPORTS[format_name](table)
    if sys.stdout.isatty():  # CSV keeps control characters, which a terminal would execute
        text = "\n".join(map(escape_control_characters, text.split("\n")))
    sys.stdout.write(text)
