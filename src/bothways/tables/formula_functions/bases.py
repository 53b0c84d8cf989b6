"""Polynomial and spline bases. Each `fit_` function returns a function from x to its `Basis`."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
lazy from formulaic.transforms import TRANSFORMS
lazy from scipy import interpolate

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import DegenerateDataError, InputError
from bothways.tables.formula_functions.summaries import compute_quantiles, select_finite
from bothways.tables.formula_functions.values import (
    Basis,
    Function,
    convert_to_flag,
    convert_to_list,
    convert_to_numbers,
    convert_to_scalar,
    is_column,
)

_MAX_SIZE = 100


@dataclass
class _FormulaicTransform:
    """formulaic's stateful transform `name`, which is fitted to `x` when it is first applied."""

    name: str
    x: Array | None
    options: dict[str, Any]
    state: dict[str, Any] = field(default_factory=dict)

    def __call__(self, x: Array) -> Any:
        transform = partial(TRANSFORMS[self.name], **self.options, _state=self.state)
        training_x, self.x = self.x, None
        if training_x is not None and not np.array_equal(x, training_x):
            transform(training_x)
        return transform(x)


def _bind_transform(transform: Function, column_count: int) -> Function:
    _validate_size("the number of columns", column_count)
    return lambda x, *_: Basis(convert_to_numbers(x), transform, column_count)


def _validate_size(name: str, value: Any, minimum: int = 1) -> int:
    return checks.validate_integer(name, convert_to_scalar(name, value), minimum, _MAX_SIZE)


def _convert_to_knots(name: str, value: Any) -> Array:
    if not np.isfinite(knots := np.sort(convert_to_numbers(convert_to_list(value)))).all():
        raise InputError(f"{name} must be finite numbers")
    return knots


def _find_bounds(x: Array, boundary_knots: Any, lower: Any = None, upper: Any = None) -> Array:
    if boundary_knots is None:
        lower, upper = x.min() if lower is None else lower, x.max() if upper is None else upper
        boundary_knots = convert_to_list(lower, upper)
    if len(bounds := _convert_to_knots("Boundary.knots", boundary_knots)) != 2:
        raise InputError("Boundary.knots must be two numbers")
    if bounds[0] == bounds[1]:
        raise DegenerateDataError(f"the range of the spline is the single value {bounds[0]:g}")
    return bounds


def _find_knots(x: Array, bounds: Array, knots: Any, df: Any, min_df: int) -> Array:
    """Return `knots`, or else quantiles of `x`. As in R, one on a boundary is moved inside."""
    if knots is not None or df is None:
        knots = _convert_to_knots("knots", knots)
        if ((knots < bounds[0]) | (knots > bounds[1])).any():
            raise DegenerateDataError(f"knots must lie between {bounds[0]:g} and {bounds[1]:g}")
        return np.asarray(knots)
    if not len(x := x[(x >= bounds[0]) & (x <= bounds[1])]):
        raise DegenerateDataError("no value lies between the Boundary.knots")
    knots = compute_quantiles(x, np.linspace(0, 1, _validate_size("df", df, min_df) - min_df + 2))
    knots = knots[1:-1]
    for bound in bounds:
        if (is_tied := knots == bound).any():
            if is_tied.all():
                raise DegenerateDataError(f"every knot equals the boundary {bound:g}. Give knots")
            gaps = knots[~is_tied] - bound
            knots[is_tied] += gaps[np.abs(gaps).argmin()] / 8
    return np.asarray(knots)


def fit_polynomial(x: Any, degree: Any = 1, raw: Any = False, *, simple: Any = False) -> Function:
    if is_column(degree) or is_column(raw):
        raise InputError("it takes one column. Write poly(x, 2) * poly(z, 2), or terms in I()")
    values, degree = select_finite(x), _validate_size("degree", degree)
    is_raw = convert_to_flag("raw", raw)
    if not is_raw and all(len(np.unique(each)) <= degree for each in (values[:1000], values)):
        raise DegenerateDataError(f"a degree of {degree} needs more than {degree} distinct values")
    transform = _FormulaicTransform("poly", values, {"degree": degree, "raw": is_raw})
    return _bind_transform(transform, degree)


