"""Exact studies: evaluate each outcome once, and weight it by its probability in each cell."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, product
from operator import attrgetter
from time import perf_counter
from typing import Any

import numpy as np

from bothways.core.data import Array
from bothways.core.protocols import Context
from bothways.methods.base import BuiltIn
from bothways.methods.evaluate import evaluate_method, uses_quadrature
from bothways.methods.function_method import FunctionMethod, ResultCollector
from bothways.models.count_batches import CountBatch
from bothways.report.progress import Progress
from bothways.scenarios.discrete import DiscreteScenario
from bothways.study.definition.cells import Cell
from bothways.study.definition.fingerprint import compute_fingerprint
from bothways.study.definition.specification import StudySpecification, select_term_values
from bothways.study.execution.preflight import BrokenMethodError
from bothways.study.execution.replicates import build_function_chunk
from bothways.study.results.layout import ResultLayout
from bothways.study.results.measures import ResultBlock
from bothways.study.results.sources import CellGroup, Failure, build_block, list_failures
from bothways.study.results.supports import (
    NotEnumerableError,
    Support,
    build_supports,
    estimate_outcome_cost,
)
from bothways.study.storage.chunks import (
    TRUE_VALUE_INDEX,
    VALUE_COLUMNS,
    ResultChunk,
    collect_terms,
    join_chunks,
)

_MAX_TILE_WEIGHTS = 2**17


class Enumeration:
    """The results of an exact study, for each outcome and method."""

    is_exact = True

    def __init__(
        self, specification: StudySpecification, cells: Sequence[Cell], progress: Progress
    ) -> None:
        if not isinstance(specification.scenario, DiscreteScenario):
            raise NotEnumerableError(
                "an exact study needs a scenario of counts: Binomial, TwoBinomials, "
                "PairedBinomials, Rate or TwoRates. Use simulation instead, with run(reps) or "
                "--reps."
            )
        for label, method in specification.methods.items():
            if isinstance(method, FunctionMethod) and method.takes_rng:
                raise NotEnumerableError(
                    f'method "{label}" takes rng, so it cannot be enumerated. Use run(reps).'
                )
        scenarios: list[Any] = [specification.get_scenario(cell) for cell in cells]
        labels = list(specification.methods)
        self._truths = [specification.compute_truth(cell, s) for cell, s in zip(cells, scenarios)]
        self._supports: list[Support] = []
        chunks: dict[int, dict[str, ResultChunk]] = {}
        arguments = [
            {label: specification.get_method_arguments(label, cell, truth) for label in labels}
            for cell, truth in zip(cells, self._truths)
        ]
        first_cells: dict[tuple[str, str, str], int] = {}
        variants = [
            first_cells.setdefault(
                (
                    scenario.kind,
                    compute_fingerprint(by_label) if any(by_label.values()) else "",
                    repr(specification.bind_null(cell).null),
                ),
                i,
            )
            for i, (cell, scenario, by_label) in enumerate(zip(cells, scenarios, arguments))
        ]
        methods = list(specification.methods.values())
        supports = build_supports(methods, scenarios, variants)
        outcome_count = sum(support.bound_size() for support in supports)
        outcome_cost = estimate_outcome_cost(methods, scenarios[0].kind, outcome_count)
        progress.add_total(outcome_count * outcome_cost)
        get_variant = attrgetter("variant")
        for variant, group in groupby(sorted(supports, key=get_variant), get_variant):
            members = list(group)
            batches = [support.scenario.build_counts(support.build_counts()) for support in members]
            offsets = np.cumsum([0, *map(len, batches)]).tolist()
            self._supports += [replace(s, offset=offset) for s, offset in zip(members, offsets)]
            counts = CountBatch.concatenate_batches(batches)
            bound = specification.bind_null(cells[variant])
            chunks[variant] = {
                label: evaluate_outcomes(bound, label, counts, progress, arguments[variant][label])
                for label in labels
            }
        terms_by_label = {k: collect_terms([each[k] for each in chunks.values()]) for k in labels}
        self.layout = layout = ResultLayout.from_specification(specification, terms_by_label)
        self.labels = list(layout.outputs)
        # By variant and method cell. A cell of the results is a pair of a cell and a method cell.
        self._chunks = {
            (variant, index): {
                shown_label: output.select_results(chunks[variant][labels_by_name[output.name]])
                for shown_label, output in layout.outputs.items()
            }
            for variant in chunks
            for index, labels_by_name in enumerate(layout.labels_by_method_cell)
        }
        self._method_cell_count = len(layout.method_cells)
        self._locations = {
            cell: (s, i) for s in self._supports for i, cell in enumerate(s.cells.tolist())
        }
        # The built-in tests, by the keys of `_chunks` and the label, for p-values on demand.
        self._tests: dict[tuple[int, int, str], tuple[BuiltIn, Context]] = {}
        for (variant, index), chunks_by_label in self._chunks.items():
            bound, kind = specification.bind_null(cells[variant]), scenarios[variant].kind
            for name, chunk in chunks_by_label.items():
                label = layout.labels_by_method_cell[index][layout.outputs[name].name]
                method = specification.methods[label]
                if isinstance(method, BuiltIn) and method.school == "frequentist":
                    context = bound.create_context(label, chunk.terms, kind)
                    self._tests[variant, index, name] = method, context

    def _select_outcomes(
        self, support: Support, method_cell: int, index: Array
    ) -> list[ResultChunk]:
        is_contiguous = index[-1] - index[0] + 1 == len(index)
        selection = slice(index[0], index[-1] + 1) if is_contiguous else index
        chunks = self._chunks[support.variant, method_cell].values()
        return [chunk.take_replicates(selection, 0) for chunk in chunks]

    def build_groups(self, reference: str, complete: bool) -> list[CellGroup]:
        def generate_blocks(
            support: Support, method_cell: int, tile: slice, series: list[tuple[str, str]]
        ) -> Iterator[ResultBlock]:
            index, weight = support.compute_weights(tile)
            block = build_block(
                series, [self._select_outcomes(support, method_cell, index)], reference, complete
            )
            terms = [term for _, term in series]
            truth = np.array(
                [select_term_values(self._truths[cell], terms) for cell in support.cells[tile]]
            )
            yield replace(block, truth=truth.T[..., None], weight=weight)

        groups = []
        for support, method_cell in product(self._supports, range(self._method_cell_count)):
            chunks = self._chunks[support.variant, method_cell]
            series = [(label, term) for label, chunk in chunks.items() for term in chunk.terms]
            for tile in support.split_tiles(_MAX_TILE_WEIGHTS):
                groups.append(
                    CellGroup(
                        (support.cells[tile] * self._method_cell_count + method_cell).tolist(),
                        series,
                        partial(generate_blocks, support, method_cell, tile, series),
                    )
                )
        return groups

    def read_chunks(
        self, cell_index: int, label: str, needs_p_values: bool = False
    ) -> Iterator[tuple[ResultChunk, Mapping[str, Array]]]:
        cell, method_cell = divmod(cell_index, self._method_cell_count)
        support, index, columns = self._build_outcomes(cell)
        chunk = self._chunks[support.variant, method_cell][label].take_replicates(index, 0)
        chunk.values[TRUE_VALUE_INDEX] = select_term_values(self._truths[cell], chunk.terms)[
            :, None
        ]
        if needs_p_values and (test := self._tests.get((support.variant, method_cell, label))):
            batch = support.scenario.build_counts(support.build_counts(index))
            estimates = evaluate_method(test[0], batch, replace(test[1], shared={}))
            chunk.values[VALUE_COLUMNS.index("p_value")].T[:] = estimates.p_value
        yield chunk, columns

    def _build_outcomes(self, cell: int) -> tuple[Support, Array, dict[str, Array]]:
        """Return a cell's support, its outcomes' indices, and the columns that describe them."""
        support, position = self._locations[cell]
        index, weight = support.compute_weights(slice(position, position + 1))
        counts = dict(zip(support.scenario.count_names, support.build_counts(index).T))
        return support, index, {"rep": np.arange(len(index)), **counts, "probability": weight[0]}

    def _iterate_outcomes(self) -> Iterator[tuple[int, str, ResultChunk, Mapping[str, Array]]]:
        for cell in sorted(self._locations):
            support, index, columns = self._build_outcomes(cell)
            for method_cell in range(self._method_cell_count):
                cell_index = cell * self._method_cell_count + method_cell
                for label, chunk in zip(
                    self.labels, self._select_outcomes(support, method_cell, index)
                ):
                    yield cell_index, label, chunk, columns

    def iterate_chunks(self) -> Iterator[tuple[int, str, ResultChunk, Mapping[str, Array]]]:
        for cell, label, chunk, columns in self._iterate_outcomes():
            values, truth = chunk.values.copy(), self._truths[cell // self._method_cell_count]
            values[TRUE_VALUE_INDEX] = select_term_values(truth, chunk.terms)[:, None]
            yield cell, label, replace(chunk, values=values), columns

    def count_failures(self) -> Iterator[Failure]:
        if any(c.status_codes.any() for chunks in self._chunks.values() for c in chunks.values()):
            for cell, label, chunk, columns in self._iterate_outcomes():
                yield from list_failures(cell, label, chunk, columns["probability"])


def evaluate_outcomes(
    specification: StudySpecification,
    label: str,
    data: CountBatch,
    progress: Progress,
    arguments: Mapping[str, Any] = frozendict(),
) -> ResultChunk:
    """Evaluate the method `label` on every outcome in `data`, in batches."""
    method, chunks = specification.methods[label], []
    outcome_cost = estimate_outcome_cost([method], data.kind, len(data))
    is_interpolated = uses_quadrature(method, data.kind)
    batch_size = 2**20 if is_interpolated else int(max(2**12, 2**20 / outcome_cost))
    for start in range(0, len(data), batch_size):
        batch, start_time = data.select_datasets(slice(start, start + batch_size)), perf_counter()
        context = specification.create_context(label, data.terms, data.kind)
        reps = range(start, start + len(batch))
        if isinstance(method, FunctionMethod):
            collector = ResultCollector(method, context, batch.terms)
            collector.evaluate_batch(batch, arguments)
            chunks.append(build_function_chunk(specification, label, collector, data.kind, reps))
        else:
            # No measure needs a p-value, and some cost more than the interval.
            result = evaluate_method(
                method, batch, replace(context, null=np.array([np.nan]), is_enumeration=True)
            )
            seconds, truth = perf_counter() - start_time, np.array(np.nan)
            chunks.append(
                ResultChunk.from_estimates(result, batch.terms, truth, context.null, reps, seconds)
            )
        progress.add_completed(len(batch) * outcome_cost)
    combined = join_chunks(chunks, collect_terms(chunks), range(len(data)))
    if isinstance(method, FunctionMethod) and combined.failed.all():
        raise BrokenMethodError(
            f'method "{label}" failed on every outcome.\n{combined.describe_first_status()}'
        )
    return combined
