"""Load a store as `Results`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from os import PathLike

from bothways.core.errors import InputError, format_list
from bothways.report.metadata import Metadata
from bothways.report.progress import print_notice
from bothways.study.definition.variants import matches_method_cell
from bothways.study.results.layout import ResultLayout, collect_terms_by_label
from bothways.study.results.results import Results
from bothways.study.storage.chunks import MemoryStore, select_spans
from bothways.study.storage.manifest import METHOD_SETTINGS, Manifest
from bothways.study.storage.merging import merge_stores
from bothways.study.storage.store import resolve_store_directory


def load(store: str | PathLike[str] | Iterable[str | PathLike[str]]) -> Results:
    """Load every result in a store, without running any code or modifying the directory.

    Parameters
    ----------
    store : path or list of paths
        The directory that was passed to `Study.run`, or several that hold parts of one study.

    Returns
    -------
    Results
        Its `notes` report missing shards, damaged files, and results that are not comparable.

    Raises
    ------
    InputError
        If `store` is not a store, is from a newer version, or has no readable results; or if
        the stores hold different studies.
    RunError
        If the operating system cannot read a file.

    Examples
    --------
    >>> import tempfile, bothways as bw
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = bw.Study(bw.scenarios.Binomial(), ["wilson"]).run(100, store=directory)
    ...     len(load(directory).estimates)
    100
    """
    paths = (
        [store] if isinstance(store, str | PathLike) or not isinstance(store, Iterable) else store
    )
    if not (directories := list(dict.fromkeys(map(resolve_store_directory, paths)))):
        raise InputError("store is an empty list. Give at least one directory.")
    merged = merge_stores(directories)
    manifest, reader = merged.manifest, merged.results
    methods, cells = manifest["methods"], manifest["cells"]
    notes = [
        print_notice(
            f'"{path}" is damaged, so its replicates are missing. Run the study again to restore '
            "them."
        )
        for path in merged.corrupt_paths
    ]
    notes += [
        print_notice(note)
        for plan in merged.shard_plans
        if (note := plan.describe_missing_shards(reader))
    ]
    labels = [label for label in methods if any(reader.spans[key, label] for key in cells)]
    if not labels:
        raise InputError(f'the store "{store}" holds no readable results. Run the study first.')
    reps_by_cell = {
        key: max(stops)
        for key in cells
        if (stops := [span.stop for label in labels for span in reader.spans[key, label]])
    }
    notes += _describe_inconsistencies(manifest, reader, labels, reps_by_cell)
    unverified = {(key, label) for label, keys in manifest["unverified"].items() for key in keys}
    is_paired = all(
        len({(key, label) in unverified for label in labels if reader.spans[key, label]}) == 1
        for key in reps_by_cell
    )
    if not is_paired:
        notes.append(
            "The methods are not known to have seen the same data, so they are not compared "
            "replicate by replicate. Run the study with all of its methods to verify them."
        )
    replicates_by_cell = {key: range(stop) for key, stop in reps_by_cell.items()}
    reps = [
        max(
            sum(s.stop - s.start for s in select_spans(reader.spans[key, k], replicates))
            for k in labels
        )
        for key, replicates in replicates_by_cell.items()
    ]
    layout = _build_layout(manifest, reader, labels)
    metadata = Metadata(
        methods={methods[label]["name"]: methods[label]["description"] for label in labels},
        schools={methods[label]["name"]: methods[label]["school"] for label in labels},
        reps=(min(reps), max(reps)),
        **manifest["about"],
    )
    levels = list(dict.fromkeys(cell["level"] for cell in layout.method_cells if "level" in cell))
    if levels:
        metadata = replace(metadata, level=levels[0], levels=levels if len(levels) > 1 else ())
    return Results(
        layout.expand_cells(cells[key] for key in reps_by_cell),
        layout.build_source(replicates_by_cell, reader.spans, is_paired),
        layout.relabel_metadata(metadata),
        notes,
    )


def _build_layout(manifest: Manifest, store: MemoryStore, labels: list[str]) -> ResultLayout:
    """Arrange the variants `labels`, including those of earlier method grids and levels."""
    methods = manifest["methods"]
    has_levels = any("level" in methods[label]["columns"] for label in labels)
    variants = {}
    for label in labels:
        level = methods[label].get("level", manifest["about"]["level"])
        columns = methods[label]["columns"] | ({"level": level} if has_levels else {})
        variants[label] = methods[label]["name"], columns
    method_cells = [
        cell
        for cell in manifest["method_cells"]
        if any(matches_method_cell(columns, cell) for _, columns in variants.values())
    ]
    for _, columns in sorted(variants.values(), key=lambda variant: -len(variant[1])):
        if not any(matches_method_cell(columns, cell) for cell in method_cells):
            method_cells.append(columns)
    terms_by_label = collect_terms_by_label(manifest["cells"], labels, store.spans)
    return ResultLayout(variants, method_cells, terms_by_label)


def _describe_inconsistencies(
    manifest: Manifest, store: MemoryStore, labels: list[str], reps_by_cell: dict[str, int]
) -> Iterator[str]:
    """Yield a note for each way in which the runs that wrote `store` differ."""
    if any(store.find_gaps(key, k, reps) for key, reps in reps_by_cell.items() for k in labels):
        yield "Some methods lack replicates; see the column reps."
    has_levels = any("level" in manifest["methods"][label]["columns"] for label in labels)
    for name in [k for k in (*METHOD_SETTINGS, "model") if not (has_levels and k == "level")]:
        values = {k: value for k in labels if (value := manifest["methods"][k].get(name))}
        if len(set(values.values())) > 1:
            description = format_list(f"{label} {value}" for label, value in values.items())
            yield f"The methods were run with a different {name}: {description}."
    states = [manifest["cell_states"].get(key, {}) for key in reps_by_cell]
    if len({(state.get("scenario"), state.get("truth_definition")) for state in states}) > 1:
        yield (
            "Some cells were last run with another version of the scenario or the truth. Run the "
            "study with all of its cells to verify them."
        )
