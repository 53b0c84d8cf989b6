"""Simulate a study: open and verify its store, and compute the results that the store lacks."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

from bothways.core.errors import build_unknown_name_error, format_count
from bothways.methods.function_results import split_qualified_term
from bothways.report.metadata import Metadata
from bothways.report.progress import Progress, print_notice
from bothways.study.definition.cells import Cell
from bothways.study.definition.specification import StudySpecification
from bothways.study.execution.preflight import run_preflight_check
from bothways.study.execution.runner import Runner
from bothways.study.execution.stacking import MAX_BLOCK_SIZE
from bothways.study.execution.task_data import Task
from bothways.study.execution.verification import StoreVerifier
from bothways.study.results.layout import ResultLayout, collect_terms_by_label
from bothways.study.results.results import Results
from bothways.study.stopping import McseTargets, run_until_targets
from bothways.study.storage.chunks import MemoryStore
from bothways.study.storage.digests import compare_digests
from bothways.study.storage.locking import open_store
from bothways.study.storage.manifest import build_manifest
from bothways.study.storage.shards import ShardPlan
from bothways.study.storage.store import Store, resolve_store_directory


def run_simulation(
    specification: StudySpecification,
    cells: Sequence[Cell],
    reps: int,
    *,
    mcse_targets: McseTargets | None,
    store: str | PathLike[str] | None,
    method_versions: Mapping[str, Any],
    metadata: Metadata,
    workers: int | None,
    executor: Any,
    shard: tuple[int, int] | None,
) -> Results:
    """Return the results of `Study.run`, whose parameters these are."""
    result_store, plan = MemoryStore(), shard and _plan_shards(specification, cells, reps, shard[1])
    try:
        with ExitStack() as stack:
            if store is not None:
                manifest = stack.enter_context(
                    build_manifest(specification, cells, method_versions, metadata, plan)
                )
                directory = resolve_store_directory(store)
                result_store = stack.enter_context(open_store(directory, manifest, shard))
            progress = stack.enter_context(Progress("Simulating"))
            runner = Runner(specification, result_store, progress, workers, executor)
            stack.enter_context(closing(runner))
            simulate = partial(_simulate_cells, runner, cells, reps, mcse_targets, metadata)
            if plan and shard:
                simulate = partial(_simulate_shard, runner, cells, plan, shard[0])
            if isinstance(result_store, Store):
                verifier = StoreVerifier(runner, result_store, manifest, cells, reps)
                verifier.verify_store([k for k, v in method_versions.items() if v is not None])
                with result_store.record_duration():
                    replicates_by_cell, notes = verifier.retry_on_change(simulate)
                notes = result_store.notes + notes
            else:
                replicates_by_cell, notes = simulate()
    except KeyboardInterrupt as error:
        print_notice(_describe_interruption(result_store, error))
        raise
    notes += map(
        print_notice, [*sorted(runner.notes), *_describe_unused_terms(specification, result_store)]
    )
    return _build_results(specification, result_store, metadata, cells, replicates_by_cell, notes)


def _build_results(
    specification: StudySpecification,
    result_store: MemoryStore,
    metadata: Metadata,
    cells: Sequence[Cell],
    replicates_by_cell: Mapping[str, range],
    notes: Sequence[str] = (),
) -> Results:
    replicate_counts = list(map(len, replicates_by_cell.values()))
    terms_by_label = collect_terms_by_label(
        replicates_by_cell, specification.methods, result_store.spans
    )
    layout = ResultLayout.from_specification(specification, terms_by_label)
    metadata = replace(metadata, reps=(min(replicate_counts), max(replicate_counts)))
    return Results(
        layout.expand_cells(cell.labels for cell in cells if cell.key in replicates_by_cell),
        layout.build_source(replicates_by_cell, result_store.spans),
        layout.relabel_metadata(metadata),
        notes,
    )


def _simulate_cells(
    runner: Runner,
    cells: Sequence[Cell],
    reps: int,
    mcse_targets: McseTargets | None,
    metadata: Metadata,
) -> tuple[dict[str, range], list[str]]:
    """Compute the missing results. Return the replicates by cell key, and any notes."""
    targets = [(cell, reps) for cell in cells]
    runner.progress.add_total(runner.count_missing(targets) - runner.progress.remaining)
    run_preflight_check(runner, cells, reps)
    if mcse_targets is None:
        runner.compute_missing(targets)
        return {cell.key: range(reps) for cell in cells}, []
    build_results = partial(_build_results, runner.specification, runner.store, metadata)
    replicate_counts, capped_cells = run_until_targets(
        runner, cells, reps, mcse_targets, build_results
    )
    note = (
        f"{format_count(len(capped_cells), 'cell')} reached the cap of {reps:,} replicates "
        "before the requested Monte Carlo SE."
    )
    replicates_by_cell = {cell.key: range(count) for cell, count in zip(cells, replicate_counts)}
    return replicates_by_cell, [note] if capped_cells else []


def _plan_shards(
    specification: StudySpecification, cells: Sequence[Cell], reps: int, count: int
) -> ShardPlan:
    """Divide by blocks, or by replicates if a user's method is likely to take most of the time."""

    def get_block_size(cell: Cell) -> int:
        if len(specification.built_ins) < len(specification.methods):
            return 1
        has_blocks = specification.has_built_in_scenario
        return specification.get_scenario(cell).block if has_blocks else MAX_BLOCK_SIZE

    block_sizes = {cell.key: get_block_size(cell) for cell in cells}
    return ShardPlan.from_block_sizes(count, reps, block_sizes, list(specification.methods))


