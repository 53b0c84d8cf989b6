"""The commands that analyse data. Their docstrings are the text of --help."""

from typing import Annotated, Any

from cyclopts import Parameter

import bothways as bw
from bothways.cli import options
from bothways.cli.options import (
    INTEGER,
    AnalysisOptions,
    InputPath,
    OutputOptions,
    ReaderOptions,
    RepeatedOption,
)
from bothways.cli.output import show_comparison, validate_output_paths
lazy from bothways.cli.counts import read_counts


def run_regression(
    file: InputPath,
    formula: str,
    /,
    *,
    family: str = "gaussian",
    cluster: RepeatedOption = None,
    weights: str | None = None,
    weight_type: str | None = None,
    terms: RepeatedOption = None,
    effect: str | None = None,
    contrast: str | None = None,
    by: str | None = None,
    pairs: str | None = None,
    primary: str | None = None,
    prior: RepeatedOption = None,
    draws: Annotated[int, INTEGER] = 9999,
    seed: Annotated[int, INTEGER, Parameter(name=["--seed", "--rng"])] = 0,
    reps: Annotated[int, INTEGER] = 1000,
    analysis: AnalysisOptions | None = None,
    output: OutputOptions | None = None,
    reader: ReaderOptions | None = None,
) -> None:
    """Fit a linear, logistic or count regression both ways.

    Parameters
    ----------
    file
        CSV, TSV, Excel, ODS, Parquet, Stata, SPSS or SAS; - for standard input.
    formula
        Such as "y ~ x + C(group)", "y ~ x | state + year" for absorbed fixed effects, or
        "y ~ x + (1 | subject)" for a random intercept.
    family
        The distribution of the response: gaussian, binomial (logistic), poisson or
        negative_binomial. For counts, put the exposure in the formula as offset(log(t)).
    cluster
        The column that names the independent units. Give it twice for two-way clusters.
    weights
        The column of weights.
    weight_type
        sampling (the default), precision or frequency.
    terms
        A formula term to report; all by default. May be repeated.
    effect
        A column whose average effect, on the response's scale, replaces the coefficients.
    contrast
        How the effect compares levels: difference (the default), ratio, odds_ratio, lift or mean.
    by
        A column within each of whose values the effect is averaged.
    pairs
        all compares every pair of levels, with simultaneous intervals.
    primary
        The method that decides each claim first.
    prior
        A normal prior as "term=mean,sd", on the coefficient's scale. May be repeated.
    draws
        Bootstrap or posterior draws for each method.
    seed
        The same seed gives the same output.
    reps
        Replicates in each world of the stress test.
    """
    analysis, output = analysis or AnalysisOptions(), validate_output_paths(output, file)
    priors: Any = {}
    for text in prior or ():
        term, _, parameters = text.rpartition("=")
        priors[term.strip()] = options.parse_numbers(
            parameters if term else "=", (2,), '--prior "x=0.5,0.1"'
        )
    result = bw.regress(
        formula, file, family=family, cluster=cluster, prior=priors, draws=draws, rng=seed,
        weights=weights, weight_type=weight_type, primary=primary,
        terms=terms or None, effect=effect, contrast=contrast, by=by, pairs=pairs,
        **analysis.build_keywords(), **(reader or ReaderOptions()).build_keywords(),
    )  # fmt: skip
    show_comparison(result, analysis, output, reps)


def run_proportion(
    *counts: InputPath,
    prior: RepeatedOption = None,
    successes: str | None = None,
    trials: str | None = None,
    group: str | None = None,
    analysis: AnalysisOptions | None = None,
    output: OutputOptions | None = None,
    reader: ReaderOptions | None = None,
) -> None:
    """Intervals for one proportion or many.

    Parameters
    ----------
    counts
        Fractions such as 3/25 0/12, or one file.
    prior
        A Beta prior as a,b. For a mixture, repeat it as weight,a,b.
    successes
        The file's column of successes.
    trials
        The file's column of trials.
    group
        The file's column of labels.
    """
    analysis, output = analysis or AnalysisOptions(), validate_output_paths(output, *counts)
    values, groups = read_counts(
        counts,
        {"successes": successes, "trials": trials},
        group,
        (reader or ReaderOptions()).build_keywords(),
        "3/25",
    )
    # The weight is optional if there is only one component.
    lengths, example = (
        ((2, 3), "--prior 1,19")
        if len(prior or ()) == 1
        else ((3,), "--prior 0.8,2,18 --prior 0.2,1,1")
    )
    mixture = [(1, *options.parse_numbers(text, lengths, example))[-3:] for text in prior or ()]
    result = bw.proportion(
        *values, prior=mixture or None, groups=groups, **analysis.build_keywords()
    )
    show_comparison(result, analysis, output)


def run_two_proportions(
    *counts: InputPath,
    contrast: str = "difference",
    prior: RepeatedOption = None,
    y1: str | None = None,
    n1: str | None = None,
    y2: str | None = None,
    n2: str | None = None,
    group: str | None = None,
    analysis: AnalysisOptions | None = None,
    output: OutputOptions | None = None,
    reader: ReaderOptions | None = None,
) -> None:
    """Compare two proportions: group 1 against group 2.

    Parameters
    ----------
    counts
        Two fractions such as 31/405 18/412, or one file.
    contrast
        difference, risk_ratio or odds_ratio.
    prior
        A Beta prior as a,b for both groups. Give it twice for one each.
    y1
        The file's column of successes in group 1.
    n1
        The file's column of trials in group 1.
    y2
        The file's column of successes in group 2.
    n2
        The file's column of trials in group 2.
    group
        The file's column of labels.
    """
    analysis, output = analysis or AnalysisOptions(), validate_output_paths(output, *counts)
    values, groups = read_counts(
        counts,
        {"y1": y1, "n1": n1, "y2": y2, "n2": n2},
        group,
        (reader or ReaderOptions()).build_keywords(),
        "31/405 18/412",
    )
    priors = [options.parse_numbers(text, (2,), "--prior 1,19") for text in prior or ()]
    group_priors = priors[0] if len(priors) == 1 else priors or None
    result = bw.two_proportions(
        *values, contrast=contrast, prior=group_priors, groups=groups, **analysis.build_keywords()
    )
    show_comparison(result, analysis, output)
