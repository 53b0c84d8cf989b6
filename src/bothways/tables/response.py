"""Validation and encoding of a response: numeric, binary, or events out of trials."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bothways.core.data import Array
from bothways.core.errors import DegenerateDataError, InputError, format_list
from bothways.models.family import Family
from bothways.tables.formula import Formula
from bothways.tables.formula_functions.values import Factor
from bothways.tables.number_formats import detect_numbers
from bothways.tables.table import Table
from bothways.tables.value_labels import convert_to_codes


class EncodedResponse(NamedTuple):
    """`trials` is None unless `y` counts events. `description` says what is modelled."""

    y: Array
    trials: Array | None
    description: str


@dataclass(frozen=True)
class Response:
    """The `values` of each expression in `formula.response`, at `row_indices` of `table`."""

    formula: Formula
    values: list[Any]
    table: Table
    row_indices: Array

    @property
    def name(self) -> str:
        return self.formula.response[0].text

    def encode_values(self, family: Family) -> EncodedResponse:
        """Encode the response for `family`. Raise InputError, naming the row, if it is invalid."""
        encoded = self._encode_binomial() if family.has_trials else self._encode_numeric(family)
        trials = np.ones(len(encoded.y)) if encoded.trials is None else encoded.trials
        if invalid := family.find_invalid_response(encoded.y, trials):
            index, reason = invalid
            total = "" if encoded.trials is None else f" out of {trials[index]:g} trials"
            raise InputError(
                f"{self.table.format_row(self.row_indices[index])}: {self.name} = "
                f"{encoded.y[index]:g}"
                f"{total} is impossible: {reason}."
            )
        return encoded

    def _encode_numeric(self, family: Family) -> EncodedResponse:
        """Return the values unchanged. Raise InputError if they are labels or constant.

        A nonzero count may be constant, since its rate varies with the exposure.
        """
        y = self.values[0]
        if isinstance(y, Factor) and isinstance(codes := convert_to_codes(y.values), np.ndarray):
            y = codes
        if not isinstance(y, Factor) and np.ndim(y) == 1:
            is_rate = family.has_exposure and self.formula.offsets and y.any()
            if is_rate or y.min() < y.max():
                return EncodedResponse(y, None, self.name)
        _, labels = self._factorize_values()
        hint = (
            ' To model the log odds, use family="binomial"; to model the probability, write '
            f"I({self.name} == {labels[1]})."
        )
        if len(labels) > 2:
            is_numeric = detect_numbers(label.strip('"') for label in labels[:100]).all()
            hint = f" They are stored as text: write as.numeric({self.name})." if is_numeric else ""
        raise InputError(
            f"the response {self.name} holds labels ({format_list(labels, 4)}), not numbers.{hint}"
        )

    def _encode_binomial(self) -> EncodedResponse:
        """Return events and trials, or else 0 for the first of two levels and 1 for the second."""
        if self.formula.count_type:
            return self._encode_counts()
        codes, labels = self._factorize_values()
        if len(labels) > 2:
            rarest_row = self.row_indices[np.argmax(codes == np.bincount(codes).argmin())]
            raise InputError(
                f"a binomial response has two outcomes, but {self.name} has {len(labels):,}: "
                f"{format_list(labels, 5)} (see {self.table.format_row(rarest_row)}). "
                'For events out of trials, write "events / trials ~ x".'
            )
        description = f"{self.name} = {labels[1]}, against {labels[0]}"
        return EncodedResponse(codes.astype(float), None, description)

    def _encode_counts(self) -> EncodedResponse:
        if any(isinstance(value, Factor) for value in self.values):
            names = format_list(expression.text for expression in self.formula.response)
            raise InputError(f"{names} must both be counts, not labels.")
        y, trials = self.values
        trials = trials + y * (self.formula.count_type == "failures")
        if y.sum() in (0, trials.sum()):
            raise DegenerateDataError(
                f"{self.name} is constant: {'every' if y.any() else 'no'} trial is an event."
            )
        return EncodedResponse(y, trials, f"an event, as counted in {self.name}")

    def _factorize_values(self) -> tuple[Array, list[str]]:
        """Return each row's level code, and the levels formatted for messages (at least two)."""
        y = self.values[0]
        if not isinstance(y, Factor) and np.ndim(y) != 1:
            raise InputError(f'the response "{self.name}" must be one column.')
        values = y.values if isinstance(y, Factor) else pd.Categorical(y)
        labels = [
            f"{level:g}" if isinstance(level, float) else f'"{level}"'
            for level in values.categories
        ]
        if len(labels) == 1:
            raise DegenerateDataError(
                f"the response {self.name} is constant: every value is {labels[0]}. "
                "There is nothing to fit."
            )
        return values.codes, labels
