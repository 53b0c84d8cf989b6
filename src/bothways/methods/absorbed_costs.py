"""The methods that are too slow to be defaults, judged by the design's shape alone."""

from bothways.models.absorbed.dummies import count_dummy_coefficients
from bothways.models.batches import Regression
from bothways.models.registry import FAMILIES
from bothways.numerics.absorbed.projection import Factors, is_nested_in

_MAX_OPERATIONS = 3 * 10**6  # for each draw, counted in multiplications of a matrix product
_OPERATIONS_PER_WEIGHT = 200
_MAX_SAMPLED_COEFFICIENTS = 100


def list_slow_methods(data: Regression) -> list[str]:
    """Return the methods that would take more than about 2 s to estimate the effects repeatedly.

    A linear fit whose largest factor is nested in the clusters needs only each cluster's sums.
    """
    if not data.absorbed:
        return []
    factors, cluster, row_count = Factors(data.absorbed), data.cluster, data.y.shape[1]
    is_linear, m = FAMILIES[data.kind].fit_type.is_linear, factors.column_count + len(data.terms)
    unit_count = row_count if cluster is None else int(cluster.max()) + 1
    weight_count = unit_count if is_linear else row_count
    refit = weight_count * (m**2 / 2 + _OPERATIONS_PER_WEIGHT) + 4 * m**3
    if not (is_linear and cluster is not None and is_nested_in(factors.levels, cluster)):
        refit += 20 * row_count * m + 2 * factors.level_count * m**2
    operations = dict.fromkeys(("pairs", "bayes_bootstrap"), refit * (1 if is_linear else 4))
    if is_linear:
        sign_count = data.observation_count if cluster is None else unit_count
        operations["wild"] = len(data.terms) * sign_count * (4 * m + _OPERATIONS_PER_WEIGHT)
        operations["huber"] = 30 * row_count + m**3  # its iterations, spread over the draws
    elif (count := count_dummy_coefficients(data)) > _MAX_SAMPLED_COEFFICIENTS:
        operations["bayes"] = float("inf")
    else:
        operations["bayes"] = 4 * row_count * (count + _OPERATIONS_PER_WEIGHT)
    return [name for name, count in operations.items() if count > _MAX_OPERATIONS]
