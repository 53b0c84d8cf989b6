"""Stress-test worlds for an average effect, whose error includes the sampling of x."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bothways.core.data import Array
from bothways.models.batches import Regression
from bothways.models.worlds import Worlds


def needs_population(data: Regression) -> bool:
    """Return whether an effect varies between rows that are a sample, unlike grouped trials."""
    is_average = data.functional is not None and data.functional.matrix is None
    return is_average and (data.trials is None or data.cluster is not None)


def _encode_values(values: Array) -> Array:
    return np.unique(values, return_inverse=True)[1]


@dataclass(frozen=True, eq=False)
class PopulationWorlds:
    """`worlds`, with the observed rows or clusters as the population from which x is sampled."""

    worlds: Worlds
    world: str = ""

    block = 1

    @property
    def kind(self) -> str:
        return self.worlds.kind

    @cached_property
    def _selected_worlds(self) -> Worlds:
        return replace(self.worlds, world=self.world)

    @property
    def truth(self) -> dict[str, float]:
        return self._selected_worlds.truth

    def draw(self, rng: np.random.Generator) -> Regression:
        """Each copy of a unit takes its response from another simulation of all observed rows."""
        data, worlds = self.worlds.data, self._selected_worlds
        units = np.arange(data.y.shape[1]) if data.cluster is None else data.cluster
        unit_count = units.max() + 1
        counts = np.bincount(rng.integers(unit_count, size=unit_count), minlength=unit_count)
        copies, rows = np.nonzero(np.arange(counts.max())[:, None] < counts[units])
        y = np.vstack([worlds.draw(rng).y for _ in range(0, counts.max(), worlds.block)])
        sample = data.select_rows(rows)

        def separate_copies(codes: Array | None) -> Array | None:
            return None if codes is None else _encode_values(codes * counts.max() + copies)

        def recode_factor(codes: Array) -> Array:
            """Copies of a cluster get their own levels of a factor that is nested in it."""
            is_nested = len(np.unique(codes * unit_count + units)) == codes.max() + 1
            return _encode_values(codes[rows] * counts.max() + copies * is_nested)

        return replace(
            sample,
            y=y[copies, rows][None],
            cluster=separate_copies(sample.cluster),
            second_cluster=separate_copies(sample.second_cluster),
            groups=separate_copies(sample.groups),
            absorbed=tuple(map(recode_factor, data.absorbed)),
        )
