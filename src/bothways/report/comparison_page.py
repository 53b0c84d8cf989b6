"""Write the HTML report of a comparison."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from bothways.core.errors import InputError
from bothways.models.family import Family
from bothways.report import comparison_layout, comparison_tables, comparison_view, study_view, text
from bothways.report.comparison_view import ComparisonView
from bothways.report.document import BulletList, Heading, Paragraph, Part, Table
from bothways.report.figures.comparison import FigureSources, draw_comparison
from bothways.report.figures.study import draw_study
from bothways.report.methods_paragraph import build_methods_paragraph
from bothways.report.pages import build_reproduction_parts, render_image, save_page
from bothways.report.references import list_references

_MAX_DRAWN_TERMS = 6
_CAPTIONS = {
    "intervals": "Each method's estimate and interval.",
    "distributions": "The distributions behind the intervals.",
    "prior": "The Bayes factor's prior, the likelihood, and the posterior that they give.",
    "evidence": "The Bayes factor under narrower and wider priors. The dot is the one reported.",
    "residuals": "A trend suggests a wrong formula, and a changing spread unequal variances.",
}
_UNTESTED_ASSUMPTIONS = {
    "regression": [
        "Whether the formula is right: omitted variables, curvature and interactions.",
        "Whether the predictors are measured without error, or any effect is causal.",
        "Whether rows with missing values differ from the rest.",
    ],
    "other": [
        "Whether the observations in a group come from one distribution.",
        "Whether the sample represents the population, or the stopping rule depended on the data.",
    ],
}


@dataclass(frozen=True)
class ReportContent:
    """What a report has beyond the printed output. `methods` are by label, with the primary."""

    title: str | None
    estimand: str
    methods: Mapping[str, Any]
    groups: Table | None
    evidence: pd.DataFrame
    sensitivity: pd.DataFrame | None
    figures: FigureSources
    stress: study_view.StudyView | None


def write_comparison_page(
    path: str | PathLike[str], view: ComparisonView, content: ReportContent
) -> Path:
    title = view.title if content.title is None else content.title
    factor_priors = list(content.evidence.dropna(subset="bayes_factor")["prior"].unique())
    paragraph = build_methods_paragraph(view, content.methods, factor_priors, content.estimand)
    references = list_references(paragraph)
    parts: list[Part] = [
        Heading(title, 1),
        *_build_section("Verdict", comparison_layout.build_verdict_parts(view)),
        Heading("Data"),
        Paragraph(view.subject if content.title is None else f"{view.title}. {view.subject}"),
        *([content.groups] if content.groups else []),
        Heading("Estimates"),
        *comparison_tables.build_method_parts(view),
        BulletList(comparison_tables.build_footnotes(view)),
        *comparison_tables.build_variance_parts(view),
        *_build_other_term_parts(view),
        *_build_section("Priors and evidence", _build_prior_parts(view, content)),
        *comparison_layout.build_note_parts(view),
        *_build_section("Figures", _build_figure_parts(view, content.figures)),
        *_build_section("Stress test", _build_stress_parts(content.stress)),
        Heading("What was not tested"),
        BulletList(_list_untested_assumptions(view, content)),
        Heading("Methods paragraph"),
        Paragraph(paragraph),
        *_build_section("References", [BulletList(references)] if references else []),
        Heading("Definitions"),
        BulletList([f"{label}: {each}" for label, each in view.metadata.methods.items()]),
        *build_reproduction_parts(view.metadata),
    ]
    return save_page(path, title, parts)


def _build_section(heading: str, parts: list[Part]) -> list[Part]:
    return [Heading(heading), *parts] if parts else []


def _build_other_term_parts(view: ComparisonView) -> list[Part]:
    """Tabulate the terms that were not asked about, by the primary or else the first method."""
    table = view.table[~view.table["term"].isin(view.subject_terms)]
    if table.empty or "group" in table:
        return []
    label = view.primary_label if table["primary"].any() else table["method"].iloc[0]
    rows = []
    for term, by_method in table.groupby("term", sort=False):
        rounding = comparison_view.build_rounding(by_method)
        row = by_method[by_method["method"] == label].iloc[0]
        values = row[["estimate", "conf_low", "conf_high"]].to_numpy(float)
        scale_name = view.exponential_scales.get(term)
        cells = map(rounding.format_exponential if scale_name else rounding.format_value, values)
        name = f"{term} ({scale_name})" if scale_name else term
        name += "" if row["status"] == "ok" else f" [{row['status']}]"
        rows.append([name, *cells, text.format_p_value(row["p_value"])])
    header = ["term", "estimate", "low", "high", "p"]
    return [Heading(f"Other terms, by {label}", 3), Table(header, rows)]


def _build_prior_parts(view: ComparisonView, content: ReportContent) -> list[Part]:
    parts: list[Part] = [Paragraph(" ".join(view.priors))] if view.priors else []
    if not content.evidence.empty:
        parts += [
            Heading("Bayes factors", 3),
            comparison_tables.build_evidence_table(content.evidence),
            Paragraph(
                "BF10 above 1 favours an effect. The range is from half to twice the prior's "
                "scale. Under a normal prior at no effect, the claim stops holding below the "
                "tipping SD."
            ),
        ]
    if content.sensitivity is not None:
        parts += [
            Heading("How far the prior moves the answer", 3),
            comparison_tables.build_sensitivity_table(content.sensitivity),
        ]
    return parts


def _build_figure_parts(view: ComparisonView, sources: FigureSources) -> list[Part]:
    terms = [term for term in view.table["term"].unique() if term in view.subject_terms]
    parts: list[Part] = []
    for kind, caption in _CAPTIONS.items():
        if kind == "prior" and sources.compute_densities() is not None:
            continue  # the distributions figure is this one
        with suppress(InputError):  # not every analysis has every figure
            drawn_terms = terms[: None if kind == "intervals" else _MAX_DRAWN_TERMS] or None
            parts.append(render_image(draw_comparison(kind, view, sources, drawn_terms), caption))
    return parts


def _build_stress_parts(stress: study_view.StudyView | None) -> list[Part]:
    if stress is None:
        return []
    tables = [
        Heading(part.text, 3) if isinstance(part, Heading) else part
        for part in study_view.build_stress_section(stress)
    ]
    figure = draw_study(None, stress)
    return [*tables, render_image(figure, "Coverage of each method on this design.")]


def _list_untested_assumptions(view: ComparisonView, content: ReportContent) -> list[str]:
    untested = [
        *_UNTESTED_ASSUMPTIONS["regression" if isinstance(view.model, Family) else "other"],
        "Dependence between the units that were taken as independent.",
    ]
    if content.stress is None:
        untested.append("Each method's coverage on this design: the stress test was not run.")
    return untested
