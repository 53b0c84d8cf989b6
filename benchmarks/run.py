"""Time bothways beside its fastest peers, through its public interfaces.

    python benchmarks/run.py            all groups, as a Markdown table
    python benchmarks/run.py pairs wild the groups whose module or name contains an argument

It needs the `bench` extra, and `python3.14` on the PATH for the peers in peer-requirements.txt.
R's peers run where Rscript has SimDesign, binom, boot, sandwich and lmerTest.
"""

import sys

import any_statistic
import commands
import large_data
import panels
import proportions
import regression
import samplers
import scaling
import stress_tests
import studies
from harness import describe_machine

SUITES = [
    regression,
    large_data,
    panels,
    samplers,
    any_statistic,
    proportions,
    studies,
    stress_tests,
    commands,
    scaling,
]


def main(filters):
    print(describe_machine(), end="\n\n")
    print("| work | bothways | against | its time | ratio | target |\n|---|--:|---|--:|--:|--:|")
    missed_count = 0
    for suite in SUITES:
        for name, run_group in list(vars(suite).items()):
            qualified_name = f"{suite.__name__}.{name}"
            if name.startswith("bench_") and (
                not filters or any(text in qualified_name for text in filters)
            ):
                for row in run_group():
                    print(row, flush=True)
                    missed_count += not row.meets_target
    return 1 if missed_count else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
