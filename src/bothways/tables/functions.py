"""The functions and constants that a formula may use, by name, and the matching of arguments."""

import operator
from collections.abc import Sequence
from functools import cache, partial
from inspect import Parameter
from typing import Any

import numpy as np
lazy from scipy import special

from bothways.core.errors import InputError, format_list, format_suggestion
from bothways.core.signatures import get_signature
from bothways.tables.formula_functions import bases, elementwise, factors, summaries, values
from bothways.tables.formula_functions.elementwise import apply_function
from bothways.tables.formula_functions.values import Function


def _wrap_unary(function: Function) -> Function:
    return lambda x: apply_function(function, x)


def _wrap_binary(function: Function) -> Function:
    return lambda x, y: apply_function(function, x, y)


def _wrap_special(name: str) -> Function:
    """Return the function `name` of `scipy.special`, which is imported when it is called."""
    return lambda x: apply_function(getattr(special, name), x)


def _wrap_rounding(function: Function, default_digits: int) -> Function:
    def round_values(x: Any, digits: Any = default_digits) -> Any:
        return apply_function(function, x, digits)

    return round_values


def _round_like_numpy(x: Any, digits: Any = 0) -> Any:
    return apply_function(partial(np.round, decimals=int(digits)), x)


def _compute_log(x: Any, base: Any = np.e) -> Any:
    """As in R, the bases 2 and 10 give exact results at their powers."""
    if type(base) is int and base in (2, 10):
        return apply_function(np.log2 if base == 2 else np.log10, x)
    return apply_function(lambda x, base: np.log(x) / np.log(base), x, base)


def _add_numpy_prefixes(functions: dict[str, Function]) -> dict[str, Function]:
    prefixes = ("", "np.", "numpy.")
    return {prefix + name: function for prefix in prefixes for name, function in functions.items()}


_UNARY_NAMES = (
    "exp expm1 log1p log2 log10 sqrt cbrt square abs sign floor ceil trunc sin cos tan sinh cosh "
    "tanh arcsin arccos arctan arcsinh asin acos atan asinh acosh atanh"
)
_SPECIAL_NAMES = {
    "plogis": "expit", "expit": "expit", "qlogis": "logit", "logit": "logit", "pnorm": "ndtr",
    "qnorm": "ndtri", "gamma": "gamma", "lgamma": "gammaln", "factorial": "factorial",
}  # fmt: skip
# The functions that return NaN for a number outside their domain.
ARITHMETIC_FUNCTIONS: dict[str, Function] = {
    **_add_numpy_prefixes(
        {name: _wrap_unary(getattr(np, name)) for name in _UNARY_NAMES.split()}
        | {name: _wrap_binary(getattr(np, name)) for name in ("minimum", "maximum", "power")}
        | {"log": _compute_log}
    ),
    **{name: _wrap_special(scipy_name) for name, scipy_name in _SPECIAL_NAMES.items()},
    "np.round": _round_like_numpy,
    "numpy.round": _round_like_numpy,
    "round": _wrap_rounding(elementwise.round_numbers, 0),
    "signif": _wrap_rounding(elementwise.round_significant, 6),
    "ceiling": _wrap_unary(np.ceil),
    "atan2": lambda y, x: apply_function(np.arctan2, y, x),
    "%%": _wrap_binary(np.mod),
    "%/%": _wrap_binary(np.floor_divide),
}
# The functions that read their columns as labels.
TEXT_FUNCTIONS: dict[str, Function] = {
    "as.character": lambda x: elementwise.map_labels(str, x),
    "tolower": lambda x: elementwise.map_labels(str.lower, x),
    "toupper": lambda x: elementwise.map_labels(str.upper, x),
    "nchar": lambda x: elementwise.convert_to_numeric(elementwise.map_labels(len, x)),
    **dict.fromkeys(["substr", "substring"], elementwise.extract_substring),
    "grepl": elementwise.match_pattern,
    "paste": elementwise.paste_labels,
    "paste0": lambda *values: elementwise.paste_labels(*values, sep=""),
}
# The functions whose value in a row depends on that row alone.
ELEMENTWISE_FUNCTIONS: dict[str, Function] = {
    **ARITHMETIC_FUNCTIONS,
    **TEXT_FUNCTIONS,
    **_add_numpy_prefixes({"where": elementwise.select_values}),
    "I": lambda x: x,
    "as.vector": lambda x: elementwise.map_labels(str, x) if values.has_labels(x) else x,
    "ifelse": elementwise.select_values,
    "if_else": lambda condition, true, false: elementwise.select_values(condition, true, false),
    "replace": elementwise.replace_values,
    "coalesce": elementwise.coalesce_values,
    "na_if": elementwise.mask_value,
    "pmin": elementwise.wrap_reduction(np.minimum, np.fmin),
    "pmax": elementwise.wrap_reduction(np.maximum, np.fmax),
    "!": elementwise.compute_not,
    "xor": lambda x, y: elementwise.compare_values(
        operator.ne, elementwise.compute_not(x), elementwise.compute_not(y)
    ),
    **dict.fromkeys(["%in%", "is.element"], elementwise.detect_members),
    "between": elementwise.detect_between,
    "is.na": values.detect_missing,
    "is.finite": _wrap_unary(np.isfinite),
    **dict.fromkeys(["as.numeric", "as.double"], elementwise.convert_to_numeric),
    "as.integer": lambda x: apply_function(np.trunc, elementwise.convert_to_numeric(x)),
    "as.logical": elementwise.convert_to_logical,
    "findInterval": elementwise.find_intervals,
    "rowSums": elementwise.wrap_row_summary(is_mean=False),
    "rowMeans": elementwise.wrap_row_summary(is_mean=True),
    "cbind": lambda x, *others: (x, *others),
    "~": lambda condition, value: (condition, value),
    "case_when": elementwise.select_first_case,
    "c": elementwise.concatenate_values,
    "rev": lambda x: values.convert_to_list(x)[::-1],
    "diff": lambda x: apply_function(np.diff, values.convert_to_list(x)),
    **dict.fromkeys([":", "seq"], elementwise.build_sequence),
}

