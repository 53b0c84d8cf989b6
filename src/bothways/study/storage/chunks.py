"""Result chunks, each one method's estimates for consecutive replicates of one cell."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import ESTIMATE_COLUMNS, Estimates, is_failure, mask_numbers
from bothways.methods.function_method import MISSING_TERM_STATUS
from bothways.study.definition.specification import select_term_values

VALUE_COLUMNS = (*ESTIMATE_COLUMNS, "true_value", "rejected")
TRUE_VALUE_INDEX = VALUE_COLUMNS.index("true_value")
# These depend on the machine's state, not on the data, so a store does not keep them as results.
TRANSIENT_ERRORS = (MemoryError, OSError)
NOT_RUN_CODE = -1  # the status code of a replicate that was not run


@dataclass(frozen=True)
class ResultChunk:
    """Estimates of K `terms` for the R replicates from `start`.

    `values` is (VALUES, K, R), and `status_codes`, (K, R), index `statuses`. If a user's method
    returned nothing in any of the replicates, `terms` is ("",). `extras` holds its other outputs as
    (K, R) floats or objects, with NaN for missing values. `tracebacks` is keyed by the statuses of
    exceptions, after `mask_numbers`. `seconds` is the method's run time, or NaN if it is unknown.
    A chunk without terms keeps each replicate's truth in `truths`, for the terms of other chunks.
    """

    start: int
    terms: tuple[str, ...]
    values: Array
    status_codes: Array
    statuses: tuple[str, ...]
    extras: Mapping[str, Array] = frozendict()
    tracebacks: Mapping[str, str] = frozendict()
    seconds: float = np.nan
    truths: Array | None = None

    @classmethod
    def from_estimates(
        cls,
        estimates: Estimates,
        terms: Sequence[str],
        truth: Array,
        null: Array,
        replicates: range,
        seconds: float = np.nan,
    ) -> ResultChunk:
        """Build a chunk, whose `rejected` comes from the method's test or else its interval."""
        values = np.empty((len(VALUE_COLUMNS), len(terms), len(replicates)))
        columns = values.swapaxes(1, 2)
        for column, name in zip(columns, ESTIMATE_COLUMNS):
            column[:] = getattr(estimates, name)
        low, high = columns[2], columns[3]
        columns[TRUE_VALUE_INDEX], columns[-1] = truth, (low > null) | (high < null)
        if (has_no_interval := np.isnan(low)).any():
            columns[-1][has_no_interval] = np.nan
        if (has_test := ~np.isnan(estimates.rejected)).any():
            np.copyto(columns[-1], estimates.rejected, where=has_test)
        codes, statuses = estimates.encode_statuses((len(replicates), len(terms)))
        return cls(replicates.start, tuple(terms), values, codes.T, statuses, seconds=seconds)

    @classmethod
    def from_failure(cls, status: str, replicates: range) -> ResultChunk:
        """Build a chunk without terms, in which all `replicates` have the failure `status`."""
        values = np.full((len(VALUE_COLUMNS), 1, len(replicates)), np.nan)
        return cls(
            replicates.start,
            ("",),
            values,
            np.zeros(values.shape[1:], np.int32),
            (status,),
            seconds=0,
        )

    @property
    def stop(self) -> int:
        return int(self.start + self.status_codes.shape[1])

    @property
    def failed(self) -> Array:
        """A (K, R) mask of the failed estimates."""
        return np.array([*map(is_failure, self.statuses), False])[self.status_codes]

    def replace_truths(self, truths: Sequence[Any]) -> ResultChunk:
        """Set the true values from one truth, or one for each replicate: a number, dict or None.

        A term that a method omitted from its result has no true value in that replicate.
        """
        values, is_omitted = (
            self.values.copy(),
            np.array([s == MISSING_TERM_STATUS for s in (*self.statuses, "")]),
        )
        values[TRUE_VALUE_INDEX].T[:] = [select_term_values(truth, self.terms) for truth in truths]
        values[TRUE_VALUE_INDEX, is_omitted[self.status_codes]] = np.nan
        kept = (
            np.resize(np.array(truths, object), values.shape[-1]) if self.terms == ("",) else None
        )
        return replace(self, values=values, truths=kept)

    def describe_first_status(self) -> str:
        """Return the traceback of the first replicate, or its status if it raised no exception."""
        status: str = self.statuses[self.status_codes[0, 0]]
        return self.tracebacks.get(mask_numbers(status), status)

    def slice_replicates(self, start: int, stop: int) -> ResultChunk:
        """Return a view of the replicates in [start, stop)."""
        if start <= self.start and self.stop <= stop:
            return self
        offsets = slice(max(start - self.start, 0), stop - self.start)
        return self.take_replicates(offsets, self.start + offsets.start)

    def take_replicates(self, offsets: Array | slice, start: int) -> ResultChunk:
        """Return the replicates at `offsets`, renumbered from `start`."""
        values, codes = self.values[..., offsets], self.status_codes[:, offsets]
        extras = {name: array[:, offsets] for name, array in self.extras.items()}
        seconds = self.seconds * codes.size / max(self.status_codes.size, 1)
        truths = None if self.truths is None else self.truths[offsets]
        return ResultChunk(
            start,
            self.terms,
            values,
            codes,
            self.statuses,
            extras,
            self.tracebacks,
            seconds,
            truths,
        )

    def match_statuses(self, statuses: Collection[str]) -> Array:
        """Return an (R,) mask of the replicates in which any term has one of `statuses`."""
        is_listed = np.array([*(status in statuses for status in self.statuses), False])
        return np.asarray(is_listed[self.status_codes].any(axis=0))

    def split_by_status(self, statuses: Collection[str]) -> list[tuple[ResultChunk, bool]]:
        """Split into consecutive parts, each with whether its replicates match `statuses`."""
        if not statuses:
            return [(self, False)]
        matches = self.match_statuses(statuses)
        edges = [0, *(np.flatnonzero(np.diff(matches)) + 1).tolist(), len(matches)]
        return [
            (self.slice_replicates(self.start + a, self.start + b), matches[a])
            for a, b in pairwise(edges)
        ]

    def create_span(self) -> ChunkSpan:
        return ChunkSpan(self.start, self.stop, self.terms, lambda: self)


