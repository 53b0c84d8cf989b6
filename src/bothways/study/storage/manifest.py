"""A store's manifest.json, which identifies the study that produced its results.

Besides `format`, `format_version`, `seed` and `about`, it has these entries:

- `cells`: each cell's labels, by cell key.
- `cell_states`: by cell key, the fingerprints of the `scenario` and of the `truth_definition` that
  the cell was last verified with, and its `truth`.
- `methods`: by label, the prefix of its files (`id`), its `name`, the `fingerprint` of its
  definition, and its settings. A variant also has `columns`, and the fingerprint of its `tuning`.
- `method_cells`: the combinations of `method_grid` values and levels.
- `unverified`: by label, the cells whose estimates are not tied to digests of their data.
- `shards`: the `ShardPlan` of the latest run, if that was a shard.
- `seconds`: the duration of all runs, which sets the time budget for verification.
"""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from bothways.core import __version__
from bothways.core.errors import InputError, RunError
from bothways.methods.function_method import FunctionMethod
from bothways.report.metadata import Metadata
from bothways.study.definition.cells import Cell
from bothways.study.definition.fingerprint import compute_fingerprint
from bothways.study.definition.specification import StudySpecification
from bothways.study.definition.variants import MethodVariant
from bothways.study.storage.shards import ShardPlan

FORMAT, FORMAT_VERSION = "bothways-study", 2
MANIFEST_NAME = "manifest.json"
METHOD_SETTINGS = ("level", "alternative", "null")  # recorded by method: runs can differ in them

type Manifest = dict[str, Any]

# Code may mutate its captured values as it runs, by filling a cache or counting calls. That is not
# an edit, so a fingerprint taken after a run maps to the one taken before it.
_INITIAL_FINGERPRINTS: dict[str, str] = {}


def _list_dependencies(
    specification: StudySpecification, method_versions: Mapping[str, Any]
) -> list[Any]:
    """Return what the data depend on, what the truth does, and then what each method does."""
    scenario = specification.scenario
    if specification.has_library_scenario:
        scenario = [scenario, __version__]  # its fingerprint omits added fields at their defaults
    # A release of these libraries may change a random stream.
    dependencies: list[Any] = [[scenario, np.__version__, scipy.__version__], specification.truth]
    for name, method in {v.name: v.base for v in specification.variants.values()}.items():
        settings = [name, specification.alternative, specification.null, method_versions.get(name)]
        if isinstance(method, FunctionMethod):
            dependencies.append([*settings, method.function])
        else:
            draws = hasattr(method, "draws") and (method.draws or specification.draws)
            model = sorted(specification.model_keywords.items())
            dependencies.append([*settings, method, draws, __version__, *model])
    return dependencies


@contextmanager
def build_manifest(
    specification: StudySpecification,
    cells: Sequence[Cell],
    method_versions: Mapping[str, Any],
    study_metadata: Metadata,
    shard_plan: ShardPlan | None = None,
) -> Iterator[Manifest]:
    """Yield the manifest of a study, for the duration of a run.

    The fingerprints `scenario` and `truth_definition` are at its top level.
    """
    dependencies = _list_dependencies(specification, method_versions)
    fingerprints = [_INITIAL_FINGERPRINTS.get(f, f) for f in map(compute_fingerprint, dependencies)]
    metadata = dataclasses.asdict(study_metadata)
    descriptions, schools, _ = map(metadata.pop, ("methods", "schools", "reps"))
    fingerprints_by_name = dict(zip(descriptions, fingerprints[2:]))

    def describe_variant(variant: MethodVariant) -> dict[str, Any]:
        method, fingerprint = variant.base, fingerprints_by_name[variant.name]
        tuning = compute_fingerprint(Cell.from_values(variant.tuning_values).key)
        is_function = isinstance(method, FunctionMethod)
        return {
            "id": compute_fingerprint([fingerprint, tuning, variant.level]),
            "name": variant.name,
            "columns": dict(variant.columns),
            "fingerprint": fingerprint,
            "tuning": tuning,
            **{name: metadata[name] for name in METHOD_SETTINGS},
            "level": variant.level,
            "takes_truth": isinstance(method, FunctionMethod) and "truth" in method.parameters,
            "model": "" if is_function else specification.describe_model(),
            "school": schools[variant.name],
            "description": descriptions[variant.name],
        }

    try:
        yield {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "seed": specification.seed,
            "scenario": fingerprints[0],
            "truth_definition": fingerprints[1],
            "about": metadata,
            "methods": {
                label: describe_variant(variant)
                for label, variant in specification.variants.items()
            },
            "method_cells": list(specification.method_cells),
            "cells": {cell.key: cell.labels for cell in cells},
            "cell_states": {},
            "unverified": {},
            "seconds": 0.0,
            "shards": shard_plan and dataclasses.asdict(shard_plan),
        }
    finally:
        _INITIAL_FINGERPRINTS.update(zip(map(compute_fingerprint, dependencies), fingerprints))


def has_method_changed(stored: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    """Compare two entries of `methods`. Of a format 1 entry, only the settings are comparable."""
    names = ["fingerprint", "tuning", "level"] if "fingerprint" in stored else METHOD_SETTINGS
    return any(stored.get(name, current[name]) != current[name] for name in names)


def _escape_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escape_non_finite(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    return value


def encode_manifest(manifest: Manifest) -> bytes:
    """Return strict JSON, in which a non-finite number is like `{"$float": "inf"}`."""
    return json.dumps(_escape_non_finite(manifest), indent=1, allow_nan=False).encode()


def read_manifest(store_directory: Path) -> Manifest:
    """Return a manifest of format 1 or 2, with every entry of format 2."""
    path = store_directory / MANIFEST_NAME
    try:
        manifest = json.loads(
            path.read_bytes(),
            object_hook=lambda item: float(item["$float"]) if item.keys() == {"$float"} else item,
        )
        format_version = int(manifest["format_version"]) if manifest["format"] == FORMAT else 0
        is_valid = format_version and {"seed", "cells", "methods", "about"} <= manifest.keys()
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(
            f'"{store_directory}" is not a stored study: {path.name}: {error.strerror}.'
        ) from None
    except OSError as error:
        raise RunError(f'cannot read "{path}": {error.strerror}.') from error
    except ValueError, KeyError, TypeError:
        format_version, is_valid = 0, False
    if format_version > FORMAT_VERSION:
        raise InputError(
            f'"{store_directory}" has format version {format_version}, from a newer bothways. '
            "Upgrade to open it."
        )
    if not is_valid:
        raise InputError(
            f'"{path}" is damaged, or is not a study\'s manifest. Restore it or use a new '
            "directory; the Parquet files under estimates/ are still readable."
        )
    for label, method in manifest["methods"].items():
        manifest["methods"][label] = {"name": label, "columns": {}, **method}
    return {"method_cells": [{}], "cell_states": {}, "unverified": {}, "seconds": 0.0, **manifest}
