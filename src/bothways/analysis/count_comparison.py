"""What the comparisons of proportions, rates and paired proportions share."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bothways.analysis import prior_checks
from bothways.analysis.comparison import Comparison
from bothways.analysis.evaluator import MethodResult
from bothways.analysis.evidence import BayesFactor
from bothways.analysis.verdict import ClaimEvidence
from bothways.core.data import Array
from bothways.core.errors import format_list
from bothways.models.count_batches import CountBatch
from bothways.report import text


class CountComparison(Comparison):
    """A `Comparison` of counts, whose Bayes factors and posteriors are exact."""

    @property
    def _batch(self) -> CountBatch:
        assert isinstance(self._evaluator.data, CountBatch)
        return self._evaluator.data

    @cached_property
    def _user_priors(self) -> dict[str, Any]:
        """The distinct priors of the methods, keyed by " in <label>", or by "" if there is one."""
        priors: dict[str, Any] = {}
        for label, method in self._evaluator.methods.items():
            prior = getattr(method, "prior", None)
            if prior is not None and not any(prior is other for other in priors.values()):
                priors[f" in {label}"] = prior
        return {"": priors.popitem()[1]} if len(priors) == 1 else priors

    def _get_standard_priors(self) -> Mapping[str, Any]:
        """Return the priors of the sensitivity table, by label."""
        raise NotImplementedError

    def _check_prior(self, prior: Any) -> Iterator[tuple[str, str, Array, str]]:
        """Yield for each part of `prior`: a suffix such as " for group 1", its description, a mask
        of the data sets that conflict with it, and the first data set's counts as text."""
        raise NotImplementedError

    def _build_exact_factor(self, evidence: ClaimEvidence, prior: Any) -> BayesFactor:
        """Return the Bayes factor of a usable data set. `prior` is the user's, or None."""
        raise NotImplementedError

    def _build_bayes_factor(self, evidence: ClaimEvidence, result: MethodResult) -> BayesFactor:
        data, index = self._batch, evidence.index[0]
        for _, status in data.select_datasets(slice(index, index + 1)).flag_unusable():
            return BayesFactor.from_reason(status.removeprefix("failed: "))
        return self._build_exact_factor(evidence, next(iter(self._user_priors.values()), None))

    def _build_sensitivity(self) -> pd.DataFrame:
        priors = {f"yours{suffix}": prior for suffix, prior in self._user_priors.items()}
        priors |= self._get_standard_priors()
        evaluator = self._evaluator
        return prior_checks.build_sensitivity_table(evaluator.data, evaluator.context, priors)

    def _get_printed_sensitivity(self) -> pd.DataFrame | None:
        has_bayesian = any(
            method.school == "bayesian" for method in self._evaluator.methods.values()
        )
        return self.sensitivity if has_bayesian and self._groups is None else None

    def _build_notes(self) -> list[str]:
        notes, is_usable = [], self._batch.is_usable
        for method_suffix, prior in self._user_priors.items():
            for group_suffix, description, has_conflict, observed in self._check_prior(prior):
                subject = f"The prior{group_suffix}{method_suffix}"
                notes.append(f"{subject} is {description}.")
                if (has_conflict := has_conflict & is_usable).any():
                    if self._groups is not None:
                        observed = format_list(self._groups[has_conflict], 8)
                    notes.append(
                        f"{subject} conflicts with the data ({observed}): it makes them very "
                        "unlikely, so the posterior is a compromise that neither supports."
                    )
        if (sensitivity := self._get_printed_sensitivity()) is not None:
            notes.append(_describe_sensitivity(sensitivity, self._evaluator.estimand.is_ratio))
        if zero_width_labels := [
            label
            for label, estimates in self._evaluator.estimates.items()
            if np.any(estimates.conf_low == estimates.conf_high)
        ]:
            notes.append(
                f"An interval of zero width, from {format_list(zero_width_labels)}, is a fault of "
                "the method, and not certainty."
            )
        return notes


def _describe_sensitivity(sensitivity: pd.DataFrame, is_ratio: bool) -> str:
    limits = sensitivity[["conf_low", "conf_high"]].to_numpy()
    minima, maxima = np.fmin.reduce(limits), np.fmax.reduce(limits)
    ranges = maxima / minima if is_ratio else maxima - minima
    change = text.format_significant(largest := np.nanmax(ranges), 2)
    if is_ratio:
        change = f"a factor of {change}" if largest >= 2 else f"{largest - 1:.1%}"
    return f"Across the priors in the sensitivity table, a limit moves by up to {change}."
