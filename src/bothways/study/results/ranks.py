"""The distribution function of the truth's posterior rank, for rank histograms."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bothways.report.metadata import Metadata
from bothways.study.results.custom_measures import Measure
from bothways.study.results.series import MissingColumnError

_EDGES = np.arange(1, 20) / 20


def _compute_share_below(edge: float, estimates: pd.DataFrame) -> pd.Series:
    """An integer rank from 0 to L is spread evenly over its share, 1/(L + 1), of the range."""
    ranks = estimates["rank"].astype(float)
    if (ranks.dropna() % 1 == 0).all():
        return (edge * (ranks.max() + 1) - ranks).clip(0, 1)
    return (ranks < edge).astype(float).where(ranks.notna())


def build_rank_table(summarize: Callable[[Any], pd.DataFrame], metadata: Metadata) -> pd.DataFrame:
    """Return summary rows whose `value` is the share of ranks below `reference`, for all levels.

    A method's extra output `rank` gives 20 bins. Otherwise each limit at each level is a posterior
    quantile, and so an edge: the rank is below it if the truth is below the limit.
    """
    rows = summarize(["miss_low", "miss_high"])
    level = rows["level"] if metadata.levels else metadata.level
    tail = (1 - level) / (2 if metadata.alternative == "two-sided" else 1)
    is_upper = rows["measure"] == "miss_low"
    rows["reference"] = np.where(is_upper, 1 - tail, tail)
    rows["value"] = rows["value"].mask(is_upper, 1 - rows["value"])
    unbounded_measure = {"less": "miss_high", "greater": "miss_low"}.get(metadata.alternative)
    rows = rows[rows["measure"] != unbounded_measure]
    with suppress(MissingColumnError):
        own = summarize(
            [Measure(str(edge), partial(_compute_share_below, edge)) for edge in _EDGES]
        )
        own = own[own["level"] == metadata.level] if metadata.levels else own
        own = own.assign(reference=own["measure"].astype(float))
        rows = pd.concat([rows[~rows["method"].isin(own["method"])], own], ignore_index=True)
    return rows.drop(columns="level") if metadata.levels else rows
