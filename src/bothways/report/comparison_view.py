"""The displayed content of a comparison, independent of its layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from bothways.models.base import Model
from bothways.report.metadata import Metadata
from bothways.report.rounding import Rounding

MAX_PRINTED_GROUPS = 30
MAX_WORDED_CLAIMS = 6  # more claims are printed as one row each
IS_RATIO = "is_ratio"  # the key in a table's `attrs` that marks its estimand as a ratio
RATIO_SUFFIXES = ("_ratio", "_ratio_low", "_ratio_high")  # of exponentiated columns
OUTCOME_LABELS = {
    "holds": "holds",
    "depends": "depends on the method",
    "not_shown": "not shown",
    "contradicted": "contradicted",
    "borderline": "borderline",
    "undetermined": "undetermined",
}


class Verdict(NamedTuple):
    """A claim's outcome in words. `summary` is its formatted estimate, limits, p and BF₁₀."""

    claim: str
    term: str
    outcome: str
    cause: str
    answer: str
    schools: Sequence[tuple[str, str]]
    reasons: Sequence[str]
    summary: Sequence[str]
    group: str = ""

    @property
    def explanation(self) -> str:
        schools = (f"{school}: {sentence}." for school, sentence in self.schools)
        return " ".join([self.answer, *schools, *self.reasons])


class MethodRow(NamedTuple):
    """A method's result. `equals` is the label of an earlier row with the same interval."""

    values: Sequence[float]  # the estimate, standard error, limits and p-value
    label: str
    school: str
    status: str
    assumption: str
    equals: str


class Panel(NamedTuple):
    """The methods' results for one term or group. `scale_name` is such as "odds ratio".

    `interval_name` is set if the intervals do not have the analysis's level, as for a range.
    """

    title: str
    rows: Sequence[MethodRow]
    rounding: Rounding
    scale_name: str
    interval_name: str = ""


@dataclass(frozen=True)
class ComparisonView:
    """The displayed content of a comparison.

    `subject` describes the data and the independent unit. `omitted_group_count` counts the groups
    that are not in `table`. `panels` has the terms asked about, with the primary even if it was
    not requested.
    """

    title: str
    subject: str
    model: Model
    table: pd.DataFrame
    verdicts: Sequence[Verdict]
    joint_statements: Sequence[str]  # on whole factors, or on terms without a claim
    is_one_question: bool  # whether there is one claim or one effect
    panels: Sequence[Panel]
    notes: Sequence[str]
    metadata: Metadata
    primary_label: str
    uses_default_methods: bool
    uses_default_claims: bool
    subject_terms: Sequence[str]  # the terms asked about
    quantity_name: str  # the label of an axis of estimates
    priors: Sequence[str]  # sentences that state the priors of the Bayesian methods
    sensitivity: pd.DataFrame | None = None
    variance_components: pd.DataFrame | None = None
    omitted_group_count: int = 0
    has_two_way_clusters: bool = False
    exponential_scales: Mapping[str, str] = frozendict()  # by term: "odds" or "odds ratio"
    quantity_names: Mapping[str, str] = frozendict()  # by term, in place of `quantity_name`


def build_rounding(rows: pd.DataFrame) -> Rounding:
    columns = ["estimate", "std_error", "conf_low", "conf_high"]
    return Rounding.from_results(rows.reindex(columns=columns), bool(rows.attrs.get(IS_RATIO)))
