"""Select many subsets of the rows of one data frame or array, for users' functions."""

from collections.abc import Iterable, Iterator
from itertools import batched, pairwise
from typing import Any

import numpy as np

from bothways.core.data import Array

_CELLS_PER_BATCH = 2**19


def select_rows(rows: Any, indices: Any) -> Any:
    """Return a copy of the `indices` of an array or a data frame, which is numbered from 0."""
    if isinstance(rows, np.ndarray):
        return rows[indices].copy()
    return rows.iloc[indices].reset_index(drop=True)


def generate_subsets(rows: Any, index_arrays: Iterable[Array]) -> Iterator[Any]:
    """Yield `select_rows` for each of `index_arrays`, whose lengths are of the order of `rows`.

    pandas slices a frame ten times faster than it gathers rows, so one gather serves a batch.
    """
    if isinstance(rows, np.ndarray):
        yield from (rows[indices] for indices in index_arrays)
        return
    for batch in batched(index_arrays, _CELLS_PER_BATCH // max(rows.size, 1) + 1, strict=False):
        gathered = rows.take(np.concatenate(batch))
        for start, stop in pairwise(np.cumsum([0, *map(len, batch)]).tolist()):
            subset = gathered.iloc[start:stop]
            subset.index = range(stop - start)
            yield subset
