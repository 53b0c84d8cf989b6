"""Write a study's HTML report, with the parts that a comparison's report shares."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from bothways.core.errors import format_list
from bothways.core.files import save_output, validate_report_path
from bothways.report import study_view
from bothways.report.document import BulletList, Heading, Image, Paragraph, Part
from bothways.report.figures import study as study_figures
from bothways.report.figures.canvas import NotebookFigure
from bothways.report.html import render_page
from bothways.report.metadata import Metadata

_MAX_ZIP_PLOT_ESTIMATES = 2_000_000


def render_image(figure: NotebookFigure, caption: str) -> Image:
    return Image(figure.render_image("png", 130), caption)


def build_reproduction_parts(metadata: Metadata) -> list[Part]:
    seed = (
        "Nothing was sampled, so no seed is needed."
        if metadata.seed is None
        else f"Seed {metadata.seed}."
    )
    software = format_list(f"{name} {version}" for name, version in metadata.versions.items())
    return [Heading("Reproducing this"), Paragraph(f"{seed} Software: {software}.")]


def save_page(path: str | PathLike[str], title: str, parts: Sequence[Part]) -> Path:
    return save_output(validate_report_path(path), render_page(title, parts).encode())


def write_study_page(
    path: str | PathLike[str],
    view: study_view.StudyView,
    title: str | None = None,
) -> Path:
    """Write the sections in ADEMP order: aims, data, estimands, methods and performance."""
    metadata, summary = view.metadata, view.summary
    title = view.title if title is None else title
    grid = [
        f"{key}: {format_list(map(study_view.format_grid_value, summary[key].unique()), 12)}"
        for key in view.grid_keys
    ]
    terms = list(summary["term"].unique())
    sampling_sentence = (
        f" Sampled methods use {metadata.draws:,} draws, unless stated." if metadata.draws else ""
    )
    parts: list[Part] = [
        Heading(title, 1),
        Heading("Aims"),
        Paragraph(
            f"To measure how {format_list(metadata.methods)} perform on data whose origin is known."
        ),
        Heading("Data"),
        Paragraph(
            f"{metadata.scenario}: {view.size_description}. Every method saw the same data sets, "
            "and none was redrawn."
        ),
        BulletList(grid or ["There is no grid."]),
        Heading("Estimands"),
        Paragraph(
            f"{format_list(terms)}. Truth: {metadata.truth}. Power is measured against "
            f"{metadata.null}."
        ),
        Heading("Methods"),
        BulletList([f"{label}: {text}" for label, text in metadata.methods.items()]),
        Paragraph(f"All give {metadata.interval_name}s.{sampling_sentence}"),
        Heading("Performance"),
    ]
    parts += (
        study_view.build_stress_section(view)
        if view.is_stress_test
        else study_view.build_performance_section(view, 400)
    )
    measures = set(summary["measure"])
    for measure in [name for name in ("coverage", "bias", "mse", "width") if name in measures] or [
        ""
    ]:
        figure = study_figures.draw_study(None, view, measure)
        parts.append(render_image(figure, f"The {measure or 'performance'} of each method."))
    if (
        metadata.reps
        and metadata.reps[1] * view.cell_count * len(terms) * len(metadata.methods)
        <= _MAX_ZIP_PLOT_ESTIMATES
        and "coverage" in measures
    ):
        parts.append(
            render_image(
                study_figures.draw_study("zip", view),
                "The intervals behind the coverage.",
            )
        )
    parts += [
        *([] if view.is_stress_test else study_view.build_closing_sections(view)),
        *build_reproduction_parts(metadata),
    ]
    return save_page(path, title, parts)
