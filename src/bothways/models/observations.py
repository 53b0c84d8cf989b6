"""The batch type of a statistic, and its terms. G counts the groups and T the terms."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bothways.core.data import Array
from bothways.core.streams import Stream
from bothways.models.base import Estimand
from bothways.models.statistic_definition import STATISTIC_MODELS, Statistic

LONE_TERM = "statistic"
GROUP_CONTRASTS = {
    "difference": Estimand(),
    "ratio": Estimand(null=1.0),
    "lift": Estimand(),
}


class Stratum(NamedTuple):
    """Independent units that are resampled together.

    By group, `unit_codes` gives the unit of each of the group's rows, or None if rows are units.
    """

    unit_count: int
    unit_codes: dict[int, Array | None]


@dataclass(frozen=True, eq=False)
class Observations:
    """The rows from which a `statistic` is computed.

    For an expression, `values` is (B, C, n): its C arguments. For a user's function it holds B
    data frames or arrays. `group`, (n,), indexes `levels`, and every level is compared with the
    first by `contrast`. `cluster` is (n,) codes from 0. With a `stream`, all methods share their
    resamples; otherwise each uses its own stream.
    """

    statistic: Statistic
    values: Any
    group: Array | None = None
    levels: tuple[str, ...] = ()
    contrast: str = "difference"
    cluster: Array | None = None
    stream: Stream | None = None

    def __len__(self) -> int:
        return len(self.values)

    def get_dataset(self, index: int) -> Observations:
        values, group, cluster = deepcopy((self.values[index], self.group, self.cluster))
        return replace(self, values=values, group=group, cluster=cluster)

    @property
    def kind(self) -> str:
        return self.statistic.kind

    @property
    def is_mean(self) -> bool:
        return self.kind == "mean"

    @property
    def is_correlation(self) -> bool:
        return self.kind == "correlation"

    @property
    def row_count(self) -> int:
        return self.values.shape[-1] if isinstance(self.values, np.ndarray) else len(self.values[0])

    @property
    def terms(self) -> tuple[str, ...]:
        contrasts = (f"{level} vs {self.levels[0]}" for level in self.levels[1:])
        return (*self.levels, *contrasts) or (LONE_TERM,)

    @property
    def group_count(self) -> int:
        return len(self.levels) or 1

    @property
    def term_aliases(self) -> dict[str, str]:
        """Other names for the single contrast of two groups."""
        names = (LONE_TERM, "effect", self.contrast) if self.group_count == 2 else ()
        return {name: self.terms[-1] for name in names if name not in " ".join(self.levels)}

    @property
    def term_estimands(self) -> list[Estimand]:
        """Only contrasts are tested by default, or a single statistic that can have either sign."""
        bounds = self.statistic.bounds
        own = Estimand(bounds=bounds, has_default_test=not self.levels and bounds[0] < 0)
        return [own] * self.group_count + [GROUP_CONTRASTS[self.contrast]] * (self.group_count - 1)

    def list_default_methods(self, has_prior: bool) -> list[str]:
        """Return the names of the default methods, with the primary first."""
        names = list(STATISTIC_MODELS[self.kind].default_methods)
        if self.kind == "quantile" and (self.levels or self.cluster is not None):
            names.remove("order_statistics")
        if has_prior and self.levels and "bayes" in names:
            names.remove("bayes")
        return names + ["bayes_robust"] * has_prior

    @cached_property
    def shared_resamples(self) -> dict[Any, Any]:
        """A cache of the groups' resampled statistics from `stream`, which serve any contrast."""
        return {}

    @cached_property
    def group_rows(self) -> list[Any]:
        """Each group's row indices, or one slice of all rows."""
        if self.group is None:
            return [slice(None)]
        return [np.flatnonzero(self.group == code) for code in range(self.group_count)]

    @cached_property
    def row_counts(self) -> Array:
        if self.group is None:
            return np.array([self.row_count])
        return np.array([len(rows) for rows in self.group_rows])

    @cached_property
    def unit_counts(self) -> Array:
        """The number of rows or clusters in each group, (G,)."""
        if self.cluster is None:
            return self.row_counts
        return np.array([np.count_nonzero(np.bincount(self.cluster[r])) for r in self.group_rows])

    @cached_property
    def strata(self) -> list[Stratum]:
        """One stratum for each group, unless a cluster spans groups."""
        if self.cluster is None:
            return [Stratum(int(count), {g: None}) for g, count in enumerate(self.unit_counts)]
        codes = {g: self.cluster[rows] for g, rows in enumerate(self.group_rows)}
        if self.unit_counts.sum() > (cluster_count := int(self.cluster.max()) + 1):
            return [Stratum(cluster_count, {**codes})]
        return [
            Stratum(int(self.unit_counts[g]), {g: (np.cumsum(np.bincount(each) > 0) - 1)[each]})
            for g, each in codes.items()
        ]

    def _list_addends(self, weights: Array) -> Iterator[tuple[float, int, bool]]:
        """Yield each term's nonzero weight, its group, and whether it contrasts that group."""
        for index in np.flatnonzero(weights).tolist():
            is_contrast = index >= self.group_count
            yield weights[index], index - is_contrast * (self.group_count - 1), is_contrast

    def find_groups(self, weights: Array) -> list[int]:
        """Return the groups on which the sum of the terms with `weights`, (T,), depends."""
        addends = list(self._list_addends(weights))
        return sorted(
            {g for _, group, is_contrast in addends for g in (group, 0)[: 1 + is_contrast]}
        )

    def combine_groups(self, weights: Array, values: Any) -> Array:
        """Return the sum of the terms with `weights`, (T,), from the groups' `values`, (G, ...)."""
        total: Any = 0.0
        for weight, group, is_contrast in self._list_addends(weights):
            value = values[group]
            if is_contrast:
                value = value if self.contrast == "ratio" else value - values[0]
                value = value if self.contrast == "difference" else value / values[0]
            total = total + weight * value
        return np.asarray(total)

    def compute_jacobian(self, weights: Array, values: Any) -> dict[int, Any]:
        """Return, by group, the derivative of `combine_groups`."""
        jacobian: dict[int, Any] = dict.fromkeys(self.find_groups(weights), 0.0)
        for weight, group, is_contrast in self._list_addends(weights):
            is_quotient = is_contrast and self.contrast != "difference"
            jacobian[group] += weight / values[0] if is_quotient else weight
            if is_contrast:
                jacobian[0] -= weight * values[group] / values[0] ** 2 if is_quotient else weight
        return jacobian

    def has_quotient(self, weights: Array) -> bool:
        return self.contrast != "difference" and bool(weights[self.group_count :].any())
