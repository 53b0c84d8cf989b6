"""The methods paragraph of a comparison's report, in prose that a paper can use."""

from collections.abc import Mapping, Sequence
from typing import Any

from bothways.core.errors import format_list
from bothways.models.family import Family
from bothways.report.comparison_view import ComparisonView
from bothways.report.references import METHOD_PHRASES, TWO_WAY_METHOD_PHRASES


def build_methods_paragraph(
    view: ComparisonView, methods: Mapping[str, Any], factor_priors: Sequence[str], estimand: str
) -> str:
    """`methods` are by label, with the primary. `factor_priors` are those of the Bayes factors.

    `estimand` defines the estimates, if they are not coefficients.
    """
    metadata = view.metadata
    phrase_by_name = TWO_WAY_METHOD_PHRASES if view.has_two_way_clusters else METHOD_PHRASES

    def name_methods(labels: list[str]) -> str:
        phrases = (
            phrase_by_name.get(methods[label].name, label)
            if methods[label].school != "user"
            else label
            for label in labels
        )
        return format_list(dict.fromkeys(phrases), 99)

    others = [label for label in methods if label != view.primary_label]
    voters = [label for label in others if getattr(methods[label], "has_vote", True)]
    sentences = [
        f"The model was {view.title}." if isinstance(view.model, Family) else "",
        view.subject,
        estimand,
        f"We computed {metadata.interval_name}s by {name_methods([view.primary_label])}, which the "
        "analysis took as its primary method before computing any result.",
        voters and f"We compared them with those from {name_methods(voters)}.",
        (rest := [label for label in others if label not in voters])
        and f"As a check on outliers we also used {name_methods(rest)}.",
        view.verdicts
        and voters
        and "A claim was taken to hold only if the primary method supported it, and so did every "
        "compared method that raised no caution.",
        any(panel.interval_name for panel in view.panels)
        and "A range was judged by two one-sided tests (Schuirmann 1987).",
        factor_priors and _describe_bayes_factors(factor_priors),
        *view.priors,
        metadata.draws
        and f"Sampled methods used {metadata.draws:,} draws unless stated (seed {metadata.seed}).",
        f"The analysis used bothways {metadata.versions['bothways']}.",
    ]
    return " ".join(sentence for sentence in sentences if isinstance(sentence, str) and sentence)


def _describe_bayes_factors(priors: Sequence[str]) -> str:
    citations = "Kass and Raftery 1995"
    if any(prior.startswith("Cauchy") for prior in priors):
        citations += "; Rouder et al. 2009"
    return (
        f"Bayes factors ({citations}) compared the null value with the prior"
        f"{'s' * (len(priors) > 1)} {format_list(priors, 6)}, and were repeated at half and at "
        "twice that scale."
    )
