"""Update a store's manifest with the cells and methods of the study that opens it."""

from collections.abc import Iterable

from bothways.core.errors import InputError
from bothways.study.definition.variants import MethodCell, get_columns_key
from bothways.study.storage.manifest import FORMAT_VERSION, Manifest, has_method_changed
from bothways.study.storage.store import Store


def reconcile_manifest(store: Store, current: Manifest) -> None:
    """Register the cells and methods of `current`, and index the stored files.

    Methods whose fingerprint has changed and corrupt files are quarantined.
    """
    stored = store.manifest
    if stored["seed"] != current["seed"]:
        raise InputError(
            f'"{store.directory}" holds a study with seed {stored["seed"]}, not seed '
            f"{current['seed']}. Use a new directory, or restore the seed. bothways.load still "
            "opens it."
        )
    for subdirectory in ("estimates", "digests"):
        (store.directory / subdirectory).mkdir(exist_ok=True)
    if is_format_1 := stored["format_version"] < FORMAT_VERSION:
        store.back_up_manifest("format-1")
    _register_methods(store, current["methods"])
    stored["method_cells"] = merge_method_cells(stored["method_cells"], current["method_cells"])
    stored["cells"], stored["shards"] = stored["cells"] | current["cells"], current["shards"]
    store.index_files()
    if is_format_1:
        stored["format_version"] = FORMAT_VERSION
        for key, label in store.spans:
            stored["unverified"].setdefault(label, []).append(key)
    store.save_manifest()


def merge_method_cells(stored: Iterable[MethodCell], current: list[MethodCell]) -> list[MethodCell]:
    """Return the distinct cells of `current`, after those of `stored` that have the same keys."""
    keys = {name for cell in current for name in cell}
    cells = [cell for cell in stored if cell.keys() == keys] + current
    return list({get_columns_key(cell): cell for cell in cells}.values())


def _register_methods(store: Store, current: Manifest) -> None:
    """Add the entries `current`, and remove those of methods that have changed."""
    stored = store.manifest["methods"]
    fingerprints = {method["name"]: method["fingerprint"] for method in current.values()}
    removed_labels = set()
    for label, method in stored.items():
        fingerprint = method.get("fingerprint")
        is_outdated = fingerprint and fingerprint != fingerprints.get(method["name"], fingerprint)
        if is_outdated or (label in current and has_method_changed(method, current[label])):
            store.discard_variant(label)
            removed_labels.add(label)
    labels_by_id = {method["id"]: label for label, method in stored.items()}
    for label, method in current.items():
        if label in removed_labels or label not in stored:
            # A label has the level only if it was in a list, so files can pass to another label.
            removed_labels.add(labels_by_id.get(method["id"]))
            stored[label] = method
    for label in (removed_labels & stored.keys()) - current.keys():
        del stored[label]
