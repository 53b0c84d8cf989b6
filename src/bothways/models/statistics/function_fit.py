"""A statistic that a user's function computes. A call that fails gives NaN, and is counted."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.core.estimates import Estimates, mask_numbers
from bothways.core.row_subsets import generate_subsets, select_rows
from bothways.models.statistic_definition import FunctionStatistic
from bothways.models.statistics.fit import Resamples
from bothways.models.statistics.row_fit import RowFit

# For a function without weights, a Dirichlet weight of 1 becomes this many copies of its row.
# Rounding to whole copies adds less than 0.4% to the posterior's SD.
_COPY_COUNT = 5
_MAX_MESSAGE_LENGTH = 200


class FunctionFit(RowFit):
    is_thread_safe = False

    @property
    def _statistic(self) -> FunctionStatistic:
        return cast(FunctionStatistic, self.data.statistic)

    @cached_property
    def call_counts(self) -> Counter[str]:
        """The number of calls, by the source of their weights."""
        return Counter()

    @cached_property
    def failures(self) -> dict[str, dict[str, list[str]]]:
        """The message of each failed call, by source and then by the message without numbers."""
        return defaultdict(dict)

    @cached_property
    def _group_rows(self) -> list[list[Any]]:
        return [
            [self._set_labels(select_rows(x, rows), self.unit_codes[g]) for x in self.data.values]
            for g, rows in enumerate(self.data.group_rows)
        ]

    def _set_labels(self, rows: Any, labels: Array | None) -> Any:
        if (column := self._statistic.relabeled_column) is not None:
            rows[column] = labels
        return rows

    def _generate_samples(
        self, rows: Any, codes: Array | None, weights: Array, source: str
    ) -> Iterator[Any]:
        """Yield the rows that the function receives under each row of the unit `weights`."""
        if self._statistic.weights_parameter is not None:
            is_array = isinstance(rows, np.ndarray)  # a frame is copied on write
            return (rows.copy() if is_array else rows.copy(deep=False) for _ in weights)
        if source == "exponential":
            weights = np.diff(np.rint(_COPY_COUNT * weights.cumsum(axis=1)), prepend=0)
        counts, indices = weights.astype(np.intp), np.arange(len(rows))
        row_counts = counts if codes is None else counts.take(codes, axis=1)
        samples = generate_subsets(rows, map(indices.repeat, row_counts))
        if codes is None or self._statistic.relabeled_column is None:
            return samples
        return map(self._set_labels, samples, (_label_copies(each, codes) for each in counts))

    def _call_function(self, sample: Any, weights: Array, source: str) -> float:
        statistic = self._statistic
        self.call_counts[source] += 1
        try:
            result = statistic.call_function(sample, weights)
        except MemoryError:
            raise
        except Exception as error:
            message = f"it raised {type(error).__name__}: {' '.join(str(error).split())}"
        else:
            if np.isfinite(value := _convert_result(result, statistic.text, source)):
                return value
            message = f"it returned {result if np.isscalar(result) else type(result).__name__!s}"
        message = message[:_MAX_MESSAGE_LENGTH].rstrip(".: ")
        self.failures[source].setdefault(mask_numbers(message), []).append(message)
        return np.nan

    def compute_weighted(self, group: int, weights: Array, source: str) -> Array:
        codes, results = self.unit_codes[group], []
        for rows in self._group_rows[group]:
            samples = self._generate_samples(rows, codes, weights, source)
            calls = zip(samples, weights.copy() if codes is None else weights.take(codes, axis=1))
            results.append([self._call_function(x, w, source) for x, w in calls])
        return np.array(results)

    @cached_property
    def replicated_estimates(self) -> Array:
        """The statistic of each group's rows repeated `_COPY_COUNT` times, (G, B, 1)."""
        return self.compute_uniformly_weighted(float(_COPY_COUNT), "replicated")

    def describe_undefined_estimate(self) -> str:
        messages = self.failures["estimate"].values()
        return next((each[0] for each in messages), "").replace("it", self._statistic.text, 1)

    def flag_resamples(
        self, result: Estimates, resamples: Resamples, tail: float, min_units: int
    ) -> Estimates:
        result = super().flag_resamples(result, resamples, tail, min_units)
        margin = 1e-9 * np.abs(self.center)
        result = result.flag(
            (result.conf_low > self.center + margin) | (result.conf_high < self.center - margin),
            "caution: the interval excludes the estimate, so the function reacts to repeated rows",
        )
        if resamples.scheme != "exponential" or self._statistic.weights_parameter is not None:
            return result
        # Repeated rows stand in for weights only if repeating all of them changes little.
        shift = np.abs(self.replicated_estimates - self.group_estimates)[..., 0]
        deviations = np.nan_to_num(resamples.values - self.replicated_estimates)
        spread = np.sqrt(np.mean(deviations**2, axis=-1))
        tolerance = np.minimum(spread / 2, np.abs(self.group_estimates[..., 0]) / 4 + spread / 8)
        is_invariant = shift <= tolerance + 1e-12 * np.abs(self.group_estimates[..., 0])
        status = "failed: the function depends on the number of rows, so it must take weights"
        return result.flag(self.propagate_to_contrasts(~is_invariant), status)


def _label_copies(counts: Array, codes: Array) -> Array:
    """Return the cluster of each row, if the rows of cluster c are repeated `counts[c]` times."""
    row_counts = counts[codes]
    shifts = counts.cumsum()[codes] - row_counts.cumsum()
    return np.asarray(np.arange(row_counts.sum()) + shifts.repeat(row_counts))


def enable_relabeling(
    statistic: FunctionStatistic, frame: Any, column: Any, cluster: Array
) -> FunctionStatistic:
    """Set `relabeled_column`, unless the function's result depends on the identifiers' values.

    A function that groups by `column` would otherwise merge the copies of a cluster.
    """
    values, codes = [], cluster.astype(np.int64)
    with suppress(Exception):  # the fit reports a function that fails
        # The new labels differ from each other in sign, order, size and parity.
        for labels in frame[column], -2 * codes - 2, 2 * codes + 2**40 + 1:
            (relabeled := frame.copy(deep=False))[column] = labels
            values.append(statistic.call_function(relabeled, np.ones(len(frame))))
        if np.allclose(values, values[0], rtol=1e-9, atol=0):
            return replace(statistic, relabeled_column=column)
    return statistic


def _convert_result(result: Any, name: str, source: str) -> float:
    """Return `result` as a float. If it is no number, that is an error only for the estimate."""
    if isinstance(result, float):
        return float(result)
    array = np.asarray(result) if np.isscalar(result) or hasattr(result, "shape") else np.empty(0)
    if array.size == 1 and array.dtype.kind in "biuf":
        return float(array.item())
    if source == "estimate":
        raise InputError(f"the statistic {name} must return one number, not {result!r:.60}.")
    return np.nan
