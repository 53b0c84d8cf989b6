"""Lay out a comparison: the verdict, then the methods for the terms asked about, then the notes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from bothways.core.errors import format_count, format_list
from bothways.report.comparison_tables import (
    build_footnotes,
    build_method_matrix,
    build_method_parts,
    build_primary_parts,
    build_sensitivity_parts,
    build_variance_parts,
)
from bothways.report.comparison_view import (
    MAX_WORDED_CLAIMS,
    OUTCOME_LABELS,
    ComparisonView,
)
from bothways.report.document import (
    BulletList,
    Heading,
    Paragraph,
    Part,
    Statement,
    Table,
    render_text,
)

MAX_LINES = 40  # of a default analysis with one claim or one effect
_MAX_TERM_ROWS = 25
_MIN_NOTE_LINES = 5  # a layout that leaves fewer for the notes gives way to a shorter one


def build_overview(view: ComparisonView) -> list[Part]:
    """Return the printed output.

    For one question it is the fullest layout that fits MAX_LINES, with as many notes as fit.
    """
    is_limited = view.uses_default_methods and view.is_one_question and "group" not in view.table
    layouts = list(product([True, False], repeat=2))  # whether worded, and whether with methods
    if not view.verdicts:
        layouts = layouts[:2]
    if len(view.verdicts) > MAX_WORDED_CLAIMS and "group" not in view.table:
        layouts = layouts[2 + view.uses_default_methods :]
    for is_worded, has_methods in layouts:
        parts, footnotes = _build_layout(view, is_worded, has_methods)
        notes = select_new_notes(view) if is_worded else list(view.notes)
        reserved = min(_count_lines([BulletList(notes)]), _MIN_NOTE_LINES)
        reserved = min(reserved, 1) if len(view.verdicts) == 1 else reserved
        is_fitting = (
            _count_lines([*parts, BulletList([*footnotes, *["-"] * reserved])]) <= MAX_LINES
        )
        if not is_limited or is_fitting:
            break
    if is_limited and not is_fitting and len(view.verdicts) > 1:
        parts, footnotes = _shorten_verdict_table(view, footnotes, reserved)
    for count in range(len(notes), -1, -1):
        omitted = format_count(len(notes) - count, "more note")
        pointer = [f"See .notes, or --show verdict, for {omitted}."] * (count < len(notes))
        items = [*footnotes, *notes[:count], *pointer]
        overview = [*parts, BulletList(items)] if items else parts
        if not is_limited or _count_lines(overview) <= MAX_LINES:
            return overview
    return [*parts, BulletList([*footnotes, *notes])]  # the results alone exceed the limit


def _shorten_verdict_table(
    view: ComparisonView, footnotes: list[str], reserved_lines: int
) -> tuple[list[Part], list[str]]:
    """Return the layout without words or methods, with as many claims as fit MAX_LINES."""
    counts = Counter(OUTCOME_LABELS[each.outcome] for each in view.verdicts)
    outcomes = "; ".join(f"{label}, {count}" for label, count in counts.most_common())
    for count in range(min(len(view.verdicts), MAX_LINES), 0, -1):
        parts = _build_layout(replace(view, verdicts=view.verdicts[:count]), False, False)[0]
        pointer = (
            f"These are the first {count} of {len(view.verdicts)} results ({outcomes}). See "
            ".verdict, or --show verdict, for all."
        )
        items = [pointer] * (count < len(view.verdicts)) + footnotes
        if _count_lines([*parts, BulletList([*items, *["-"] * reserved_lines])]) <= MAX_LINES:
            break
    return parts, items


def _count_lines(parts: Sequence[Part]) -> int:
    return len(render_text(parts).splitlines())


def _build_layout(
    view: ComparisonView, is_worded: bool, has_methods: bool
) -> tuple[list[Part], list[str]]:
    """Return the parts that precede the notes, and their footnotes."""
    parts = [*build_verdict_parts(view, is_worded), Paragraph(f"{view.title}. {view.subject}")]
    footnotes = [] if is_worded else _list_causes(view)
    if has_methods:
        is_matrix = view.uses_default_methods and view.uses_default_claims and bool(view.verdicts)
        is_matrix &= len(view.panels) > 1 and "group" not in view.table
        parts += build_method_matrix(view) if is_matrix else build_method_parts(view)
        footnotes += build_footnotes(view)
    elif not (view.verdicts or view.joint_statements):
        parts += build_primary_parts(view, _MAX_TERM_ROWS)
    if not is_worded:
        footnotes.append("For one result in full, make a claim about it.")
    if not has_methods:
        footnotes.append("See .table, or --format markdown, for every method's result.")
    return [*parts, *build_sensitivity_parts(view), *build_variance_parts(view)], footnotes


def _list_causes(view: ComparisonView) -> list[str]:
    terms_by_cause = defaultdict[str, list[str]](list)
    for verdict in view.verdicts:
        terms_by_cause[verdict.cause].append(verdict.term)
    return [
        f"The methods differ for {format_list(terms, 3)}; the cause is {cause}."
        for cause, terms in terms_by_cause.items()
        if cause != "none"
    ]


def select_new_notes(view: ComparisonView) -> list[str]:
    """Return the notes whose content, after any label, is not in a printed verdict."""
    reasons = " ".join(" ".join(v.reasons) for v in view.verdicts)
    return [note for note in view.notes if note.split(": ", 1)[-1] not in reasons]


def build_verdict_parts(view: ComparisonView, is_worded: bool = True) -> list[Part]:
    """A reason that several claims share is given once, after them."""
    joint = _build_list(view.joint_statements)
    if not is_worded:
        return [*joint, *_build_verdict_table(view)]
    names_by_reason = defaultdict[str, list[str]](list)
    for verdict in view.verdicts:
        for reason in verdict.reasons:
            names_by_reason[reason].append(verdict.group or verdict.term)
    parts: list[Part] = [
        Statement(
            f"{verdict.group}: {verdict.answer}" if verdict.group else verdict.answer,
            verdict.schools,
            " ".join(reason for reason in verdict.reasons if len(names_by_reason[reason]) == 1),
        )
        for verdict in view.verdicts
    ]
    shared = [
        f"{'In each case' if len(names) == len(parts) else format_list(dict.fromkeys(names), 30)}: "
        f"{reason[0].lower()}{reason[1:]}"
        for reason, names in names_by_reason.items()
        if len(names) > 1
    ]
    return [*joint, *parts, *_build_list(shared)]


def _build_list(sentences: Sequence[str]) -> list[Part]:
    return [BulletList(sentences)] if len(sentences) > 1 else [*map(Paragraph, sentences)]


def _build_verdict_table(view: ComparisonView) -> list[Part]:
    names = view.model.estimand.exp_names
    rows = [
        [
            each.claim.partition(" differs from ")[0],
            OUTCOME_LABELS[each.outcome].split(" on ")[0],
            *each.summary,
        ]
        for each in view.verdicts
    ]
    header = ["claim", "outcome", "estimate", view.metadata.interval_name, "p", "BF10"]
    scale = f", as {names[1]}s" if names else ""
    if all(row[-1] == "-" for row in rows):
        header, rows = header[:-1], [row[:-1] for row in rows]
    return [Heading(f"Results by {view.primary_label}{scale}", 3), Table(header, rows, 2)]


def build_note_parts(view: ComparisonView) -> list[Part]:
    notes = select_new_notes(view)
    return [Heading("Notes"), BulletList(notes)] if notes else []
