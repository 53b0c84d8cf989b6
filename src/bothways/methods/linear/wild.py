"""The wild bootstrap, by inverting its test."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bothways.core.data import Array
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.core.threads import map_in_parallel, split_into_tiles
from bothways.methods.base import Sampled
from bothways.methods.percentiles import TOO_FEW_DRAWS, combine_limit_errors, rescale_draws
from bothways.methods.resampling import flag_small_sample
from bothways.models.batches import ROW_FEATURES, Feature, Regression
from bothways.models.registry import get_fit

_MIN_CLUSTERS = 5


@dataclass(frozen=True)
class Wild(Sampled):
    """Every value that the symmetric, HC2-studentized, null-imposed wild bootstrap accepts."""

    name = "wild"
    features = ROW_FEATURES | {Feature.ABSORBED, Feature.RANDOM_INTERCEPT}
    kinds = ("gaussian",)
    handles_clusters = True

    def __call__(self, data: Regression, context: Context) -> Estimates:
        fit = get_fit(data, context)
        estimate, se, draw_count = (
            fit.estimate,
            fit.compute_sandwich_se(0.5),
            self.draws or context.draws,
        )
        tests = fit.build_wild_tests(se, draw_count, context.stream)
        # p = (1 + count)/(draw_count + 1) exceeds α once the exceedance count reaches this value.
        min_count = int(2 * context.tail * (draw_count + 1) + 1e-9)

        def compute_limits(count: int) -> Array:
            parts = split_into_tiles(se.size, 2**17 // draw_count)
            roots = np.hstack(
                list(
                    map_in_parallel(
                        lambda part: tests.select_tests(part).find_acceptance_limits(count), parts
                    )
                )
            )
            return np.asarray(estimate - np.where(se > 0, roots.reshape(2, *se.shape) * se, 0))

        statistic = (estimate - context.null) / se
        bound = 1e4 * tests.max_statistic[:, 0]
        count = tests.count_exceedances(np.clip(statistic.ravel(), -bound, bound)).reshape(se.shape)
        tail = np.where(np.isnan(statistic), np.nan, (1 + count) / (draw_count + 1) / 2)
        below, above = np.where(statistic > 0, (tail, 1 - tail), (1 - tail, tail))
        low, high = compute_limits(min_count)
        result = Estimates(estimate, se, low, high, below, above)
        if context.detail:
            count_sd = np.sqrt(min_count * (1 - min_count / (draw_count + 1)))
            low_count = max(1, int(min_count - 2 * count_sd))
            high_count = min(draw_count, int(min_count + 2 * count_sd) + 1)
            spans = np.abs(compute_limits(low_count) - compute_limits(high_count))
            errors = np.nan_to_num(spans, posinf=np.inf) * (
                count_sd / max(1, high_count - low_count)
            )
            widths = np.nan_to_num(np.abs(np.stack([low, high]) - estimate), posinf=0).reshape(
                2, -1
            )
            errors = np.hypot(errors, (widths * tests.relative_error).reshape(errors.shape))
            result = replace(
                result,
                mc_error=combine_limit_errors(context, *errors),
                draws=partial(rescale_draws, estimate[0], se[0], tests.n0[: se.shape[1]].T.copy()),
            )
        result = fit.flag_resampling_precision(
            result.flag(min_count < 1, TOO_FEW_DRAWS), tests.a.dtype
        )
        result = flag_small_sample(fit.flag_residual_variance(result, 0.5), data, _MIN_CLUSTERS)
        return result.flag(np.isinf(low) | np.isinf(high), "caution: the interval is unbounded")
