"""The commands for rates and paired proportions. Their docstrings are the text of --help."""

import bothways as bw
from bothways.cli import options
from bothways.cli.options import (
    AnalysisOptions,
    InputPath,
    OutputOptions,
    ReaderOptions,
    RepeatedOption,
)
from bothways.cli.output import show_comparison, validate_output_paths
lazy from bothways.cli.counts import read_counts


def run_estimate_rate(
    *counts: InputPath,
    prior: str | None = None,
    primary: str | None = None,
    events: str | None = None,
    exposure: str | None = None,
    group: str | None = None,
    analysis: AnalysisOptions | None = None,
    output: OutputOptions | None = None,
    reader: ReaderOptions | None = None,
) -> None:
    """Intervals for one rate of events or many.

    Parameters
    ----------
    counts
        Events/exposure such as 3/410 0/12.5, or one file.
    prior
        A gamma prior as shape,rate: worth shape events in an exposure of rate.
    primary
        The method that decides each claim first.
    events
        The file's column of events.
    exposure
        The file's column of exposures, such as person-years.
    group
        The file's column of labels.
    """
    analysis, output = analysis or AnalysisOptions(), validate_output_paths(output, *counts)
    columns = {"events": events, "exposure": exposure}
    values, groups = read_counts(
        counts, columns, group, (reader or ReaderOptions()).build_keywords(), "3/410"
    )
    shapes = None if prior is None else options.parse_numbers(prior, (2,), "--prior 2,100")
    result = bw.estimate_rate(
        *values, prior=shapes, primary=primary, groups=groups, **analysis.build_keywords()
    )
    show_comparison(result, analysis, output)


def run_compare_rates(
    *counts: InputPath,
    contrast: str = "ratio",
    prior: RepeatedOption = None,
    primary: str | None = None,
    events1: str | None = None,
    exposure1: str | None = None,
    events2: str | None = None,
    exposure2: str | None = None,
    group: str | None = None,
    analysis: AnalysisOptions | None = None,
    output: OutputOptions | None = None,
    reader: ReaderOptions | None = None,
) -> None:
    """Compare two rates of events: group 1 against group 2.

    Parameters
    ----------
    counts
        Each group's events/exposure, such as 11/800 23/3011, or one file.
    contrast
        ratio or difference.
    prior
        A gamma prior as shape,rate for both groups. Give it twice for one each.
    primary
        The method that decides each claim first.
    events1
        The file's column of events in group 1.
    exposure1
        The file's column of exposures in group 1.
    events2
        The file's column of events in group 2.
    exposure2
        The file's column of exposures in group 2.
    group
        The file's column of labels.
    """
    analysis, output = analysis or AnalysisOptions(), validate_output_paths(output, *counts)
    columns = {
        "events1": events1,
        "exposure1": exposure1,
        "events2": events2,
        "exposure2": exposure2,
    }
    values, groups = read_counts(
        counts, columns, group, (reader or ReaderOptions()).build_keywords(), "11/800 23/3011"
    )
    priors = [options.parse_numbers(text, (2,), "--prior 2,100") for text in prior or ()]
    result = bw.compare_rates(
        *values, contrast=contrast, prior=priors[0] if len(priors) == 1 else priors or None,
        primary=primary, groups=groups, **analysis.build_keywords(),
    )  # fmt: skip
    show_comparison(result, analysis, output)


def run_compare_paired_proportions(
    *counts: InputPath,
    prior: str | None = None,
    primary: str | None = None,
    both: str | None = None,
    first_only: str | None = None,
    second_only: str | None = None,
    neither: str | None = None,
    group: str | None = None,
    analysis: AnalysisOptions | None = None,
    output: OutputOptions | None = None,
    reader: ReaderOptions | None = None,
) -> None:
    """Compare two yes-or-no outcomes on the same units: the first minus the second.

    Parameters
    ----------
    counts
        The pairs with both, only the first, only the second and neither, such as 69 6 16 70, or
        one file.
    prior
        A Dirichlet prior as four shapes in the same order, such as 1,1,1,1.
    primary
        The method that decides each claim first.
    both
        The file's column that counts the pairs with both successes.
    first_only
        The file's column that counts the pairs with only the first.
    second_only
        The file's column that counts the pairs with only the second.
    neither
        The file's column that counts the pairs with neither.
    group
        The file's column of labels.
    """
    analysis, output = analysis or AnalysisOptions(), validate_output_paths(output, *counts)
    columns = {
        "both": both,
        "first_only": first_only,
        "second_only": second_only,
        "neither": neither,
    }
    values, groups = read_counts(
        counts, columns, group, (reader or ReaderOptions()).build_keywords(), "69 6 16 70"
    )
    shapes = None if prior is None else options.parse_numbers(prior, (4,), "--prior 1,1,1,1")
    result = bw.compare_paired_proportions(
        *values, prior=shapes, primary=primary, groups=groups, **analysis.build_keywords()
    )
    show_comparison(result, analysis, output)
