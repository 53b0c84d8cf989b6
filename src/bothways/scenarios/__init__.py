"""The built-in scenarios. Each cell of a study's grid overrides their fields."""

from bothways.scenarios.binomial import Binomial, TwoBinomials
from bothways.scenarios.clustered import Clustered
from bothways.scenarios.paired import PairedBinomials
from bothways.scenarios.rates import Rate, TwoRates
from bothways.scenarios.regression import Linear, Logistic, Poisson
from bothways.scenarios.resample import Resample
from bothways.scenarios.two_means import TwoMeans

__all__ = [
    "Binomial",
    "Clustered",
    "Linear",
    "Logistic",
    "PairedBinomials",
    "Poisson",
    "Rate",
    "Resample",
    "TwoBinomials",
    "TwoMeans",
    "TwoRates",
]
