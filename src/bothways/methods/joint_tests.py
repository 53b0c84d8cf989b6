"""Joint tests of several coefficients, by the methods that have one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, compress, pairwise
from math import inf, nan
from typing import NamedTuple, cast

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.protocols import Context
from bothways.methods.base import BuiltIn
from bothways.methods.evaluate import evaluate_method, list_dependence_flags
from bothways.methods.glm.likelihood import MLE, Firth, Quasi, find_firth_modes
from bothways.methods.linear.classical import OLS
from bothways.methods.linear.random_intercept import REML
from bothways.methods.sandwich import Jackknife, Robust, Sandwich
from bothways.models.fit import Fit
from bothways.models.glm_fit import GlmFit
from bothways.models.hypotheses import Hypothesis, build_adjusted_rows, build_hypothesis_rows
from bothways.models.registry import create_fit_context
from bothways.numerics.firth import FirthObjective, maximize_in_subspace
from bothways.numerics.hotelling import compute_hotelling_moments

CLASSICAL_METHODS = (OLS, REML, MLE)
METHODS_WITH_JOINT_TESTS = (*CLASSICAL_METHODS, Quasi, Sandwich, Firth)


class JointTest(NamedTuple):
    """An F test, or a χ² test if `df_denominator` is NaN. `status` is as in the table."""

    statistic: float
    df: int
    df_denominator: float
    p_value: float
    status: str = "ok"


def _build_test(chi_square: float, q: int, df: float) -> JointTest:
    if np.isnan(chi_square) or not df > 0:
        return JointTest(nan, q, nan, nan, "failed: the test statistic is undefined")
    if df == inf:
        return JointTest(chi_square, q, nan, special.chdtrc(q, chi_square))
    return JointTest(chi_square / q, q, df, special.fdtrc(q, df, chi_square / q))


def compute_joint_tests(
    method: BuiltIn, coefficient_fit: Fit, hypotheses: Sequence[Hypothesis]
) -> list[JointTest]:
    """Test each of `hypotheses` on one data set. A test without a sound statistic is NaN."""
    data = coefficient_fit.data
    if isinstance(method, Firth):
        maximize = cache(partial(_maximize_penalized_likelihood, coefficient_fit))
        tests = [
            _test_penalized_likelihood(*maximize(tuple(each.containing_indices)), each)
            for each in hypotheses
        ]
        for mask, status in list_dependence_flags(data):
            tests = [t._replace(status=status) if mask and t.status == "ok" else t for t in tests]
        return tests
    is_separated = coefficient_fit.is_separated[0]
    is_testable = [not is_separated[[*h.indices, *h.containing_indices]].any() for h in hypotheses]
    if not all(is_testable):
        testable = list(compress(hypotheses, is_testable))
        valid_tests = iter(
            compute_joint_tests(method, coefficient_fit, testable) if testable else []
        )
        return [
            next(valid_tests) if has_test else _build_test(nan, len(each.indices), nan)
            for each, has_test in zip(hypotheses, is_testable)
        ]
    contrasts = np.vstack([build_hypothesis_rows(coefficient_fit, each) for each in hypotheses])
    context = create_fit_context(fit := coefficient_fit.replace_contrasts(contrasts))
    result = evaluate_method(method, data, context)
    shape = 1, len(contrasts)
    std_error, df = (np.broadcast_to(each, shape)[0] for each in (result.std_error, result.df))
    is_valid = np.isfinite(std_error) & (std_error > 0)
    (status_codes,), statuses = result.encode_statuses(shape)
    if isinstance(method, Sandwich):
        is_valid &= status_codes == 0
    tests = []
    for start, stop in pairwise([0, *accumulate(len(each.indices) for each in hypotheses)]):
        rows, q = slice(start, stop), stop - start
        t = fit.estimate[0, rows] / std_error[rows]
        if not is_valid[rows].all():
            tests.append(_build_test(nan, q, nan))
        elif isinstance(method, Sandwich) and q > 1:
            tests.append(_test_sandwich(method, fit, context, rows, df[start]))
        else:
            test = _build_test(t @ t, q, _combine_df(df[rows]))
            code = status_codes[rows].max()
            tests.append(test._replace(status=statuses[code]) if code else test)
    return tests


def _combine_df(df: Array) -> float:
    """Return Fai and Cornelius's df, which match the mean of a sum of squared t statistics."""
    if (df == df[0]).all():
        return float(df[0])
    mean = np.sum(df / (df - 2))
    return float(2 * mean / (mean - len(df))) if (df > 2).all() else 2.0


