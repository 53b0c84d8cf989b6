"""Define a study, and run it by simulation or by exact enumeration."""

import dataclasses
from collections.abc import Mapping, Sequence
from copy import copy
from os import PathLike
from typing import Any

import pandas as pd

from bothways.core import checks
from bothways.core.errors import InputError, format_count, format_list
from bothways.core.scope import reject_unsupported_keywords
from bothways.report.progress import Progress
from bothways.scenarios.resample import Resample
from bothways.study.arguments import drop_none_values, resolve_scenario, resolve_study_methods
from bothways.study.definition.cells import build_cells
from bothways.study.definition.specification import StudySpecification, parse_term_values
from bothways.study.definition.variants import expand_methods
from bothways.study.description import build_metadata, validate_cell
from bothways.study.replay import debug_method, generate_sample, select_cell
from bothways.study.results.custom_measures import Measure
from bothways.study.results.enumeration import Enumeration
from bothways.study.results.results import Results
from bothways.study.sample_size import solve_sample_size
from bothways.study.simulation import run_simulation
from bothways.study.stopping import parse_mcse_targets
from bothways.study.storage.shards import parse_shard

_MAX_ESTIMATES_IN_MEMORY = 100_000_000


def _estimate_population_truth(data: Any, model_keywords: Mapping[str, Any]) -> dict[str, float]:
    """Return the model's estimate from all rows of `data`, by term."""
    method = "jackknife" if "formula" in model_keywords else "pairs"  # both report the plain fit
    estimates = Study(lambda rng: data, [method], **model_keywords).run(1).estimates
    return dict(zip(estimates["term"], estimates["estimate"]))


