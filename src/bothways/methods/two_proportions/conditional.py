"""The exact interval for an odds ratio, given the table's margins."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.methods.contrasts import ContrastInterval
from bothways.methods.proportion.exact import ClopperPearson
from bothways.methods.rates.conditional import compute_conditional_interval
from bothways.models.count_batches import CountBatch, Events
from bothways.models.group_contrast import CountTable
from bothways.numerics.hypergeometric import HypergeometricTails, group_tables_by_window
from bothways.numerics.roots import find_root


def _stack_cells(table: CountTable) -> Array:
    y1, n1, y2, n2 = table
    return np.hstack([y1, n1 - y1, y2, n2 - y2]).T


@dataclass(frozen=True)
class ConditionalExact(ContrastInterval):
    """Each tail of the exact conditional test equals α/2: Fisher's test for an odds ratio
    (Cornfield's interval), and the binomial test given the total count for a ratio of rates."""

    name = "conditional_exact"
    kinds = ("odds_ratio", "rate_ratio")
    cost = 50

    def __call__(self, data: CountBatch, context: Context) -> Estimates:
        if isinstance(data, Events):
            return compute_conditional_interval(ClopperPearson(), data, context)
        return super().__call__(data, context)

    def compute_lower_limit(self, table: CountTable, context: Context) -> Array:
        cells = _stack_cells(table)
        center = np.array([1, -1, -1, 1]) @ np.log(cells + 0.5)
        std_error = np.sqrt((1 / (cells + 0.5)).sum(axis=0))
        # The limit approaches Woolf's as the standard error falls.
        half_width = (2 + context.z) ** 2 * std_error * np.minimum(std_error, 1)
        center = center - context.z * std_error
        limits = np.empty(len(center))
        for indices, tails in group_tables_by_window(cells, 8 + context.z):

            def compute_residual(
                log_odds: Array, tile_indices: Array, tails: HypergeometricTails = tails
            ) -> Array:
                # The tail's normal score is nearly linear in `log_odds`.
                log_tail = np.clip(
                    tails.compute_log_upper_tail(log_odds, tile_indices), -700, -1e-16
                )
                return np.asarray(special.ndtri_exp(log_tail) + context.z)

            bracket = (center - half_width)[indices], (center + half_width)[indices]
            limits[indices] = find_root(
                compute_residual, *bracket, np.arange(len(indices)), tolerance=1e-12
            )
        return np.where((cells[0] > 0) & (cells[3] > 0), limits, -np.inf)[:, None]

    def compute_p_value(self, table: CountTable, null: Array) -> Array:
        p_values = np.empty((len(table[0]), len(null)))
        # The p-value underflows beyond 40 SDs.
        for indices, tails in group_tables_by_window(_stack_cells(table), 40):
            tile_indices = np.arange(len(indices))
            for k, value in enumerate(null):
                p_values[indices, k] = np.exp(
                    tails.compute_log_upper_tail(np.full(len(indices), value), tile_indices)
                )
        return p_values
