"""Analyse data the Bayesian and the frequentist way, and measure which method deserves trust."""

from bothways.core import __version__
from bothways.core.errors import InputError, RunError

# Lazy imports keep NumPy out of `bothways --help`, and pandas out of worker processes.
lazy from bothways import methods, scenarios
lazy from bothways.analysis.comparison import Comparison
lazy from bothways.analysis.paired_proportions import compare_paired_proportions
lazy from bothways.analysis.proportions import proportion, two_proportions
lazy from bothways.analysis.rates import compare_rates, estimate_rate
lazy from bothways.analysis.regression import regress
lazy from bothways.analysis.statistic import estimate_statistic
lazy from bothways.core.data import Sample
lazy from bothways.study.results.custom_measures import Measure
lazy from bothways.study.results.external import summarize
lazy from bothways.study.results.loading import load
lazy from bothways.study.results.results import Results
lazy from bothways.study.study import Study

__all__ = [
    "Comparison",
    "InputError",
    "Measure",
    "Results",
    "RunError",
    "Sample",
    "Study",
    "__version__",
    "compare_paired_proportions",
    "compare_rates",
    "estimate_rate",
    "estimate_statistic",
    "load",
    "methods",
    "proportion",
    "regress",
    "scenarios",
    "summarize",
    "two_proportions",
]