class Study:
    """A simulation study: a scenario, the methods to evaluate on it, and a grid of conditions.

    Parameters
    ----------
    scenario : built-in scenario or function
        One of `bothways.scenarios`, or `generate(rng, **cell)`, which returns a data set or a
        `Sample`.
    methods : list or dict
        Names, configured built-ins and functions of one data set; as a dict, by label.
    grid : mapping or list of mappings, optional
        A mapping of values, whose Cartesian product gives the cells, or a list of cells.
    method_grid : mapping or list of mappings, optional
        Settings for the methods that take them, in the form of `grid`. Each key becomes a column
        of the results, and all values see the same data.
    truth : number, mapping by term, or function of the cell's keywords, optional
        The true value of each term. A built-in scenario has a default.
    null : number, mapping by term, or function of the cell's keywords, optional
        The null value for power: by default 0, or 1 for a ratio.
    level : float or list of float
        The confidence or credible level. A list adds the column `level` to the results.
    alternative, draws
        As in `regress`.
    seed : int
        The root of all random streams.
    version : any or mapping, optional
        Change it to make a store rerun a method. A mapping gives it by method label; any other
        value applies to all methods.
    formula, family, cluster, weights, weight_type, terms, effect, contrast, by, pairs
        As in `regress`: the model that built-in methods fit to each generated data frame or dict
        of columns. Users' functions receive the data as generated.
    statistic : str or function, optional
        As in `estimate_statistic`, with `by`, `contrast` and `cluster`, in place of a `formula`.
    prior : optional
        As in the analyses: the prior of each built-in method that takes one and has none.

    Raises
    ------
    InputError
        If an argument is invalid, or the scenario or a method does not support a cell.

    Examples
    --------
    >>> def generate(rng, n):
    ...     return rng.normal(1.0, 2.0, n)
    >>> def sample_mean(data):
    ...     return {"estimate": data.mean(), "std_error": data.std(ddof=1) / len(data) ** 0.5}
    >>> study = Study(generate, [sample_mean], grid={"n": [10, 100]}, truth=1.0)
    >>> study.run(200).estimates.shape
    (400, 11)
    """

    @reject_unsupported_keywords
    def __init__(
        self,
        scenario: Any,
        methods: Any,
        *,
        grid: Any = None,
        method_grid: Any = None,
        truth: Any = None,
        null: Any = None,
        level: float | Sequence[float] = 0.95,
        alternative: str = "two-sided",
        draws: int = 999,
        seed: int = 0,
        version: Any = None,
        formula: str | None = None,
        family: str | None = None,
        cluster: str | Sequence[str] | None = None,
        weights: str | None = None,
        weight_type: str | None = None,
        terms: str | Sequence[str] | None = None,
        effect: str | None = None,
        contrast: str | None = None,
        by: str | None = None,
        pairs: str | None = None,
        statistic: Any = None,
        prior: Any = None,
    ) -> None:
        model_keywords = drop_none_values(
            formula=formula,
            family=family,
            cluster=cluster,
            weights=weights,
            weight_type=weight_type,
            terms=terms,
            effect=effect,
            contrast=contrast,
            by=by,
            pairs=pairs,
            statistic=statistic,
        )
        scenario = resolve_scenario(scenario, model_keywords)
        self.cells = build_cells(grid)
        labelled = resolve_study_methods(methods, prior, scenario, self.cells)
        grid_keys = {key for cell in self.cells for key in cell.values}
        self.specification = StudySpecification(
            scenario,
            *expand_methods(labelled, method_grid, level, alternative, grid_keys),
            truth if callable(truth) else parse_term_values("truth", truth),
            null if callable(null) else parse_term_values("null", null),
            alternative,
            checks.validate_draw_count(draws),
            checks.validate_seed("seed", seed),
            model_keywords,
        )
        self.specification.create_reader()  # validates the model keywords
        if model_keywords and not self.specification.built_ins:
            raise InputError(
                f"only built-in methods use {format_list(model_keywords)}, and methods has none. "
                "Add one, or omit the model keywords."
            )
        labels = list(labelled)
        self._method_versions = (
            version if isinstance(version, Mapping) else dict.fromkeys(labels, version)
        )
        for label in self._method_versions:
            checks.validate_choice("method in version", label, labels)
        self._term_count = sum(validate_cell(self.specification, cell) for cell in self.cells)
        is_population = isinstance(scenario, Resample) and scenario.outcome is None
        if is_population and model_keywords and truth is None:
            population_truth = _estimate_population_truth(scenario.data, model_keywords)
            self.specification = dataclasses.replace(self.specification, truth=population_truth)

    def __repr__(self) -> str:
        metadata, cells = (
            build_metadata(self.specification, self.cells),
            format_count(len(self.cells), "cell"),
        )
        return f"<Study of {format_list(metadata.methods)} on {metadata.scenario}, {cells}>"

    def run(
        self,
        reps: int,
        *,
        store: str | PathLike[str] | None = None,
        workers: int | None = None,
        executor: Any = None,
        until: Mapping[Any, float] | None = None,
        shard: tuple[int, int] | None = None,
    ) -> Results:
        """Run the simulation. Estimates do not depend on workers, execution order or resuming.

        Parameters
        ----------
        reps : int
            Replicates in each cell; with `until`, the maximum.
        store : path, optional
            A directory for the results. A rerun verifies them, and computes the missing ones.
        workers : int, optional
            The worker count. By default all cores, if the job justifies their startup time.
        executor : Dask Client or concurrent.futures.Executor, optional
            Runs the tasks in place of local workers.
        until : mapping, optional
            Monte Carlo SEs to reach, by name or `Measure`, as in `{"coverage": 0.005}`.
        shard : (int, int), optional
            Run and return only part `index` of `count`, from 0. Shards may write to one `store` at
            the same time, and `bothways.load` merges them.

        Returns
        -------
        Results

        Raises
        ------
        InputError
            If an argument is invalid, the scenario raises an exception, a method always fails, or
            `store` has another seed or another writer.
        RunError
            If a worker dies repeatedly, or `store` cannot be read or written.
        """
        reps = checks.validate_integer("reps", reps, 1, checks.MAX_REPS)
        workers = (
            None if workers is None else checks.validate_integer("workers", workers, 1, 100_000)
        )
        mcse_targets = None if until is None else parse_mcse_targets(until)
        shard = None if shard is None else parse_shard(shard)
        if shard and until is not None:
            raise InputError(
                "until needs all of a cell's replicates, so it cannot be used with shard. Run the "
                "shards with a fixed reps, and then resume their store with until."
            )
        specification, cells = self.specification, self.cells
        specification.clear_caches()
        estimate_count = reps * self._term_count * len(specification.methods)
        if store is None and mcse_targets is None and estimate_count > _MAX_ESTIMATES_IN_MEMORY:
            raise InputError(
                f"{estimate_count:,} estimates are above the limit of {_MAX_ESTIMATES_IN_MEMORY:,} "
                "in memory. Pass store=, or reduce reps."
            )
        return run_simulation(
            specification,
            cells,
            reps,
            mcse_targets=mcse_targets,
            store=store,
            method_versions=self._method_versions,
            metadata=build_metadata(specification, cells, is_simulation=True),
            workers=workers,
            executor=executor,
            shard=shard,
        )

    def exact(self) -> Results:
        """Evaluate every outcome of a scenario with finite support, weighted by its probability.

        Returns
        -------
        Results

        Raises
        ------
        InputError
            If the support is infinite or too large, or a method takes `rng`.
        """
        self.specification.clear_caches()
        with Progress("Enumerating") as progress:
            source = Enumeration(self.specification, self.cells, progress)
        cells = source.layout.expand_cells(cell.labels for cell in self.cells)
        return Results(
            cells,
            source,
            source.layout.relabel_metadata(build_metadata(self.specification, self.cells)),
        )

    def replay(self, rep: int, **cell: Any) -> Any:
        """Regenerate the data set of one replicate.

        Parameters
        ----------
        rep : int
            The replicate's index, from 0.
        **cell
            Enough grid values to select one cell.

        Returns
        -------
        object
            The data, as a user's method receives them.

        Raises
        ------
        InputError
            If `cell` does not match exactly one cell.
        """
        rep = checks.validate_integer("rep", rep, 0, checks.MAX_REPS)
        return generate_sample(self.specification, select_cell(self.cells, cell), rep).data

    def debug_replicate(self, rep: int, method: str, **values: Any) -> Any:
        """Call one method on one replicate, in this thread, with a run's data, `rng` and arguments.

        Parameters
        ----------
        rep : int
            The replicate's index, from 0.
        method : str
            The method's label.
        **values
            Enough values of `grid` and `method_grid` to select one call, and `level`, which is by
            default the first.

        Returns
        -------
        object
            Whatever a user's function returns; its exceptions and warnings propagate. For a
            built-in method, a DataFrame of its estimates.

        Raises
        ------
        InputError
            If `method` is unknown, or `values` does not select exactly one call.
        """
        rep = checks.validate_integer("rep", rep, 0, checks.MAX_REPS)
        self.specification.clear_caches()
        return debug_method(self.specification, self.cells, rep, method, values)

    def solve(
        self,
        size: str | Sequence[str] = "n",
        *,
        measure: str | Measure = "power",
        target: float = 0.8,
        between: tuple[int, int] = (10, 5000),
        method: str | None = None,
        term: str | None = None,
        reps: int = 2000,
    ) -> pd.DataFrame:
        """Find the sample size at which `measure` reaches `target`.

        Parameters
        ----------
        size : str or sequence of str
            The scenario's field to vary, or several to keep equal. "n" sets both n1 and n2.
        measure : str or Measure
            Its direction is known for a name, and is found at the ends of `between` otherwise.
        target : float
            The value that `measure` must reach.
        between : (int, int)
            The smallest and largest size to search.
        method, term : str, optional
            Restrict the search to one method or term.
        reps : int
            Replicates at each size, if the study cannot be enumerated.

        Returns
        -------
        DataFrame
            One row for each cell, term and method. `first` is the first size that reaches the
            target, with its `value` and `mcse`. For an enumerated study, `stable` is the size from
            which the target is met up to `checked_to`.

        Raises
        ------
        InputError
            If an argument is invalid, or the methods do not provide `measure`.
        """

        def build_study(label: str, grid: list[dict[str, Any]]) -> Study:
            study = copy(self)
            study.specification = self.specification.select_variant(label)
            study.cells = build_cells(grid)
            study._term_count = sum(validate_cell(study.specification, c) for c in study.cells)
            return study

        arguments = size, method, term, measure, target, between, reps
        return solve_sample_size(build_study, self.specification, self.cells, *arguments)