# The next three groups are fitted: a call returns the row-wise function that computes the values.

# The functions that are fitted to the rows of the model, and not, as in R, to all rows of the data.
MODEL_ROW_FUNCTIONS: dict[str, Function] = {
    "center": lambda x: summaries.fit_scale(x, scale=False),
    "scale": summaries.fit_scale,
    "standardize": lambda x: summaries.fit_scale(x, scale=summaries.select_finite(x).std()),
    "poly": bases.fit_polynomial,
    "bs": bases.fit_b_spline,
    "ns": bases.fit_natural_spline,
    **{name: bases.wrap_cubic_spline(name) for name in ("cr", "cc")},
}
# The functions whose value in a row depends on the other rows.
COLUMN_FUNCTIONS: dict[str, Function] = {
    **MODEL_ROW_FUNCTIONS,
    **_add_numpy_prefixes(
        {"mean": summaries.fit_mean, "median": summaries.wrap_summary(np.median)}
    ),
    "weighted.mean": summaries.fit_weighted_mean,
    "sum": summaries.wrap_summary(np.sum),
    "var": summaries.wrap_summary(summaries.compute_variance),
    "sd": summaries.wrap_summary(lambda x: np.sqrt(summaries.compute_variance(x))),
    "mad": summaries.wrap_summary(lambda x: 1.4826 * np.median(np.abs(x - np.median(x)))),
    "IQR": summaries.wrap_summary(lambda x: np.ptp(np.quantile(x, [0.25, 0.75]))),
    "range": summaries.wrap_summary(lambda x: [x.min(), x.max()]),
    "min": summaries.wrap_extremum(np.min, "pmin"),
    "max": summaries.wrap_extremum(np.max, "pmax"),
    "quantile": summaries.fit_quantile,
    "length": summaries.fit_length,
    "rank": summaries.fit_rank,
    "ave": summaries.fit_group_summaries,
    "cut": factors.fit_intervals,
    "reorder": factors.fit_reordered_factor,
}
# The functions whose first argument is read as labels. Only their levels depend on other rows.
FACTOR_FUNCTIONS: dict[str, Function] = {
    "C": factors.fit_coded_factor,
    "factor": factors.fit_factor,
    "as.factor": factors.fit_as_factor,
    "droplevels": factors.fit_used_levels,
    **dict.fromkeys(["ordered", "as.ordered"], factors.fit_ordered_factor),
    "relevel": factors.fit_releveled_factor,
    "interaction": factors.fit_interaction,
    "addNA": lambda x: factors.fit_factor(x, exclude=None),
}

