"""Time every feature with default settings, at a usual size and at ten times it.

    python benchmarks/features.py           all cases, as a Markdown table
    python benchmarks/features.py stress    the cases whose description contains an argument

Each figure is one call; the command's is a whole process. A time marked ≈ is scaled up from fewer
replicates. The target is at most 12 times the time for ten times the size.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

from commands import EXECUTABLE_PATH
from feature_cases import FEATURE_CASES
from harness import describe_machine, format_duration

MAX_GROWTH = 12
MAX_REPEATED_SECONDS = 1  # a shorter call is repeated, since the first may include imports
MAX_COMMAND_SECONDS = 10  # a command adds only its start to a longer job


def measure_call(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_case(case, size_index):
    """Return the library's seconds, and the table's entries for the library and the command."""
    fraction = case.replicate_fractions[size_index]
    with tempfile.TemporaryDirectory() as directory, redirect_stderr(StringIO()):
        options = {"reps": round(1000 * fraction)} if fraction < 1 else {}
        run_job, arguments = case.prepare(case.size * 10**size_index, Path(directory), **options)
        if (seconds := measure_call(run_job)) < MAX_REPEATED_SECONDS:
            seconds = min(seconds, measure_call(run_job))
        if fraction < 1:
            return seconds / fraction, [f"≈ {format_duration(seconds / fraction)}", ""]
        if arguments is None or seconds > MAX_COMMAND_SECONDS:
            return seconds, [format_duration(seconds), ""]
        command = [EXECUTABLE_PATH, *map(str, arguments)]
        command_seconds = measure_call(
            lambda: subprocess.run(command, capture_output=True, check=True, cwd=directory)
        )
        return seconds, [format_duration(seconds), format_duration(command_seconds)]


def main(filters):
    print(describe_machine(), end="\n\n")
    print("| feature | size | library | command | 10× size: library | command | growth |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for case in FEATURE_CASES:
        if not filters or any(text in case.description for text in filters):
            (usual, usual_entries), (large, large_entries) = (measure_case(case, i) for i in (0, 1))
            growth = f"{large / usual:.1f}×" + " **missed**" * (large > MAX_GROWTH * usual)
            size = f"{case.size:,} {case.unit}"
            entries = [case.description, size, *usual_entries, *large_entries, growth]
            print(f"| {' | '.join(entries)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
