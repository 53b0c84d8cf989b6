"""The type II tests of a regression's formula terms."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import pandas as pd

from bothways.analysis.evaluator import MethodEvaluator
from bothways.core.threads import single_blas_thread
from bothways.methods.base import BuiltIn
from bothways.methods.catalogue import BUILT_INS, select_default_methods, supports_data
from bothways.methods.joint_tests import (
    CLASSICAL_METHODS,
    METHODS_WITH_JOINT_TESTS,
    JointTest,
    compute_joint_tests,
)
from bothways.models.batches import Regression
from bothways.models.hypotheses import Hypothesis
from bothways.models.registry import get_fit
from bothways.tables.design_matrix import FormulaTerm


def select_tested_terms(
    evaluator: MethodEvaluator, formula_terms: Sequence[FormulaTerm]
) -> list[FormulaTerm]:
    """Return the terms other than the intercept; with `terms=`, those that it selects."""
    names = set(evaluator.data.terms if evaluator.effect else evaluator.terms)
    return [term for term in formula_terms if term.factors and names & set(term.coefficients)]


def _select_methods(evaluator: MethodEvaluator, data: Regression) -> dict[str, BuiltIn]:
    """Return the primary, or the default one if it has no joint test, and the classical method."""
    label, primary = evaluator.primary_label, evaluator.primary_method
    if not isinstance(primary, METHODS_WITH_JOINT_TESTS):
        label = select_default_methods(evaluator.data)[0]
        primary = BUILT_INS[label]()
    classical = next(each() for each in CLASSICAL_METHODS if supports_data(each, data))
    return {label: primary} | ({} if classical == primary else {classical.name: classical})


def build_test_table(
    evaluator: MethodEvaluator, formula_terms: Sequence[FormulaTerm], terms: Sequence[FormulaTerm]
) -> pd.DataFrame:
    """Return the rows of `Comparison.tests` for `terms`, which are among `formula_terms`."""
    data = cast(Regression, evaluator.data).drop_functional()
    indices = {name: index for index, name in enumerate(data.terms)}
    hypotheses = [
        Hypothesis(
            [indices[name] for name in term.coefficients],
            [indices[c] for t in formula_terms if t.factors > term.factors for c in t.coefficients],
        )
        for term in terms
    ]
    with single_blas_thread, np.errstate(all="ignore"):
        fit = get_fit(cast(Regression, evaluator.data), evaluator.context).coefficient_fit
        fit = fit.replace_contrasts(np.eye(len(data.terms)))
        tests = {
            label: compute_joint_tests(method, fit, hypotheses) if terms else []
            for label, method in _select_methods(evaluator, data).items()
        }
    rows = [(t.name, label, *tests[label][i]) for i, t in enumerate(terms) for label in tests]
    return pd.DataFrame(rows, columns=["term", "method", *JointTest._fields])
