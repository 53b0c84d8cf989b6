"""Scaling of time and memory. The target is at most 12 times the time for 10 times the input."""

import numpy as np
from harness import (
    BenchmarkRow,
    format_duration,
    generate_regression,
    time_functions,
)

import bothways as bw


def _make_regression_runner(row_count, methods=None, draws=999, has_giant_cluster=False):
    frame, formula, _, _ = generate_regression(row_count, 10)
    frame["g"] = np.maximum(np.arange(row_count) - row_count + 40, 0)
    return lambda: (
        bw.regress(
            formula,
            frame,
            methods=methods,
            draws=draws,
            cluster="g" if has_giant_cluster else None,
            rng=0,
        ).table
    )


def _make_study_runner(reps, cell_count):
    study = bw.Study(
        bw.scenarios.Linear(n=30),
        ["ols", "robust"],
        grid=[{"coefficients": (0, i)} for i in range(cell_count)],
    )
    return lambda: study.run(reps).summary()


def bench_growth():
    cases = {
        "rows, default methods": (30_000, _make_regression_runner),
        "rows, `robust`": (200_000, lambda row_count: _make_regression_runner(row_count, "robust")),
        "rows, `robust`, one giant cluster": (
            200_000,
            lambda row_count: _make_regression_runner(row_count, "robust", has_giant_cluster=True),
        ),
        "rows, `pairs_bca`": (
            50_000,
            lambda row_count: _make_regression_runner(row_count, "pairs_bca"),
        ),
        "draws, default methods": (20_000, lambda draws: _make_regression_runner(500, draws=draws)),
        "replicates": (20_000, lambda reps: _make_study_runner(reps, 1)),
        "cells": (100, lambda cell_count: _make_study_runner(200, cell_count)),
    }
    for name, (size, make_runner) in cases.items():
        small_seconds, large_seconds = time_functions(
            {case_size: make_runner(case_size) for case_size in (size, 10 * size)}
        )[0].values()
        yield BenchmarkRow(
            f"{10 * size:,} {name}",
            format_duration(large_seconds),
            f"{size:,}",
            format_duration(small_seconds),
            large_seconds / small_seconds,
            "at most 12×",
            large_seconds <= 12 * small_seconds,
        )
