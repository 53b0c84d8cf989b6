"""The built-in methods. Give one by its name, or configured, as in `Pairs(draws=500)`."""

from bothways.methods.general import Bayes, MidP, Score, Wald
from bothways.methods.glm.likelihood import MLE, Firth, Profile, Quasi
from bothways.methods.linear.classical import OLS, Residual
from bothways.methods.linear.heavy_tails import BayesT, Huber
from bothways.methods.linear.random_intercept import REML, KenwardRoger
from bothways.methods.linear.wild import Wild
from bothways.methods.paired_proportions import BonettPrice, Tango
from bothways.methods.proportion.exact import Blaker, Bootstrap, ClopperPearson
from bothways.methods.proportion.normal import (
    AgrestiCoull,
    Arcsine,
    LikelihoodRatio,
    Logit,
    Wilson,
    WilsonCC,
)
from bothways.methods.proportion.posterior import BayesHPD, Jeffreys
from bothways.methods.proportion.priors import BetaMixture
from bothways.methods.rates.one_rate import Garwood
from bothways.methods.resampling import BayesBootstrap, Pairs, PairsBasic, PairsBCa
from bothways.methods.robust_posterior import BayesRobust
from bothways.methods.sandwich import HC0, HC1, HC2, HC3, Jackknife, Robust
from bothways.methods.statistics.bootstraps import BootstrapT, Expanded
from bothways.methods.statistics.classical import OrderStatistics, T
from bothways.methods.two_proportions.conditional import ConditionalExact
from bothways.methods.two_proportions.normal import AgrestiCaffo, Katz, Newcombe, Woolf
from bothways.methods.two_proportions.score import Koopman, MiettinenNurminen

# This list is the catalogue: names, the command line and the tests all follow it.
__all__ = [
    "HC0",
    "HC1",
    "HC2",
    "HC3",
    "MLE",
    "OLS",
    "REML",
    "AgrestiCaffo",
    "AgrestiCoull",
    "Arcsine",
    "Bayes",
    "BayesBootstrap",
    "BayesHPD",
    "BayesRobust",
    "BayesT",
    "BetaMixture",
    "Blaker",
    "BonettPrice",
    "Bootstrap",
    "BootstrapT",
    "ClopperPearson",
    "ConditionalExact",
    "Expanded",
    "Firth",
    "Garwood",
    "Huber",
    "Jackknife",
    "Jeffreys",
    "Katz",
    "KenwardRoger",
    "Koopman",
    "LikelihoodRatio",
    "Logit",
    "MidP",
    "MiettinenNurminen",
    "Newcombe",
    "OrderStatistics",
    "Pairs",
    "PairsBCa",
    "PairsBasic",
    "Profile",
    "Quasi",
    "Residual",
    "Robust",
    "Score",
    "T",
    "Tango",
    "Wald",
    "Wild",
    "Wilson",
    "WilsonCC",
    "Woolf",
]  # fmt: skip
