"""A statistic, defined by an expression or by a user's function, and the models of statistics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from bothways.core.data import Array
from bothways.models.base import Estimand, Model

# By name: the number of arguments that are columns, and the name of a further, constant argument.
AGGREGATE_SIGNATURES = {
    **dict.fromkeys(["mean", "sum", "sd", "var", "median"], (1, None)),
    "quantile": (1, "q"),
    "trimmed_mean": (1, "fraction"),
    **dict.fromkeys(["cor", "spearman"], (2, None)),
}
MOMENT_AGGREGATES = frozenset({"mean", "sum", "sd", "var", "cor"})
_BOUNDS = {"sd": (0.0, inf), "var": (0.0, inf), "cor": (-1.0, 1.0), "spearman": (-1.0, 1.0)}

_BOOTSTRAPS = ("expanded", "pairs", "pairs_bca", "bayes_bootstrap")
_MEAN_PRIOR = "flat on each group's mean and log SD"
STATISTIC_MODELS = {
    kind: Model(kind, subject, Estimand(), methods, prior, "the sample statistic")
    for kind, subject, methods, prior in (
        ("mean", "a mean", ("bootstrap_t", "t", *_BOOTSTRAPS, "bayes"), _MEAN_PRIOR),
        ("correlation", "a correlation", ("bootstrap_t", *_BOOTSTRAPS, "bayes"), "uniform on ρ"),
        ("smooth", "a smooth function of means", ("bootstrap_t", *_BOOTSTRAPS), "flat"),
        ("quantile", "one quantile", ("order_statistics", *_BOOTSTRAPS), "flat"),
        ("statistic", "any other statistic", _BOOTSTRAPS, "flat"),
    )
}
STATISTIC_KINDS = tuple(STATISTIC_MODELS)
SMOOTH_KINDS = ("mean", "correlation", "smooth")
_KIND_BY_AGGREGATE = {"mean": "mean", "cor": "correlation", "quantile": "quantile"}


@dataclass(frozen=True)
class Aggregate:
    """One call in a statistic. `columns` index its arguments; a median is the quantile at 0.5."""

    name: str
    columns: tuple[int, ...]
    parameter: float = 0.0


@dataclass(frozen=True)
class ExpressionStatistic:
    """Arithmetic on `aggregates` of the columns that `arguments` name.

    `arithmetic` maps the aggregates' values to the statistic, and is None for a single aggregate.
    Each of `denominators` is such a function too, or the index of an aggregate.
    """

    text: str
    arguments: tuple[str, ...]
    aggregates: tuple[Aggregate, ...]
    arithmetic: Callable[[Sequence[Array]], Array] | None = None
    is_differentiable: bool = True
    denominators: tuple[Callable[[Sequence[Array]], Array] | int, ...] = ()

    @property
    def single_aggregate_name(self) -> str:
        """The name of the aggregate that is the whole statistic, or else ""."""
        return self.aggregates[0].name if self.arithmetic is None else ""

    @property
    def kind(self) -> str:
        has_only_moments = all(each.name in MOMENT_AGGREGATES for each in self.aggregates)
        default = "smooth" if has_only_moments and self.is_differentiable else "statistic"
        return _KIND_BY_AGGREGATE.get(self.single_aggregate_name, default)

    @property
    def bounds(self) -> tuple[float, float]:
        return _BOUNDS.get(self.single_aggregate_name, (-inf, inf))

    @property
    def quantile_levels(self) -> list[float]:
        return [each.parameter for each in self.aggregates if each.name == "quantile"]

    def list_signed_denominators(self, has_negatives: Array) -> list[ExpressionStatistic]:
        """Return the denominators that can change sign, given a mask of negative `arguments`."""
        statistics = []
        for denominator in self.denominators:
            if not isinstance(denominator, int):
                statistics.append(replace(self, arithmetic=denominator, denominators=()))
                continue
            aggregate = self.aggregates[denominator]
            statistic = ExpressionStatistic(self.text, self.arguments, (aggregate,))
            if statistic.bounds[0] == -1 or (
                statistic.bounds[0] < 0 and has_negatives[aggregate.columns]
            ):
                statistics.append(statistic)
        return statistics

    def combine_aggregates(self, values: Sequence[Array]) -> Array:
        return values[0] if self.arithmetic is None else self.arithmetic(values)


@dataclass(frozen=True)
class FunctionStatistic:
    """A user's function of the rows. `weights_parameter` is its keyword, or 1 for a position.

    In `relabeled_column`, each resampled copy of a cluster gets an identifier of its own.
    """

    text: str
    function: Callable[..., Any]
    weights_parameter: str | int | None = None
    relabeled_column: Any = None

    kind = "statistic"
    bounds = (-inf, inf)
    single_aggregate_name = ""
    quantile_levels = ()

    def call_function(self, rows: Any, weights: Array) -> Any:
        if isinstance(self.weights_parameter, str):
            return self.function(rows, **{self.weights_parameter: weights})
        return self.function(rows, weights) if self.weights_parameter else self.function(rows)


type Statistic = ExpressionStatistic | FunctionStatistic
