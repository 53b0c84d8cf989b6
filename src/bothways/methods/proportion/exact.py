"""Intervals for one proportion that use the exact binomial distribution."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.protocols import Context
from bothways.methods.proportion.base import EquivariantInterval, ProportionInterval
from bothways.numerics.beta import (
    compute_beta_quantile,
    compute_binomial_cdf,
    compute_binomial_quantile,
    compute_binomial_upper_tail,
)
from bothways.numerics.roots import find_root


@dataclass(frozen=True)
class ClopperPearson(EquivariantInterval):
    """Each binomial tail equals α/2. It never covers less than the level."""

    name = "clopper_pearson"
    cost = 1.0

    def compute_lower_limit(self, y: Array, n: Array, context: Context) -> Array:
        return compute_beta_quantile(y, n - y + 1, context.tail)

    def compute_p_value(self, y: Array, n: Array, t: Array, context: Context) -> Array:
        return compute_binomial_upper_tail(y, n, t)


class BinomialMidP(EquivariantInterval):
    def compute_lower_limit(self, y: Array, n: Array, context: Context) -> Array:
        def compute_residual(t: Array, y: Array, n: Array) -> Array:
            return self.compute_p_value(y, n, t, context) - context.tail

        bracket = (compute_beta_quantile(y, n - y + 1, k * context.tail) for k in (1, 2))
        return find_root(compute_residual, next(bracket), next(bracket), y, n)

    def compute_p_value(self, y: Array, n: Array, t: Array, context: Context) -> Array:
        return np.asarray(
            (compute_binomial_upper_tail(y, n, t) + compute_binomial_upper_tail(y + 1, n, t)) / 2
        )


@dataclass(frozen=True)
class Blaker(ClopperPearson):
    """The hull of every p with acceptability above α: exact, and within Clopper–Pearson's."""

    name = "blaker"
    cost = 30

    def compute_lower_limit(self, y: Array, n: Array, context: Context) -> Array:
        """Return the logit of the smallest p whose acceptability exceeds α.

        Acceptability is P(Y ≥ y) plus the largest P(Y ≤ k) that does not exceed it. Above the
        Clopper–Pearson limit, k is constant until P(Y ≤ k + 1) = P(Y ≥ y), where acceptability
        jumps above α. Before that discontinuity it crosses α at most once, from below.
        """
        clopper_pearson_limit = super().compute_lower_limit(y, n, context)
        if not context.two_sided:
            return clopper_pearson_limit
        k = compute_binomial_quantile(n, clopper_pearson_limit, context.tail * (1 + 1e-12)) - 1

        def compute_tail_difference(t: Array, y: Array, n: Array, k: Array) -> Array:
            return np.asarray(
                compute_binomial_upper_tail(y, n, t) - compute_binomial_cdf(k + 1, n, t)
            )

        def compute_excess(t: Array, y: Array, n: Array, k: Array) -> Array:
            return np.asarray(
                compute_binomial_upper_tail(y, n, t)
                + compute_binomial_cdf(k, n, t)
                - 2 * context.tail
            )

        discontinuity = find_root(
            compute_tail_difference,
            clopper_pearson_limit,
            compute_beta_quantile(y, n - y + 1, 0.6),
            y,
            n,
            k,
        )
        limit = np.where(
            compute_excess(discontinuity, y, n, k) > 0,
            find_root(compute_excess, clopper_pearson_limit, discontinuity, y, n, k),
            discontinuity,
        )
        # Limits of different counts often coincide, and rounding must not leave a coverage gap.
        return np.asarray(limit - 1e-12)

    def compute_p_value(self, y: Array, n: Array, t: Array, context: Context) -> Array:
        """Return the one-sided p-value, or half the acceptability for a two-sided test."""
        tail = compute_binomial_upper_tail(y, n, t)
        if not context.two_sided:
            return tail
        tail_bound = np.clip(np.nan_to_num(tail) * (1 + 1e-10), 1e-300, 0.5)
        opposite_tail = compute_binomial_cdf(
            compute_binomial_quantile(n, np.nan_to_num(t), tail_bound) - 1, n, t
        )
        return np.where(tail < 0.5, (tail + np.minimum(opposite_tail, tail)) / 2, tail)


@dataclass(frozen=True)
class Bootstrap(ProportionInterval):
    """The ideal percentile bootstrap: quantiles of Binomial(n, y/n)/n, with no sampling."""

    name = "bootstrap"
    cost = 10

    def compute_limits(self, y: Array, n: Array, context: Context) -> tuple[Array, Array]:
        t = np.log(y / (n - y))
        low, failure_quantile = (
            compute_binomial_quantile(n, sign * t, context.tail) for sign in (1, -1)
        )
        return low / n, (n - failure_quantile) / n

    def compute_p_value(self, y: Array, n: Array, t: Array, context: Context) -> Array:
        max_count = np.floor(n * special.expit(t) * (1 + 1e-14))
        return compute_binomial_cdf(max_count, n, np.log(y / (n - y)))
