"""Read one or more stores of a study as a single set of results, without modifying them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bothways.core.errors import InputError
from bothways.study.storage import parquet
from bothways.study.storage.chunks import MemoryStore
from bothways.study.storage.digests import DigestTable
from bothways.study.storage.manifest import Manifest, read_manifest
from bothways.study.storage.reconciliation import merge_method_cells
from bothways.study.storage.shards import ShardPlan
from bothways.study.storage.store import Store

_STUDY_ENTRIES = {
    "seed": "seeds",
    "scenario": "scenarios, or in the versions of bothways, NumPy or SciPy",
    "truth_definition": "truths",
}


@dataclass(frozen=True)
class MergedStores:
    """The union of some stores' manifests and `results`, and their distinct `shard_plans`."""

    manifest: Manifest
    results: MemoryStore
    corrupt_paths: list[Path]
    shard_plans: list[ShardPlan]


def _find_difference(merged: Manifest, other: Manifest) -> str:
    """Return what makes `other` a different study from `merged`, or ""."""
    for name, subject in _STUDY_ENTRIES.items():
        if merged.get(name) != other.get(name):
            return subject
    if merged["about"]["truth"] != other["about"]["truth"]:
        return "truths"
    fingerprints = {m["name"]: m.get("fingerprint") for m in merged["methods"].values()}
    for label, method in other["methods"].items():
        fingerprint, known = method.get("fingerprint"), merged["methods"].get(label, method)
        is_equal = all(known.get(k) == method.get(k) for k in ("tuning", "level"))
        is_equal &= bool(fingerprint) or known["id"] == method["id"]  # format 1 has only an id
        if not is_equal or fingerprints.get(method["name"], fingerprint) != fingerprint:
            return f'definitions or settings of method "{method["name"]}"'
    keys = {json.dumps(labels, sort_keys=True): key for key, labels in merged["cells"].items()}
    for key, labels in other["cells"].items():
        if key not in merged["cells"] and json.dumps(labels, sort_keys=True) in keys:
            return f"objects for the cell {labels}"
    return ""


def _validate_digests(stores: Sequence[Store]) -> None:
    """Raise InputError if two files have different digests of the same replicate."""
    table = DigestTable()
    for store in stores:
        for path in store.list_digest_files():
            with suppress(parquet.CorruptFileError):
                for key, (indices, digests) in parquet.read_digests(path).items():
                    if not table.matches_digests(key, indices, digests):
                        raise InputError(
                            f'the runs that wrote "{store.directory}" and the other results saw '
                            "different data for the same replicate, so they are different studies. "
                            "Check the files and libraries that the scenario uses, and rerun it."
                        )
                    table.add_digests(key, indices, digests)


def merge_stores(directories: Sequence[Path]) -> MergedStores:
    """Return the results in `directories`. Raise InputError if they are of different studies."""
    stores = [Store(directory, read_manifest(directory)) for directory in directories]
    manifest, results = read_manifest(directories[0]), MemoryStore()
    for store in stores[1:]:
        other = store.manifest
        if difference := _find_difference(manifest, other):
            raise InputError(
                f'"{store.directory}" holds a different study from "{directories[0]}" or another '
                f"of the stores: they differ in their {difference}. Load them separately."
            )
        for name in ("methods", "cells", "cell_states"):
            manifest[name] |= other[name]
        manifest["method_cells"] = merge_method_cells(
            manifest["method_cells"], other["method_cells"]
        )
        for label, keys in other["unverified"].items():
            manifest["unverified"].setdefault(label, []).extend(keys)
    plans = {json.dumps(plan): plan for store in stores if (plan := store.manifest.get("shards"))}
    if plans or len(stores) > 1:
        _validate_digests(stores)
    corrupt_paths, cached_count = [], 0
    for store in stores:
        store.cached_count = cached_count  # the limit on memory applies to all stores together
        corrupt_paths += store.index_methods(store.manifest["methods"])
        cached_count = store.cached_count
        for key, spans in store.spans.items():
            results.spans[key] += spans
    return MergedStores(manifest, results, corrupt_paths, [ShardPlan(**p) for p in plans.values()])
