"""The posterior of a contrast under independent Beta priors, computed by quadrature."""

from typing import Any

import numpy as np

from bothways.core.errors import InputError
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.contrasts import summarize_contrast
from bothways.methods.proportion.priors import BetaMixture, parse_prior
from bothways.models.batches import Counts
from bothways.models.contrast_posteriors import BetaContrast
from bothways.models.proportions import CONTRASTS


def parse_group_priors(prior: Any) -> tuple[BetaMixture, BetaMixture]:
    """Return each group's Beta prior, given one prior for both groups or a pair of priors."""
    is_pair = isinstance(prior, list | tuple) and len(prior) == 2 and not np.isscalar(prior[0])
    first, second = map(parse_prior, prior if is_pair else (prior, prior))
    if (
        isinstance(first, BetaMixture)
        and isinstance(second, BetaMixture)
        and len(first.components) == len(second.components) == 1
    ):
        return first, second
    raise InputError(
        f"two proportions take Beta priors, got {first} and {second}. "
        "Give prior=(a, b) for both groups, or prior=((a1, b1), (a2, b2))."
    )


def summarize_contrast_posterior(data: Counts, context: Context, prior: Any) -> Estimates:
    """Return the posterior mean (the median for a ratio), SD and equal-tailed interval."""
    _, a, b = np.transpose([group_prior.components[0] for group_prior in parse_group_priors(prior)])
    a, b, contrast = a + data.successes, b + data.trials - data.successes, CONTRASTS[data.kind]
    posterior = BetaContrast(contrast, a, b)
    return summarize_contrast(posterior, data.kind, context, contrast.compute_beta_sd(a, b))
