"""Base classes of the frequentist intervals for one proportion."""

from typing import Any, ClassVar

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.base import BuiltIn
from bothways.models.batches import Counts


class ProportionInterval(BuiltIn):
    """Subclasses define confidence limits and the test that they invert.

    The successes `y` and trials `n` are (B, 1).
    """

    kinds: ClassVar[tuple[str, ...]] = ("p",)

    def compute_limits(self, y: Array, n: Array, context: Context) -> tuple[Array, Array]:
        """Return the lower and upper limits for p, which the caller clips to [0, 1]."""
        raise NotImplementedError

    def compute_p_value(self, y: Array, n: Array, t: Array, context: Context) -> Array:
        """Return the p-value of the hypothesis that logit p is at most `t`."""
        raise NotImplementedError

    def __call__(self, data: Counts, context: Context) -> Estimates:
        y, n = data.successes[:, None], data.trials[:, None]
        low, high = self.compute_limits(y, n, context)
        tails: Any = ()
        if context.has_tests:
            t = np.clip(special.logit(context.null), -700, 700)
            tails = (
                self.compute_p_value(y, n, t, context),
                self.compute_p_value(n - y, n, -t, context),
            )
        std_error = np.sqrt(y * (n - y) / n) / n
        return Estimates(y / n, std_error, np.clip(low, 0, 1), np.clip(high, 0, 1), *tails)


class EquivariantInterval(ProportionInterval):
    """An interval whose upper limit is 1 minus the lower limit for the failures."""

    def compute_lower_limit(self, y: Array, n: Array, context: Context) -> Array:
        """Return the logit of the lower limit, for y > 0."""
        raise NotImplementedError

    def compute_limits(self, y: Array, n: Array, context: Context) -> tuple[Array, Array]:
        counts = np.hstack([y, n - y])
        t = np.where(
            counts > 0, self.compute_lower_limit(np.maximum(counts, 1), n, context), -np.inf
        )
        return special.expit(t[:, :1]), special.expit(-t[:, 1:])
