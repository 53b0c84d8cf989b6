"""The base class of methods that take batches, and the t interval."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

import numpy as np
from scipy import special

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.models.batches import Feature


class BuiltIn:
    """A method: a frozen dataclass of settings that maps a batch of data sets to `Estimates`.

    A failure is a status in the result, never an exception.

    Attributes
    ----------
    name : str
        The default label.
    kinds : tuple of str
        The models that it supports: the keys of `models.registry.MODELS`, such as "p".
    school : {"frequentist", "bayesian"}
    handles_clusters : bool
        If false, its results for clustered data get a caution.
    features : frozenset of Feature
        The optional parts of a regression that it supports. Data with any other are refused.
    required_features : frozenset of Feature
        Those without which it has no meaning.
    has_vote : bool
        False if it can estimate another quantity than the model's.
    assumption : str
        The heading of its rows in the output, if it neither handles clusters nor assumes the model.
    plain_name : str
        For a model's classical method, its name in the verdict.
    is_percentile : bool
        Whether its interval is the equal-tailed one of its draws, if it has any.
    averaging : {"fit", "delta", "draws"}, optional
        How it estimates an average effect that is no linear contrast: from a fit that includes the
        average, by the delta method on its t interval, or from its draws. None refuses them.
    cost : float
        The approximate microseconds for each outcome of an exact study.
    reads_nuisance_counts : bool
        If false, paired tables that differ only in their concordant cells are one outcome.
    """

    name: ClassVar[str]
    kinds: ClassVar[tuple[str, ...]]
    school: ClassVar[str] = "frequentist"
    handles_clusters: ClassVar[bool] = False
    features: ClassVar[frozenset[Feature]] = frozenset()
    required_features: ClassVar[frozenset[Feature]] = frozenset()
    has_vote: ClassVar[bool] = True
    assumption: ClassVar[str] = ""
    plain_name: ClassVar[str] = ""
    is_percentile: ClassVar[bool] = False
    averaging: ClassVar[Literal["fit", "delta", "draws"] | None] = None
    cost: ClassVar[float] = 0.2
    reads_nuisance_counts: ClassVar[bool] = True

    def __call__(self, data: Any, context: Context) -> Estimates:
        raise NotImplementedError


@dataclass(frozen=True)
class Sampled(BuiltIn):
    """A Monte Carlo method. `draws` overrides the number that the analysis or study sets."""

    draws: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.draws is not None:
            object.__setattr__(self, "draws", checks.validate_draw_count(self.draws))


def t_interval(estimate: Array, se: Array, df: Any, context: Context) -> Estimates:
    """Return the interval estimate ± t·se and its test.

    Parameters
    ----------
    estimate, se : ndarray
        The estimates and standard errors, (data sets, contrasts).
    df : float or ndarray
        The degrees of freedom; infinity gives the normal distribution.
    context : Context
        It gives the level, the alternative and the null values.

    Returns
    -------
    Estimates
    """
    half_width = -special.stdtrit(df, context.tail) * se
    tails = compute_t_tails((estimate - context.null) / se, df) if context.has_tests else ()
    result = Estimates(estimate, se, estimate - half_width, estimate + half_width, *tails)
    return replace(result, df=np.asarray(df, float))


def compute_t_tails(statistic: Array, df: Any = np.inf) -> tuple[Array, Array]:
    """Return `Estimates.below` and `above` for a t statistic that increases with the estimate."""
    tail = special.stdtr(df, -np.abs(statistic))
    return np.where(statistic > 0, tail, 1 - tail), np.where(statistic > 0, 1 - tail, tail)