def _compute_covariance(method: Sandwich, fit: Fit, context: Context, rows: slice) -> Array:
    """Return the sandwich of the contrasts `rows`, without the jackknife's divisor a²."""
    matrices = []
    for index, each in enumerate(fit.partition_fits):
        compute_influence = partial(each.compute_influence, method.leverage_power)
        values = context.share(("influence", index), compute_influence)[0, rows]
        cluster_count = None if each.data.cluster is None else each.unit_count
        factor = method.compute_variance_factor(
            each.data.observation_count, each.parameter_count, cluster_count
        )
        is_two_way_jackknife = isinstance(method, Jackknife) and len(fit.partition_fits) > 1
        matrices.append(values @ values.T * (factor - is_two_way_jackknife / each.unit_count))
    if len(matrices) == 1:
        return np.asarray(matrices[0])
    covariance = matrices[0] + matrices[1] - matrices[2]
    if isinstance(method, Jackknife):  # the matrix version of max(V_G + V_H − V_I, V_G, V_H)
        one_way = _compute_matrix_maximum(matrices[0], matrices[1])
        return _compute_matrix_maximum(covariance, one_way)
    return np.asarray(covariance)


def _compute_matrix_maximum(first: Array, second: Array) -> Array:
    excess, axes = np.linalg.eigh(second - first)
    return np.asarray(first + axes * np.maximum(excess, 0) @ axes.T)


def _test_sandwich(
    method: Sandwich, fit: Fit, context: Context, rows: slice, df: float
) -> JointTest:
    """`df` is that of the method's t interval for one contrast."""
    estimate, q = fit.estimate[0, rows], rows.stop - rows.start
    covariance = _compute_covariance(method, fit, context, rows)
    is_hotelling = isinstance(method, Jackknife | Robust)
    if is_hotelling and fit.data.second_cluster is None:
        build_rows = partial(build_adjusted_rows, fit, method.leverage_power)
        mean, df = compute_hotelling_moments(context.share("rows", build_rows), rows)
        covariance = covariance / (np.trace(mean) / q)
    variances, axes = np.linalg.eigh(covariance)
    if not variances[0] > 1e-14 * variances[-1]:  # too few units, or a negative two-way variance
        return _build_test(nan, q, nan)
    chi_square = np.sum((estimate @ axes) ** 2 / variances)
    if is_hotelling:
        return _build_test(chi_square * (df - q + 1) / df, q, df - q + 1)
    return _build_test(chi_square, q, df)


def _maximize_penalized_likelihood(
    fit: Fit, omitted_indices: tuple[int, ...]
) -> tuple[FirthObjective, Array, dict[int, Array]]:
    """Return the objective without `omitted_indices`, its mode, and each coefficient's row."""
    kept = np.delete(np.arange(len(fit.data.terms)), np.array(omitted_indices, int)).tolist()
    if omitted_indices:
        terms = tuple(fit.data.terms[index] for index in kept)
        fit = type(fit)(replace(fit.data, x=fit.data.x[..., kept], terms=terms), np.eye(len(kept)))
    (subset,) = cast(GlmFit, fit).partition_datasets()
    objective, modes = find_firth_modes(cast(GlmFit, fit), subset)
    return objective, modes.theta, dict(zip(kept, subset.contrasts[0]))


def _test_penalized_likelihood(
    objective: FirthObjective, mode: Array, rows: dict[int, Array], hypothesis: Hypothesis
) -> JointTest:
    """Both maxima have the penalty of the model with the term, as a profile limit does."""
    constraints = np.array([rows[index] for index in hypothesis.indices])
    gain = objective.evaluate(mode).value[0] - maximize_in_subspace(objective, constraints, mode)
    return _build_test(float(np.maximum(2 * gain, 0)), len(hypothesis.indices), inf)
