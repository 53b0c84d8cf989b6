"""The command for any statistic. Its docstring is the text of --help."""

from typing import Annotated, Any

from cyclopts import Parameter

import bothways as bw
from bothways.cli.options import (
    INTEGER,
    AnalysisOptions,
    InputPath,
    OutputOptions,
    ReaderOptions,
    RepeatedOption,
    parse_numbers,
)
from bothways.cli.output import show_comparison, validate_output_paths


def run_statistic(
    file: InputPath,
    statistic: InputPath,
    /,
    *,
    by: str | None = None,
    contrast: str | None = None,
    cluster: str | None = None,
    primary: str | None = None,
    prior: Annotated[RepeatedOption, Parameter(allow_leading_hyphen=True)] = None,
    draws: Annotated[int, INTEGER] = 9999,
    seed: Annotated[int, INTEGER, Parameter(name=["--seed", "--rng"])] = 0,
    reps: Annotated[int, INTEGER] = 1000,
    analysis: AnalysisOptions | None = None,
    output: OutputOptions | None = None,
    reader: ReaderOptions | None = None,
) -> None:
    """Estimate any statistic both ways, or compare it between groups.

    Parameters
    ----------
    file
        CSV, TSV, Excel, ODS, Parquet, Stata, SPSS or SAS; - for standard input.
    statistic
        Arithmetic on mean, sum, sd, var, median, quantile(x, q), trimmed_mean(x, fraction),
        cor(x, y) and spearman(x, y), such as "sum(revenue) / sum(visits)".
    by
        The column of groups. Each level is compared with the first in sorted order.
    contrast
        How groups are compared: difference (the default), ratio or lift.
    cluster
        The column that names the independent units.
    primary
        The method that decides each claim first.
    prior
        A normal prior as mean,sd, or for one of several terms as "term=mean,sd".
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
        priors[term.strip() or "statistic"] = parse_numbers(parameters, (2,), "--prior 0.5,0.1")
    result = bw.estimate_statistic(
        statistic, file, by=by, contrast=contrast, cluster=cluster, primary=primary, prior=priors,
        draws=draws, rng=seed, **analysis.build_keywords(),
        **(reader or ReaderOptions()).build_keywords(),
    )  # fmt: skip
    show_comparison(result, analysis, output, reps)
