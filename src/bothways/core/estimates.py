"""The result of applying a method to a batch of data sets."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bothways.core.data import Array

ESTIMATE_COLUMNS = ("estimate", "std_error", "conf_low", "conf_high", "p_value")
# A number or a memory address, but not the digits of a name such as x1.
NUMBER_PATTERN = re.compile(r"(?<![\w.])[-+]?(?:0x[0-9a-f]+|(?:\d+\.\d+|\.?\d+)(?:[eE][-+]?\d+)?)")


def _create_nan_array() -> Array:
    return np.array(np.nan)


@dataclass(frozen=True)
class Estimates:
    """A method's results, as arrays that broadcast to (B, K): B data sets by K contrasts.

    Parameters
    ----------
    estimate, std_error, conf_low, conf_high : ndarray
        The point estimate, its standard error and the interval's limits.
    below, above : ndarray, optional
        For a Bayesian method, the posterior probabilities below and above the null value. For a
        frequentist method, the p-values of the hypotheses "at most" and "at least" the null value.
    p_value : ndarray, optional
        By default, derived from `below` and `above`.
    rejected : ndarray, optional
        Set only where a test, instead of the interval, determines rejection of the null value.
    mc_error : ndarray, optional
        The Monte Carlo standard error of the limits.
    lost : ndarray, optional
        The fraction of resamples in which the contrast was not estimable.
    flags : tuple of (ndarray, str), optional
        Pairs of a mask and a status that starts with "caution:" or "failed:".
    draws : callable, optional
        Returns the (draws, K) sample of the first data set.
    df : ndarray, optional
        The degrees of freedom of a t interval, and otherwise infinite.
    draws_error : float, optional
        The relative error in the spread of `draws` that is due to a shortcut for large data.
    """

    estimate: Array
    std_error: Array
    conf_low: Array
    conf_high: Array
    below: Array = field(default_factory=_create_nan_array)
    above: Array = field(default_factory=_create_nan_array)
    p_value: Array = field(default_factory=_create_nan_array)
    rejected: Array = field(default_factory=_create_nan_array)
    mc_error: Array = field(default_factory=lambda: np.array(0.0))
    lost: Array = field(default_factory=lambda: np.array(0.0))
    flags: tuple[tuple[Array, str], ...] = ()
    draws: Callable[[], Array] | None = None
    df: Array = field(default_factory=lambda: np.array(np.inf))
    draws_error: float = 0.0

    def flag(self, mask: Any, status: str, *, first: bool = False) -> Estimates:
        """Return a copy with `status` set where `mask` is true.

        Failures take precedence over cautions, and earlier flags over later ones. `first` inserts
        the flag before the existing flags.
        """
        if not np.any(mask):
            return self
        new_flags = ((np.asarray(mask), status),)
        return replace(self, flags=new_flags + self.flags if first else self.flags + new_flags)

    def encode_statuses(self, shape: tuple[int, int]) -> tuple[Array, tuple[str, ...]]:
        """Return status codes with `shape`, and the messages that they index. Code 0 is "ok"."""
        codes = np.zeros(shape, np.int32)
        sorted_flags = sorted(self.flags, key=lambda flag: not is_failure(flag[1]))
        for code, (mask, _) in reversed(list(enumerate(sorted_flags, 1))):
            np.copyto(codes, code, where=mask)
        return codes, ("ok", *(message for _, message in sorted_flags))

    def map_arrays(self, transform: Callable[[Array], Array]) -> Estimates:
        """Return a copy with `transform` applied to every non-scalar array and mask."""

        def apply_transform(array: Array) -> Array:
            return transform(array) if np.ndim(array) else array

        arrays: Any = {name: apply_transform(getattr(self, name)) for name in ARRAY_FIELDS}
        return replace(
            self,
            **arrays,
            flags=tuple((apply_transform(mask), status) for mask, status in self.flags),
        )


ARRAY_FIELDS = (*ESTIMATE_COLUMNS, "below", "above", "rejected", "mc_error", "df", "lost")


def concatenate_estimates(results: Sequence[Estimates], contrast_count: int) -> Estimates:
    """Join the results of single data sets into those of one batch."""
    if len(results) == 1:
        return results[0]
    arrays: Any = {
        name: np.vstack([np.broadcast_to(getattr(r, name), (1, contrast_count)) for r in results])
        for name in ARRAY_FIELDS
    }
    masks: dict[str, Array] = {}
    for index, result in enumerate(results):
        for mask, status in result.flags:
            rows = masks.setdefault(status, np.zeros((len(results), contrast_count), bool))
            rows[index : index + 1] |= mask
    return replace(results[0], **arrays, flags=tuple((m, status) for status, m in masks.items()))


def is_failure(status: str) -> bool:
    return status.startswith("failed")


def mask_numbers(status: str) -> str:
    """Return `status` with "#" for each number, so that similar messages compare equal."""
    return NUMBER_PATTERN.sub("#", status)
