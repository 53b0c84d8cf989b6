"""Build the long table of any selection of measures, or of their paired differences."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bothways.report.metadata import Metadata
from bothways.study.results import measures as moments
from bothways.study.results import paired_measures, tables
from bothways.study.results.custom_measures import (
    LINEARIZED_MEASURES,
    is_user_measure,
    resolve_measures,
)
from bothways.study.results.series import SeriesReader
from bothways.study.results.series_measures import compute_series_measures
from bothways.study.results.sources import ResultSource


@dataclass(frozen=True, eq=False)
class MeasureTabulator:
    """Tabulates the measures of `source`, and caches those that follow from moments."""

    source: ResultSource
    metadata: Metadata
    assume_normality: bool
    _cache: dict[tuple[str, bool, str], dict[str, Any]] = field(default_factory=dict)

    def build_table(
        self, grid: pd.DataFrame, measures: Any, reference: str, complete: bool, is_paired: bool
    ) -> pd.DataFrame:
        """Return the table of `measures`, or of their differences if `is_paired`."""
        default_names = paired_measures.PAIRED_MEASURES if is_paired else moments.MEASURES
        selection = resolve_measures(default_names if measures is None else measures)
        if is_paired:
            selection = {k: v or LINEARIZED_MEASURES.get(k) for k, v in selection.items()}
        groups, exact = self.source.build_groups(reference, complete), self.source.is_exact
        results = {}
        for name in (name for name, measure in selection.items() if not measure):
            kind, *steps = self._select_moment_steps(name, is_paired)
            if (key := (reference, complete, kind)) not in self._cache:
                self._cache[key] = tables.compute_moment_measures(groups, exact, *steps)
            results[name] = self._cache[key][name]
        if functions := [measure for measure in selection.values() if measure]:
            needs_p_values = any(map(is_user_measure, functions))
            reader = SeriesReader(grid, self.source, self.metadata, needs_p_values)
            with np.errstate(all="ignore"):
                results |= compute_series_measures(reader, groups, functions, complete, is_paired)
        return tables.build_measure_table(grid, groups, exact, {k: results[k] for k in selection})

    def _select_moment_steps(self, name: str, is_paired: bool) -> tuple[str, Any, Any]:
        """Return a cache key, and the functions for the moments and for the measure `name`."""
        if not is_paired or name == "relative_precision":  # which is 0 for the reference
            finish = partial(moments.compute_measures, assume_normality=self.assume_normality)
            return "unpaired", moments.compute_moments, finish
        finish_paired = paired_measures.compute_paired_measures
        if name == "failure_rate":
            return name, paired_measures.compute_paired_failure_moments, finish_paired
        return "paired", paired_measures.compute_paired_moments, finish_paired
