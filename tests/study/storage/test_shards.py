"""Shards, in one directory or in several, equal a single run."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import bothways as bw
from bothways.cli import main
from bothways.scenarios import Linear
from bothways.study.storage.shards import ShardPlan

BARRIERS = []  # a method's fingerprint must not include them, so it reads them through `globals`


def generate_columns(rng, n):
    x = rng.normal(size=n)
    return {"x": x, "y": x + rng.normal(float(os.getenv("SHIFT", "0")), 1, n)}


def compute_mean(data):
    for barrier in globals()["BARRIERS"][:1]:
        barrier()
    if data["y"][0] > 0.5:
        raise ValueError(f"y is {data['y'][0]}")
    return {"estimate": data["y"].mean(), "first": data["y"][0]}


def create_study(method=compute_mean, scenario=generate_columns, **options):
    options = {"grid": {"n": [8, 12]}, "formula": "y ~ x", "draws": 49, "truth": 1} | options
    return bw.Study(scenario, {"mean": method, "pairs": "pairs"}, **options)


def assert_results_equal(actual, expected):
    assert_frame_equal(actual.estimates, expected.estimates, check_exact=True)
    assert_frame_equal(actual.summary(), expected.summary(), check_exact=True)
    assert_frame_equal(actual.failures, expected.failures)


def test_random_plans_assign_each_replicate_to_one_shard_and_leave_none_empty():
    rng = np.random.default_rng(0)
    for _ in range(100):
        reps = int(rng.integers(1, 600))
        sizes = {str(key): int(rng.choice([1, 32, 100, 256])) for key in range(rng.integers(1, 5))}
        count = int(rng.integers(1, min(reps * len(sizes), 40) + 1))
        shards = list(
            map(ShardPlan.from_block_sizes(count, reps, sizes, []).select_replicates, range(count))
        )
        assert all(shards)
        for key in sizes:
            assert sorted(rep for shard in shards for rep in shard.get(key, ())) == list(
                range(reps)
            )


@pytest.mark.parametrize("study", [create_study(), bw.Study(Linear(20), ["pairs"], draws=49)])
def test_separate_stores_merge_exactly_and_a_missing_shard_is_reported(study, tmp_path):
    directories = [tmp_path / str(index) for index in range(3)]
    parts = [study.run(20, store=d, shard=(i, 3), workers=1) for i, d in enumerate(directories)]
    expected, merged = study.run(20, workers=1), bw.load(directories[::-1])
    assert_results_equal(merged, expected)
    assert not merged.notes
    assert sum(len(part.estimates) for part in parts) == len(expected.estimates)
    assert "Shard 1 of 3 is missing" in bw.load(directories[::2]).notes[0]
    study.run(20, store=directories[0], workers=1)
    assert_results_equal(bw.load(directories), expected)


def test_a_shard_whose_few_replicates_all_fail_is_not_stopped():
    study = create_study(grid={"n": 8})
    failures = study.run(8, workers=1).estimates.query("status != 'ok' and method == 'mean'")
    shard = int(failures["rep"].iloc[0]), 8
    failures = study.run(8, shard=shard, workers=1).failures
    assert failures.query("method == 'mean'")["count"].tolist() == [1]


def test_running_shards_admit_only_other_shards_of_their_study(tmp_path):
    has_started, may_finish = threading.Event(), threading.Event()

    def block_once():
        BARRIERS.clear()
        has_started.set()
        may_finish.wait(60)

    study = create_study()
    BARRIERS.append(block_once)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(study.run, 9, store=tmp_path, shard=(0, 3), workers=1)
        try:
            assert has_started.wait(60)
            for other, shard, expected in [
                (study, None, "another run is writing"),
                (study, (0, 3), "another run is writing"),
                (create_study(seed=1), (1, 3), "seed"),
                (create_study(len), (1, 3), 'method "mean"'),
                (
                    create_study(scenario=lambda rng, n: generate_columns(rng, 9)),
                    (1, 3),
                    "scenarios",
                ),
            ]:
                with pytest.raises(bw.InputError, match=expected):
                    other.run(9, store=tmp_path, shard=shard, workers=1)
            for index in (2, 1):
                study.run(9, store=tmp_path, shard=(index, 3), workers=1)
        finally:
            may_finish.set()
        future.result()
    expected = study.run(9, workers=1)
    assert_results_equal(bw.load(tmp_path), expected)
    assert (
        pd.read_parquet(tmp_path / "estimates").duplicated(["n", "rep", "term", "method"]).sum()
        == 0
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"seed": 1}, "seeds"),
        ({"method": len}, 'method "mean"'),
        ({"formula": "y ~ 1"}, 'method "pairs"'),
        ({"level": 0.9}, "settings"),
        ({"truth": 2}, "truths"),
        ({}, "different data"),
    ],
)
def test_stores_of_different_studies_are_refused(options, expected, tmp_path, monkeypatch):
    create_study().run(4, store=tmp_path / "a", shard=(0, 2), workers=1)
    monkeypatch.setenv("SHIFT", "0" if options else "-1")
    create_study(**options).run(4, store=tmp_path / "b", shard=(1, 2), workers=1)
    with pytest.raises(bw.InputError, match=expected):
        bw.load([tmp_path / "a", tmp_path / "b"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"shard": (3, 3)}, "last of 3 is 2"),
        ({"shard": 3}, "index, count"),
        ({"shard": (0, 9)}, "only 8 replicates"),
        ({"shard": (0, 2), "until": {"bias": 0.1}}, "until"),
    ],
)
def test_an_invalid_shard_is_refused(options, expected):
    with pytest.raises(bw.InputError, match=expected):
        create_study().run(4, **options)


def test_the_commands_run_and_merge_shards(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "s.py").write_text(
        "import bothways as bw\nstudy = bw.Study(bw.scenarios.Binomial, 'wald')"
    )

    def run_command(arguments):
        assert main([*arguments.split(), "--format=csv"]) == 0
        return capsys.readouterr().out

    for index in range(2):
        run_command(f"study s.py --reps 50 --store out{index} --shard {index}/2")
    assert run_command("summarize out0 out1") == run_command("study s.py --reps 50")
