"""Measures that are functions of a series: one cell's, term's and method's estimates."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError, format_list
from bothways.study.results.linearized_measures import LINEARIZATIONS, compute_errors
from bothways.study.results.measures import MEASURES, RATE_MEASURES


@dataclass(frozen=True, eq=False)
class Measure:
    """A performance measure of your own, which is accepted wherever a measure's name is.

    Parameters
    ----------
    name : str
        Its name in tables and figures.
    function : callable or str
        Takes the rows of `Results.estimates` for one cell, term and method, without the failed
        ones. If it returns one value for each row, the measure is the mean of those that are not
        NaN. If it returns a single number, the Monte Carlo SE comes from resampling the rows. A
        string is an expression of the columns, as for `DataFrame.eval`.
    target : float, optional
        The ideal value, which figures mark.

    Raises
    ------
    InputError
        If an argument has the wrong type.

    Examples
    --------
    >>> import bothways as bw
    >>> positive = Measure("positive", lambda e: e.estimate > 0)
    >>> results = bw.Study(bw.scenarios.Binomial(n=2, p=0.5), ["wald"]).exact()
    >>> results.summary(measures=[positive])["value"].round(6).item()
    0.75
    """

    name: str
    function: Callable[[pd.DataFrame], Any] | str
    _: KW_ONLY
    target: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InputError(f"a Measure's name must be a nonempty string, not {self.name!r}.")
        if not callable(self.function) and not isinstance(self.function, str):
            raise InputError(
                f'the function of the measure "{self.name}" must be callable or an expression such '
                f'as "p_value < 0.01", not {self.function!r}.'
            )
        if self.target is not None:
            checks.validate_number("target", self.target)


def _compute_median_bias(estimates: pd.DataFrame) -> float:
    errors = compute_errors(estimates)
    is_valid = ~np.isnan(errors)
    if not len(errors := errors[is_valid]):
        return np.nan
    if not estimates.attrs["is_exact"]:
        return float(np.median(errors, overwrite_input=True))
    weights = estimates["probability"].to_numpy()[is_valid]
    # Where exactly half of the probability lies on each side of a gap, this is its midpoint.
    quantiles = [0.5 - 1e-12, 0.5 + 1e-12]
    return float(np.quantile(errors, quantiles, weights=weights, method="inverted_cdf").mean())


def _compute_median_bias_mcse(estimates: pd.DataFrame) -> float:
    """Return the width of the order statistics' 95% interval over 2z."""
    errors, z = compute_errors(estimates), 1.96
    if len(errors := errors[~np.isnan(errors)]) < 2:
        return np.nan
    quantiles = (0.5 + np.array([-z, z]) / (2 * np.sqrt(len(errors)))).clip(0, 1)
    return float(np.ptp(np.quantile(errors, quantiles, overwrite_input=True)) / (2 * z))


def _compute_absolute_errors(estimates: pd.DataFrame) -> Array:
    errors = compute_errors(estimates)
    return np.asarray(np.abs(errors, out=errors))


def _compute_interval_scores(estimates: pd.DataFrame) -> Array:
    """Sum the quantile scores of the limits, each over its tail probability."""
    alternative, truth = estimates.attrs["alternative"], estimates["true_value"]
    pairs = [(truth, estimates["conf_low"])] if alternative != "less" else []
    pairs += [(estimates["conf_high"], truth)] if alternative != "greater" else []
    tail, scores = (1 - estimates.attrs["level"]) / len(pairs), np.zeros(len(estimates))
    for upper, lower in pairs:
        margins = upper.to_numpy() - lower.to_numpy()
        margins[margins < 0] *= 1 - 1 / tail
        scores += margins
        del margins  # bounds the memory for a long series
    return scores


def _detect_low_misses(estimates: pd.DataFrame) -> pd.Series:
    limit, truth = estimates["conf_high"], estimates["true_value"]
    return (limit < truth).astype(float).where(limit.notna() & truth.notna())


def _detect_high_misses(estimates: pd.DataFrame) -> pd.Series:
    limit, truth = estimates["conf_low"], estimates["true_value"]
    return (limit > truth).astype(float).where(limit.notna() & truth.notna())


NAMED_MEASURES = {
    measure.name: measure
    for measure in (
        Measure("median_bias", _compute_median_bias, target=0),
        Measure("mae", _compute_absolute_errors),
        Measure("interval_score", _compute_interval_scores),
        Measure("miss_low", _detect_low_misses),
        Measure("miss_high", _detect_high_misses),
    )
}
LINEARIZED_MEASURES = {name: Measure(name, function) for name, function in LINEARIZATIONS.items()}
_BUILT_IN_MEASURES = {*NAMED_MEASURES.values(), *LINEARIZED_MEASURES.values()}
MCSE_FORMULAS = {NAMED_MEASURES["median_bias"]: _compute_median_bias_mcse}

# By name. None stands for a measure that follows from the moments in `measures`.
type MeasureSelection = dict[str, Measure | None]


def resolve_measures(measures: Any) -> MeasureSelection:
    """Validate a name, a `Measure`, or a sequence of them."""
    selection: MeasureSelection = {}
    for item in checks.convert_to_list(measures):
        if isinstance(item, Measure):
            name, measure = item.name, item
        elif callable(item):
            raise InputError(f'the measure {item!r} needs a name. Pass Measure("name", function).')
        else:
            name = checks.validate_choice("measure", item, [*MEASURES, *NAMED_MEASURES])
            measure = NAMED_MEASURES.get(name)  # type: ignore[assignment]
        if name in selection:
            raise InputError(f'the measure "{name}" is given twice. Remove or rename one.')
        selection[name] = measure
    if not selection:
        raise InputError(f'measures must name a measure, such as "coverage", not {measures!r}.')
    return selection


def resolve_percent_measures(selection: MeasureSelection, percent: Any) -> list[str]:
    """Return the names of the measures that the argument `percent` of `build_table` scales."""
    if not isinstance(percent, bool):
        names = checks.convert_to_list(percent)
        return [checks.validate_choice("measure in percent", name, selection) for name in names]
    fractions = (*RATE_MEASURES, "relative_bias", "miss_low", "miss_high")
    names = [k for k, measure in selection.items() if k in fractions or is_user_measure(measure)]
    if percent and not names:
        raise InputError(
            f"percent=True scales rates, and the table has only {format_list(selection)}. Omit it, "
            "or pass the list of measures to multiply by 100."
        )
    return names if percent else []


def is_user_measure(measure: Measure | None) -> bool:
    return measure is not None and measure not in _BUILT_IN_MEASURES