@dataclass(frozen=True)
class ChunkSpan:
    """A chunk's replicate range and terms, and a function that loads it from memory or a file."""

    start: int
    stop: int
    terms: tuple[str, ...]
    load_chunk: Callable[[], ResultChunk]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the chunk itself, so that the copy does not depend on a store's files."""
        return ResultChunk.create_span, (self.load_chunk(),)


def _load_slice(span: ChunkSpan, start: int, stop: int) -> ResultChunk:
    return span.load_chunk().slice_replicates(start, stop)


def select_spans(spans: Iterable[ChunkSpan], replicates: range) -> list[ChunkSpan]:
    """Return sorted spans within `replicates`, of which no two hold the same replicate."""
    selected, covered_stop = [], replicates.start
    for span in sorted(spans, key=lambda span: span.start):
        start, stop = max(span.start, covered_stop), min(span.stop, replicates.stop)
        if start < stop:
            is_whole, covered_stop = (start, stop) == (span.start, span.stop), stop
            load_slice = partial(_load_slice, span, start, stop)
            selected.append(span if is_whole else ChunkSpan(start, stop, span.terms, load_slice))
    return selected


def collect_value_types(array: Array) -> set[type]:
    """Return the types (float, bool or str) of the values of an extra output, other than NaN."""
    if array.dtype != object:
        return set() if np.isnan(array).all() else {float}
    return set(map(type, array[array == array]))


def collect_terms(chunks: Sequence[ResultChunk] | Sequence[ChunkSpan]) -> tuple[str, ...]:
    """Return the union of the terms of `chunks`, in order of first occurrence."""
    return tuple(dict.fromkeys(term for chunk in chunks for term in chunk.terms if term)) or ("",)


