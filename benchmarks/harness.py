"""Side-by-side timing. A peer's time is reported only if its result agrees with bothways'."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_info

BENCHMARK_DIRECTORY = Path(__file__).parent


@dataclass
class BenchmarkRow:
    """One row of the Markdown results table. `ratio` is the peer's time over bothways' time."""

    description: str
    bothways_time: str
    peer_name: str = ""
    peer_time: str = ""
    ratio: float | None = None
    target: str = ""
    meets_target: bool = True

    def __str__(self):
        ratio = (
            ""
            if self.ratio is None
            else f"{self.ratio:.{int(self.ratio < 100) + (self.ratio < 3)}f}×"
        )
        target = self.target + ("" if self.meets_target else " **missed**")
        cells = [self.description, self.bothways_time, self.peer_name, self.peer_time]
        return f"| {' | '.join([*cells, ratio, target])} |"


@dataclass
class TimedResult:
    """The return value of a function that times itself, to exclude startup or compilation."""

    seconds: float
    result: np.ndarray


def describe_machine():
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    cpu = next(
        (line.split(": ")[1] for line in lines if "model name" in line), platform.processor()
    )
    blas = threadpool_info()[0]
    return (
        f"{cpu}, {os.process_cpu_count()} cores; Python {platform.python_version()}, "
        f"NumPy {np.__version__}, "
        f"{blas['internal_api']} {blas['version']} ({blas.get('architecture')} kernels)"
    )


def format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def time_functions(functions):
    """Return the minimum seconds and the result of each of `functions`, as two dictionaries.

    The functions alternate for up to five rounds, so that background load affects all of them.
    A round lasts 0.3 s or one call. A function that has used 6 s skips the remaining rounds.
    """
    times, results, elapsed_seconds = (
        dict.fromkeys(functions, value) for value in (np.inf, None, 0)
    )
    for round_index in range(5):
        for name, function in functions.items():
            budget = 15 if round_index == 1 else 6  # round 0 may include JIT compilation
            if elapsed_seconds[name] > budget:
                continue
            time.sleep(0.15)  # let the previous function's BLAS threads go idle
            start_time = now = time.perf_counter()
            while now - start_time < 0.3:
                result, call_start, now = function(), now, time.perf_counter()
                if not isinstance(result, TimedResult):
                    result = TimedResult(now - call_start, result)
                times[name], results[name] = min(times[name], result.seconds), result.result
            elapsed_seconds[name] += now - start_time
    return times, results


def time_function(function):
    return time_functions({"": function})[0][""]


def _skip_if_missing(peer):
    """Wrap `peer` so that an ImportError gives an infinite time."""

    def run_peer():
        try:
            return peer()
        except ImportError:
            time.sleep(0.3)
            return TimedResult(np.inf, None)

    return run_peer


def compare_with_peers(description, run_bothways, peers, target=None, check_agreement=None):
    """Time `run_bothways` against the fastest installed peer, and return a BenchmarkRow.

    `target` is the minimum ratio. Raise AssertionError if a peer's result fails `check_agreement`,
    which defaults to `np.allclose`.
    """
    times, results = time_functions(
        {None: run_bothways} | {name: _skip_if_missing(peer) for name, peer in peers.items()}
    )
    seconds = times[None]
    peer_times = {name: times[name] for name in peers if times[name] < np.inf}
    for peer_name in peer_times:
        if not (check_agreement or np.allclose)(results[None], results[peer_name]):
            raise AssertionError(
                f"{description}: {peer_name} disagrees.\n{results[None]}\n{results[peer_name]}"
            )
    if not peer_times:
        return BenchmarkRow(
            description, format_duration(seconds), f"{' or '.join(peers)}: not installed"
        )
    peer_name = min(peer_times, key=peer_times.get)
    ratio, target_text = peer_times[peer_name] / seconds, f"{target:.3g}×" if target else ""
    return BenchmarkRow(
        description,
        format_duration(seconds),
        peer_name,
        format_duration(peer_times[peer_name]),
        ratio,
        target_text,
        ratio >= (target or 0),
    )


def make_absolute_check(tolerance):
    return lambda actual, expected: np.abs(actual - expected).max() <= tolerance


def make_limits_check(draws):
    """Compare sampled 95% limits, whose Monte Carlo SE is about 0.7 * width / sqrt(draws)."""
    return lambda actual, expected: (
        (np.abs(actual - expected) / np.diff(actual)).max() < 5 / np.sqrt(draws) + 0.005
    )


def get_limits(result):
    return np.column_stack([result.table[name] for name in ("conf_low", "conf_high")])


def make_r_peer(task, *arguments, frame=None):
    """Return a function that runs `task` in peers.R, which prints its seconds and its result."""

    def run_peer():
        if not shutil.which("Rscript"):
            raise ImportError("R")
        with tempfile.TemporaryDirectory() as directory:
            if frame is not None:
                frame.to_csv(Path(directory, "data.csv"), index=False)
            command = [
                "Rscript",
                BENCHMARK_DIRECTORY.absolute() / "peers.R",
                task,
                *map(str, arguments),
            ]
            process = subprocess.run(command, capture_output=True, text=True, cwd=directory)
        if "there is no package" in process.stderr:
            raise ImportError(task)
        if process.returncode:
            raise RuntimeError(process.stderr)
        seconds, *values = map(float, process.stdout.splitlines()[-1].split())
        return TimedResult(seconds, np.array(values))

    return run_peer


def measure_process(code):
    """Run `code` in a new Python process. Return its seconds and peak bytes (Linux only)."""
    report_code = "print(next(x for x in open('/proc/self/status') if 'VmHWM' in x).split()[1])"
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-c", f"{code}\n{report_code}"],
        capture_output=True,
        check=True,
        cwd=BENCHMARK_DIRECTORY,
    )
    return time.perf_counter() - start_time, 1024 * int(process.stdout.split()[-1])


def generate_grouped_regression(row_count, group_count, term_count):
    """As `generate_regression`, with a random intercept for the unbalanced groups in column g."""
    frame, formula, x, y = generate_regression(row_count, term_count)
    rng = np.random.default_rng(group_count)
    groups = np.unique(rng.integers(0, group_count, row_count), return_inverse=True)[1]
    y = y + rng.normal(0, 0.7, group_count)[groups]
    return frame.assign(y=y, g=groups), f"{formula} + (1 | g)", x, y


def generate_regression(row_count, term_count, family="gaussian", dummies=False):
    """Return a data frame, its formula, and the same data as arrays `x` and `y` for the peers."""
    rng = np.random.default_rng(row_count + term_count)
    x = np.column_stack([np.ones(row_count), rng.normal(size=(row_count, term_count - 1))])
    frame = pd.DataFrame(x[:, 1:], columns=[f"x{j}" for j in range(1, term_count)])
    if dummies:
        frame = pd.DataFrame({"level": pd.Categorical(rng.integers(0, term_count, row_count))})
        x[:, 1:] = frame["level"].to_numpy()[:, None] == np.arange(1, term_count)
    linear_predictor = x @ rng.normal(size=term_count) / np.sqrt(term_count)
    if family == "gaussian":
        y = linear_predictor + rng.standard_t(6, row_count)
    elif family == "poisson":
        y = 1.0 * rng.poisson(np.exp(linear_predictor))
    else:
        y = 1.0 * (rng.logistic(size=row_count) < linear_predictor)
    return frame.assign(y=y), f"y ~ {' + '.join(frame.columns)}", x, y


def generate_panel(unit_count, year_count):
    """Return a balanced panel whose x and y both depend on the unit and the year."""
    rng = np.random.default_rng(unit_count)
    unit, year = np.divmod(np.arange(unit_count * year_count), year_count)
    effects = rng.normal(size=unit_count)[unit] + rng.normal(size=year_count)[year]
    x = effects + rng.normal(size=len(unit))
    y = 0.5 * x + effects + rng.standard_t(6, len(unit))
    return pd.DataFrame({"y": y, "x": x, "unit": unit, "year": year})
