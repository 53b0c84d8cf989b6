"""Require the same factor levels in all replicates of a cell.

A coefficient's name does not include its reference level, so data sets with other levels would
report another estimand under the same name.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from bothways.core.errors import DegenerateDataError, InputError
from bothways.models.effects import AverageEffect
from bothways.tables.formula_functions.values import Factor, format_label
from bothways.tables.model_frame import ModelFrame

MISSING_LEVEL_ERROR = DegenerateDataError(
    "a level of a factor is missing. If the levels vary by design, absorb the factor, as in "
    '"y ~ x | g".'
)
_LIST_LEVELS_HINT = (
    "List the levels in the formula, as in C(g, levels=[...]), so that the replicates without one "
    'fail. If the levels vary by design, absorb the factor, as in "y ~ x | g".'
)


def validate_declared_levels(frame: ModelFrame) -> None:
    """Raise DegenerateDataError if the meaning of a term depends on a declared, unused level."""
    if isinstance(frame.data.functional, AverageEffect):  # its terms name both levels
        return
    for name, factor in frame.predictors.items():
        if not isinstance(factor, Factor) or factor.declared_levels is None:
            continue
        required = factor.declared_levels
        if any(f"{name}[T." in term for term in frame.data.terms):
            has_base = isinstance(getattr(factor.contrasts, "base", None), str | int | float)
            is_last = type(factor.contrasts).__name__ == "SASContrasts"
            required = required[:0] if has_base else required[-1:] if is_last else required[:1]
        elif factor.contrasts is None:  # one coefficient for each level
            continue
        for level in required[~required.isin(factor.values.categories)]:
            raise DegenerateDataError(
                f'no row has the declared level "{format_label(level)}" of {name}, so its terms '
                "would change their meaning. If that is intended, use droplevels() or remove the "
                "level."
            )


class FactorCoding(NamedTuple):
    """The (factor, label) `levels` and the `terms` of designs. Both are empty without factors."""

    levels: frozenset[tuple[str, str]] = frozenset()
    terms: frozenset[str] = frozenset()

    @classmethod
    def merge_codings(cls, codings: Any) -> FactorCoding:
        return cls(*(frozenset().union(*sets) for sets in zip(*set(codings))))

    def validate_subset(self, expected: FactorCoding, replicates: range) -> None:
        """Raise InputError if the block `replicates` has a level or term that `expected` lacks."""
        names = [f'level "{label}" of {name}' for name, label in self.levels - expected.levels]
        if names := names or [f'term "{term}"' for term in self.terms - expected.terms]:
            raise InputError(
                f"the {min(names)} occurs in replicates {replicates[0]} to {replicates[-1]}, but "
                f"not in the first block, so the reference level could differ. {_LIST_LEVELS_HINT}"
            )

    def validate_truth(self, truth: Any) -> None:
        """Raise InputError if `truth` has a coefficient for the level that is the reference."""
        for name, label in sorted(self.levels) if isinstance(truth, Mapping) else ():
            has_contrasts = any(term.startswith(f"{name}[T.") for term in self.terms)
            if (term := f"{name}[T.{label}]") in truth and term not in self.terms and has_contrasts:
                raise InputError(
                    f'truth has "{term}", but "{label}" is the reference level of {name} in the '
                    f"first block of replicates. {_LIST_LEVELS_HINT}"
                )
