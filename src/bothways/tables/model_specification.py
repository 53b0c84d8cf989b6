"""The keywords that define a regression, validated once for an analysis or a study."""

from collections.abc import Collection, Sequence
from copy import copy

from bothways.core import checks
from bothways.core.errors import InputError, format_list
from bothways.models.batches import WEIGHT_TYPES, Feature
from bothways.models.registry import FAMILIES
from bothways.tables.estimands import EstimandOptions
from bothways.tables.formula import Formula

_ALTERNATIVES = {
    Feature.RANDOM_INTERCEPT: " GLMMs are out of scope: use lme4 or bambi.",
    Feature.ABSORBED: " Write the factors as terms, as in + C(g).",
}
_FAMILY_CORRECTIONS = {
    name: correction
    for names, correction in {
        "cox coxph survival weibull": "Survival models are out of scope: use lifelines.",
        "logistic logit bernoulli quasibinomial": 'Use family="binomial".',
        "negbin nb nbinom nbinom2 negbinomial": 'Use family="negative_binomial".',
        "quasipoisson": 'Use family="poisson", whose method quasi is quasi-Poisson.',
        "zip zinb hurdle quantile mlogit ologit inverse.gaussian": "Use statsmodels for it.",
        "tobit censored": "Censored responses are out of scope: use R's AER package.",
        "gamma probit ordinal multinomial tweedie beta zero_inflated": "Use statsmodels for it.",
    }.items()
    for name in names.split()
}


class ModelSpecification:
    """The parameters are those of `bothways.regress`. Raises InputError for an invalid one."""

    def __init__(
        self,
        formula: str,
        family: str = "gaussian",
        cluster: str | Sequence[str] | None = None,
        weights: str | None = None,
        weight_type: str | None = None,
        estimands: EstimandOptions | None = None,
    ) -> None:
        if correction := _FAMILY_CORRECTIONS.get(str(family).lower()):
            raise InputError(
                f'unknown family "{family}". The choices are {format_list(FAMILIES)}. {correction}'
            )
        self.family = FAMILIES[checks.validate_choice("family", family, FAMILIES)]
        self.formula = Formula(formula, allows_counts=self.family.has_trials)
        self.estimands = estimands or EstimandOptions()
        self.estimands.validate_keywords(self.formula, self.family)
        names = (
            cluster if isinstance(cluster, list | tuple) else [] if cluster is None else [cluster]
        )
        if len(names) > 2 or not all(isinstance(name, str) for name in names):
            raise InputError(
                "cluster must be the name of one column of the data, or a list of two."
            )
        if len(set(names)) < len(names):
            raise InputError(f'cluster names the column "{names[0]}" twice.')
        if weights is not None and not isinstance(weights, str):
            raise InputError("weights must be the name of one column of the data.")
        if weight_type is not None and weights is None:
            raise InputError(f"weight_type={weight_type!r} needs weights, the name of a column.")
        self.cluster_columns: list[str] = list(map(str, names))
        self.weight_column = weights
        self.weight_type = checks.validate_choice(
            "weight_type", weight_type or "sampling", WEIGHT_TYPES
        )
        is_used = {
            Feature.OFFSET: self.formula.offsets,
            Feature.WEIGHTS: weights is not None,
            Feature.ABSORBED: self.formula.absorbed,
            Feature.TWO_WAY: len(names) == 2,
            Feature.RANDOM_INTERCEPT: self.formula.random_group,
        }
        if is_used[Feature.TWO_WAY] and is_used[Feature.RANDOM_INTERCEPT]:
            raise InputError(
                "two-way clusters cannot be combined with a random intercept. Give one cluster "
                "column, or remove the (1 | group) term."
            )
        if is_used[Feature.ABSORBED] and is_used[Feature.RANDOM_INTERCEPT]:
            raise InputError(
                "absorbed effects cannot be combined with a random intercept. Write the absorbed "
                "factors as terms, as in + C(g), or remove the (1 | group) term."
            )
        for feature in Feature:
            if is_used[feature] and feature not in self.family.features:
                raise InputError(
                    f'family="{family}" does not support {feature}.{_ALTERNATIVES.get(feature, "")}'
                )

    def resolve_constants(self, column_names: Collection[str]) -> ModelSpecification:
        """Return a copy in which a name such as T or pi is a column if the data have one."""
        resolved = copy(self)
        resolved.formula = self.formula.resolve_constants(column_names)
        return resolved

    @property
    def design_columns(self) -> list[str]:
        """The cluster and weight columns."""
        return self.cluster_columns + ([] if self.weight_column is None else [self.weight_column])

    @property
    def required_columns(self) -> list[str]:
        by = [] if self.estimands.by is None else [self.estimands.by]
        return list(dict.fromkeys([*self.formula.columns, *self.design_columns, *by]))
