"""What the stress tests of all families share under absorbed effects."""

from abc import abstractmethod
from functools import cached_property

import numpy as np

from bothways.core.data import Array
from bothways.models.batches import Regression
from bothways.models.worlds import Worlds, correlate_serially
from bothways.numerics.absorbed.projection import is_nested_in


def order_panel_rows(data: Regression) -> tuple[int, Array]:
    """Return the index of the factor of units, and the rows' order by unit and then by time.

    The units are the largest factor that is nested in the clusters, or else the largest factor.
    The other factors, and then the order of the rows, stand for time.
    """
    factors, cluster = list(data.absorbed), data.cluster
    keys = [(cluster is not None and is_nested_in(each, cluster), each.max()) for each in factors]
    units = factors.pop(index := keys.index(max(keys)))
    return index, np.lexsort([*factors[::-1], units])


class AbsorbedWorlds(Worlds):
    """Every world keeps the fitted effects. A family lists the world `serial` in `descriptions`."""

    @cached_property
    @abstractmethod
    def effects(self) -> Array:
        """Each row's sum of effects, (n,), fitted at `true_coefficients`."""

    @property
    def names(self) -> list[str]:
        """Leave out `clustered` if the effects absorb the values that each cluster shares."""
        is_absorbed = all(
            any(is_nested_in(codes, cluster) for codes in self.data.absorbed)
            for cluster in (self.data.cluster, self.data.second_cluster)
            if cluster is not None
        )
        return [name for name in super().names if not (name == "clustered" and is_absorbed)]

    def describe_design(self) -> list[str]:
        index, _ = order_panel_rows(self.data)
        order = "row order" if len(self.data.absorbed) == 1 else "the order of the other factors"
        return [
            "Every world keeps the fitted effects. In serial, a unit is a level of absorbed "
            f"factor {index + 1}, and its rows are taken in {order}.",
            *super().describe_design(),
        ]

    def sample_serial_errors(self, rng: np.random.Generator) -> Array:
        """Return (`block`, n) standard normal values that are an AR(1) series in each unit."""
        index, order = order_panel_rows(self.data)
        errors = rng.standard_normal((self.block, len(order)))
        return correlate_serially(errors, self.data.absorbed[index], order)

    def compute_linear_predictor(self) -> Array:
        return np.asarray(super().compute_linear_predictor() + self.effects)
