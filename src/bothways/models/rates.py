"""Models of Poisson counts with exposures: one rate, and the contrasts of two."""

from math import inf

import numpy as np

from bothways.core.data import Array
from bothways.models.base import Estimand, Model
from bothways.models.group_contrast import RATIO, GroupContrast, divide_values

_JEFFREYS = "Jeffreys' on each rate, Gamma(1/2, 0)"


class RateContrast(GroupContrast):
    """A contrast of two independent rates. Its table is the events and exposures y1, t1, y2, t2."""

    group_terms = ("rate1", "rate2")


class _RateRatio(RateContrast):
    group_expression = "rate1 / rate2"

    def compute_sample_value(
        self, y1: Array, t1: Array, y2: Array, t2: Array, /
    ) -> tuple[Array, Array]:
        return np.log(y1 * t2 / (y2 * t1)), np.sqrt(1 / y1 + 1 / y2)

    def compute_true_value(self, first: float, second: float, /) -> float:
        return divide_values(first, second)


class _RateDifference(RateContrast):
    def compute_sample_value(
        self, y1: Array, t1: Array, y2: Array, t2: Array, /
    ) -> tuple[Array, Array]:
        return y1 / t1 - y2 / t2, np.sqrt(y1 / t1**2 + y2 / t2**2)


RATE = Model(
    "rate",
    "one rate",
    Estimand(bounds=(0, inf), has_default_test=False),
    ("garwood", "mid_p", "score", "bayes"),
    _JEFFREYS,
)
RATE_CONTRASTS = {  # by the value of `contrast`
    "ratio": _RateRatio(
        "rate_ratio",
        "a ratio of rates",
        RATIO,
        ("conditional_exact", "mid_p", "score", "bayes"),
        _JEFFREYS,
    ),
    "difference": _RateDifference(
        "rate_difference", "a difference of rates", Estimand(), ("score", "bayes"), _JEFFREYS
    ),
}
