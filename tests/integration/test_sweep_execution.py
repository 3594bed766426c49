"""Running, extending and resuming sweeps, including one that the first release stored."""

import csv
import json
import shutil
import statistics

import pytest
from helpers import (
    REPOSITORY_ROOT,
    build_sleeping_overrides,
    snapshot_files,
    wait_for_exit,
    wait_until,
    write_class_directories,
)

import fl_crypt
from fl_crypt.jobs import grid
from fl_crypt.jobs.sweep import resume_sweep, run_sweep
from fl_crypt.runs.sweep_directory import SweepDirectory, is_sweep
from fl_crypt.system.errors import InputError, RunError

JOBLIB_OVERRIDES = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]

# A runtime whose run directories are not the ones that the sweep names, as on a remote server.
OTHER_HOST_RUNTIME_SOURCE = """
from dataclasses import replace

from fl_crypt.jobs.run import start_run
from fl_crypt.runtimes.base import Runtime


class OtherHostRuntime(Runtime):
    on_this_machine = False

    def __init__(self, workers, cohort_size):
        pass

    def run(self, config, *, directory_exists):
        runtime = {"_target_": "fl_crypt.runtimes.inprocess.InProcess"}
        return start_run(replace(config, output_dir=f"host/{config.output_dir}", runtime=runtime))
"""


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_csv_column(path, column_name):
    return [row[column_name] for row in read_csv_rows(path)]


def build_small_overrides(runner, *overrides):
    return runner.build_overrides("encryption=none", "data.train_size=32", *overrides)


@pytest.fixture
def format_1_sweep(tmp_path):
    """Four jobs, of which 2 and 3 failed."""
    return shutil.copytree(REPOSITORY_ROOT / "tests/fixtures/format-1-sweep", tmp_path / "stored")


@pytest.mark.parametrize(
    "launcher_overrides",
    [
        pytest.param([], id="basic"),
        pytest.param(JOBLIB_OVERRIDES, id="joblib", marks=pytest.mark.slow),
    ],
)
def test_sweep_continues_after_failed_jobs(runner, launcher_overrides):
    overrides = runner.build_overrides("train.lr=1e30,0.02,-1", "seed=0,1")
    sweep_directory = runner.last_directory
    summary_path = sweep_directory / "summary.csv"

    exit_code, output = runner.run_command("run", "-m", *overrides, *launcher_overrides)

    assert exit_code == 1
    assert "4 of 6 jobs failed: 0, 1, 4, 5" in output
    assert output.count("Decoded") <= 1
    accuracies = [
        runner.read_results(sweep_directory / job)["final"]["encrypted_accuracy"] for job in "23"
    ]
    diverged, finished, rejected = read_csv_rows(summary_path)
    assert finished["settings"] == "train.lr=0.02"
    assert finished["finished"] == "2"
    assert float(finished["encrypted_accuracy_mean"]) == pytest.approx(statistics.mean(accuracies))
    assert float(finished["encrypted_accuracy_std"]) == pytest.approx(statistics.stdev(accuracies))
    assert diverged["failed"] == rejected["failed"] == "2"
    job_hashes = read_csv_column(sweep_directory / "jobs.csv", "model_sha256")
    assert job_hashes[3] == runner.run("seed=1")["model_sha256"]

    # The same command is rejected a second time.
    summary = summary_path.read_bytes()
    exit_code, _ = runner.run_command("run", "-m", *overrides)
    assert exit_code == 2
    assert summary_path.read_bytes() == summary


@pytest.mark.slow
def test_parallel_jobs_exit_with_killed_sweep(runner):
    flag_path = runner.directory / "flag"
    overrides = runner.build_overrides(*build_sleeping_overrides(flag_path), "seed=0,1")
    process = runner.start_command("run", "-m", *overrides, *JOBLIB_OVERRIDES)
    wait_until(flag_path.exists)

    process.kill()

    wait_for_exit(process, timeout=30)
    wait_until(lambda: not runner.list_processes(), timeout=20)


@pytest.mark.slow
def test_killed_sweep_resumes_after_move_from_other_directory(runner, monkeypatch):
    write_class_directories(runner.directory / "images", {"a": 20, "b": 20})
    data_overrides = [
        "data=folder",
        "data.path=images",
        "data.train_size=null",
        "data.test_size=null",
    ]
    overrides = build_small_overrides(runner, *data_overrides, "keystore=keys", "seed=0,1,2")
    original_directory = runner.last_directory
    flag_path = runner.directory / "flag"
    sleeping_overrides = build_sleeping_overrides(flag_path, round_number=2, seconds=1.0)
    process = runner.start_command("run", "-m", *overrides, *sleeping_overrides)
    wait_until(flag_path.exists)
    process.kill()
    wait_for_exit(process)

    sweep_directory = original_directory.rename(runner.directory / "moved")
    working_directory = runner.directory / "other"
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    assert "3 jobs did not finish" in fl_crypt.report(sweep_directory).read_text()
    statuses = read_csv_column(sweep_directory / "jobs.csv", "status")
    assert statuses == ["running", "waiting", "waiting"]
    assert read_csv_column(sweep_directory / "summary.csv", "waiting") == ["2"]

    resumed_jobs = resume_sweep(sweep_directory)["jobs"]

    assert not original_directory.exists()
    assert not list(working_directory.iterdir())
    monkeypatch.chdir(runner.directory)
    expected_hashes = [
        fl_crypt.run(build_small_overrides(runner, *data_overrides, f"seed={seed}"))["model_sha256"]
        for seed in range(3)
    ]
    assert [job["model_sha256"] for job in resumed_jobs] == expected_hashes


