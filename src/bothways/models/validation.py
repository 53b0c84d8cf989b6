"""Checks on the arrays of a data set, shared by the analyses and by users' scenarios."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from bothways.core import checks
from bothways.core.data import Array
from bothways.core.errors import DegenerateDataError, InputError, format_count
from bothways.models.batches import Regression

MAX_EXPOSURE = 1e70  # beyond this or its reciprocal, a rate's variance would overflow

type InvalidValue = tuple[int, str] | None  # the flat index of the first one, and the reason


def _find_first(masks: dict[str, Array]) -> InvalidValue:
    return next(((int(mask.argmax()), why) for why, mask in masks.items() if mask.any()), None)


def find_invalid_count(successes: Array, trials: Array) -> InvalidValue:
    successes, trials = np.broadcast_arrays(successes, trials)
    masks = {
        "a count is missing": np.isnan(successes) | np.isnan(trials),
        "a count cannot be negative": (successes < 0) | (trials < 0),
        f"the trials are above the limit of {checks.MAX_TRIALS:,}": trials > checks.MAX_TRIALS,
        "counts must be whole numbers": (successes != np.floor(successes))
        | (trials != np.floor(trials)),
        "successes cannot exceed trials": successes > trials,
    }
    return _find_first(masks)


def find_invalid_cell(counts: Array) -> InvalidValue:
    """Check counts that have no upper bound in the data. Missing values are valid."""
    masks = {
        "a count cannot be negative": counts < 0,
        f"a count is above the limit of {checks.MAX_TRIALS:,}": counts > checks.MAX_TRIALS,
        "counts must be whole numbers": counts > np.floor(counts),
    }
    return _find_first(masks)


def find_invalid_events(events: Array, exposure: Array) -> InvalidValue:
    """Check Poisson counts and their exposures. Missing values are valid."""
    is_extreme = (exposure > MAX_EXPOSURE) | ((exposure > 0) & (exposure < 1 / MAX_EXPOSURE))
    masks = {
        "an exposure cannot be negative": exposure < 0,
        "events need a positive exposure": (events > 0) & (exposure == 0),
        f"an exposure must lie between {1 / MAX_EXPOSURE:g} and {MAX_EXPOSURE:g}": is_extreme,
    }
    return find_invalid_cell(events) or _find_first(masks)


def validate_regression(data: Regression) -> None:
    """Raise InputError if no method could analyse data of this shape, with these names and units.

    Collinear columns and a constant response are left to the caller: in a study they can be the
    chance outcome of one replicate.
    """
    row_count, term_count = data.x.shape[1:]
    if row_count < term_count or (
        row_count == term_count == data.observation_count and data.trials is None
    ):
        raise DegenerateDataError(
            f"{format_count(row_count, 'row')} cannot estimate "
            f"{format_count(term_count, 'coefficient')} "
            "and their uncertainty. Use more rows or fewer terms."
        )
    checks.validate_integer("the number of coefficients", term_count, 1, checks.MAX_TERMS)
    if duplicates := [term for term, count in Counter(data.terms).items() if count > 1]:
        raise InputError(f'two terms have the same name, "{duplicates[0]}". Rename one.')
    if data.cluster is not None and not data.cluster.any():
        raise InputError("cluster has one value, so there is only one cluster.")
    if data.frequencies is not None and data.observation_count > checks.MAX_TRIALS:
        raise InputError(
            f"the frequency weights represent {data.observation_count:.3g} observations, above the "
            f'limit of {checks.MAX_TRIALS:,}. If they are not counts, use weight_type="sampling".'
        )
    if data.weights is not None and not data.has_sampling_weights:
        _validate_magnitudes(["the column of weights"], data.weights[None, :, None])
    if data.groups is not None:
        _validate_random_intercept(data, data.groups)
    _validate_magnitudes(["the response"], data.y[..., None])
    _validate_magnitudes(data.terms, data.x)


def _validate_random_intercept(data: Regression, groups: Array) -> None:
    if data.absorbed:
        raise InputError(
            "absorbed effects cannot be combined with a random intercept. Write the factors as "
            "terms, as in + C(year), or remove (1 | ...)."
        )
    if data.second_cluster is not None:
        raise InputError(
            "two-way clusters cannot be combined with a random intercept. Give one cluster column "
            "that nests the groups, or remove (1 | ...)."
        )
    if data.has_sampling_weights:
        raise InputError(
            "sampling weights cannot be combined with a random intercept, which would need a "
            "weight for each level. Remove (1 | ...) and give its column as cluster, or set "
            'weight_type to "precision" or "frequency" if the weights are of that type.'
        )
    if data.cluster is None:
        raise InputError("a Regression with groups needs cluster: the same codes, or larger units.")
    cluster_by_group = np.empty(groups.max() + 1, data.cluster.dtype)
    cluster_by_group[groups] = data.cluster
    if (is_split := cluster_by_group[groups] != data.cluster).any():
        raise InputError(
            "cluster must nest the groups of the random intercept, but it splits "
            f"{len(np.unique(groups[is_split])):,} of the {len(cluster_by_group):,} groups. Omit "
            "cluster, or write (1 | cluster:group) if group labels repeat across clusters."
        )
    if data.observation_count == len(cluster_by_group):
        raise DegenerateDataError(
            "the random intercept is not identified: every group has one row, so the group "
            "variance cannot be separated from the residual variance. Remove (1 | ...)."
        )


def _validate_magnitudes(names: Sequence[str], columns: Array) -> None:
    """Reject `columns`, (B, n, len(names)), whose variances would overflow or underflow."""
    magnitudes = np.maximum(columns.max(axis=(0, 1)), -columns.min(axis=(0, 1)))
    for name, magnitude in zip(names, magnitudes.tolist()):
        if magnitude and not 1e-70 < magnitude < 1e70:
            raise InputError(f"{name} has values of about {magnitude:.0e}. Change its units.")
