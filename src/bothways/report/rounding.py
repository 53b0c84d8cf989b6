"""The rounding of a term's estimates, which text, HTML, Markdown and LaTeX share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bothways.report import text


@dataclass(frozen=True)
class Rounding:
    """`decimals` places for a value, and `ratio_digits` significant digits for a ratio."""

    decimals: int
    ratio_digits: int
    is_ratio: bool

    @classmethod
    def from_results(cls, results: Any, is_ratio: bool) -> Self:
        """Keep three digits of the median standard error, and of a ratio at least three.

        `results` has a row for each method: the estimate, standard error and both limits.
        """
        estimate, std_error, low, high = np.asarray(results, float).reshape(-1, 4).T
        with np.errstate(all="ignore"):
            scales = (
                (np.log(high / low) / 4, np.log(high / estimate) / 2, np.log(estimate / low) / 2)
                if is_ratio
                else (std_error, (high - low) / 4, estimate / 10)
            )
        usable = (np.abs(scale[np.isfinite(scale) & (scale != 0)]) for scale in scales)
        decimals = next((text.count_decimal_places(np.median(s), 3) for s in usable if len(s)), 3)
        return cls(decimals, max(3, decimals - 1), is_ratio)

    def format_value(self, value: float, extra_digits: int = 0) -> str:
        if self.is_ratio:
            return self.format_ratio(value, extra_digits)
        return _format_beside_null(text.format_fixed, value, self.decimals + extra_digits, 0)

    def format_exponential(self, log_value: float) -> str:
        with np.errstate(over="ignore"):
            return self.format_ratio(np.exp(log_value))

    def format_ratio(self, value: float, extra_digits: int = 0) -> str:
        if 0 < value < 1e-4 or 1e6 < value < np.inf:
            return f"{value:.2g}"
        digits = self.ratio_digits + extra_digits
        return _format_beside_null(text.format_significant, value, digits, 1)


def _format_beside_null(
    format_number: Callable[[float, int], str], value: float, digits: int, null: float
) -> str:
    """Add up to two digits if rounding would hide on which side of `null` the value lies."""
    for extra_digits in range(3 * math.isfinite(value)):
        if float(formatted := format_number(value, digits + extra_digits)) != null:
            return formatted
    return format_number(value, digits)
