"""The model of two binary outcomes on the same units.

Its table is a, b, c, d: the pairs with both, only the first, only the second and neither.
"""

import numpy as np

from bothways.core.data import Array
from bothways.models.base import Estimand
from bothways.models.count_batches import PairedCounts
from bothways.models.group_contrast import CountTable, GroupContrast


class _PairedDifference(GroupContrast):
    def build_tables(self, data: PairedCounts) -> tuple[CountTable, CountTable]:
        a, b, c, d = (array[:, None] for array in data.arrays.values())
        return (a, b, c, d), (a, c, b, d)

    def compute_sample_value(
        self, a: Array, b: Array, c: Array, d: Array, /
    ) -> tuple[Array, Array]:
        n = a + b + c + d
        return (b - c) / n, np.sqrt((4 * b * c + (b + c) * (a + d)) / n) / n


PAIRED_DIFFERENCE = _PairedDifference(
    "paired_difference",
    "a difference of paired proportions",
    Estimand(bounds=(-1, 1)),
    ("tango", "newcombe", "bonett_price", "bayes"),
    "uniform on the four cells, Dirichlet(1, 1, 1, 1)",
)
