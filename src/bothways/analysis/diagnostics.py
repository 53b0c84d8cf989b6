"""Notes on a regression: influential units, leverage, clusters and failed resamples."""

from itertools import compress

import numpy as np

from bothways.analysis.absorbed import build_absorbed_notes
from bothways.analysis.causes import describe_overdispersion
from bothways.analysis.cluster_candidates import suggest_clusters
from bothways.analysis.evaluator import MethodEvaluator
from bothways.analysis.regression_priors import describe_prior_conflicts
from bothways.analysis.sample_description import build_weight_notes, count_clusters
from bothways.analysis.verdict import build_result_rounding, list_subjects
from bothways.core.data import Array
from bothways.core.errors import format_list
from bothways.methods import Firth, Jackknife, Robust, Wild
from bothways.methods.absorbed_costs import list_slow_methods
from bothways.models.fit import Fit
from bothways.models.registry import get_fit
from bothways.tables.model_frame import ModelFrame

_MIN_ASYMPTOTIC_CLUSTERS = 30
_ASYMPTOTIC_METHODS = ("hc0", "hc1", "pairs", "pairs_basic", "pairs_bca", "bayes_bootstrap")


def _label_units(model: ModelFrame, indices: Array) -> list[str]:
    """Return the labels of the rows at `indices`, or of the clusters, which are sorted by size."""
    if model.data.cluster is None:
        return [model.table.format_row(model.row_indices[index]) for index in indices]
    codes = np.argsort(np.bincount(model.data.cluster), kind="stable")[indices]
    return [f"{model.cluster_column} {model.cluster_labels[code]}" for code in codes]


def _describe_full_leverage(evaluator: MethodEvaluator, model: ModelFrame) -> list[str]:
    """Return a note that names the rows or clusters with leverage 1, if there are any."""
    is_full = get_fit(model.data, evaluator.context).detect_full_leverage_units()
    if not (labels := _label_units(model, np.flatnonzero(is_full))):
        return []
    indices = [(0, index) for index in list_subjects(evaluator)]
    results = (evaluator.compute_auxiliary_result("jackknife", Jackknife(), i) for i in indices)
    if model.cluster_column and all(result.status == "ok" for result in results):
        return []  # as with a dummy for each cluster, which leaves the other terms sound
    return [
        f"The leverage of {format_list(labels, 10)} is 1. Such a "
        f"{'cluster' if model.cluster_column else 'row'} alone determines part of the fit, so its "
        "residuals cannot show the error in that part."
    ]


def describe_influential_units(
    evaluator: MethodEvaluator, model: ModelFrame, contrast_index: int
) -> str:
    """Name up to three rows or clusters that dominate a contrast's robust variance."""
    fit = get_fit(model.data, evaluator.context)
    estimate, copies = fit.estimate[0, contrast_index], fit.unit_frequencies
    unit_count = fit.unit_count if copies is None else copies.sum()
    is_grouped = copies is not None and model.data.trials is not None
    is_two_way = model.data.second_cluster is not None  # its variance is not a sum over units
    if is_grouped or is_two_way or not np.isfinite(estimate) or unit_count < 10:
        return ""
    shares = fit.compute_contrast_influence(contrast_index, 0.5) ** 2
    shares *= (copies is None or copies == 1) / shares.sum()
    # Under normal errors, the largest of m variance shares is about 4·log(m)/m.
    threshold = max(0.15, 7 * np.log(unit_count) / unit_count) if unit_count > 60 else 0.4
    indices = np.flatnonzero(shares > threshold)
    indices = indices[np.argsort(-shares[indices])[:3]]
    if shares[indices].sum() < 0.3:
        return ""
    labels = _label_units(model, indices)
    sentence = (
        f"Of the robust variance, {shares[indices].sum():.0%} comes from {format_list(labels)}"
    )
    is_contrast = not (evaluator.effect or evaluator.plan.rows[contrast_index].function)
    if not (fit.is_linear and is_contrast):  # only then is the leave-one-out formula exact
        return f"{sentence}."
    shift = fit.compute_contrast_influence(contrast_index, 1)[indices[0]]
    rounding = build_result_rounding(evaluator.get_results((0, contrast_index)), is_ratio=False)
    full, leave_one_out = map(rounding.format_value, (estimate, estimate - shift))
    if leave_one_out == full:
        return f"{sentence}."
    return f"{sentence}; without {labels[0]} the estimate is {leave_one_out}, not {full}."


