"""Every model by its `kind`, and the fit that all methods share for one batch."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from bothways.core.data import Array
from bothways.core.protocols import Context
from bothways.models.base import Estimand, Model
from bothways.models.batches import Batch, Regression, get_functional
from bothways.models.count_batches import get_term
from bothways.models.families import binomial, gaussian, negative_binomial, poisson
from bothways.models.family import Family
from bothways.models.fit import Fit
from bothways.models.functional_fit import FunctionalFit
from bothways.models.glm_fit import GlmFit
from bothways.models.group_contrast import GroupContrast
from bothways.models.observations import Observations
from bothways.models.paired_proportions import PAIRED_DIFFERENCE
from bothways.models.proportions import CONTRASTS, PROPORTION
from bothways.models.rates import RATE, RATE_CONTRASTS
from bothways.models.statistic_definition import STATISTIC_MODELS

FAMILIES: dict[str, Family] = {
    module.FAMILY.kind: module.FAMILY for module in (gaussian, binomial, poisson, negative_binomial)
}
GLM_FAMILIES = tuple(kind for kind, each in FAMILIES.items() if issubclass(each.fit_type, GlmFit))
GROUP_CONTRASTS: dict[str, GroupContrast] = {
    model.kind: model
    for model in (*CONTRASTS.values(), *RATE_CONTRASTS.values(), PAIRED_DIFFERENCE)
}
MODELS: dict[str, Model] = {PROPORTION.kind: PROPORTION, RATE.kind: RATE}
MODELS |= {**GROUP_CONTRASTS, **FAMILIES, **STATISTIC_MODELS}


def get_default_null(kind: str | None, term: str) -> float:
    """Return the value of no effect in the model `kind`.

    A user's function may estimate a contrast of proportions for data of any kind but a regression,
    so those terms keep their own null values.
    """
    if kind not in FAMILIES and term in CONTRASTS:
        return CONTRASTS[term].estimand.null
    return MODELS[kind].estimand.null if kind and term == get_term(kind) else 0.0


def get_estimand(data: Batch) -> Estimand:
    """For a statistic with groups, return the estimand of its contrasts."""
    if isinstance(data, Observations):
        return data.term_estimands[-1]
    return (get_functional(data) or MODELS[data.kind]).estimand


def get_family(data: Regression) -> Family:
    """Return the family of `data`, with the fields that its features override."""
    family = FAMILIES[data.kind]
    for feature, fields in family.fields_by_feature.items():
        if feature in data.features:
            family = replace(family, **fields)
    return family


def create_fit_context(fit: Fit) -> Context:
    """Return a context with null values of 0, for which `get_fit` returns `fit`."""
    shared: dict[Hashable, Any] = {(type(fit), id(fit.data.cluster)): fit}
    return Context(fit.contrasts, np.zeros(len(fit.contrasts)), shared=shared)


def get_fit(data: Regression, context: Context) -> Fit:
    """Return the family's `Fit` of `data` for `context.contrasts`, shared through `context`."""
    family, features = FAMILIES[data.kind], data.features
    overrides = (
        each for feature, each in family.fit_type_by_feature.items() if feature in features
    )
    fit_type = next(overrides, family.fit_type)
    functional = data.functional

    def share_fit(compute_contrasts: Callable[[], Array]) -> Fit:
        return context.share(
            (fit_type, id(data.cluster)),
            lambda: fit_type(data.drop_functional(), compute_contrasts()),
        )

    if functional is None:
        return share_fit(lambda: context.contrasts)
    if (matrix := functional.matrix) is not None:
        return share_fit(lambda: context.contrasts @ matrix)
    base = share_fit(lambda: np.eye(len(data.terms)))
    return context.share(
        (FunctionalFit, id(data.cluster)),
        lambda: FunctionalFit(data, context.contrasts, base, functional),
    )
