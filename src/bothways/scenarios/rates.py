"""Poisson counts with exposures."""

from dataclasses import dataclass

import numpy as np

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.models.count_batches import Events
from bothways.models.rates import RATE, RATE_CONTRASTS
from bothways.models.validation import MAX_EXPOSURE
from bothways.numerics.beta import compute_count_window
from bothways.numerics.gamma import compute_poisson_probabilities
from bothways.scenarios.discrete import DiscreteScenario


class _PoissonScenario(DiscreteScenario):
    def _validate_margin(self, rate_name: str, exposure_name: str) -> None:
        for name in (rate_name, exposure_name):
            object.__setattr__(self, name, checks.validate_number(name, getattr(self, name)))
        rate, exposure = getattr(self, rate_name), getattr(self, exposure_name)
        if not 1 / MAX_EXPOSURE <= exposure <= MAX_EXPOSURE:
            raise InputError(
                f"{exposure_name} must lie between {1 / MAX_EXPOSURE:g} and {MAX_EXPOSURE:g}, "
                f"not {exposure:g}."
            )
        if not 0 <= rate * exposure <= checks.MAX_TRIALS:
            raise InputError(
                f"{rate_name} must be nonnegative, with at most {checks.MAX_TRIALS:,} expected "
                f"events; got {rate:g} for an exposure of {exposure:g}."
            )

    def build_counts(self, counts: Array) -> Events:
        return Events(*self.build_margin_arrays(counts), self.kind)

    def draw(self, rng: np.random.Generator) -> Events:
        counts = [rng.poisson(exposure * rate, self.block) for exposure, rate in self.margins]
        return self.build_counts(np.column_stack(counts))

    @staticmethod
    def compute_window(sizes: Array, parameters: Array, tail: float) -> tuple[Array, Array]:
        return compute_count_window(sizes * parameters, sizes * parameters, tail)

    @staticmethod
    def compute_margin_probabilities(
        size: float, parameters: Array, first_count: int, last_count: int
    ) -> Array:
        return compute_poisson_probabilities(size * parameters, first_count, last_count)


@dataclass(frozen=True)
class Rate(_PoissonScenario):
    """A Poisson count of events, with mean `rate` × `exposure`.

    Parameters
    ----------
    rate : float
        The expected events for each unit of exposure, at least 0.
    exposure : float
        The positive amount of observation, such as person-years.

    Raises
    ------
    InputError
        If a parameter is outside its range.

    Examples
    --------
    >>> Rate(rate=0.02, exposure=400).truth
    {'rate': 0.02}
    """

    rate: float = 1.0
    exposure: float = 10.0

    count_names = ("events",)

    def __post_init__(self) -> None:
        self._validate_margin("rate", "exposure")

    @property
    def kind(self) -> str:
        return RATE.kind

    @property
    def margins(self) -> tuple[tuple[float, float], ...]:
        return ((self.exposure, self.rate),)

    @property
    def truth(self) -> dict[str, float]:
        return {"rate": self.rate}


@dataclass(frozen=True)
class TwoRates(_PoissonScenario):
    """Two independent Poisson counts, compared by `contrast`: group 1 against group 2.

    Parameters
    ----------
    rate1, rate2 : float
        The expected events for each unit of exposure in each group, at least 0.
    exposure1, exposure2 : float
        The positive exposure of each group.
    contrast : {"ratio", "difference"}
        The estimand.

    Raises
    ------
    InputError
        If a parameter is outside its range.

    Examples
    --------
    >>> TwoRates(rate1=3, rate2=2).truth
    {'ratio': 1.5}
    """

    rate1: float = 1.0
    rate2: float = 1.0
    exposure1: float = 10.0
    exposure2: float = 10.0
    contrast: str = "ratio"

    count_names = ("events1", "events2")

    def __post_init__(self) -> None:
        checks.validate_choice("contrast", self.contrast, RATE_CONTRASTS)
        self._validate_margin("rate1", "exposure1")
        self._validate_margin("rate2", "exposure2")

    @property
    def kind(self) -> str:
        return RATE_CONTRASTS[self.contrast].kind

    @property
    def margins(self) -> tuple[tuple[float, float], ...]:
        return (self.exposure1, self.rate1), (self.exposure2, self.rate2)

    @property
    def truth(self) -> dict[str, float]:
        model = RATE_CONTRASTS[self.contrast]
        return {self.contrast: model.compute_true_value(self.rate1, self.rate2)}
