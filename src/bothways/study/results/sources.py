"""The `ResultSource` that `Results` reads, and its implementation for simulated replicates."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Protocol

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import mask_numbers
from bothways.core.threads import split_into_tiles
from bothways.study.results.measures import ResultBlock
from bothways.study.storage.chunks import (
    NOT_RUN_CODE,
    VALUE_COLUMNS,
    ChunkSpan,
    ResultChunk,
    collect_terms,
    join_chunks,
)

_BLOCK_REPS = 2**13  # fixed, so that a summary's rounding error does not depend on task sizes
_MAX_SHARED_BLOCK_ESTIMATES = 2**15  # small cells share a block, up to this size

type Series = Sequence[tuple[str, str]]  # (method label, term) pairs
# A cell index, a label, a status, its replicate count or probability, and a traceback or "".
type Failure = tuple[int, str, str, float, str]


@dataclass(frozen=True)
class CellGroup:
    """Cells that have the same `series`, and a generator of their result blocks."""

    cell_indices: Sequence[int]
    series: Series
    generate_blocks: Callable[[], Iterable[ResultBlock]]


class ResultSource(Protocol):
    """The estimates of the methods `labels`, from simulation or from exact enumeration."""

    @property
    def is_exact(self) -> bool: ...

    @property
    def labels(self) -> Sequence[str]: ...

    def build_groups(self, reference: str, complete: bool) -> list[CellGroup]:
        """Return the groups to summarize. The parameters are those of `Results.summary`."""

    def read_chunks(
        self, cell_index: int, label: str, needs_p_values: bool = False
    ) -> Iterator[tuple[ResultChunk, Mapping[str, Array]]]:
        """Yield a method's estimates in one cell, in parts, with the data sets' columns."""

    def iterate_chunks(self) -> Iterator[tuple[int, str, ResultChunk, Mapping[str, Array]]]:
        """Yield a cell index, a label, its estimates, and columns that identify the data sets."""

    def count_failures(self) -> Iterator[Failure]:
        """Yield each status of a method in a cell, possibly several times with partial counts."""


def build_block(
    series: Series, chunks_by_cell: Sequence[Sequence[ResultChunk]], reference: str, complete: bool
) -> ResultBlock:
    """Stack each cell's chunks, one per method for the same data sets, with NaN for failures."""
    shape = (len(series), len(chunks_by_cell), chunks_by_cell[0][0].status_codes.shape[1])
    values, (failed, present) = np.empty((len(VALUE_COLUMNS), *shape)), np.empty((2, *shape), bool)
    for index, chunks in enumerate(chunks_by_cell):
        np.concatenate([chunk.values for chunk in chunks], axis=1, out=values[:, :, index])
        np.concatenate([chunk.failed for chunk in chunks], out=failed[:, index])
        np.concatenate(
            [chunk.status_codes != NOT_RUN_CODE for chunk in chunks], out=present[:, index]
        )
    is_excluded = failed
    if complete:
        terms, is_incomplete = np.array([term for _, term in series]), failed | ~present
        is_excluded = np.stack([is_incomplete[np.isin(terms, (t, ""))].any(axis=0) for t in terms])
    if is_excluded.any():
        values[:, is_excluded] = np.nan
    series_indices = {pair: index for index, pair in enumerate(series)}
    references = np.array([series_indices.get((reference, term), -1) for _, term in series])
    estimate, se, low, high, _, truth, rejected = values
    return ResultBlock(
        estimate, se, low, high, rejected, truth, (failed, present), references, complete
    )


def count_statuses(chunk: ResultChunk, weights: Array | None = None) -> dict[str, float]:
    """Count the data sets, or sum their `weights`, by each status other than "ok" of any term.

    Of the statuses in one data set that differ only in numbers, the first term's is counted.
    """
    is_reported = np.array([*(status != "ok" for status in chunk.statuses), False])
    terms, replicates = np.nonzero(is_reported[chunk.status_codes])
    counts: dict[str, float] = {}
    if len(codes := chunk.status_codes[terms, replicates]):
        patterns = np.unique(list(map(mask_numbers, chunk.statuses)), return_inverse=True)[1]
        first = np.unique(replicates * len(patterns) + patterns[codes], return_index=True)[1]
        totals = np.bincount(codes[first], None if weights is None else weights[replicates[first]])
        for status, total in zip(chunk.statuses, totals.tolist()):
            counts[status] = counts.get(status, 0) + total
    return {status: count for status, count in counts.items() if count > 0}


def list_failures(
    cell_index: int, label: str, chunk: ResultChunk, weights: Array | None = None
) -> Iterator[Failure]:
    for status, count in count_statuses(chunk, weights).items():
        yield cell_index, label, status, count, chunk.tracebacks.get(mask_numbers(status), "")


