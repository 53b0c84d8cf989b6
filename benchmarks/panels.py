"""The clustered jackknife with absorbed unit and year effects."""

from functools import partial

import numpy as np
from harness import (
    BenchmarkRow,
    compare_with_peers,
    format_duration,
    generate_panel,
    measure_process,
)
from peer_environment import call_isolated_peer

import bothways as bw

FORMULA = "y ~ x | unit + year"


def _compare_with_pyfixest(unit_count, covariance_type, target):
    frame = generate_panel(unit_count, 20)
    columns = {name: frame[name].to_numpy() for name in frame}

    def run_jackknife():
        table = bw.regress(FORMULA, frame, cluster="unit", methods=["jackknife"]).table
        return table["std_error"].to_numpy()

    run_peer = partial(call_isolated_peer, "pyfixest", columns, FORMULA, {covariance_type: "unit"})
    # The small-sample factors differ, by a relative amount of order 1/unit_count.
    return compare_with_peers(
        f"clustered `jackknife`, {unit_count:,} units × 20 years, both absorbed",
        run_jackknife,
        {f"pyfixest's {covariance_type}": run_peer},
        target,
        partial(np.allclose, rtol=5 / unit_count, atol=0),
    )


def bench_absorbed_jackknife():
    yield _compare_with_pyfixest(500, "CRV3", 100)
    yield _compare_with_pyfixest(50_000, "CRV1", 0.5)


def bench_absorbed_memory():
    seconds, peak_bytes = measure_process(
        "import bothways as bw, harness\n"
        f"str(bw.regress({FORMULA!r}, harness.generate_panel(50_000, 20), cluster='unit'))"
    )
    yield BenchmarkRow(
        "50,000 units × 20 years, both absorbed, default methods",
        f"{format_duration(seconds)}, {peak_bytes / 1e9:.2f} GB",
        target="2 GB",
        meets_target=peak_bytes < 2e9,
    )
