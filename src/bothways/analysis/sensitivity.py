"""The posterior under several priors, for any analysis whose primary gives a t likelihood."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
lazy from scipy import stats

from bothways.analysis.evaluator import MethodEvaluator, MethodResult
from bothways.analysis.evidence import Likelihood
from bothways.analysis.verdict import ClaimEvidence, build_evidence, list_subjects
from bothways.core.estimates import ESTIMATE_COLUMNS
from bothways.methods import BayesRobust
from bothways.models.observations import Observations
from bothways.numerics.t_likelihood import DistributionPrior, summarize_one_prior
from bothways.report import text

_COLUMNS = ESTIMATE_COLUMNS[:4]
_STANDARD_SDS = {"wide": 1, "moderate": 0.5, "sceptical": 0.2}  # as standardized effects
_FALLBACK_UNIT = (
    5  # the least number of standard errors, for a quantity without a standardized scale
)
_MAX_DF = 1e9


def build_sensitivity_table(
    evaluator: MethodEvaluator, compute_unit: Callable[[ClaimEvidence], float | None]
) -> pd.DataFrame:
    """Return, for each term asked about, the user's posterior and those under standard priors."""
    claims_by_term = {
        claim.term: (evaluator.plan.find_default_index(index), claim)
        for index, claim in list_subjects(evaluator).items()
    }
    rows = []
    for term, (index, claim) in claims_by_term.items():
        evidence = build_evidence(
            evaluator, replace(claim, null=evaluator.estimand.null, upper=np.nan), (0, index)
        )
        for result in evidence.find_user_posteriors()[:1]:
            rows.append((term, "yours", *(getattr(result, name) for name in _COLUMNS)))
        result = select_likelihood_result(evidence)
        flat = result
        if isinstance(evaluator.data, Observations) and result.mc_error > 0:
            # The other rows have a t likelihood, which a bootstrap's asymmetric interval is not.
            flat = evaluator.compute_auxiliary_result("flat prior", BayesRobust(), evidence.index)
        rows.append((term, "flat", *(getattr(flat, name) for name in _COLUMNS)))
        likelihood = Likelihood.from_result(evidence, result)
        if likelihood is None or claim.function:  # a function has no value of no effect
            continue
        unit = (
            compute_unit(evidence) or max(_FALLBACK_UNIT, abs(likelihood.t)) * likelihood.std_error
        )
        for name, multiple in _STANDARD_SDS.items():
            sd = float(f"{multiple * unit:.2g}")
            label = f"{name}, normal({likelihood.null:g}, {text.format_significant(sd, 2)})"
            label += evidence.prior_scale_suffix
            rows.append((term, label, *_summarize_posterior(evidence, likelihood, sd)))
    return pd.DataFrame(rows, columns=["term", "prior", *_COLUMNS])


def select_likelihood_result(evidence: ClaimEvidence) -> MethodResult:
    """Return the primary, or if that is a posterior, the first frequentist voter."""
    results = (evidence.primary, *evidence.voters)
    return next((each for each in results if each.method.school != "bayesian"), evidence.primary)


def _summarize_posterior(
    evidence: ClaimEvidence, likelihood: Likelihood, sd: float
) -> tuple[float, ...]:
    context, bounds = evidence.evaluator.context, evidence.estimand.bounds
    mean, posterior_sd, low, high, *_ = summarize_one_prior(
        DistributionPrior(stats.norm(likelihood.null, sd)),
        np.full(2, likelihood.estimate),
        np.array([[likelihood.std_error, 0]] * 2),
        min(likelihood.df, _MAX_DF),
        context.tail,
        likelihood.null,
    )
    posterior_sd *= float(evidence.working_scale.compute_slope(mean))
    mean, low, high = evidence.working_scale.convert_to_reported(np.array([mean, low, high]))
    low, high = np.clip([low, high], *bounds)
    low = bounds[0] if context.alternative == "less" else low
    high = bounds[1] if context.alternative == "greater" else high
    return mean, posterior_sd, low, high
