"""The stopping rule of `until`: run each cell until its Monte Carlo SEs reach their targets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bothways.core import checks
from bothways.core.errors import InputError
from bothways.study.definition.cells import Cell
from bothways.study.execution.runner import Runner
from bothways.study.results.custom_measures import Measure, resolve_measures
from bothways.study.results.measures import MEASURES, RATE_MEASURES
from bothways.study.results.results import Results

_FIRST_CHECK_REPS = 200
_INDEX_COLUMN = "cell_key"  # reserved, so that no grid has it

type McseTargets = dict[str | Measure, float]


def parse_mcse_targets(until: Any) -> McseTargets:
    """Validate `until`, and return it as a dict of Monte Carlo SEs by measure."""
    if not isinstance(until, Mapping) or not until:
        raise InputError(f'until must be like {{"coverage": 0.005}}, not {until!r}.')
    for measure, mcse in zip(resolve_measures(until), until.values()):
        if checks.validate_number(f"the target for {measure}", mcse) <= 0:
            raise InputError(f"the target for {measure} must be positive, not {mcse}.")
    return dict(until)


def _generate_schedule(max_reps: int) -> Iterator[int]:
    """Yield fixed replicate counts about 20% apart, so that stopping depends only on the data."""
    reps = _FIRST_CHECK_REPS
    while reps < max_reps:
        yield reps
        reps += max(100, reps // 500 * 100)
    yield max_reps


def run_until_targets(
    runner: Runner,
    cells: Sequence[Cell],
    max_reps: int,
    mcse_targets: McseTargets,
    build_results: Callable[[Sequence[Cell], Mapping[str, range]], Results],
) -> tuple[list[int], list[Cell]]:
    """Return each cell's replicate count, and the cells that miss a target at `max_reps`.

    `build_results` takes cells, and their replicates by cell key.
    """
    reps_by_cell, active_cells = dict.fromkeys((cell.key for cell in cells), 0), list(cells)
    targets = dict(zip(resolve_measures(mcse_targets), mcse_targets.values()))
    for reps in _generate_schedule(max_reps):
        runner.compute_missing([(cell, reps) for cell in active_cells])
        reps_by_cell |= dict.fromkeys((cell.key for cell in active_cells), reps)
        indexed_cells = [
            replace(cell, labels={**cell.labels, _INDEX_COLUMN: index})
            for index, cell in enumerate(active_cells)
        ]
        replicates_by_cell = {cell.key: range(reps) for cell in active_cells}
        rows = build_results(indexed_cells, replicates_by_cell).summary(list(mcse_targets))
        if reps <= _FIRST_CHECK_REPS and (missing := targets.keys() - set(rows["measure"])):
            raise InputError(
                f"until asks for {min(missing)}, which these methods and this truth do not give."
            )
        # The rate (k + 2)/(R + 4) prevents an MCSE of zero after an initial run of successes.
        # Any other measure is a rate if it has a rate's MCSE.
        value, count = rows["value"], rows["reps"]
        is_rate = np.isclose(rows["mcse"] ** 2 * count, value * (1 - value), rtol=1e-9, atol=0)
        rate = ((value * count + 2) / (count + 4)).clip(0, 1)
        mcse = np.sqrt(rate * (1 - rate) / count)
        is_rate &= ~rows["measure"].isin(MEASURES)
        mcse = mcse.where(is_rate | rows["measure"].isin(RATE_MEASURES), rows["mcse"])
        unmet_indices = set(rows[_INDEX_COLUMN][~(mcse <= rows["measure"].map(targets))])
        stopped = ((c, max_reps) for i, c in enumerate(active_cells) if i not in unmet_indices)
        runner.progress.add_total(-runner.count_missing(stopped))
        if not (active_cells := [c for i, c in enumerate(active_cells) if i in unmet_indices]):
            break
    return list(reps_by_cell.values()), active_cells
