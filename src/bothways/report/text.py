"""Format numbers and escape user-supplied text for display."""

import math
import re

_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_control_characters(text: object) -> str:
    """Replace control characters by escape sequences, so that a terminal does not execute them."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def count_decimal_places(value: float, digits: int = 1) -> int:
    """Return the number of decimal places that shows `digits` significant digits of `value`."""
    return digits - 1 - math.floor(math.log10(abs(value))) if 0 < abs(value) < math.inf else digits


def format_fixed(value: float, decimals: int) -> str:
    """Round `value` to `decimals` places, in scientific notation if it is very large or small.

    >>> format_fixed(0.48518, 4), format_fixed(1234.5, -1)
    ('0.4852', '1230')
    >>> format_fixed(9.389e-7, 9), format_fixed(float("nan"), 2)
    ('9.39e-07', '-')
    """
    if not math.isfinite(value):
        return "-" if math.isnan(value) else str(value)
    value = round(value, decimals) + 0.0
    if value == 0 and decimals > 6:
        return "0"
    if abs(value) >= 1e10 or (decimals > 6 and abs(value) < 1e-3):
        return f"{value:.{min(max(decimals - count_decimal_places(value), 0), 12)}e}"
    return f"{value:.{min(max(decimals, 0), 15)}f}"


def format_significant(value: float, digits: int = 3) -> str:
    """Format `value` to `digits` significant digits, keeping all integer digits below 1e6."""
    if value == 0:
        return "0"
    decimals = count_decimal_places(value, digits)
    return format_fixed(value, max(decimals, 0) if abs(value) < 1e6 else decimals)


def format_bound(value: float) -> str:
    """Keep every digit of a typed number, and six of a computed one.

    >>> format_bound(1000001), format_bound(math.exp(math.log(1.1))), format_bound(1 / 3)
    ('1000001', '1.1', '0.333333')
    """
    formatted = f"{value:.10g}"
    return formatted if math.isclose(float(formatted), value, rel_tol=1e-14) else f"{value:g}"


def format_p_value(value: float) -> str:
    """Format a p-value to 3 decimals, to 4 below 0.01, and as "<0.0001" below that."""
    return "<0.0001" if value < 1e-4 else format_fixed(value, 4 if value < 0.01 else 3)


def format_p_clause(value: float) -> str:
    """Return text such as "p = 0.036" or "p < 0.0001"."""
    formatted = format_p_value(value)
    return f"p < {formatted[1:]}" if formatted.startswith("<") else f"p = {formatted}"


def format_probability(value: float) -> str:
    """Format a probability as a percentage, without rounding it to 0% or 100%.

    >>> [format_probability(p) for p in (0.43, 0.9704, 0.9987, 1.0)]
    ['43%', '97.0%', '99.87%', '>99.99%']
    """
    if (tail := min(value, 1 - value)) < 1e-4:
        return ">99.99%" if value > 0.5 else "<0.01%"
    return f"{value:.{2 if tail < 0.01 else 1 if tail < 0.1 else 0}%}"


def format_bayes_factor(value: float) -> str:
    """Format a Bayes factor to two significant digits, or as a bound beyond 10,000."""
    if value > 1e4 or value < 1e-4:
        return ">10,000" if value > 1 else "<0.0001"
    return f"{float(f'{value:.2g}'):,.0f}" if value >= 9.95 else format_significant(value, 2)


def format_with_mcse(value: float, mcse: float) -> tuple[str, str]:
    """Format `value` and `mcse`, both rounded to the first significant digit of `mcse`.

    >>> format_with_mcse(0.94312, 0.00733), format_with_mcse(0.25, 0)
    (('0.943', '0.007'), ('0.2500', '0'))
    """
    if not 1e-12 * abs(value) < mcse < math.inf:
        is_rounding_error = abs(value) < 1e-14 and mcse == 0
        return format_significant(0 if is_rounding_error else value, 4), "-" if math.isnan(
            mcse
        ) else "0"
    return format_fixed(value, count_decimal_places(mcse)), format_fixed(
        mcse, count_decimal_places(mcse)
    )