CODINGS = {
    **{
        name: factors.Coding(name.lower())
        for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")
    },
    **{
        f"contr.{name}": factors.Coding(name, counts_levels=True)
        for name in ("treatment", "sum", "helmert", "diff", "poly", "SAS")
    },
}
FUNCTIONS: dict[str, Function] = {
    **ELEMENTWISE_FUNCTIONS,
    **COLUMN_FUNCTIONS,
    **FACTOR_FUNCTIONS,
    **CODINGS,
}
# As in R, a column of the same name takes precedence over these.
DEFAULT_CONSTANTS = {"T": True, "F": False, "pi": np.pi, "NA": np.nan, "Inf": np.inf}
CONSTANTS: dict[str, Any] = {
    **DEFAULT_CONSTANTS,
    **CODINGS,
    **dict.fromkeys(["TRUE", "True"], True),
    **dict.fromkeys(["FALSE", "False"], False),
    **dict.fromkeys(["NA_real_", "NA_integer_", "NA_character_", "np.nan"], np.nan),
    "NULL": None,
    "np.pi": np.pi,
    "np.inf": np.inf,
}
_ALTERNATIVES = {
    **dict.fromkeys(
        ["s", "te", "ti", "lo", "pspline"],
        "For a spline, use ns(x, df=4). Penalized smooths are out of scope: use R's mgcv package.",
    ),
    "rcs": "For a spline, use ns(x, df=4).",
    **dict.fromkeys(["ar1", "corAR1"], "Correlation structures are out of scope: use glmmTMB."),
    "frailty": "Survival models are out of scope: use lifelines.",
    "i": "For a factor, write C(g).",
    **dict.fromkeys(["recode", "switch"], "Use ifelse() or factor(labels=)."),
    **dict.fromkeys(["ntile", "cut2"], "Use cut(x, quantile(x), include.lowest=TRUE)."),
    **dict.fromkeys(
        ["lag", "lead", "cumsum", "seq_along", "row_number"],
        "It depends on the order of the rows, so compute it as a column first.",
    ),
    "Error": "For a random intercept, write (1 | g).",
    "strata": "Survey strata are out of scope: use R's survey package. For fixed effects, write "
    "y ~ x | g.",
    "cluster": "Name the column in cluster=.",
    "offset": 'It is a term of its own, as in "y ~ x + offset(z)".',
}


@cache
def _get_parameters(name: str) -> Sequence[Parameter]:
    return list(get_signature(FUNCTIONS[name]).parameters.values())


def _format_parameter(parameter: Parameter) -> str:
    if parameter.kind is Parameter.VAR_POSITIONAL:
        return "..."
    if parameter.name in ("ordered_result", "include_intercept", "lower_bound", "upper_bound"):
        return parameter.name
    return (
        parameter.name.strip("_")
        .replace("_", ".")
        .replace("boundary", "Boundary")
        .replace("fun", "FUN")
    )


def format_usage(name: str) -> str:
    return f"{name}({', '.join(map(_format_parameter, _get_parameters(name)))})"


def match_arguments[T](
    name: str, arguments: Sequence[T], keywords: Sequence[tuple[str, T]]
) -> dict[int | str, T]:
    """Key each argument by its position, or by its parameter if it is optional and named.

    As in R, named arguments are matched first, and a unique prefix names a parameter. Raise
    InputError for an unknown function, and for an unknown, repeated or missing argument.
    """
    if name not in FUNCTIONS:
        hint = _ALTERNATIVES.get(name, "Compute it as a column first.")
        suggestion = "" if name in _ALTERNATIVES else format_suggestion(name, FUNCTIONS)
        raise InputError(f'unknown function "{name}".{suggestion} {hint}')
    parameters, named = _get_parameters(name), dict[str, T]()
    choices = [each.name for each in parameters if each.kind is not Parameter.VAR_POSITIONAL]
    for keyword, value in keywords:
        key = keyword.lower().replace(".", "_").lstrip("_")
        matches = [key] if key in choices else [each for each in choices if each.startswith(key)]
        if len(matches) != 1 or matches[0] in named:
            problem = "is given twice" if len(matches) == 1 else "is not supported"
            raise InputError(f'the argument "{keyword}" of {format_usage(name)} {problem}.')
        named[matches[0]] = value
    remaining, positional, missing = list(arguments), list[T](), list[str]()
    for parameter in parameters:
        is_named = parameter.name in named
        if parameter.kind is Parameter.VAR_POSITIONAL:
            positional, remaining = positional + remaining, []
        elif parameter.default is not Parameter.empty:
            if remaining and parameter.kind is not Parameter.KEYWORD_ONLY and not is_named:
                named[parameter.name] = remaining.pop(0)
        elif is_named or remaining:
            positional.append(named.pop(parameter.name) if is_named else remaining.pop(0))
        else:
            missing.append(_format_parameter(parameter))
    if missing or remaining:
        problem = f"needs {format_list(missing)}" if missing else "got too many unnamed arguments"
        raise InputError(f"{format_usage(name)} {problem}.")
    return dict([*enumerate(positional), *named.items()])
