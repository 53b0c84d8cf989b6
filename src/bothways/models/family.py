"""The description of a regression family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bothways.core.data import Array
from bothways.models.base import Model
from bothways.models.batches import Feature
from bothways.models.fit import Fit
from bothways.models.links import IDENTITY, Link
from bothways.models.worlds import Worlds


def _accept_response(y: Array, trials: Array) -> None:
    return None


@dataclass(frozen=True, kw_only=True)
class Family(Model):
    """A regression model, with the classes that fit it and that simulate its stress test.

    `distribution` is a phrase for what its likelihood assumes.
    `link` maps the response's mean, which text calls `mean_name`, to the linear predictor.
    With `has_trials`, the response is two labels or events out of trials; otherwise it is a number.
    With `has_exposure`, the mean is a rate per unit of exp(offset), or per row.
    It supports `features`, and `fit_type_by_feature` overrides `fit_type` for data with a feature.
    `fields_by_feature` likewise overrides other fields, in `registry.get_family`.
    `find_invalid_response(y, trials)` returns the first invalid row's index and the reason.
    """

    fit_type: type[Fit]
    worlds_type: type[Worlds]
    distribution: str = "the model's distribution"
    link: Link = IDENTITY
    mean_name: str = "mean"
    has_trials: bool = False
    has_exposure: bool = False
    features: frozenset[Feature] = frozenset()
    fit_type_by_feature: Mapping[Feature, type[Fit]] = frozendict()
    fields_by_feature: Mapping[Feature, Mapping[str, Any]] = frozendict()
    find_invalid_response: Callable[[Array, Array], tuple[int, str] | None] = _accept_response
