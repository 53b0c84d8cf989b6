"""Two groups of measurements, optionally in clusters."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bothways.core import checks
from bothways.core.errors import InputError
from bothways.models.batches import Regression
from bothways.models.registry import FAMILIES
from bothways.models.worlds import compute_block_size
from bothways.scenarios.error_laws import (
    sample_clustered_errors,
    sample_errors,
    validate_error_law,
    validate_icc,
)


@dataclass(frozen=True)
class TwoMeans:
    """Group 1 has the mean `difference` and group 2 the mean 0, analysed as a regression on group.

    Without clusters, `ols` is Student's t test, and `robust` has Welch's standard error.

    Parameters
    ----------
    n1, n2 : int
        The number of observations in each group, at least 2.
    difference : float
        The mean of group 1 minus that of group 2.
    sd1, sd2 : float
        The positive factor of each group's errors: with normal errors, its standard deviation.
    icc : float
        The intraclass correlation, at least 0 and below 1.
    cluster_size : int
        The observations in a cluster. Each group needs two clusters, and its last may be smaller.
    errors : str or SciPy distribution
        As for `Linear`, except "hetero".

    Raises
    ------
    InputError
        If a parameter is outside its range.

    Examples
    --------
    >>> TwoMeans(difference=0.5, icc=0.05, cluster_size=10).truth
    {'Intercept': 0.0, 'difference': 0.5}
    """

    n1: int = 50
    n2: int = 50
    difference: float = 0.0
    sd1: float = 1.0
    sd2: float = 1.0
    icc: float = 0.0
    cluster_size: int = 1
    errors: Any = "normal"

    kind = "gaussian"

    def __post_init__(self) -> None:
        for name, minimum in (("n1", 2), ("n2", 2), ("cluster_size", 1)):
            size = checks.validate_integer(name, getattr(self, name), minimum, checks.MAX_ROWS // 2)
            object.__setattr__(self, name, size)
        checks.validate_number("difference", self.difference)
        for name in ("sd1", "sd2"):
            if checks.validate_number(name, getattr(self, name)) <= 0:
                raise InputError(f"{name} must be positive, got {getattr(self, name)!r}.")
        validate_icc(self.icc)
        validate_error_law(self.errors)
        if self.errors == "hetero":
            raise InputError('errors="hetero" needs a predictor x1. Set sd1 and sd2 instead.')

    @property
    def truth(self) -> dict[str, float]:
        return {"Intercept": 0.0, "difference": float(self.difference)}

    @property
    def block(self) -> int:
        max_block_size = FAMILIES[self.kind].worlds_type.max_block_size
        return compute_block_size(2 * (self.n1 + self.n2), max_block_size)

    def get_size_step(self, name: str) -> int:
        """Return the increment of the field `name` in `solve`: groups grow by whole clusters."""
        return self.cluster_size if name in ("n1", "n2") else 1

    def draw(self, rng: np.random.Generator) -> Regression:
        is_first, cluster = np.arange(self.n1 + self.n2) < self.n1, None
        if self.cluster_size == 1:
            errors = sample_errors(self.errors, rng, (self.block, len(is_first)))
        elif min(self.n1, self.n2) <= self.cluster_size:  # checked here, as `solve` replaces n
            raise InputError(
                f"n1={self.n1} and n2={self.n2} count observations, and must exceed cluster_size="
                f"{self.cluster_size}, so that each group has two clusters."
            )
        else:
            first, second = (np.arange(n) // self.cluster_size for n in (self.n1, self.n2))
            cluster = np.append(first, first[-1] + 1 + second)
            errors = sample_clustered_errors(self.errors, rng, self.block, cluster, self.icc)
        x = np.column_stack([np.ones(len(is_first)), is_first])[None]
        y = self.difference * is_first + np.where(is_first, self.sd1, self.sd2) * errors
        return Regression(x, y, tuple(self.truth), cluster=cluster)