class ReplicateSource:
    """A `ResultSource` of the first `reps[i]` replicates of cell i, as far as `spans` holds them.

    If `paired` is false, the methods' replicates are not known to be the same data sets.
    """

    is_exact = False

    def __init__(
        self,
        cell_keys: Sequence[str],
        labels: Sequence[str],
        reps: Sequence[int],
        spans: Mapping[tuple[str, str], list[ChunkSpan]],
        paired: bool = True,
    ) -> None:
        self.labels, self._reps, self._is_paired = labels, reps, paired
        self._exclusions: tuple[Mapping[tuple[int, str, str], Array], ...] = ()
        self._spans_by_cell = [
            {
                label: sorted(included, key=lambda span: span.start)
                for label in labels
                if (included := [s for s in spans.get((key, label), ()) if s.start < stop])
            }
            for key, stop in zip(cell_keys, reps)
        ]
        # A method that failed throughout one cell takes its terms from the other cells.
        self._terms_by_label = {
            label: collect_terms(
                [span for cell in self._spans_by_cell for span in cell.get(label, ())]
            )
            for label in labels
        }

    def _get_terms(self, cell_index: int, label: str) -> tuple[str, ...]:
        terms = collect_terms(self._spans_by_cell[cell_index][label])
        return self._terms_by_label[label] if terms == ("",) else terms

    def _read_chunks(self, cell_index: int, label: str, chunk_size: int) -> Iterator[ResultChunk]:
        """Yield a method's results in a cell, in chunks of `chunk_size` replicates."""
        spans, terms = self._spans_by_cell[cell_index][label], self._get_terms(cell_index, label)
        load_span = lru_cache(maxsize=1)(lambda index: spans[index].load_chunk())
        starts, stops = np.array([(span.start, span.stop) for span in spans]).T
        for start in range(0, self._reps[cell_index], chunk_size):
            replicates = range(start, min(start + chunk_size, self._reps[cell_index]))
            overlapping = np.flatnonzero((starts < replicates.stop) & (stops > start))
            chunk = join_chunks([load_span(index) for index in overlapping], terms, replicates)
            for masks in self._exclusions:
                rows = [masks[cell_index, label, term][start : replicates.stop] for term in terms]
                chunk = replace(
                    chunk,
                    values=np.where(rows, np.nan, chunk.values),
                    status_codes=np.where(rows, NOT_RUN_CODE, chunk.status_codes),
                )
            yield chunk

    def read_chunks(
        self, cell_index: int, label: str, needs_p_values: bool = False
    ) -> Iterator[tuple[ResultChunk, Mapping[str, Array]]]:
        for chunk in self._read_chunks(cell_index, label, 2**16):
            yield chunk, {"rep": np.arange(chunk.start, chunk.stop)}

    def get_replicate_count(self, cell_index: int) -> int:
        return self._reps[cell_index]

    def exclude_replicates(self, masks: Mapping[tuple[int, str, str], Array]) -> ReplicateSource:
        """Return a copy without the replicates in `masks`, keyed by cell index, label and term."""
        source = copy(self)
        source._exclusions += (masks,)
        return source

    def build_groups(self, reference: str, complete: bool) -> list[CellGroup]:
        def generate_blocks(cell_indices: list[int], series: Series) -> Iterator[ResultBlock]:
            readers = [
                zip(*(self._read_chunks(i, label, _BLOCK_REPS) for label in self._spans_by_cell[i]))
                for i in cell_indices
            ]
            for chunks_by_cell in zip(*readers):
                block = build_block(series, chunks_by_cell, reference, complete)
                yield (
                    block if self._is_paired else replace(block, reference=np.full(len(series), -1))
                )

        cells_by_shape = defaultdict(list)
        for index, labels in enumerate(self._spans_by_cell):
            if series := tuple((k, term) for k in labels for term in self._get_terms(index, k)):
                cells_by_shape[series, self._reps[index]].append(index)
        return [
            CellGroup(indices[tile], series, partial(generate_blocks, indices[tile], series))
            for (series, reps), indices in cells_by_shape.items()
            for tile in split_into_tiles(
                len(indices), _MAX_SHARED_BLOCK_ESTIMATES // (len(series) * reps)
            )
        ]

    def iterate_chunks(self) -> Iterator[tuple[int, str, ResultChunk, Mapping[str, Array]]]:
        for index, (labels, reps) in enumerate(zip(self._spans_by_cell, self._reps)):
            for label in labels:
                chunk = next(self._read_chunks(index, label, reps))
                yield index, label, chunk, {"rep": np.arange(reps)}

    def count_failures(self) -> Iterator[Failure]:
        for index, labels in enumerate(self._spans_by_cell):
            for label in labels:
                for chunk in self._read_chunks(index, label, 2**16):
                    yield from list_failures(index, label, chunk)