def build_regression_notes(evaluator: MethodEvaluator, model: ModelFrame) -> list[str]:
    fit, terms = get_fit(model.data, evaluator.context), evaluator.terms
    notes = (
        model.notes
        + model.table.build_column_notes()
        + describe_prior_conflicts(evaluator)
        + fit.coefficient_fit.describe_nuisance_parameters()
    )
    subjects = list_subjects(evaluator)
    residuals = fit.residuals[0]
    if not model.specification.cluster_columns:
        notes += suggest_clusters(model, residuals)
    notes += build_absorbed_notes(evaluator, model)
    if model.cluster_column is not None:
        notes += _describe_few_clusters(evaluator, model)
    notes += _describe_skewness(evaluator, model, residuals) + _describe_likelihood(evaluator, fit)
    notes += _describe_full_leverage(evaluator, model)
    for index, claim in subjects.items():
        is_intercept = (
            evaluator.functional is None
            and claim.term in terms
            and claim.term not in evaluator.slopes
        )
        if (not is_intercept or len(subjects) == 1) and (
            sentence := describe_influential_units(evaluator, model, index)
        ):
            notes.append(f"{claim.term}: {sentence}")
    for label, estimates in evaluator.estimates.items():
        rates = np.broadcast_to(estimates.lost, evaluator.shape)[0]
        failure_rates = [
            f"{claim.term} in {rate:.{1 if rate > 0.001 else 2}%}"
            for index, claim in subjects.items()
            if (rate := rates[index]) > 0
        ]
        if failure_rates:
            notes.append(
                f"{label} could not estimate {format_list(failure_rates, 6)} of the resamples, "
                "which are left out."
            )
    return list(dict.fromkeys(notes + build_weight_notes(model)))


def _describe_few_clusters(evaluator: MethodEvaluator, model: ModelFrame) -> list[str]:
    """Name only the methods that are printed: the requested ones and the primary."""
    methods = {evaluator.primary_label: evaluator.primary_method} | evaluator.methods

    def list_labels(*names: str) -> list[str]:
        return [label for label, method in methods.items() if method.name in names]

    if model.data.second_cluster is not None:
        counts = count_clusters(model)
        few = [f"{n} clusters of {k}" for k, n in counts.items() if n < _MIN_ASYMPTOTIC_CLUSTERS]
        note = (
            f"There are only {format_list(few)}, so two-way intervals use "
            f"t({min(counts.values()) - 1})."
        )
        note += " hc1 can be too narrow; jackknife is safer." * bool(list_labels("hc1"))
        return [note] if few else []
    if len(model.cluster_labels) >= _MIN_ASYMPTOTIC_CLUSTERS:
        return []
    units = "clusters" if model.specification.cluster_columns else "groups"
    safe = list_labels(Jackknife.name, Robust.name, Wild.name) or [Jackknife.name]
    note = (
        f"There are only {len(model.cluster_labels)} {units}. {format_list(safe)} "
        f"allow{'s' * (len(safe) == 1)} for that"
    )
    if asymptotic := list_labels(*_ASYMPTOTIC_METHODS):
        note += f"; {format_list(asymptotic)} can be far too narrow"
    return [f"{note}."]


def _describe_skewness(
    evaluator: MethodEvaluator, model: ModelFrame, residuals: Array
) -> list[str]:
    labels = [
        label
        for label, method in evaluator.methods.items()
        if not getattr(method, "has_vote", True)
    ]
    if not labels:
        return []
    frequencies = model.data.frequencies
    z = residuals / model.data.multiplicity_roots
    z = z - np.average(z, weights=frequencies)
    skewness = (
        np.average(z * z * z, weights=frequencies) / np.average(z * z, weights=frequencies) ** 1.5
    )
    is_skewed = abs(skewness) > max(0.5, 3 * np.sqrt(6 / model.data.observation_count))
    note = (
        f"The residuals are skewed (skewness {skewness:.1f}), so the mean is not the target of "
        f"{format_list(labels)}."
    )
    return [note] if is_skewed else []


def _describe_likelihood(evaluator: MethodEvaluator, fit: Fit) -> list[str]:
    notes, data = [], fit.data
    names = evaluator.terms if fit.coefficient_fit is fit else data.terms
    if separated := list(compress(names, fit.coefficient_fit.is_separated[0])):
        has_firth = data.kind in Firth.kinds and evaluator.effect is None
        finite_methods = "firth and bayes remain" if has_firth else "bayes remains"
        suffix = "" if "bayes" in list_slow_methods(data) else f" {finite_methods} finite."
        notes.append(
            "The data are separated: maximum likelihood has no finite estimate of "
            f"{format_list(separated)}.{suffix}"
        )
    if data.cluster is None and (ratio := fit.overdispersion.item()) > 1:
        notes.append(
            describe_overdispersion(ratio)
            if data.trials is None
            else f"The rows vary {ratio:.1f} times as much as independent trials would, so these "
            "intervals may be too narrow. Use a column of row IDs as cluster."
        )
    return notes
