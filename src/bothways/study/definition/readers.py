"""Readers, which convert the data sets of a user's scenario to batches for built-in methods."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from bothways.core.errors import InputError
from bothways.core.threads import split_into_tiles
from bothways.methods.base import BuiltIn
from bothways.models.batches import Batch, Regression
from bothways.models.count_batches import CountBatch
from bothways.models.observations import Observations
from bothways.models.registry import FAMILIES
from bothways.models.validation import validate_regression
from bothways.models.worlds import compute_block_size
from bothways.study.definition.factor_levels import FactorCoding
from bothways.study.definition.generated_data import parse_data
lazy from bothways.study.definition.formula_reader import FormulaReader
lazy from bothways.study.definition.statistic_reader import StatisticReader

_STACKABLE_FIELDS = {"x", "y", "terms", "cluster", "family"}
_SCALAR_TYPES = (int, float, str, np.number)


class DataReader(Protocol):
    """Reads data in two steps, so that the second can process many data sets at once.

    `codings` describes each data set of the last `parse_datasets`, or is empty without a formula.
    """

    notes: set[str]
    codings: list[FactorCoding]

    def copy_dataset(self, data: Any) -> Any:
        """Return a snapshot of what the model reads, since a scenario may reuse its arrays."""

    def count_values(self, snapshot: Any) -> int:
        """Return the size of `snapshot`, or 0 if its results never depend on its batch."""

    def parse_datasets(self, snapshots: Sequence[Any]) -> list[Batch | InputError]:
        """Return a batch of one, or an error, for each of `snapshots`."""


def create_reader(
    model_keywords: Mapping[str, Any], built_ins: list[BuiltIn], has_user_methods: bool
) -> DataReader:
    """Return the reader that `model_keywords` select. Raise InputError if they are invalid."""
    if "statistic" in model_keywords:
        return StatisticReader(**model_keywords)
    if "formula" in model_keywords:
        return FormulaReader(**model_keywords)
    for name, value in model_keywords.items():
        other = ', or statistic, as in "median(y)"' * (name in ("by", "contrast", "cluster"))
        raise InputError(
            f'{name}={value!r} needs formula, as in formula="y ~ x"{other}, and a scenario that '
            "returns a data frame or a dict of columns."
        )
    return ArrayReader(built_ins, has_user_methods)


@dataclass
class ArrayReader:
    """Reads `successes` and `trials`, or `x` and `y`."""

    built_ins: list[BuiltIn]
    has_user_methods: bool
    notes: set[str] = field(default_factory=set)
    codings: list[FactorCoding] = field(default_factory=list)
    _counts_by_items: dict[Hashable, Batch] = field(default_factory=dict)  # outcomes repeat

    def copy_dataset(self, data: Any) -> Batch | dict[str, Any]:
        is_plain = type(data) is dict and type(data.get("x")) is type(data.get("y")) is np.ndarray
        if is_plain and data.keys() <= _STACKABLE_FIELDS:
            return {k: v.copy() if type(v) is np.ndarray else copy(v) for k, v in data.items()}
        if type(data) is not dict or not all(isinstance(v, _SCALAR_TYPES) for v in data.values()):
            return self._parse_dataset(data)
        if (items := tuple(data.items())) not in self._counts_by_items:
            self._counts_by_items[items] = self._parse_dataset(data)
        return self._counts_by_items[items]

    def count_values(self, snapshot: Any) -> int:
        if isinstance(snapshot, dict):
            return max(int(snapshot["x"].size), 1)
        return snapshot.x.size if isinstance(snapshot, Regression) else 0

    def _parse_dataset(self, data: Any) -> Batch:
        batch, unread_fields = parse_data(data, self.built_ins)
        if unread_fields and not self.has_user_methods:
            raise InputError(f"the scenario {unread_fields}")
        if unread_fields:
            self.notes.add(f"The scenario {unread_fields}")
        return batch

    def parse_datasets(self, snapshots: Sequence[Any]) -> list[Batch | InputError]:
        with suppress(ValueError, TypeError):  # each data set then reports its own error
            if stacked := self._parse_stacked(snapshots):
                return stacked
        datasets: list[Batch | InputError] = []
        for snapshot in snapshots:
            try:
                datasets.append(
                    self._parse_dataset(snapshot) if type(snapshot) is dict else snapshot
                )
            except InputError as error:
                datasets.append(error)
        return datasets

    def _parse_stacked(self, snapshots: Sequence[Any]) -> list[Batch | InputError]:
        """Parse valid dicts that differ only in the values of x and y. Return [] for any others."""
        layouts = {
            type(snapshot) is dict
            and (*[_convert_to_key(v) if k not in "xy" else k for k, v in snapshot.items()],)
            for snapshot in snapshots
        }
        if len(layouts) != 1 or not layouts.pop():
            return []
        first = self._parse_dataset(snapshots[0])
        x, y = (np.array([snapshot[name] for snapshot in snapshots], float) for name in "xy")
        x = np.stack([np.ones_like(x), x], axis=-1) if x.ndim == 2 else x
        if (
            not (np.isfinite(x).all() and np.isfinite(y).all())
            or np.ptp((x[..., 0] == 1).all(axis=1).astype(int))  # it determines the default terms
            or FAMILIES[first.kind].find_invalid_response(y.ravel(), np.ones(y.size))
        ):
            return []
        other_fields = list(vars(first).values())[2:]
        return [Regression(*arrays, *other_fields) for arrays in zip(x[:, None], y[:, None])]


def _convert_to_key(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return (value.dtype, value.shape, value.tobytes())
    if isinstance(value, tuple | list):
        return tuple(map(_convert_to_key, value)) if value else ()
    return value if value is None or isinstance(value, str) else id(value)


def _has_shared_design(data: Regression) -> bool:
    """Return whether the fit of `data` is factored once for a batch, which must then share x."""
    return bool(data.absorbed) or data.groups is not None


def _get_stacking_key(data: Batch | InputError) -> Hashable:
    """Return a key that is equal for data sets that one batch can hold."""
    if isinstance(data, CountBatch):
        return data.kind
    if isinstance(data, InputError):
        return id(data)
    if isinstance(data, Observations):
        if not isinstance(data.values, np.ndarray):
            return id(data)
        return data.values.shape, data.levels, *map(_convert_to_key, (data.group, data.cluster))
    x, _, terms, kind, *other_fields = vars(data).values()
    keys = [v if v is None or type(v) is str else _convert_to_key(v) for v in other_fields]
    return x.tobytes() if _has_shared_design(data) else x.shape, terms, kind, *keys


def _stack_regressions(datasets: Sequence[Regression]) -> Regression:
    first, y = datasets[0], np.concatenate([data.y for data in datasets])
    if _has_shared_design(first):
        return replace(first, y=y)
    return replace(first, x=np.concatenate([data.x for data in datasets]), y=y)


def stack_datasets(datasets: Mapping[int, Any]) -> Iterator[tuple[list[int], Batch | InputError]]:
    """Yield replicates with their validated batch, or with their error.

    `datasets` holds batches of one, and errors, by replicate.
    """
    replicates_by_key = defaultdict(list)
    for replicate, data in datasets.items():
        replicates_by_key[_get_stacking_key(data)].append(replicate)
    for replicates in replicates_by_key.values():
        members = [datasets[replicate] for replicate in replicates]
        if isinstance(first := members[0], Regression):
            max_size = FAMILIES[first.kind].worlds_type.max_block_size
            for tile in split_into_tiles(len(members), compute_block_size(first.x.size, max_size)):
                yield from _validate_stack(replicates[tile], members[tile])
        elif isinstance(first, Observations) and len(members) > 1:
            for tile in split_into_tiles(len(members), compute_block_size(first.row_count, 32)):
                values = np.concatenate([data.values for data in members[tile]])
                yield replicates[tile], replace(first, values=values)
        else:
            yield (
                replicates,
                CountBatch.concatenate_batches(members) if isinstance(first, CountBatch) else first,
            )


def _validate_stack(
    replicates: list[int], members: list[Regression]
) -> Iterator[tuple[list[int], Batch | InputError]]:
    try:
        validate_regression(batch := _stack_regressions(members))
    except InputError as error:
        if len(members) == 1:
            yield replicates, error
        else:
            for replicate, member in zip(replicates, members):
                yield from _validate_stack([replicate], [member])
    else:
        yield replicates, batch
