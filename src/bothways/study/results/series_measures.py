"""Evaluate a `Measure` on series, with its Monte Carlo SE. One series is in memory at a time."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.core.row_subsets import generate_subsets, select_rows
from bothways.core.threads import split_into_tiles
from bothways.study.results.custom_measures import MCSE_FORMULAS, Measure, is_user_measure
from bothways.study.results.series import MissingColumnError, SeriesReader, apply_function
from bothways.study.results.sources import CellGroup

_RESAMPLE_COUNT = 200
_MIN_BATCH_SIZE = 200
_NO_RESULT = (np.nan, np.nan, 0.0)

type MeasureResult = tuple[float, float, float]  # the value, its MCSE and the replicate count


def _apply_measure(measure: Measure, series: pd.DataFrame) -> Array:
    return apply_function(measure.function, series, f'the measure "{measure.name}"')


def _average_values(values: Array, weights: Array | None) -> MeasureResult:
    """Return the mean of the `values` that are not NaN. A rate gets the binomial MCSE."""
    is_valid = ~np.isnan(values)
    if weights is not None:
        is_valid &= (weights > 1e-17) | np.isfinite(values)  # 0 × ∞ is 0
        total = weights[is_valid].sum()
        return values[is_valid] @ weights[is_valid] / total, 0, total
    values = values if is_valid.all() else values[is_valid]
    if not len(values):
        return _NO_RESULT
    count, mean = len(values), values.mean()
    df = count - (not ((values == 0) | (values == 1)).all())
    squares = sum(np.square(values[tile] - mean).sum() for tile in split_into_tiles(count, 2**16))
    return mean, np.sqrt(squares / np.float64(count * df)), count


def _compute_values(measure: Measure, frames: Iterable[pd.DataFrame]) -> Any:
    """Return `measure` of one series, or its difference between two."""
    return reduce(partial(np.subtract, dtype=float), (_apply_measure(measure, x) for x in frames))


def _resample_mcse(measure: Measure, frames: Sequence[pd.DataFrame], value: float) -> float:
    """Return the SD of `measure`, which is one number, over bootstrap samples of the rows.

    A long series is split into batches instead, which takes one pass. That is valid only if the
    statistic does not drift with the row count, as a sum or a maximum does.
    """
    row_count = len(frames[0])
    if row_count >= _RESAMPLE_COUNT * _MIN_BATCH_SIZE:
        edges = np.linspace(0, row_count, _RESAMPLE_COUNT + 1).astype(int)
        batches = ([select_rows(x, slice(*pair)) for x in frames] for pair in pairwise(edges))
        batch_values = np.array([_compute_values(measure, batch) for batch in batches], float)
        if abs(batch_values.mean() - value) <= batch_values.std() / 3:
            return float(batch_values.std(ddof=1) / np.sqrt(_RESAMPLE_COUNT))
    resamples = zip(*(generate_subsets(x, _generate_resample_indices(row_count)) for x in frames))
    values = np.array([_compute_values(measure, resample) for resample in resamples], float)
    values = values[~np.isnan(values)]
    return float(values.std(ddof=1)) if min(len(values), row_count) > 1 else np.nan


def _generate_resample_indices(row_count: int) -> Iterator[Array]:
    rng, indices = np.random.default_rng(0), np.arange(row_count)
    for _ in range(_RESAMPLE_COUNT):
        yield indices.repeat(np.bincount(rng.integers(row_count, size=row_count), None, row_count))


def _validate_exact_weighting(measure: Measure, series: pd.DataFrame, values: Array) -> None:
    """Raise InputError if `measure` combines outcomes without reading their probabilities."""
    subset = slice(len(series) // 3 + 1)
    try:
        unweighted = _apply_measure(
            measure, select_rows(series.drop(columns="probability"), subset)
        )
    except InputError:  # it succeeded with the probabilities
        return
    if not values.ndim or not np.allclose(unweighted, values[subset], 1e-9, 0, equal_nan=True):
        raise InputError(
            f'the measure "{measure.name}" combines rows, but the rows of an exact study are not '
            'equally likely. Weight them by the column "probability", or use run(reps).'
        )


def _evaluate_measure(measure: Measure, frames: Sequence[pd.DataFrame]) -> MeasureResult:
    """Evaluate `measure` on one series, or on a series minus its row-aligned reference."""
    series, is_exact = frames[0], frames[0].attrs["is_exact"]
    values = _compute_values(measure, frames)
    if is_exact and is_user_measure(measure):
        _validate_exact_weighting(measure, series, _apply_measure(measure, series))
    if values.ndim:
        return _average_values(values, series["probability"].to_numpy() if is_exact else None)
    values = float(values)
    if is_exact or not np.isfinite(values):
        return values, 0 if is_exact else np.nan, len(series)
    if measure in MCSE_FORMULAS and len(frames) == 1:
        return values, MCSE_FORMULAS[measure](series), len(series)
    return values, _resample_mcse(measure, frames, values), len(series)


def compute_series_measures(
    reader: SeriesReader,
    groups: Sequence[CellGroup],
    measures: Sequence[Measure],
    complete: bool,
    is_paired: bool,
) -> dict[str, Any]:
    """Map each measure's name to its (3, series) values, MCSEs and counts, in the groups' order.

    With `is_paired`, these are of each series' difference from its reference. A series that lacks a
    column that the measure reads has the count 0.
    """
    results: dict[Measure, list[MeasureResult]] = {measure: [] for measure in measures}
    errors: dict[Measure, InputError] = {}
    for group in groups:
        references = next(iter(group.generate_blocks())).reference if is_paired else None
        find_completed = cache(reader.find_completed)
        for index, (label, term) in enumerate(group.series):
            members = [(label, term)]
            if references is not None:
                members = [*members, group.series[references[index]]]
            is_available = references is None or references[index] not in (-1, index)
            required = (
                [pair for pair in group.series if pair[1] in (term, "")] if complete else members
            )
            for cell in group.cell_indices:
                is_kept = reduce(np.logical_and, (find_completed(cell, *pair) for pair in required))
                frames = [
                    reader.read_series(cell, *pair, is_kept)
                    for pair in (members if is_available and is_kept.any() else ())
                ]
                for measure, rows in results.items():
                    try:
                        rows.append(_evaluate_measure(measure, frames) if frames else _NO_RESULT)
                    except MissingColumnError as error:
                        rows.append(_NO_RESULT)
                        errors.setdefault(measure, error)
                frames.clear()
    for measure, first_error in errors.items():
        if is_user_measure(measure) and not any(count for *_, count in results[measure]):
            raise first_error
    return {measure.name: np.array(rows, float).T for measure, rows in results.items()}
