"""Binomial counts, whose finite support allows exact studies."""

from dataclasses import dataclass

import numpy as np

from bothways.core import checks
from bothways.core.data import Array
from bothways.models.batches import Counts
from bothways.models.proportions import CONTRASTS
from bothways.scenarios.discrete import DiscreteScenario


class _BinomialScenario(DiscreteScenario):
    def build_counts(self, counts: Array) -> Counts:
        return Counts(*self.build_margin_arrays(counts), self.kind)


@dataclass(frozen=True)
class Binomial(_BinomialScenario):
    """Successes in `n` trials with probability `p`.

    Parameters
    ----------
    n : int
        The number of trials, at least 1.
    p : float
        The success probability, in [0, 1].

    Raises
    ------
    InputError
        If a parameter is outside its range.

    Examples
    --------
    >>> Binomial(n=20, p=0.3).truth
    {'p': 0.3}
    """

    n: int = 10
    p: float = 0.5

    count_names = ("y",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", checks.validate_integer("n", self.n, 1, checks.MAX_TRIALS))
        object.__setattr__(self, "p", checks.validate_probability("p", self.p))

    @property
    def kind(self) -> str:
        return "p"

    @property
    def margins(self) -> tuple[tuple[int, float], ...]:
        return ((self.n, self.p),)

    @property
    def truth(self) -> dict[str, float]:
        return {"p": self.p}

    @property
    def outcomes(self) -> Counts:
        return self.build_counts(np.arange(self.n + 1)[:, None])


@dataclass(frozen=True)
class TwoBinomials(_BinomialScenario):
    """Two independent groups, compared by `contrast`: group 1 against group 2.

    Parameters
    ----------
    n1, n2 : int
        The number of trials in each group, at least 1.
    p1, p2 : float
        The success probability in each group, in [0, 1].
    contrast : {"difference", "risk_ratio", "odds_ratio"}
        The estimand.

    Raises
    ------
    InputError
        If a parameter is outside its range.

    Examples
    --------
    >>> TwoBinomials(p1=0.5, p2=0.25, contrast="risk_ratio").truth
    {'risk_ratio': 2.0}
    """

    n1: int = 50
    n2: int = 50
    p1: float = 0.5
    p2: float = 0.5
    contrast: str = "difference"

    count_names = ("y1", "y2")

    def __post_init__(self) -> None:
        checks.validate_choice("contrast", self.contrast, CONTRASTS)
        for n, p in (("n1", "p1"), ("n2", "p2")):
            object.__setattr__(
                self, n, checks.validate_integer(n, getattr(self, n), 1, checks.MAX_TRIALS)
            )
            object.__setattr__(self, p, checks.validate_probability(p, getattr(self, p)))

    @property
    def kind(self) -> str:
        return self.contrast

    @property
    def margins(self) -> tuple[tuple[int, float], ...]:
        return (self.n1, self.p1), (self.n2, self.p2)

    @property
    def truth(self) -> dict[str, float]:
        return {self.contrast: CONTRASTS[self.contrast].compute_true_value(self.p1, self.p2)}
