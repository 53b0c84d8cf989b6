"""Word the type II tests that lead the verdict on a factor or an interaction."""

from collections.abc import Sequence

from bothways.analysis.evaluator import MethodEvaluator
from bothways.analysis.term_tests import build_test_table, select_tested_terms
from bothways.core.errors import format_list
from bothways.report import text
from bothways.tables.design_matrix import FormulaTerm
from bothways.tables.model_frame import ModelFrame

_MAX_COEFFICIENTS = 30  # beyond it a joint test would dominate the cost; `tests` still has it
_MAX_STATEMENTS = 12


def _select_terms(evaluator: MethodEvaluator, terms: Sequence[FormulaTerm]) -> list[FormulaTerm]:
    """Return the terms asked about whose coefficients depend on a reference level or value."""
    interacting = {factor for term in terms if len(term.factors) > 1 for factor in term.factors}
    tested = select_tested_terms(evaluator, terms)
    if effect := evaluator.effect:
        own = [term for term in tested if effect.column in term.columns]
        return [term for term in own if len(term.coefficients) > 1 or len(term.factors) > 1]
    return [term for term in tested if len(term.coefficients) > 1 or term.factors & interacting]


def describe_joint_tests(evaluator: MethodEvaluator, model: ModelFrame) -> list[str]:
    """Return a sentence for each such term, if the claims are the two-sided defaults."""
    if not (evaluator.uses_default_claims and evaluator.claims and evaluator.context.two_sided):
        return []
    terms = _select_terms(evaluator, model.term_columns)
    terms = [term for term in terms if len(term.coefficients) <= _MAX_COEFFICIENTS][
        :_MAX_STATEMENTS
    ]
    if not terms:
        return []
    tests, alpha = (
        build_test_table(evaluator, model.term_columns, terms),
        1 - evaluator.context.level,
    )
    sentences, response = [], model.specification.formula.response[0].text
    for term in terms:
        primary, *classical = tests[tests["term"] == term.name].itertuples()
        columns = sorted(term.columns, key=term.name.find)
        subject = (
            f"{format_list(columns)} interact"
            if len(term.factors) > 1
            else f"{response} differs by {format_list(columns)}"
        )
        if primary.status != "ok":
            sentences.append(f"{subject}: undetermined, since {primary.method} has no sound test.")
            continue
        opposing_results = [
            each
            for each in classical
            if each.status == "ok" and (each.p_value < alpha) != (primary.p_value < alpha)
        ]
        results = ", but ".join(
            f"{text.format_p_clause(each.p_value)} by {each.method}"
            for each in (primary, *opposing_results)
        )
        outcome = "holds" if primary.p_value < alpha else "not shown"
        sentences.append(f"{subject}: {outcome} (type II test, {results}).")
    return sentences
