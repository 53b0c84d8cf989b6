"""Phrases and notes on a regression's rows, weights and clusters."""

from bothways.core.errors import format_count, format_list
from bothways.tables.complete_rows import format_term
from bothways.tables.model_frame import ModelFrame


def describe_sample_size(model: ModelFrame) -> str:
    """Return a phrase such as "200 rows with sampling weights pw (effective sample size 170)"."""
    data, size = model.data, format_count(model.data.x.shape[1], "row")
    if data.observations_per_row is not None:
        noun = "observation" if data.trials is None else "trial"
        size = f"{format_count(data.observation_count, noun)} in {size}"
    if data.weights is not None:
        size += f" with {data.weight_type} weights {model.specification.weight_column}"
    if data.has_sampling_weights:
        size += f" (effective sample size {data.observation_count / data.design_effect:,.0f})"
    if data.absorbed:
        factors = zip(model.absorbed_names, data.absorbed)
        levels = (f"{name} ({codes.max() + 1:,} levels)" for name, codes in factors)
        size += f", with absorbed effects of {format_list(levels)}"
    if data.groups is not None:
        name = format_term(model.specification.formula.random_group)
        size += (
            f", with a random intercept for each of the {data.groups.max() + 1:,} groups of {name}"
        )
    return size


def count_clusters(model: ModelFrame) -> dict[str, int]:
    """Return the number of clusters in each cluster column."""
    if model.cluster_column is None:
        return {}
    counts = {model.cluster_column: len(model.cluster_labels)}
    if (codes := model.data.second_cluster) is not None:
        counts[model.specification.cluster_columns[1]] = int(codes.max()) + 1
    return counts


def describe_independence(model: ModelFrame) -> str:
    """Return a sentence that names the independent units."""
    match [f"{count:,} clusters of {name}" for name, count in count_clusters(model).items()]:
        case [first, second]:
            return (
                f"Rows are taken as independent unless they share one of the {first} or one of "
                f"the {second}."
            )
        case [_] if not model.specification.cluster_columns:
            return "The groups are taken as independent."
        case [clusters]:
            return f"The {clusters} are taken as independent."
    unit = "row" if model.data.frequencies is None else "observation"
    return f"Each {unit if model.data.trials is None else 'trial'} is taken as independent."


def build_weight_notes(model: ModelFrame) -> list[str]:
    data, name = model.data, model.specification.weight_column
    if data.weights is None:
        return []
    if data.frequencies is not None:
        return [
            f"{name} holds frequency weights: each row is repeated that many times, and the copies "
            "count as separate observations."
        ]
    if not data.has_sampling_weights:
        return [
            f"{name} holds precision weights: a row's variance is inversely proportional to it."
        ]
    return [
        f"{name} holds sampling weights, whose scale changes nothing. For inverse variances use "
        'weight_type="precision", and for counts of identical rows "frequency".'
    ]
