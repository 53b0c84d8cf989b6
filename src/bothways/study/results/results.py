"""The results of a study."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from bothways.core import checks
from bothways.core.data import Array
from bothways.report import study_view
from bothways.report.display import Displayable
from bothways.report.document import Part
from bothways.report.metadata import Metadata
from bothways.study.results import tables
from bothways.study.results.custom_measures import (
    is_user_measure,
    resolve_measures,
    resolve_percent_measures,
)
from bothways.study.results.filtering import filter_source
from bothways.study.results.null_hypotheses import detect_true_nulls
from bothways.study.results.ranks import build_rank_table
from bothways.study.results.series import SeriesReader
from bothways.study.results.sources import ResultSource
from bothways.study.results.tabulation import MeasureTabulator
lazy from bothways.report.figures.study import draw_study
lazy from bothways.report.measure_table import MeasureTable, build_wide_table
lazy from bothways.report.pages import write_study_page


class Results(Displayable):
    """The estimates of a simulation or an exact study, and the methods' performance.

    Attributes
    ----------
    notes : list of str
        Notices about the run, such as a method that was rerun.

    Examples
    --------
    >>> import bothways as bw
    >>> results = bw.Study(bw.scenarios.Binomial(n=10), ["wald"], grid={"p": [0.1, 0.5]}).exact()
    >>> results.worst.round(3)
      term method  coverage  where
    0    p   wald      0.65    0.1
    """

    def __init__(
        self,
        cells: Sequence[dict[str, Any]],
        source: ResultSource,
        metadata: Metadata,
        notes: Sequence[str] = (),
        *,
        assume_normality: bool = False,
    ) -> None:
        self._grid, self._source = tables.build_grid_table(cells), source
        self._tabulator = MeasureTabulator(source, metadata, assume_normality)
        self.metadata, self.notes = metadata, list(notes)
        self._summaries: dict[tuple[str, bool], pd.DataFrame] = {}

    def _resolve_reference(self, reference: str | None) -> str:
        labels = self._source.labels
        return (
            labels[0]
            if reference is None
            else checks.validate_choice("reference", reference, labels)
        )

    def _tabulate_measures(self, *arguments: Any) -> pd.DataFrame:
        return self._tabulator.build_table(self._grid, *arguments)

    def summary(
        self, measures: Any = None, *, reference: str | None = None, complete: bool = False
    ) -> pd.DataFrame:
        """Return performance measures with their Monte Carlo SEs.

        Parameters
        ----------
        measures : str, Measure or list of them, optional
            By default every built-in measure except `median_bias`, `mae`, `interval_score`,
            `miss_low` and `miss_high`. A method gets the measures that its results allow.
        reference : str, optional
            The method that `relative_precision` compares with; by default the first.
        complete : bool
            Use only the replicates that all methods finished. `failure_rate` still counts all.

        Returns
        -------
        DataFrame
            The grid's columns, then `term, method, measure, value, mcse, reps`.

        Raises
        ------
        InputError
            If `reference` or a measure is unknown, or the function of a `Measure` fails.
        """
        key = self._resolve_reference(reference), complete
        if measures is not None:
            return self._tabulate_measures(measures, *key, False)
        if key not in self._summaries:
            self._summaries[key] = self._tabulate_measures(None, *key, False)
        return self._summaries[key].copy()

    def differences(self, reference: str | None = None, *, measures: Any = None) -> pd.DataFrame:
        """Return each method's paired differences from `reference`, with their Monte Carlo SEs.

        Parameters
        ----------
        reference : str, optional
            The method to subtract; by default the first.
        measures : str, Measure or list of them, optional
            By default `bias`, `mse`, `coverage`, `width` and `power`.

        Returns
        -------
        DataFrame
            The columns of `summary` and `reference`, from the replicates that both finished.

        Raises
        ------
        InputError
            As for `summary`.
        """
        reference = self._resolve_reference(reference)
        table = self._tabulate_measures(measures, reference, False, True)
        table.insert(table.columns.get_loc("measure"), "reference", reference)
        return table[table["method"] != reference].reset_index(drop=True)

    def filter_replicates(self, condition: Any) -> Results:
        """Return the results for the rows of `estimates` that meet `condition`.

        Parameters
        ----------
        condition : str or callable
            An expression of the columns, such as "std_error < 100", or a function that returns a
            mask. It is evaluated on one cell's, term's and method's rows at a time.

        Returns
        -------
        Results
            Its `notes` count the omitted rows.

        Raises
        ------
        InputError
            If `condition` is invalid or matches no row, or the study is exact.
        """
        source, note = filter_source(
            SeriesReader(self._grid, self._source, self.metadata), condition
        )
        notes, assume_normality = [*self.notes, note], self._tabulator.assume_normality
        results = Results([], source, self.metadata, notes, assume_normality=assume_normality)
        results._grid = self._grid
        return results

    def build_table(
        self,
        measures: Any = "coverage",
        *,
        rows: str | Sequence[str] | None = None,
        columns: str | Sequence[str] | None = None,
        term: str | Sequence[str] | None = None,
        methods: str | Sequence[str] | None = None,
        where: Mapping[str, Any] | None = None,
        percent: bool | Sequence[str] = False,
        digits: int | None = None,
        mcse: bool = True,
        reference: str | None = None,
        complete: bool = False,
    ) -> MeasureTable:
        """Return a table for a paper. An entry is "value (MCSE)", with "[reps]" if those vary.

        Parameters
        ----------
        measures, reference, complete
            As for `summary`.
        rows, columns : str or list of str, optional
            Grid keys, "term", "method" or "measure", outermost first. By default the columns are
            the measures and methods. Any other key that varies joins the rows.
        term, methods : str or list of str, optional
            The terms and methods to show, in this order.
        where : mapping, optional
            The cells to show, as in `{"n": [20, 50]}`.
        percent : bool or list of str
            Multiply by 100 the rates, `relative_bias` and your own measures, or those listed.
        digits : int, optional
            Decimal places; by default down to the first digit of the Monte Carlo SEs.
        mcse : bool
            Whether to show the Monte Carlo SEs and replicate counts.

        Returns
        -------
        DataFrame
            Of strings. Its `to_latex` and `to_markdown` escape the labels and need no package.

        Raises
        ------
        InputError
            If an argument is invalid, or no method provides a measure.
        """
        selection = resolve_measures(measures)
        summary = self.summary(
            [measure or name for name, measure in selection.items()],
            reference=reference,
            complete=complete,
        )
        summary = study_view.select_summary_rows(summary, list(selection), term, methods, where)
        percent_names = resolve_percent_measures(selection, percent)
        return build_wide_table(summary, rows, columns, percent_names, digits, mcse)

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """One row per replicate (or outcome), term and method, with the truth and extra outputs."""
        return tables.build_estimates_table(self._grid, self._source)

    @cached_property
    def failures(self) -> pd.DataFrame:
        """Errors and warnings, counted by cell, method and message, each with one traceback.

        Messages that differ only in numbers are counted together, with "#" for those numbers.
        """
        return tables.build_failures_table(self._grid, self._source)

    @cached_property
    def timings(self) -> pd.DataFrame:
        """The seconds that each method took in each cell, or NaN if they were not recorded."""
        return tables.build_timings_table(self._grid, self._source)

    @cached_property
    def worst(self) -> pd.DataFrame:
        """Each method's lowest coverage, and the cell in which it occurs."""
        return tables.build_worst_coverage_table(self.summary(), list(self._grid))

    def _build_view(self, measure: Any = None) -> study_view.StudyView:
        """Return the view of the default summary, or of that and `measure`."""
        summary, targets = self.summary(), {}
        for name, item in ({} if measure is None else resolve_measures([measure])).items():
            if item:
                summary = pd.concat(
                    [summary[summary["measure"] != name], self.summary(item)], ignore_index=True
                )
            if item and (is_user_measure(item) or item.target is not None):
                targets[name] = np.nan if item.target is None else item.target
        return study_view.StudyView(
            summary,
            self.failures,
            self.worst,
            self.metadata,
            self.notes,
            partial(tables.build_estimates_table, self._grid, self._source),
            partial(build_rank_table, self.summary, self.metadata),
            self._detect_true_nulls,
            targets,
        )

    def _detect_true_nulls(self) -> Array:
        indexed = copy(self)
        indexed._grid = pd.DataFrame({"cell": range(len(self._grid))})
        summary = indexed.summary(["power", "coverage"])
        return detect_true_nulls(summary, self._source, self.metadata.null)

    def _build_parts(self) -> list[Part]:
        return study_view.build_overview(self._build_view())

    def plot(self, kind: str | None = None, *, measure: Any = None, **options: Any) -> Figure:
        """Draw a figure; by default the kind that suits the grid.

        Parameters
        ----------
        kind : {"curve", "lollipop", "zip", "nested_loop", "heatmap", "distribution", "rank"}
        measure : str or Measure
            By default coverage, or the first measure that the methods allow.
        term, methods : str or list of str, optional
            The terms and methods to show.
        where : mapping, optional
            The cells to show, as in `{"n": [20, 50]}`.
        x, y : str, optional
            The grid's columns for the axes of `curve` and `heatmap`.
        facets : str or list of str, optional
            The grid keys, "term" or "method" whose values get a panel each. `curve` and
            `distribution` draw the other keys' values as dash patterns within a panel.
        ax : matplotlib Axes or sequence of them, optional
            Draw in these, one for each panel.

        Returns
        -------
        matplotlib.figure.Figure

        Raises
        ------
        InputError
            If `kind` or an option is unknown, or does not apply to this study.
        """
        name = getattr(measure, "name", measure) or None
        return draw_study(kind, self._build_view(measure or None), name, **options)

    def report(self, path: str | PathLike[str], *, title: str | None = None) -> Path:
        """Write a self-contained HTML report: aims, data, estimands, methods and performance.

        Parameters
        ----------
        path : str or path-like
            The output file, which must end in .html.
        title : str, optional
            The page's title.

        Returns
        -------
        Path
            The path of the written file.

        Raises
        ------
        InputError
            If `path` is not a valid output path.
        """
        return write_study_page(path, self._build_view(), title)