def _simulate_shard(
    runner: Runner, cells: Sequence[Cell], plan: ShardPlan, index: int
) -> tuple[dict[str, range], list[str]]:
    """Compute the missing results of the shard `index`, and return what `_simulate_cells` does."""
    ranges = plan.select_replicates(index)
    runner.first_replicates = {key: replicates.start for key, replicates in ranges.items()}
    targets = [(cell, ranges[cell.key].stop) for cell in cells if cell.key in ranges]
    runner.progress.add_total(runner.count_missing(targets) - runner.progress.remaining)
    if runner.store.records_digests:
        _record_common_digest(runner, min(cells, key=lambda cell: cell.key))
    run_preflight_check(runner, cells, plan.reps, (targets[0][0], ranges[targets[0][0].key]))
    runner.compute_missing(targets)
    note = (
        f"These are the results of shard {index} of {plan.count:,} alone. bothways.load, or "
        "bothways summarize, merges the shards in a store."
    )
    return {cell.key: ranges[cell.key] for cell, _ in targets}, [note] * (plan.count > 1)


def _record_common_digest(runner: Runner, cell: Cell) -> None:
    """Store the digest of one replicate in every shard, which shows whether their inputs differ."""
    task = Task(cell, (), range(1), compute_digests=True)
    (indices, first), (_, second) = (runner.run_single_task(task).digests for _ in range(2))
    if compare_digests(first, second):
        runner.store.add_digests(cell.key, indices, first)


def _describe_unused_terms(specification: StudySpecification, store: MemoryStore) -> list[str]:
    """Return a note for each term of `truth` or `null` that no method returned."""
    terms = {
        split_qualified_term(term)[1]: None
        for spans in store.spans.values()
        for s in spans
        for term in s.terms
    }
    return [
        f"{name} is partly unused: {build_unknown_name_error('term', term, filter(None, terms))}"
        for name, values_by_term in (("truth", specification.truth), ("null", specification.null))
        if isinstance(values_by_term, dict)
        for term in values_by_term
        if term not in terms
    ]


def _describe_interruption(store: MemoryStore, error: KeyboardInterrupt) -> str:
    outcome = "Nothing was kept. Pass store= (or --store) to keep completed work."
    if isinstance(store, Store):
        outcome = (
            f'The store "{store.directory}" holds {format_count(store.count_results(), "result")}. '
            "Run the study again with the same store to resume."
        )
    return " ".join(["Interrupted.", *getattr(error, "__notes__", ()), outcome])
