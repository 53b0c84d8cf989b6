"""The outcomes that an exact study enumerates, and their probabilities in each cell."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.methods.base import BuiltIn
from bothways.methods.evaluate import estimate_method_cost
from bothways.methods.function_method import FunctionMethod
from bothways.scenarios.discrete import DiscreteScenario

type Methods = Sequence[BuiltIn | FunctionMethod]

TAIL_PROBABILITY = 1e-16  # the probability truncated from each tail
MAX_CELL_OUTCOMES = 5_000_000
MAX_OUTCOMES = 30_000_000  # distinct outcomes × methods
MAX_WEIGHTS = 10**10  # outcomes × cells × methods
MAX_SECONDS = 900  # estimated from the methods' costs
_FUNCTION_METHOD_COST = 30
_WEIGHT_COST = 0.03  # microseconds to summarize one method's result for one outcome of one cell


class NotEnumerableError(InputError):
    """A study that can only be simulated."""


@dataclass(frozen=True)
class Support:
    """The outcomes of the cells that share their sizes and their `variant`.

    Cells of one variant have the same kind of data and pass the same arguments to user methods.
    `parameters`, `low` and `high` have the shape (cells, margins). The outcomes are the possible
    elements of the Cartesian product of `axes`, and start at `offset` in the variant's results.
    """

    scenario: DiscreteScenario
    variant: int
    cells: Array
    parameters: Array
    low: Array
    high: Array
    offset: int = 0

    @cached_property
    def _ranges(self) -> list[list[range]]:
        return [_merge_ranges(*limits) for limits in zip(self.low.T, self.high.T)]

    @cached_property
    def axes(self) -> list[Array]:
        return [np.concatenate([np.arange(r.start, r.stop) for r in axis]) for axis in self._ranges]

    def bound_size(self, margin_count: int | None = None) -> int:
        """Return an upper bound on the distinct values of the first `margin_count` counts."""
        lengths = [sum(map(len, axis)) for axis in self._ranges[:margin_count]]
        if (total := self.scenario.max_total) is None:
            return math.prod(lengths)
        return min(math.prod(lengths), math.comb(total + len(lengths), len(lengths)))

    @cached_property
    def _possible_positions(self) -> Array:
        """The flat positions in the Cartesian product whose counts are within `max_total`."""
        assert self.scenario.max_total is not None
        remainder = self.scenario.max_total - self.axes[-1]
        return np.flatnonzero(np.less_equal.outer(reduce(np.add.outer, self.axes[:-1]), remainder))

    def build_counts(self, index: Array | None = None) -> Array:
        """Return the (outcomes, margins) counts of all outcomes, or of those at `index`."""
        positions = None if index is None else index - self.offset
        if self.scenario.max_total is not None:
            positions = self._possible_positions[slice(None) if positions is None else positions]
        if positions is None:
            return np.stack(np.meshgrid(*self.axes, indexing="ij"), -1).reshape(-1, len(self.axes))
        indices = np.unravel_index(positions, [len(axis) for axis in self.axes])
        return np.column_stack([axis[i] for axis, i in zip(self.axes, indices)])

    def split_tiles(self, max_weights: int) -> Iterator[slice]:
        """Yield slices of cells whose windows overlap, each within `max_weights` if possible."""
        lows, highs, start = self.low.tolist(), self.high.tolist(), 0
        low, high = lows[0], highs[0]
        for i in range(1, len(lows)):
            overlaps = all(a <= d and c <= b for a, b, c, d in zip(low, high, lows[i], highs[i]))
            low, high = list(map(min, low, lows[i])), list(map(max, high, highs[i]))
            if (
                not overlaps
                or (i + 1 - start) * math.prod(b - a + 1 for a, b in zip(low, high)) > max_weights
            ):
                yield slice(start, i)
                start, low, high = i, lows[i], highs[i]
        yield slice(start, len(lows))

    def compute_weights(self, tile: slice) -> tuple[Array, Array]:
        """Return the outcome indices for `tile`, and their probabilities (cells, outcomes)."""
        low, high = self.low[tile].min(axis=0), self.high[tile].max(axis=0)
        positions = np.zeros(1, np.intp)
        for axis, first, last in zip(self.axes, low, high):
            axis_index = np.arange(last - first + 1) + np.searchsorted(axis, first)
            positions = (positions[:, None] * len(axis) + axis_index).ravel()
        with np.errstate(all="ignore"):
            weights = self.scenario.compute_probabilities(self.parameters[tile], low, high)
        if self.scenario.max_total is None:
            return positions + self.offset, weights
        is_kept = (weights > TAIL_PROBABILITY / len(positions)).any(axis=0)
        index = np.searchsorted(self._possible_positions, positions[is_kept])
        return index + self.offset, weights[:, is_kept]


def _merge_ranges(low: Array, high: Array) -> list[range]:
    """Return the union of the closed intervals [low, high] as sorted ranges."""
    order = np.argsort(low)
    low, high = low[order], np.maximum.accumulate(high[order])
    starts = np.flatnonzero(np.append(True, low[1:] > high[:-1]))
    return [range(a, b + 1) for a, b in zip(low[starts], high[np.append(starts[1:], len(low)) - 1])]


def estimate_outcome_cost(methods: Methods, kind: str, enumerated_count: float = 1) -> float:
    """Return the approximate microseconds that all `methods` take for one outcome."""
    return sum(
        _FUNCTION_METHOD_COST
        if isinstance(method, FunctionMethod)
        else estimate_method_cost(method, kind, enumerated_count)
        for method in methods
    )


def reads_nuisance_counts(method: BuiltIn | FunctionMethod) -> bool:
    return isinstance(method, FunctionMethod) or method.reads_nuisance_counts


def estimate_seconds(methods: Methods, supports: Sequence[Support]) -> float:
    """Return the approximate time to evaluate `methods` on `supports` and to summarize them."""
    microseconds = 0.0
    for support in supports:
        scenario, weight_count = support.scenario, _count_cell_outcomes(support).sum()
        for method in methods:
            margin_count = (
                None if reads_nuisance_counts(method) else scenario.sufficient_margin_count
            )
            size = support.bound_size(margin_count)
            microseconds += size * (0.5 + estimate_outcome_cost([method], scenario.kind, size))
            microseconds += weight_count * _WEIGHT_COST
    return microseconds / 1e6


def _count_cell_outcomes(support: Support) -> Array:
    return np.asarray((support.high - support.low + 1.0).prod(axis=1))


def _build_size_error(reason: str) -> NotEnumerableError:
    return NotEnumerableError(
        f"the exact enumeration is too large: {reason}. Use simulation instead, with run(reps) or "
        "--reps, or a smaller grid."
    )


def build_supports(
    methods: Methods, scenarios: Sequence[DiscreteScenario], variants: Sequence[int]
) -> list[Support]:
    """Group the cells by support. Raise NotEnumerableError before any large allocation."""
    needs_all = any(map(reads_nuisance_counts, methods))
    margin_count = None if needs_all else scenarios[0].sufficient_margin_count
    margins = np.array([scenario.margins[:margin_count] for scenario in scenarios], float)
    sizes, parameters = margins[..., 0], margins[..., 1]
    window = scenarios[0].compute_window(sizes, parameters, TAIL_PROBABILITY)
    low, high = (limit.astype(np.int64) for limit in window)
    cell_sizes = (high - low + 1.0).prod(axis=1)
    if cell_sizes.max() > MAX_CELL_OUTCOMES:
        raise _build_size_error(
            f"one cell has {cell_sizes.max():,.0f} outcomes, and the limit is {MAX_CELL_OUTCOMES:,}"
        )
    cells_by_size = defaultdict(list)
    for i in np.lexsort(parameters.T[::-1]):
        cells_by_size[variants[i], *sizes[i]].append(i)
    supports = [
        Support(scenarios[i[0]], variants[i[0]], np.array(i), parameters[i], low[i], high[i])
        for i in cells_by_size.values()
    ]
    outcome_count = sum(support.bound_size() for support in supports)
    if (
        outcome_count * len(methods) > MAX_OUTCOMES
        or cell_sizes.sum() * len(methods) > MAX_WEIGHTS
        or estimate_seconds(methods, supports) > MAX_SECONDS
    ):
        raise _build_size_error(f"{outcome_count:,} outcomes for each method")
    return supports
