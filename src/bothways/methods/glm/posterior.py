"""A generalized linear model's posterior under normal priors."""

from dataclasses import replace
from typing import cast

import numpy as np

from bothways.core.data import select_datasets
from bothways.core.estimates import Estimates
from bothways.core.protocols import Context
from bothways.core.threads import split_into_tiles
from bothways.methods.percentiles import summarize_posterior_draws
from bothways.models.absorbed.dummies import expand_dummies
from bothways.models.glm_fit import GlmFit
from bothways.models.priors import Priors, build_glm_prior
from bothways.models.registry import get_fit
from bothways.numerics.least_squares import project_onto_basis
from bothways.numerics.newton import maximize_objective


def summarize_glm_posterior(fit: GlmFit, context: Context, priors: Priors | None) -> Estimates:
    data, p = fit.data, fit.data.x.shape[2]
    # The prior's rows act on the coefficients; each subset transforms them to its own basis.
    prior = build_glm_prior(priors, fit)
    centers = np.empty((len(data), len(context.contrasts)))
    deviations = np.empty((*centers.shape, context.draws))
    reliable, converged = np.empty((2, len(data), 1), bool)
    errors = np.empty((len(data), 1))
    for index, likelihood, contrasts, to_terms in fit.partition_datasets():
        subset_prior = replace(
            prior.select_datasets(index), rows=select_datasets(prior.rows, index) @ to_terms
        )
        model = fit.prepare_refit_model(replace(likelihood, prior=subset_prior), index)
        start = np.zeros((1, p)) if model.is_stiff else select_datasets(fit.null_coordinates, index)
        optimum = maximize_objective(model, np.broadcast_to(start, (len(index), p)), tolerance=1e-3)
        converged[index, 0] = optimum.converged
        mode = np.where(converged[index], optimum.theta, 0)
        centers[index] = project_onto_basis(contrasts, mode)
        for tile in split_into_tiles(len(index), 2**19 // (p * context.draws)):
            positions = np.arange(len(index))[tile]
            stream = context.stream.derive_child(int(index[tile.start]))
            theta, reliable[index[tile], 0], errors[index[tile], 0] = fit.sample_posterior(
                model.select_datasets(positions), mode[tile], context.draws, stream
            )
            deviations[index[tile]] = (
                select_datasets(contrasts, tile) @ (theta - mode[tile, None]).mT
            )
    result = summarize_posterior_draws(centers, deviations, reliable, context, errors)
    return fit.flag_likelihood_assumptions(
        result.flag(~converged, "failed: the fit did not converge")
    )


def summarize_absorbed_posterior(fit: GlmFit, context: Context, priors: Priors | None) -> Estimates:
    """Sample the model with dummies, since each effect has the default prior of a dummy."""
    data = expand_dummies(fit.data)
    contrasts = np.pad(context.contrasts, [(0, 0), (0, len(data.terms) - len(fit.data.terms))])
    context = replace(context, contrasts=contrasts, shared={})
    return summarize_glm_posterior(cast(GlmFit, get_fit(data, context)), context, priors)
