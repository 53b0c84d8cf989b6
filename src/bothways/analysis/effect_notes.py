"""The note that defines an analysis's average effect."""

from bothways.models.effects import AverageEffect
from bothways.tables.model_frame import ModelFrame


def describe_effect(effect: AverageEffect, model: ModelFrame) -> str:
    by = model.specification.estimands.by
    population = f"the population{'' if by is None else f' within each {by}'}"
    outcome = model.outcome_description.partition(", against ")[0]
    sentences = [
        f"Each estimate is the {effect.quantity} of {outcome}, averaged over {population}."
    ]
    term_columns = ({c for each in term for c in each.columns} for term in model.formula_terms)
    if by is not None and not any({by, effect.column} <= columns for columns in term_columns):
        sentences.append(
            f"The formula has no interaction of {effect.column} with {by}, so these results "
            f"cannot show whether {by} changes the effect."
        )
    if effect.is_logarithmic:
        sentences.append("Ratios are tested on the log scale.")
    if effect.is_simultaneous:
        sentences.append(
            f"The intervals and p-values hold for all {len(effect.terms)} comparisons together "
            "(max-t). Posterior probabilities are for one comparison at a time."
        )
    return " ".join(sentences)
