import argparse
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

import pytest
from helpers import REPOSITORY_ROOT, write_parquet

from fl_crypt.jobs.compose import compose_config


@pytest.fixture
def load_module(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "scripts/benchmarks")
    return import_module


def test_round_time_excludes_first_and_last_round(load_module):
    launcher = load_module("baselines.launcher")
    rounds = [launcher.RoundMetrics(seconds, seconds / 100, 1) for seconds in (30, 32, 36, 50)]

    summary = load_module("targets.table").summarize_run("run", launcher.TimedRun(55, rounds))

    assert summary == ("run", 3, 55, 0.5)


@pytest.mark.parametrize(("min_speed_up", "is_met"), [(1.5, True), (2, False)])
def test_speed_up_is_over_baseline_with_shortest_round(load_module, min_speed_up, is_met):
    table = load_module("targets.table")
    baselines = [table.RunSummary("slow", 8, 10, 0.5), table.RunSummary("fast", 3, 90, 0.5)]

    row = table.compare_runs("work", min_speed_up, table.RunSummary("run", 2, 5, 0.5), baselines)

    assert (row.measured, row.is_met) == ("1.50x fast", is_met)


def test_steady_counts_exclude_checkpoints_and_outer_rounds(load_module):
    rounds = [
        {"operations": operations, "bytes": byte_count, "checkpoint_bytes": checkpoint_bytes}
        for operations, byte_count, checkpoint_bytes in [
            (900, 9000, 0),
            (100, 450, 400),
            (110, 70, 0),
            (800, 8000, 400),
        ]
    ]

    assert load_module("targets.device_counts").get_steady_counts(rounds) == (110, 70)


def test_pfl_variant_parses_workers_and_compilation(load_module):
    parse_pfl_variant = load_module("targets.rows").parse_pfl_variant

    assert [parse_pfl_variant(text) for text in ("1", "10+compile")] == [(1, False), (10, True)]
    with pytest.raises(argparse.ArgumentTypeError, match="0 is neither"):
        parse_pfl_variant("0")


@pytest.mark.parametrize("client_count", [1000, 10_000])
def test_population_job_keeps_work_per_round_fixed(load_module, tmp_path, client_count):
    job = load_module("targets.jobs").build_population_job(str(tmp_path), client_count)

    config = compose_config(job.build_overrides())

    assert config.federation.clients_per_round == 50
    assert (config.data.train_size / client_count, config.data.test_size) == (5, 1000)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("pfl"), reason="pfl is not installed")
@pytest.mark.parametrize(("mode", "worker_count"), [("full", 1), ("lora", 2)])
def test_pfl_baseline_matches_fl_crypt_losses(load_module, tmp_path, mode, worker_count):
    """Each client has a single batch, so the order of its images has no effect."""
    launcher = load_module("baselines.launcher")
    jobs = load_module("targets.jobs")
    write_parquet(tmp_path / "data", [0] * 14 + [1, 2], [0, 0, 0, 0, 1, 2])
    job = jobs.build_short_rounds_job(str(tmp_path / "data"), round_count=3)
    job = replace(job, client_count=4, train_size=15, test_size=6)
    job = jobs.add_overrides(job, "federation.fraction=0.5", f"train.mode={mode}", "train.lr=0.05")

    run = launcher.run_fl_crypt(job.build_overrides())
    baseline = launcher.run_pfl(
        job, None, autocast=False, lr=0.05, worker_count=worker_count, resize_on_device=True
    )

    losses = [metrics.loss for metrics in run.rounds]
    assert [metrics.loss for metrics in baseline.rounds] == pytest.approx(losses, abs=1e-5)
    assert abs(losses[-1] - losses[0]) > 1e-2
