"""Regression scenarios, with predictors sampled independently for each replicate."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import special

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.models.batches import Regression
from bothways.models.registry import FAMILIES
from bothways.models.worlds import compute_block_size
from bothways.scenarios.error_laws import sample_errors, validate_error_law


@dataclass(frozen=True)
class _RegressionScenario:
    n: int = 100
    coefficients: tuple[float, ...] = ()
    predictors: str = "normal"

    x1_sd: ClassVar[float]

    @property
    def kind(self) -> str:
        raise NotImplementedError

    def __post_init__(self) -> None:
        if np.ndim(self.coefficients) != 1 or not 2 <= len(self.coefficients) <= checks.MAX_TERMS:
            raise InputError(
                f"coefficients must list the intercept and 1 to {checks.MAX_TERMS - 1} slopes, "
                f"got {self.coefficients!r}."
            )
        values = tuple(
            checks.validate_number("each coefficient", value) for value in self.coefficients
        )
        max_rows = min(checks.MAX_ROWS, checks.MAX_DESIGN_ELEMENTS // len(values))
        object.__setattr__(self, "coefficients", values)
        object.__setattr__(
            self, "n", checks.validate_integer("n", self.n, len(values) + 1, max_rows)
        )
        checks.validate_choice("predictors", self.predictors, ("normal", "lognormal"))

    @property
    def truth(self) -> dict[str, float]:
        return {f"x{j}" if j else "Intercept": value for j, value in enumerate(self.coefficients)}

    @property
    def block(self) -> int:
        return compute_block_size(
            self.n * len(self.coefficients), FAMILIES[self.kind].worlds_type.max_block_size
        )

    def sample_predictors(self, rng: np.random.Generator) -> Array:
        x = np.ones((len(self.coefficients), self.block, self.n))
        rng.standard_normal(out=x[1:])
        x[1] = self.x1_sd * x[1] if self.predictors == "normal" else np.exp(x[1])
        return np.moveaxis(x, 0, 2)


@dataclass(frozen=True)
class Linear(_RegressionScenario):
    """y = 2 + 2·x1 + 4·x2 + e, with x1 ~ N(0, sd 3) and x2 ~ N(0, 1).

    Parameters
    ----------
    n : int
        The number of rows, which must exceed the number of coefficients.
    coefficients : sequence of float
        The intercept and the slopes. Each further slope adds a standard normal predictor.
    predictors : {"normal", "lognormal"}
        With "lognormal", x1 is exp(N(0, 1)).
    errors : {"normal", "t4", "skewed", "contaminated", "hetero"} or SciPy distribution
        "skewed" is Exp(1) − 1, "contaminated" multiplies a random 10% by 10, and "hetero"
        has sd abs(x1)/3. A distribution is centered at its mean, or else at its median.

    Raises
    ------
    InputError
        If a parameter is outside its range.

    Examples
    --------
    >>> Linear(errors="t4").truth
    {'Intercept': 2.0, 'x1': 2.0, 'x2': 4.0}
    """

    coefficients: tuple[float, ...] = (2, 2, 4)
    errors: Any = "normal"

    kind = "gaussian"
    x1_sd = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_error_law(self.errors)

    def draw(self, rng: np.random.Generator) -> Regression:
        x = self.sample_predictors(rng)
        errors = sample_errors(self.errors, rng, x.shape[:2])
        if self.errors == "hetero":
            errors *= np.abs(x[..., 1]) / 3
        return Regression(x, x @ np.array(self.coefficients) + errors, tuple(self.truth))


@dataclass(frozen=True)
class Logistic(_RegressionScenario):
    """logit P(y = 1) = −0.5 + x1 + 0.5·x2, with standard normal predictors.

    Parameters
    ----------
    n, coefficients, predictors
        As for `Linear`. The coefficients are on the log odds scale.

    Raises
    ------
    InputError
        If a parameter is outside its range.

    Examples
    --------
    >>> Logistic(coefficients=(-2, 1)).truth
    {'Intercept': -2.0, 'x1': 1.0}
    """

    coefficients: tuple[float, ...] = (-0.5, 1, 0.5)

    kind = "binomial"
    x1_sd = 1

    def draw(self, rng: np.random.Generator) -> Regression:
        x = self.sample_predictors(rng)
        y = rng.random(x.shape[:2]) < special.expit(x @ np.array(self.coefficients))
        return Regression(x, y.astype(float), tuple(self.truth), self.kind)


@dataclass(frozen=True)
class Poisson(_RegressionScenario):
    """log E(y) = 0.5 + 0.3·x1 + 0.2·x2, with standard normal predictors.

    Parameters
    ----------
    n, coefficients, predictors
        As for `Linear`. The coefficients are on the log scale.
    theta : float
        The variance is μ + μ²/θ. The default, infinity, gives Poisson counts.
    family : {"poisson", "negative_binomial"}
        The model that the methods fit, whatever `theta` is.

    Raises
    ------
    InputError
        If a parameter is outside its range.

    Examples
    --------
    >>> Poisson(theta=1).truth
    {'Intercept': 0.5, 'x1': 0.3, 'x2': 0.2}
    """

    coefficients: tuple[float, ...] = (0.5, 0.3, 0.2)
    theta: float = np.inf
    family: str = "poisson"

    x1_sd = 1

    @property
    def kind(self) -> str:
        return self.family

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.validate_choice("family", self.family, ("poisson", "negative_binomial"))
        if self.theta != np.inf and checks.validate_number("theta", self.theta) <= 0:
            raise InputError(f"theta must be positive, got {self.theta!r}.")

    def draw(self, rng: np.random.Generator) -> Regression:
        x = self.sample_predictors(rng)
        mean = np.exp(x @ np.array(self.coefficients))
        if self.theta != np.inf:
            mean = rng.gamma(self.theta, mean / self.theta)
        return Regression(x, rng.poisson(mean).astype(float), tuple(self.truth), self.kind)
