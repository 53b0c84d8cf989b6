"""Divide a study's replicates among shards, which run independently of each other."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from bothways.core import checks
from bothways.core.errors import InputError, format_list
from bothways.study.storage.chunks import MemoryStore

_MAX_SHARDS = 100_000


def parse_shard(shard: Any) -> tuple[int, int]:
    """Validate `shard`, and return its index and the number of shards."""
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise InputError(f"shard must be (index, count), such as (0, 100), not {shard!r}.")
    count = checks.validate_integer("the count of shard", shard[1], 1, _MAX_SHARDS)
    if shard[0] == count:
        raise InputError(
            f"the index of shard counts from 0, so the last of {count} is {count - 1}."
        )
    return checks.validate_integer("the index of shard", shard[0], 0, count - 1), count


def _format_index_ranges(indices: Sequence[int]) -> str:
    """List the sorted `indices`, with three or more consecutive ones as "4-9", as SLURM does."""
    items: list[str] = []
    for _, pairs in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        run = [str(index) for _, index in pairs]
        items += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return format_list(items, 50)


@dataclass(frozen=True)
class ShardPlan:
    """A division of `reps` replicates a cell among `count` shards, for the methods `labels`.

    Replicates are assigned in units, whose sizes `unit_sizes` holds by cell key. Each shard gets
    consecutive units of each cell, and the remainders rotate over the shards.
    """

    count: int
    reps: int
    unit_sizes: Mapping[str, int]
    labels: Sequence[str]

    @classmethod
    def from_block_sizes(
        cls, count: int, reps: int, block_sizes: Mapping[str, int], labels: Sequence[str]
    ) -> ShardPlan:
        """Use whole blocks as units, since each is computed whole, unless they are too few."""
        if count > reps * len(block_sizes):
            raise InputError(
                f"the count of shard is {count:,}, but the study has only "
                f"{reps * len(block_sizes):,} replicates in all. Use fewer shards."
            )
        sizes = dict(sorted(block_sizes.items()))
        while max(sizes.values()) > 1 and sum(-(-reps // n) for n in sizes.values()) < 2 * count:
            sizes = {key: max(size // 2, 1) for key, size in sizes.items()}
        return cls(count, reps, sizes, labels)

    def select_replicates(self, index: int) -> dict[str, range]:
        """Return the replicates of the shard `index` by cell key, for the cells that have any."""
        ranges, assigned_count = {}, 0
        for key, size in self.unit_sizes.items():
            unit_count, position = -(-self.reps // size), (index - assigned_count) % self.count
            quotient, remainder = divmod(unit_count, self.count)
            start, stop = (
                size * (i * quotient + min(i, remainder)) for i in (position, position + 1)
            )
            if start < stop:
                ranges[key] = range(start, min(stop, self.reps))
            assigned_count += unit_count
        return ranges

    def _find_missing_shards(self, store: MemoryStore) -> Iterator[int]:
        gaps = {
            key: {gap for label in self.labels for gap in store.find_gaps(key, label, self.reps)}
            for key in self.unit_sizes
        }
        for index in range(self.count) if any(gaps.values()) else ():
            ranges = self.select_replicates(index).items()
            if any(gap.start < r.stop and r.start < gap.stop for k, r in ranges for gap in gaps[k]):
                yield index

    def describe_missing_shards(self, store: MemoryStore) -> str:
        """Return a note that lists the shards whose results `store` lacks, or ""."""
        if not (indices := list(self._find_missing_shards(store))):
            return ""
        subject = f"Shard{'s' * bool(indices[1:])} {_format_index_ranges(indices)}"
        return (
            f"{subject} of {self.count:,} {'are' if indices[1:] else 'is'} missing or unfinished, "
            f"so some cells have fewer than {self.reps:,} replicates. Run shard=({indices[0]}, "
            f"{self.count}){' and the others' * bool(indices[1:])}, or run the study without shard."
        )
