"""The limits on absorbed factors, and the checks that the terms can be estimated beside them."""

from collections.abc import Sequence

import numpy as np

from bothways.core.data import Array
from bothways.core.errors import InputError, format_count, format_list
from bothways.models.absorbed.fit import MAX_SHRINKAGE, AbsorbedFit

MAX_OTHER_LEVELS = 1_000


def validate_level_counts(names: Sequence[str], factors: Sequence[Array]) -> None:
    """Raise InputError if the factors other than the largest exceed `MAX_OTHER_LEVELS` levels."""
    counts = [int(codes.max()) + 1 for codes in factors]
    if sum(counts) - max(counts) > MAX_OTHER_LEVELS:
        sizes = format_list(f"{name} ({count:,} levels)" for name, count in zip(names, counts))
        raise InputError(
            f"the absorbed factors {sizes} are too large: one can have any size, and the others "
            f"{MAX_OTHER_LEVELS:,} levels in all. Two large absorbed factors are out of scope: use "
            "pyfixest."
        )


def validate_absorbed_terms(fit: AbsorbedFit, names: Sequence[str]) -> None:
    """Raise InputError if the factors `names` absorb a term, or leave no residual variation."""
    data, factors = fit.data, format_list(names)
    if data.observation_count <= fit.parameter_count:
        raise InputError(
            f"{format_count(data.observation_count, 'row')} cannot estimate "
            f"{format_count(len(data.terms), 'coefficient')}, "
            f"{format_count(fit.projection.rank, 'effect')} of {factors} and their uncertainty. "
            "Absorb only factors whose levels have several rows."
        )
    if not (is_dependent := fit.basis.is_dependent[0]).any():
        return
    norms, demeaned_norms = (np.linalg.norm(x[0], axis=0) for x in (data.x, fit.demeaned_x))
    terms, index = np.array(data.terms), int(is_dependent.argmax())
    if (is_absorbed := MAX_SHRINKAGE * demeaned_norms < norms).any():
        subject = "term" if is_absorbed.sum() == 1 else "terms"
        raise InputError(
            f"the effects of {factors} absorb the {subject} {format_list(terms[is_absorbed], 8)}: "
            f"no variation remains within their levels. Remove the {subject} or the factor."
        )
    if norms[index]:  # a column of zeros is reported as a constant term
        weights = np.linalg.lstsq(fit.demeaned_x[0, :, :index], fit.demeaned_x[0, :, index])[0]
        is_involved = np.abs(weights) * demeaned_norms[:index] > 1e-5 * demeaned_norms[index]
        others = format_list(
            [*terms[:index][is_involved][:8], f"the absorbed effects of {factors}"]
        )
        raise InputError(
            f"the terms are collinear: {terms[index]} is a linear combination of {others}, so "
            "their effects cannot be told apart. Remove one of them."
        )
