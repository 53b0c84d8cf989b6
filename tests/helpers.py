"""Shared test helpers: optional reference files, table lookups and simulated data."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

PROJECT_DIRECTORY = Path(__file__).parents[1]
EXAMPLES_DIRECTORY = PROJECT_DIRECTORY / "examples"


def get_reference_path(name):
    """Return the path of the reference file `name`, or skip the test if it does not exist."""
    path = PROJECT_DIRECTORY.parent / "shared" / "reference" / name
    if not path.exists():
        pytest.skip(f"the reference file {name} is not available")
    return path


def load_expected_values(name):
    """Return the reference values of the data set `name`, and the path of its data file."""
    values = json.loads(get_reference_path("regression/expected.json").read_text())["datasets"][
        name
    ]
    return values, get_reference_path(f"regression/{values['file']}")


def select_method_rows(result, method):
    return result.table[result.table["method"] == method].set_index("term")


def get_limits(table):
    return table[["conf_low", "conf_high"]].to_numpy()


def select_measure(summary, name, **filters):
    selected = summary[summary["measure"] == name]
    for column, value in filters.items():
        selected = selected[selected[column] == value]
    return selected


def generate_linear_data(n=60, seed=0, group_count=12):
    rng = np.random.default_rng(seed)
    x, z, g = rng.normal(size=n), rng.exponential(size=n), rng.permutation(n) % group_count
    y = 1 + 2 * x - z + rng.normal(size=n) * (0.5 + abs(x))
    event = (rng.random(n) < 1 / (1 + np.exp(-x))).astype(int)
    return pd.DataFrame({"y": y, "x": x, "z": z, "g": g, "event": event})


def build_weighted_data():
    """Return 36 deterministic rows, with weights w, trials m, and crossed clusters a and b."""
    i = np.arange(36)
    x, a, m, count = np.sin(i * 1.7) + i / 30, i // 6, 2 + i % 4, (3 * i * i + i // 3) % 7
    columns = {"x": x, "w": 0.5 + i * 7 % 5 / 2, "a": a, "b": (i * i + i // 4) % 5, "m": m}
    responses = {"y": x + np.cos(i * 2.3) + a / 3, "count": count, "events": count % (m + 1)}
    return pd.DataFrame(columns | responses)


def build_design_matrix(frame):
    return np.column_stack([np.ones(len(frame)), frame["x"], frame["z"]])
