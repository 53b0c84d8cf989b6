"""A linear regression on clustered rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from bothways.core import checks
from bothways.core.data import Array
from bothways.models.batches import Regression
from bothways.scenarios.error_laws import sample_clustered_errors, validate_icc
from bothways.scenarios.regression import Linear


@dataclass(frozen=True)
class Clustered:
    """y = 2 + 2·x1 + 4·x2 + √icc·u + √(1 − icc)·e, where x1 and u are constant in each cluster.

    Parameters
    ----------
    cluster_count : int
        The number of clusters, at least 3.
    cluster_size : int
        The mean number of rows in a cluster, at least 2.
    sizes : {"equal", "unequal"}
        Unequal sizes follow the quantiles of a lognormal distribution, with the same total.
    icc : float
        The intraclass correlation of the errors, at least 0 and below 1.
    model : {"cluster", "random_intercept"}
        Whether methods analyse the data as with `cluster="g"`, or as with `(1 | g)`.
    coefficients, predictors, errors
        As for `Linear`. Predictors after x1 vary by row. Both u and e follow `errors`.

    Raises
    ------
    InputError
        If a parameter is outside its range.

    Examples
    --------
    >>> Clustered(cluster_count=12, sizes="unequal", model="random_intercept").truth
    {'Intercept': 2.0, 'x1': 2.0, 'x2': 4.0}
    """

    cluster_count: int = 20
    cluster_size: int = 10
    sizes: str = "equal"
    icc: float = 0.2
    model: str = "cluster"
    coefficients: tuple[float, ...] = (2, 2, 4)
    predictors: str = "normal"
    errors: Any = "normal"

    kind = "gaussian"

    def __post_init__(self) -> None:
        count = checks.validate_integer(
            "cluster_count", self.cluster_count, 3, checks.MAX_ROWS // 2
        )
        size = checks.validate_integer(
            "cluster_size", self.cluster_size, 2, checks.MAX_ROWS // count
        )
        object.__setattr__(self, "cluster_count", count)
        object.__setattr__(self, "cluster_size", size)
        checks.validate_choice("sizes", self.sizes, ("equal", "unequal"))
        checks.validate_choice("model", self.model, ("cluster", "random_intercept"))
        validate_icc(self.icc)
        object.__setattr__(self, "coefficients", self._linear.coefficients)

    @property
    def _linear(self) -> Linear:
        row_count = self.cluster_count * self.cluster_size
        return Linear(row_count, self.coefficients, self.predictors, self.errors)

    @property
    def truth(self) -> dict[str, float]:
        return self._linear.truth

    @property
    def block(self) -> int:
        return self._linear.block

    def _assign_clusters(self) -> Array:
        count = self.cluster_count
        shares = np.exp(special.ndtri((np.arange(count) + 0.5) / count) * (self.sizes == "unequal"))
        boundaries = np.rint(shares.cumsum() / shares.sum() * count * (self.cluster_size - 1))
        return np.arange(count).repeat(1 + np.diff(boundaries, prepend=0).astype(int))

    def draw(self, rng: np.random.Generator) -> Regression:
        cluster, x = self._assign_clusters(), self._linear.sample_predictors(rng)
        x[..., 1] = x[:, cluster, 1]
        errors = sample_clustered_errors(self.errors, rng, len(x), cluster, self.icc)
        if self.errors == "hetero":
            errors *= np.abs(x[..., 1]) / 3
        y = x @ np.array(self.coefficients) + errors
        groups = cluster if self.model == "random_intercept" else None
        return Regression(x, y, tuple(self.truth), cluster=cluster, groups=groups)
