"""Models of binomial counts: one proportion, and the contrasts of two.

Counts are y successes in n trials; t is a logit; a and b, (B, 2), are Beta shapes.
"""

from abc import abstractmethod
from math import inf

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.models.base import Estimand, Model
from bothways.models.group_contrast import RATIO, GroupContrast, divide_values


class Contrast(GroupContrast):
    """A contrast of two independent proportions. Its table is y1, n1, y2, n2."""

    @abstractmethod
    def compute_from_logits(self, t1: Array, t2: Array) -> Array:
        """Return the contrast on the working scale."""

    @abstractmethod
    def solve_first_logit(self, t2: Array, value: Array) -> Array:
        """Invert `compute_from_logits` in t1. The result is ±∞ where p1 is outside (0, 1)."""

    @abstractmethod
    def compute_beta_sd(self, a: Array, b: Array) -> Array:
        """Return the SD for independent Betas, which is ∞ if the variance does not exist."""


class _Difference(Contrast):
    def compute_sample_value(
        self, y1: Array, n1: Array, y2: Array, n2: Array
    ) -> tuple[Array, Array]:
        return y1 / n1 - y2 / n2, np.sqrt(y1 * (n1 - y1) / n1**3 + y2 * (n2 - y2) / n2**3)

    def compute_from_logits(self, t1: Array, t2: Array) -> Array:
        return np.asarray(special.expit(t1) - special.expit(t2))

    def solve_first_logit(self, t2: Array, value: Array) -> Array:
        p1, q1 = np.maximum(special.expit(t2) + value, 0), np.maximum(special.expit(-t2) - value, 0)
        return np.where(value == 0, t2, np.log(p1) - np.log(q1))

    def compute_beta_sd(self, a: Array, b: Array) -> Array:
        return np.asarray(np.sqrt((a * b / (a + b) ** 2 / (a + b + 1)).sum(axis=1)))


class _RiskRatio(Contrast):
    group_expression = "p1 / p2"

    def compute_sample_value(
        self, y1: Array, n1: Array, y2: Array, n2: Array
    ) -> tuple[Array, Array]:
        return np.log(y1 * n2 / (y2 * n1)), np.sqrt((n1 - y1) / (y1 * n1) + (n2 - y2) / (y2 * n2))

    def compute_true_value(self, p1: float, p2: float) -> float:
        return divide_values(p1, p2)

    def compute_from_logits(self, t1: Array, t2: Array) -> Array:
        return np.asarray(special.log_expit(t1) - special.log_expit(t2))

    def solve_first_logit(self, t2: Array, value: Array) -> Array:
        p2, log_p1 = special.expit(t2), special.log_expit(t2) + value
        q1 = special.expit(-t2) - np.where(value < 1, p2 * np.expm1(value), np.exp(log_p1) - p2)
        return np.where(value == 0, t2, log_p1 - np.log(np.maximum(q1, 0)))

    def compute_beta_sd(self, a: Array, b: Array) -> Array:
        (a1, a2), (b1, b2) = a.T, b.T
        mean = a1 / (a1 + b1) * (a2 + b2 - 1) / (a2 - 1)
        cv = _combine_cvs(b1 / (a1 * (a1 + b1 + 1)), b2 / ((a2 - 2) * (a2 + b2 - 1)))
        return np.asarray(np.where(a2 > 2, mean * cv, inf))


class _OddsRatio(Contrast):
    def convert_group_weights(self, a: float, b: float, c: float) -> tuple[float, float] | None:
        return (a, b) if c == 0 and a == -b else None

    def compute_sample_value(
        self, y1: Array, n1: Array, y2: Array, n2: Array
    ) -> tuple[Array, Array]:
        f1, f2 = n1 - y1, n2 - y2
        return np.log(y1 * f2 / (y2 * f1)), np.sqrt(1 / y1 + 1 / f1 + 1 / y2 + 1 / f2)

    def compute_true_value(self, p1: float, p2: float) -> float:
        return divide_values(p1 * (1 - p2), p2 * (1 - p1))

    def compute_from_logits(self, t1: Array, t2: Array) -> Array:
        return np.asarray(t1 - t2)

    def solve_first_logit(self, t2: Array, value: Array) -> Array:
        return np.asarray(t2 + value)

    def compute_beta_sd(self, a: Array, b: Array) -> Array:
        (a1, a2), (b1, b2) = a.T, b.T
        cv = _combine_cvs((a1 + b1 - 1) / (a1 * (b1 - 2)), (a2 + b2 - 1) / (b2 * (a2 - 2)))
        return np.asarray(np.where((a2 > 2) & (b1 > 2), a1 / (b1 - 1) * b2 / (a2 - 1) * cv, inf))


def _combine_cvs(squared_cv1: Array, squared_cv2: Array) -> Array:
    """Return the coefficient of variation of a product of two independent factors."""
    return np.asarray(np.sqrt(squared_cv1 + squared_cv2 + squared_cv1 * squared_cv2))


PROPORTION = Model(
    "p",
    "one proportion",
    Estimand(bounds=(0, 1), has_default_test=False),
    ("clopper_pearson", "wilson", "jeffreys", "bayes"),
)
CONTRASTS: dict[str, Contrast] = {
    model.kind: model
    for model in (
        _Difference(
            "difference",
            "a difference of proportions",
            Estimand(bounds=(-1, 1)),
            ("miettinen_nurminen", "newcombe", "bayes"),
        ),
        _RiskRatio("risk_ratio", "a risk ratio", RATIO, ("koopman", "bayes")),
        _OddsRatio("odds_ratio", "an odds ratio", RATIO, ("conditional_exact", "bayes")),
    )
}
