"""Digests of generated data, which detect a changed data set and tolerate rounding error.

A digest is one row of DIGEST_FIELDS. It describes a replicate of a user's scenario, or a block of a
built-in one. `checksum` covers whatever must match exactly: shapes, names, text, integers and the
positions of non-finite values. Floats are reduced to `projection` and `log_scale`, which may differ
by `tolerance`. Each column is normalized first, so that a large column does not mask a small one.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from types import SimpleNamespace
from typing import Any
from zlib import crc32

import numpy as np

from bothways.core.data import Array
from bothways.study.definition.fingerprint import compute_fingerprint
from bothways.study.definition.user_code import is_user_module

DIGEST_FIELDS = ("checksum", "projection", "log_scale", "tolerance", "has_sample_truth")
_TOLERANCE_BY_ITEMSIZE = {2: 1e-2, 4: 1e-5}
_DEFAULT_TOLERANCE = 1e-10
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2

type Digest = tuple[float, ...]


@lru_cache(maxsize=32)
def _get_weights(count: int) -> Array:
    """Return distinct weights in [1, 2), which depend on no random number generator."""
    return np.asarray(1 + np.arange(count) * _GOLDEN_RATIO % 1)


class _DigestBuilder:
    def __init__(self) -> None:
        self.checksum, self.projection, self.log_scale, self.tolerance = 0, 0.0, 0.0, 0.0
        self._column_count = 0
        self._ancestor_ids: set[int] = set()

    def add_value(self, value: Any) -> None:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            self._add_array(value)
        elif isinstance(value, float | complex | np.inexact):
            self._add_array(np.array([value]))
        elif value is None or isinstance(value, str | bytes | int | np.generic):
            self._add_text(str(value))
        elif id(value) not in self._ancestor_ids:
            self._ancestor_ids.add(id(value))
            for component in _list_components(value):
                self.add_value(component)
            self._ancestor_ids.remove(id(value))

    def _add_text(self, text: str) -> None:
        self.checksum = crc32(f"{text}\0".encode(errors="replace"), self.checksum)

    def _add_array(self, array: Array) -> None:
        self._add_text(str(array.shape))
        kind = array.dtype.kind
        if kind == "c":
            self._add_array(array.real)
            self._add_array(array.imag)
        elif kind in "biu":
            self.checksum = crc32(array.astype("<i8", order="C").data, self.checksum)
        elif kind == "V":
            self.add_value(array.tolist())
        elif kind != "f":
            self._add_text(str(array.astype(str).tolist()))
        elif array.size:
            self.tolerance += _TOLERANCE_BY_ITEMSIZE.get(array.itemsize, _DEFAULT_TOLERANCE)
            self._add_floats(array.astype(float, copy=False))

    def _add_floats(self, array: Array) -> None:
        columns = array.reshape(-1, array.shape[-1]) if array.ndim > 1 else array.ravel()
        weights = _get_weights(len(columns))
        scales = weights.dot(np.abs(columns))
        if not math.isfinite(scales.sum() if array.ndim > 1 else scales):
            is_extreme = ~(np.abs(array) < 1e290)
            self._add_text(str((np.flatnonzero(is_extreme).tolist(), array[is_extreme].tolist())))
            self._add_floats(np.where(is_extreme, 0, array))
            return
        sums = weights.dot(columns)
        for total, scale in zip(sums, scales) if array.ndim > 1 else [(sums, scales)]:
            self._column_count += 1
            weight = 1 + self._column_count * _GOLDEN_RATIO % 1
            if scale:
                self.projection += weight * total / scale
                self.log_scale += weight * math.log(scale)


def _list_components(value: Any) -> list[Any]:
    """Return the values that a container, data frame or other object consists of."""
    if isinstance(value, Mapping):
        return [component for item in value.items() for component in item]
    if isinstance(value, np.ma.MaskedArray):
        return [np.ma.getmaskarray(value), np.asarray(value.compressed())]
    if isinstance(value, np.ndarray):
        return [value.shape, value.ravel().tolist()]
    if isinstance(value, list | tuple):
        item_types = set(map(type, value))
        if item_types == {float}:
            return [np.array(value)]
        return [str(list(value))] if item_types <= {str, int} else [len(value), *value]
    if hasattr(type(value), "iloc"):  # pandas
        index = np.asarray(value.index)
        if value.ndim == 1:
            return [index, np.asarray(value)]
        return [index, {name: np.asarray(column) for name, column in value.items()}]
    if hasattr(type(value), "get_columns"):  # Polars
        return [{column.name: np.asarray(column) for column in value.get_columns()}]
    if hasattr(type(value), "to_pydict"):  # Arrow
        return [value.to_pydict()]
    if hasattr(type(value), "tocoo"):  # SciPy's sparse arrays
        sparse = value.tocoo()
        return [sparse.shape, sparse.coords, sparse.data]
    if not callable(value):
        if dataclasses.is_dataclass(value):
            fields = (getattr(value, field.name, None) for field in dataclasses.fields(value))
            return [field for field in fields if field is not None]
        is_record = isinstance(value, SimpleNamespace) or is_user_module(type(value).__module__)
        if is_record and getattr(value, "__dict__", None):
            return [vars(value)]
    return [compute_fingerprint(value)]


def compute_digest(data: Any, sample_truth: Any = None) -> Digest:
    """Return the DIGEST_FIELDS of a data set or block, and of the truth that came with it."""
    builder = _DigestBuilder()
    with np.errstate(all="ignore"):
        builder.add_value(data)
        if has_truth := sample_truth is not None:
            builder.add_value(sample_truth)
    return builder.checksum, builder.projection, builder.log_scale, builder.tolerance, has_truth


def compare_digests(expected: Array, actual: Array) -> bool:
    """Return whether two (N, DIGEST_FIELDS) arrays describe the same data."""
    difference = np.abs(expected - actual)
    return bool((difference[:, 0] == 0).all() and (difference[:, 1:3] <= expected[:, 3:4]).all())


class DigestTable:
    """Digests by cell key and by index, which is the replicate's or the block's number."""

    def __init__(self) -> None:
        self._rows: defaultdict[str, Array] = defaultdict(lambda: np.empty((0, len(DIGEST_FIELDS))))

    @property
    def cell_keys(self) -> list[str]:
        return list(self._rows)

    def get_indices(self, cell_key: str) -> Array:
        return np.flatnonzero(~np.isnan(self._rows[cell_key][:, 0]))

    def get_digests(self, cell_key: str, indices: Array) -> Array:
        """Return the rows at `indices`, with NaN where there is no digest."""
        rows, required_count = self._rows[cell_key], indices.max(initial=-1) + 1
        if len(rows) < required_count:
            padding = max(required_count - len(rows), len(rows) // 4)
            rows = self._rows[cell_key] = np.pad(
                rows, [(0, padding), (0, 0)], constant_values=np.nan
            )
        return np.asarray(rows[indices])

    def matches_digests(self, cell_key: str, indices: Array, digests: Array) -> bool:
        """Return whether `digests` agree with those in the table, where it has any."""
        stored = self.get_digests(cell_key, indices)
        is_stored = ~np.isnan(stored[:, 0])
        return compare_digests(stored[is_stored], digests[is_stored])

    def add_digests(self, cell_key: str, indices: Array, digests: Array) -> Array:
        """Insert the digests that the table lacks, and return their indices."""
        is_new = np.isnan(self.get_digests(cell_key, indices)[:, 0])
        self._rows[cell_key][indices[is_new]] = digests[is_new]
        return np.asarray(indices[is_new])

    def remove_cell(self, cell_key: str) -> None:
        self._rows.pop(cell_key, None)
