"""The protocol of scenarios that generate whole batches."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

import numpy as np

from bothways.models.batches import Batch


@runtime_checkable
class Scenario(Protocol):
    """Draws batches of data sets with a known truth. A grid's keys replace its fields."""

    @property
    def kind(self) -> str: ...

    @property
    def truth(self) -> Mapping[str, float]:
        """The true value of every term, in the order of the terms."""

    @property
    def block(self) -> int:
        """How many data sets `draw` returns. It depends on the fields alone."""

    def draw(self, rng: np.random.Generator) -> Batch: ...