def test_extended_sweep_repeats_no_job(runner):
    overrides = build_small_overrides(runner, "federation.rounds=1")
    sweep_directory = runner.last_directory
    run_sweep([*overrides, "seed=0"])
    first_job_files = snapshot_files(sweep_directory / "0")

    run_sweep([*overrides, "strategy=fedavg,fedprox", "seed=0,1"])

    assert snapshot_files(sweep_directory / "0") == first_job_files
    jobs = read_csv_rows(sweep_directory / "jobs.csv")
    assert [(job["settings"], job["seed"]) for job in jobs] == [
        ("strategy=fedavg", "0"),
        ("strategy=fedavg", "1"),
        ("strategy=fedprox", "0"),
        ("strategy=fedprox", "1"),
    ]
    with pytest.raises(InputError, match="already holds these jobs"):
        run_sweep([*overrides, "seed=1"])


def test_summary_averages_only_runs_of_equal_length(runner):
    run_sweep(build_small_overrides(runner, "seed=0,1"))
    sweep_directory = runner.last_directory
    longer_results = fl_crypt.resume(sweep_directory / "0", ["federation.rounds=3"])
    shorter_results = runner.read_results(sweep_directory / "1")

    fl_crypt.report(sweep_directory)

    summary = [
        (row["settings"], row["finished"], float(row["plain_accuracy_mean"]))
        for row in read_csv_rows(sweep_directory / "summary.csv")
    ]
    assert summary == [
        ("federation.rounds=3", "1", longer_results["final"]["plain_accuracy"]),
        ("federation.rounds=2", "1", shorter_results["final"]["plain_accuracy"]),
    ]

    (merged_row,) = resume_sweep(sweep_directory, ["federation.rounds=3"])["summary"]
    assert merged_row["settings"] == "all"
    assert merged_row["finished"] == 2

    # A rejected override is not stored.
    with pytest.raises(RunError, match="2 of 2 jobs failed"):
        resume_sweep(sweep_directory, ["federation.rounds=1"])
    assert resume_sweep(sweep_directory)["summary"] == [merged_row]


def test_swept_key_applies_only_to_choices_that_have_it(runner):
    overrides = build_small_overrides(
        runner, "federation.rounds=1", "partition=iid,dirichlet", "partition.alpha=0.5,9"
    )

    summary = run_sweep(overrides)["summary"]

    assert [row["settings"] for row in summary] == [
        "partition=iid",
        "partition=dirichlet partition.alpha=0.5",
        "partition=dirichlet partition.alpha=9",
    ]


def test_fixed_key_applies_only_to_choices_that_have_it():
    combinations = grid.compose_combinations(["strategy=fedavg,fedadam", "strategy.eta=0.5"], None)

    assert [config.strategy.get("eta") for _, config in combinations] == [None, 0.5]


def test_sweep_reads_values_from_config_file(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/custom.yaml").write_text(
        "# @package _global_\nhydra:\n  sweeper:\n    params:\n      seed: 3,4\n"
    )

    combinations = grid.compose_combinations(["experiment=custom", "model=glob(*small)"], tmp_path)

    configs = [config for _, config in combinations]
    assert [config.seed for config in configs] == [3, 4]
    assert all("small" in config.model.name for config in configs)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["partition=iid,linear", "partition.alpha=1,2"], "unknown config key partition.alpha"),
        (["strategy=fedavg,typo"], "there is no config strategy/typo"),
        (["seed=range(1000000000)"], "at most 5,000 jobs"),
        (["train.lr=interval(0,1)"], "lists no values"),
        (["train.lr=-1,-2"], "greater than 0"),
        (["output_dir=a,b"], "cannot be swept"),
        (["seed=0,1", "hydra/launcher=typo"], "there is no config hydra/launcher/typo"),
    ],
)
def test_invalid_sweep_is_rejected_before_writing(runner, monkeypatch, overrides, message):
    monkeypatch.chdir(runner.directory)

    with pytest.raises(InputError, match=message):
        run_sweep(runner.build_overrides(*overrides))
    assert not list(runner.directory.iterdir())


def test_deleted_job_is_reported_missing_and_runs_again(runner):
    original_jobs = run_sweep(build_small_overrides(runner, "federation.rounds=1", "seed=0,1"))[
        "jobs"
    ]
    sweep_directory = runner.last_directory
    shutil.rmtree(sweep_directory / "1")

    report = fl_crypt.report(sweep_directory).read_text()

    assert f"missing: {sweep_directory.name}/1" in report
    (row,) = read_csv_rows(sweep_directory / "summary.csv")
    assert row["finished"] == "1"
    assert float(row["plain_accuracy_mean"]) == original_jobs[0]["plain_accuracy"]
    assert resume_sweep(sweep_directory)["jobs"] == original_jobs


