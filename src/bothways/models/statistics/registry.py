"""The fit of a statistic that all methods share for one batch."""

from bothways.core.protocols import Context
from bothways.models.observations import Observations
from bothways.models.statistic_definition import SMOOTH_KINDS, FunctionStatistic
from bothways.models.statistics.fit import StatisticFit
from bothways.models.statistics.function_fit import FunctionFit
from bothways.models.statistics.moment_fit import MomentFit
from bothways.models.statistics.row_fit import RankFit


def select_fit_type(data: Observations) -> type[StatisticFit]:
    if isinstance(data.statistic, FunctionStatistic):
        return FunctionFit
    return MomentFit if data.kind in SMOOTH_KINDS else RankFit


def get_statistic_fit(data: Observations, context: Context) -> StatisticFit:
    """Return the fit of `data` for `context.contrasts`, shared through `context`."""
    key = StatisticFit, id(data.cluster)
    return context.share(key, lambda: select_fit_type(data)(data, context.contrasts))