def fit_b_spline(
    x: Any,
    df: Any = None,
    knots: Any = None,
    degree: Any = 3,
    intercept: Any = False,
    boundary_knots: Any = None,
    *,
    include_intercept: Any = False,
    lower_bound: Any = None,
    upper_bound: Any = None,
    extrapolation: Any = None,
) -> Function:
    """The keyword-only parameters are formulaic's."""
    values, degree = select_finite(x), _validate_size("degree", degree, 0)
    has_intercept = any(convert_to_flag("intercept", v) for v in (intercept, include_intercept))
    bounds = _find_bounds(values, boundary_knots, lower_bound, upper_bound)
    knots = _find_knots(values, bounds, knots, df, degree + has_intercept)
    mode = "extend" if extrapolation is None else extrapolation
    options = {
        "knots": knots.tolist(),
        "degree": degree,
        "include_intercept": has_intercept,
        "lower_bound": bounds[0],
        "upper_bound": bounds[1],
        "extrapolation": checks.validate_choice("extrapolation", mode, ("extend", "clip", "zero")),
    }
    transform = _FormulaicTransform("bs", None, options)
    # The column of `intercept` is not counted: formulaic omits it if the model has an intercept.
    return _bind_transform(transform, len(knots) + degree)


def fit_natural_spline(
    x: Any, df: Any = None, knots: Any = None, intercept: Any = False, boundary_knots: Any = None
) -> Function:
    """Implement `ns()`: the cubic B-splines, projected to a zero curvature at the boundaries."""
    values, has_intercept = select_finite(x), convert_to_flag("intercept", intercept)
    bounds = _find_bounds(values, boundary_knots)
    knots = _find_knots(values, bounds, knots, df, 1 + has_intercept)
    if np.isin(knots, bounds).any():
        raise DegenerateDataError(
            f"knots must lie strictly between {bounds[0]:g} and {bounds[1]:g}"
        )
    column_count = _validate_size("the number of columns", len(knots) + 1 + has_intercept)
    all_knots = np.sort(np.append(bounds.repeat(4), knots))
    columns = np.eye(len(knots) + 4)[:, 1 - has_intercept :]
    curvatures = interpolate.BSpline(all_knots, columns, 3)(bounds, nu=2)
    # Adding 0 removes negative zeros, which would flip the signs of R's Householder reflections.
    null_space = np.linalg.qr(curvatures.T + 0.0, mode="complete").Q[:, 2:]
    transform = partial(_evaluate_natural_spline, all_knots, columns @ null_space)
    return _bind_transform(transform, column_count)


def _evaluate_natural_spline(knots: Array, coefficients: Array, x: Array) -> dict[int, Array]:
    spline, inside = interpolate.BSpline(knots, coefficients, 3), np.clip(x, knots[0], knots[-1])
    values, is_outside = spline(inside), x != inside
    values[is_outside] += (x - inside)[is_outside, None] * spline(inside[is_outside], nu=1)
    return dict(enumerate(values.T, 1))


def wrap_cubic_spline(name: str) -> Function:
    """Return formulaic's natural ("cr") or cyclic ("cc") cubic regression spline."""

    def fit_cubic_spline(
        x: Any,
        df: Any = None,
        knots: Any = None,
        lower_bound: Any = None,
        upper_bound: Any = None,
        constraints: Any = None,
    ) -> Function:
        values = select_finite(x)
        if (df is None) == (knots is None):
            raise InputError("give either df or knots")
        if constraints is not None:
            checks.validate_choice("constraints", constraints, ["center"])
        bounds = _find_bounds(values, None, lower_bound, upper_bound)
        options = {"lower_bound": bounds[0], "upper_bound": bounds[1], "constraints": constraints}
        min_df = 1 + (name == "cr" and constraints is None)
        if knots is None:
            options["df"] = column_count = _validate_size("df", df, min_df)
        else:
            options["knots"] = np.unique(_find_knots(values, bounds, knots, None, 0)).tolist()
            column_count = len(options["knots"]) + 1 + (name == "cr") - (constraints is not None)
        return _bind_transform(_FormulaicTransform(name, values, options), column_count)

    return fit_cubic_spline
