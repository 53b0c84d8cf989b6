from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import bothways as bw
from bothways.study.storage.digests import compare_digests, compute_digest


@dataclass
class Record:
    values: np.ndarray


CONTAINERS = {
    "array": lambda x: x,
    "matrix": lambda x: np.column_stack([np.full(len(x), 1e12), x]),
    "list": lambda x: x.tolist(),
    "tuple": lambda x: (len(x), "text", *x),
    "dict": lambda x: {"x": x, "large": np.full(3, 1e15)},
    "frame": lambda x: pd.DataFrame({"x": x, "group": "a"}),
    "series": pd.Series,
    "dataclass": Record,
    "namespace": lambda x: SimpleNamespace(x=x),
    "sample": bw.Sample,
    "non-finite": lambda x: np.append(x, [np.nan, np.inf, 1e308, 1e308]),
    "masked": lambda x: np.ma.masked_invalid(np.append(x, np.nan)),
    "complex": lambda x: 1 + 1j * x,
    "sparse": lambda x: sparse.csr_array(x[None]),
}


def have_equal_digests(first, second):
    return compare_digests(np.array([compute_digest(first)]), np.array([compute_digest(second)]))


@pytest.mark.parametrize("container", CONTAINERS)
def test_digest_ignores_rounding_and_detects_any_other_change(container):
    wrap, rng = CONTAINERS[container], np.random.default_rng(0)
    for _ in range(10):
        x = rng.normal(size=rng.integers(2, 300)) * 10.0 ** rng.integers(-100, 100)
        rounded = x * (1 + rng.uniform(-1e-14, 1e-14, len(x)))
        edited = x + 1e-5 * np.abs(x).max() * (np.arange(len(x)) == rng.integers(len(x)))
        assert have_equal_digests(wrap(x), wrap(rounded))
        for changed in (edited, x[::-1], x * (1 + 1e-6), -x, x[1:]):
            assert not have_equal_digests(wrap(x), wrap(changed))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"x": 1}, {"y": 1}),
        (np.array([2**62]), np.array([2**62 + 1])),
        (np.array([np.nan, 1.0]), np.array([1.0, np.nan])),
        (pd.DataFrame({"g": ["a", "b"]}), pd.DataFrame({"g": ["b", "a"]})),
        (pd.Series([1], ["a"]), pd.Series([1], ["b"])),
        ({1, 2}, {1, 3}),
    ],
)
def test_digest_compares_discrete_content_exactly(first, second):
    assert have_equal_digests(first, first)
    assert not have_equal_digests(first, second)
