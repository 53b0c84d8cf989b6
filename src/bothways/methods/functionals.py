"""Estimates of a regression's `Functional` by methods that are written for coefficients."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np

from bothways.core.data import Array
from bothways.core.errors import InputError
from bothways.core.estimates import Estimates, concatenate_estimates
from bothways.core.protocols import Context
from bothways.core.threads import split_into_tiles
from bothways.methods.base import BuiltIn, t_interval
from bothways.methods.percentiles import summarize_posterior_draws
from bothways.methods.simultaneous import adjust_for_multiplicity
from bothways.models.batches import Regression
from bothways.models.functional_fit import UNDEFINED_RATIO, FunctionalFit
from bothways.models.priors import Priors, list_prior_terms, parse_prior_distributions
from bothways.models.registry import get_fit

type Evaluate = Callable[[BuiltIn, Regression, Context], Estimates]


def estimate_functional(
    method: BuiltIn, data: Regression, context: Context, evaluate: Evaluate
) -> Estimates:
    """Return `context.contrasts` of the functional's terms, on its reported scale.

    `evaluate` calls a method that needs no help, and adds the flags on the design.
    """
    functional = data.functional
    assert functional is not None

    if method.averaging != "fit" and (prior := getattr(method, "prior", None)):
        _reject_effect_priors(method, data, prior)

    def estimate_terms(context: Context) -> Estimates:
        if method.averaging == "fit":
            return evaluate(method, data, context)
        if functional.matrix is not None:
            contrasts = context.contrasts @ functional.matrix
            return evaluate(method, data.drop_functional(), replace(context, contrasts=contrasts))
        strategy = _apply_delta_method if method.averaging == "delta" else _average_posterior
        return strategy(method, cast(FunctionalFit, get_fit(data, context)), context, evaluate)

    lower_bound, upper_bound = functional.estimand.bounds
    context = replace(context, null=functional.scale.convert_to_working(context.null))
    if functional.is_simultaneous:
        result = adjust_for_multiplicity(method, get_fit(data, context), context, estimate_terms)
    else:
        result = estimate_terms(context)
    result = functional.scale.convert_estimates(result)
    is_term = (context.contrasts.sum(axis=1) == 1) & (np.count_nonzero(context.contrasts, 1) == 1)
    low, high = (
        np.where(is_term, np.clip(limit, lower_bound, upper_bound), limit)
        for limit in (result.conf_low, result.conf_high)
    )
    return replace(result, conf_low=low, conf_high=high)


def _reject_effect_priors(method: BuiltIn, data: Regression, prior: Priors) -> None:
    names = list_prior_terms(data)
    for index in parse_prior_distributions(prior, names):
        if index >= len(data.terms):
            raise InputError(
                f'method "{method.name}" takes priors on coefficients only, and "{names[index]}" '
                "is an effect. Use bayes_robust."
            )


def _apply_delta_method(
    method: BuiltIn, fit: FunctionalFit, context: Context, evaluate: Evaluate
) -> Estimates:
    """Give `method` the Jacobian as its contrasts, and add the variance of the average."""
    data, jacobian = fit.base.data, fit.jacobian

    def evaluate_rows(batch: Regression, rows: Array) -> Estimates:
        null = np.full(len(rows), np.nan)
        return evaluate(method, batch, replace(context, null=null, contrasts=rows, shared={}))

    if len(jacobian) == 1:
        linear = evaluate_rows(data, jacobian[0])
    else:
        batches = map(data.select_datasets, split_into_tiles(len(data), 1))
        linear = concatenate_estimates([*map(evaluate_rows, batches, jacobian)], len(context.null))
    # One step from the family's estimate to the method's own, which differs only for huber.
    step = linear.estimate - np.matvec(jacobian, fit.base.finite_estimate)
    estimate = fit.estimate + np.nan_to_num(step, posinf=0, neginf=0)
    std_error = np.hypot(linear.std_error, np.linalg.norm(fit.average_influence, axis=-1))
    result = t_interval(estimate, std_error, linear.df, context)
    return fit.flag_failures(replace(result, flags=linear.flags))


def _average_posterior(
    method: BuiltIn, fit: FunctionalFit, context: Context, evaluate: Evaluate
) -> Estimates:
    """Evaluate the functional at each draw of the coefficients, under Dirichlet row weights."""
    data, p, results = fit.base.data, len(fit.base.contrasts), []
    coefficient_context = replace(
        context, contrasts=np.eye(p), null=np.full(p, np.nan), detail=True
    )
    for index in range(len(data)):
        stream = context.stream.derive_child(index)
        shared = context.shared if len(data) == 1 else {}
        posterior = evaluate(
            method,
            data.select_datasets(slice(index, index + 1)),
            replace(coefficient_context, stream=stream, shared=shared),
        )
        assert posterior.draws is not None
        refits = fit.average_draws(fit.average, index, posterior.draws(), stream)
        values, error = refits.values[None], np.hypot(refits.relative_error, posterior.draws_error)
        center = np.nan_to_num(values[..., 0], posinf=0, neginf=0)
        deviations = values - center[..., None]
        result = summarize_posterior_draws(center, deviations, np.array(True), context, error)
        result = result.flag(np.isnan(values).any(axis=-1), UNDEFINED_RATIO)
        for mask, status in posterior.flags:
            result = result.flag(np.any(mask), status)
        results.append(result)
    return concatenate_estimates(results, len(context.null))