def test_report_includes_jobs_on_other_host(runner, monkeypatch):
    monkeypatch.chdir(runner.directory)
    (runner.directory / "other_host.py").write_text(OTHER_HOST_RUNTIME_SOURCE)
    overrides = build_small_overrides(
        runner,
        "runtime._target_=other_host.OtherHostRuntime",
        f"code_dirs=['{runner.directory}']",
        "federation.rounds=1",
        "output_dir=study",
        "seed=0,1",
    )
    run_sweep(overrides)

    fl_crypt.report("study")

    accuracies = [
        runner.read_results(runner.directory / "host/study" / job)["final"]["plain_accuracy"]
        for job in "01"
    ]
    (mean,) = read_csv_column(runner.directory / "study/report/table.csv", "mean")
    assert float(mean) == statistics.fmean(accuracies)
    with pytest.raises(InputError, match="resume it on its server"):
        resume_sweep("study", ["federation.rounds=2"])


def test_report_keeps_columns_and_values_of_format_1_sweep(format_1_sweep):
    stored_tables = {
        name: read_csv_rows(format_1_sweep / name) for name in ("jobs.csv", "summary.csv")
    }
    assert is_sweep(format_1_sweep)
    assert not is_sweep(format_1_sweep / "0")

    fl_crypt.report(format_1_sweep)

    for name, stored_rows in stored_tables.items():
        rebuilt_rows = read_csv_rows(format_1_sweep / name)
        for stored_row, rebuilt_row in zip(stored_rows, rebuilt_rows, strict=True):
            assert list(rebuilt_row.items())[: len(stored_row)] == list(stored_row.items())


def test_resume_extends_format_1_sweep(format_1_sweep, tmp_path):
    with pytest.raises(RunError, match="2 of 4 jobs failed: 2, 3"):
        resume_sweep(format_1_sweep, ["federation.rounds=3", f"keystore={tmp_path / 'keys'}"])

    for job in "01":
        results = json.loads((format_1_sweep / job / "results.json").read_text())
        assert results["rounds"][-1]["round"] == 3
    assert read_csv_column(format_1_sweep / "summary.csv", "finished") == ["2", "0"]


@pytest.mark.parametrize(
    ("relative_path", "content"),
    [
        ("1/results.json", ""),
        ("1/results.json", '{"format": 1}'),
        ("1/results.json", '{"format": 1, "status": "finished", "final": {"plain_accuracy": 1}}'),
        ("1/config.yaml", "format: 1"),
        ("1/config.yaml", None),
        ("jobs/1.json", "[]"),
        ("jobs/1.json", '{"format": 1, "job": 1}'),
        ("jobs/plan.json", '{"format": 3}'),
        ("jobs/plan.json", '{"format": 2, "jobs": [{"number": 0}]}'),
    ],
)
def test_corrupt_job_is_named_before_writing(format_1_sweep, relative_path, content):
    path = format_1_sweep / relative_path
    if content is None:
        path.unlink()
    else:
        path.write_text(content)
    lock_path = format_1_sweep / "jobs/lock"
    lock_path.touch()
    expected_files = snapshot_files(format_1_sweep)

    for command in (fl_crypt.report, resume_sweep):
        with pytest.raises(InputError, match=str(path.parent)):
            command(format_1_sweep)

    assert snapshot_files(format_1_sweep) | {lock_path: b""} == expected_files


def test_report_rejects_accuracy_above_1(format_1_sweep):
    results_path = format_1_sweep / "1/results.json"
    results = json.loads(results_path.read_text())
    results["final"]["plain_accuracy"] = 62.5
    results_path.write_text(json.dumps(results))

    with pytest.raises(InputError, match=r"job 1 cannot be read: .* an accuracy of 62\.5"):
        fl_crypt.report(format_1_sweep)


def test_report_excludes_job_without_results(format_1_sweep):
    (format_1_sweep / "1/results.json").unlink()

    report = fl_crypt.report(format_1_sweep).read_text()

    assert "running: stored/1" in report
    assert read_csv_column(format_1_sweep / "summary.csv", "plain_accuracy_mean")[0] == "0.1875"


def test_resume_rejects_locked_sweep(format_1_sweep):
    with SweepDirectory(format_1_sweep).lock(), pytest.raises(InputError, match="still going"):
        resume_sweep(format_1_sweep)


def test_report_escapes_formula_in_job_error(format_1_sweep):
    record_path = format_1_sweep / "jobs/2.json"
    record = json.loads(record_path.read_text())
    record_path.write_text(json.dumps(record | {"error": "=1+1"}))

    fl_crypt.report(format_1_sweep)

    assert read_csv_column(format_1_sweep / "jobs.csv", "error")[2] == "'=1+1"
