"""Multinomial bootstrap counts, several times faster than sampling every index.

Independent Poisson counts are multinomial given their sum. Poisson counts with an expected sum
slightly below the total are sampled four at a time from a lookup table, and only the deficit is
sampled index by index.
"""

import math
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from bothways.core.data import Array

_MAX_COUNT = 14  # a Poisson count of mean 1 or less exceeds this with probability 3e-13


class _PoissonTable(NamedTuple):
    """A lookup table for four Poisson counts, packed as the bytes of one uint32.

    Each entry of `packed_counts` fills floor(2¹⁶ × its probability) of the `slots`. Slots from
    `assigned_slot_count` on represent the remaining probability, sampled from `remainder_cdf`.
    """

    slots: Array
    assigned_slot_count: int
    packed_counts: Array
    remainder_cdf: Array


@cache
def _build_poisson_table(mean: float) -> _PoissonTable:
    counts = range(_MAX_COUNT + 1)
    pmf = np.array([math.exp(-mean) * mean**k / math.factorial(k) for k in counts])
    expected_slots = reduce(np.multiply.outer, [pmf] * 4).ravel() * 2**16
    packed_counts = (
        np.indices([len(pmf)] * 4, np.uint8).reshape(4, -1).T.copy().view(np.uint32)[:, 0]
    )
    slot_counts = expected_slots.astype(np.intp)
    order = np.argsort(expected_slots - slot_counts, kind="stable")  # for cache locality
    slots, remainder_cdf = (
        np.resize(packed_counts.repeat(slot_counts), 2**16),
        np.cumsum((expected_slots - slot_counts)[order]),
    )
    return _PoissonTable(
        slots, int(slot_counts.sum()), packed_counts[order], remainder_cdf / remainder_cdf[-1]
    )


def sample_random_bits(rng: np.random.Generator, count: int, dtype: Any) -> Array:
    """Return `count` uniformly random values of the unsigned integer `dtype`."""
    word_count = -(-count * np.dtype(dtype).itemsize // 8)
    return np.asarray(rng.bit_generator.random_raw(word_count).view(dtype)[:count])


def sample_uniform_indices(rng: np.random.Generator, count: int, unit_count: int) -> Array:
    """Return `count` uniform integers below `unit_count`, twice as fast as `rng.integers`."""
    dtype = np.uint16 if unit_count < 2**10 else np.uint32
    indices = sample_random_bits(rng, count, dtype)
    indices //= np.iinfo(dtype).max // unit_count
    rejected = np.flatnonzero(indices >= unit_count)
    indices[rejected] = rng.integers(0, unit_count, len(rejected))
    return indices


def sample_multinomial_counts(rng: np.random.Generator, totals: Array, unit_count: int) -> Array:
    """Return float32 counts, (draws, unit_count), of `totals[d]` uniform indices for draw d."""
    table = _build_poisson_table(round(32 * (1 - 0.85 * unit_count**-0.36)) / 32)
    size = len(totals) * unit_count
    slots = sample_random_bits(rng, -(-size // 4), np.uint16)
    packed_counts, unassigned = (
        table.slots.take(slots, mode="wrap"),
        np.flatnonzero(slots >= table.assigned_slot_count),
    )
    packed_counts[unassigned] = table.packed_counts[
        table.remainder_cdf.searchsorted(rng.random(len(unassigned)))
    ]
    counts = packed_counts.view(np.uint8)[:size].astype(np.float32).reshape(-1, unit_count)
    deficits = totals - counts.dot(np.ones(unit_count, np.float32)).astype(np.intp)
    excess_rows = np.flatnonzero(deficits < 0)  # sampled entirely by index
    counts[excess_rows], deficits[excess_rows] = 0, totals[excess_rows]
    add_uniform_indices(rng, counts, deficits)
    return counts


def add_uniform_indices(rng: np.random.Generator, counts: Array, totals: Array) -> None:
    """Add `totals[d]` uniform indices to row d of `counts`, which is contiguous in either order."""
    draw_stride, unit_stride = (stride // counts.itemsize for stride in counts.strides)
    indices = np.repeat(np.arange(len(counts)) * draw_stride, totals)
    units = sample_uniform_indices(rng, len(indices), counts.shape[1])
    indices += units if unit_stride == 1 else units * np.intp(unit_stride)
    np.add.at(counts.ravel("K"), indices, np.float32(1))