def join_chunks(
    chunks: Sequence[ResultChunk], terms: tuple[str, ...], replicates: range
) -> ResultChunk:
    """Align `chunks` on `terms` and `replicates`. Their boundaries do not affect the result."""
    if len(chunks) == 1 and chunks[0].terms == terms:
        aligned = chunks[0].slice_replicates(replicates.start, replicates.stop)
        if range(aligned.start, aligned.stop) == replicates:
            return aligned
    values = np.full((len(VALUE_COLUMNS), len(terms), len(replicates)), np.nan)
    codes = np.full(values.shape[1:], NOT_RUN_CODE, np.int32)
    status_codes = {"ok": 0, MISSING_TERM_STATUS: 1}
    extras, tracebacks, seconds = dict[str, Array](), dict[str, str](), 0.0
    truths = np.full(len(replicates), None) if terms == ("",) else None
    for chunk in (chunk.slice_replicates(replicates.start, replicates.stop) for chunk in chunks):
        columns = slice(chunk.start - replicates.start, chunk.stop - replicates.start)
        code_map = np.array(
            [*(status_codes.setdefault(s, len(status_codes)) for s in chunk.statuses), NOT_RUN_CODE]
        )
        tracebacks = {**chunk.tracebacks, **tracebacks}
        seconds += chunk.seconds
        if chunk.truths is not None:
            true_values = [select_term_values(truth, terms) for truth in chunk.truths]
            values[TRUE_VALUE_INDEX, :, columns] = np.reshape(true_values, (-1, len(terms))).T
            if truths is not None:
                truths[columns] = chunk.truths
        for name, array in chunk.extras.items():
            joined = extras[name] if name in extras else np.full(codes.shape, np.nan)
            extras[name] = joined.astype(np.result_type(joined, array), copy=False)
        for row, term in enumerate(terms):
            if term in chunk.terms:
                source_row = chunk.terms.index(term)
                values[:, row, columns] = chunk.values[:, source_row]
                codes[row, columns] = code_map[chunk.status_codes[source_row]]
                for name, array in chunk.extras.items():
                    extras[name][row, columns] = array[source_row]
            else:
                codes[row, columns] = _compute_missing_term_codes(
                    chunk, code_map, status_codes[MISSING_TERM_STATUS]
                )
    return ResultChunk(
        replicates.start,
        terms,
        values,
        codes,
        tuple(status_codes),
        extras,
        tracebacks,
        seconds,
        truths,
    )


def merge_chunks(chunks: Sequence[ResultChunk], max_estimates: int) -> Iterator[ResultChunk]:
    """Join adjacent chunks, and split those that have more than `max_estimates`."""
    groups: list[list[ResultChunk]] = []
    for chunk in sorted(chunks, key=lambda chunk: chunk.start):
        if groups and groups[-1][-1].stop == chunk.start:
            groups[-1].append(chunk)
        else:
            groups.append([chunk])
    for group in groups:
        merged = join_chunks(group, collect_terms(group), range(group[0].start, group[-1].stop))
        step = max(1, max_estimates // len(merged.terms))
        for start in range(merged.start, merged.stop, step):
            yield merged.slice_replicates(start, start + step)


class MemoryStore:
    """Completed chunks in memory. `spans` is indexed by cell key and method label."""

    records_digests = False

    def __init__(self) -> None:
        self.spans: defaultdict[tuple[str, str], list[ChunkSpan]] = defaultdict(list)

    def add_chunk(
        self,
        cell_key: str,
        label: str,
        chunk: ResultChunk,
        transient_statuses: Collection[str] = (),
    ) -> None:
        """Add `chunk`. A persistent store does not write replicates with `transient_statuses`."""
        self.spans[cell_key, label].append(chunk.create_span())

    def add_digests(self, cell_key: str, indices: Array, digests: Array) -> None:
        """Record digests of a cell's data, if the store is persistent."""

    def write_checkpoint(self, force: bool = False) -> None:
        """Write the pending chunks, if the store is persistent."""

    def find_gaps(self, cell_key: str, label: str, reps: int, start: int = 0) -> list[range]:
        """Return the missing replicates in [`start`, `reps`)."""
        gaps, covered_stop = [], start
        for span in sorted(self.spans[cell_key, label], key=lambda span: span.start):
            gaps.append(range(covered_stop, min(span.start, reps)))
            covered_stop = max(covered_stop, span.stop)
        return [gap for gap in (*gaps, range(covered_stop, reps)) if gap]

    def find_replicate(
        self, cell_key: str, label: str, failed: bool, first: bool = False
    ) -> int | None:
        """Return the last (or `first`) replicate that `failed` for every term, or that did not."""
        for span in sorted(self.spans[cell_key, label], key=lambda s: s.start, reverse=not first):
            if len(offsets := np.flatnonzero(span.load_chunk().failed.all(axis=0) == failed)):
                return span.start + int(offsets[0 if first else -1])
        return None

    def discard_method(self, label: str) -> None:
        for key in [key for key in self.spans if key[1] == label]:
            del self.spans[key]


def _compute_missing_term_codes(chunk: ResultChunk, code_map: Array, missing_code: int) -> Array:
    """A call that failed with one status for all terms also failed for a term that is missing."""
    first_codes = chunk.status_codes[0]
    has_one_status = (chunk.status_codes == first_codes).all(axis=0)
    call_failed = chunk.failed.all(axis=0) & has_one_status
    mapped_codes = code_map[first_codes]
    return np.asarray(np.where(call_failed, mapped_codes, missing_code))
