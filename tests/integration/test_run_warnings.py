"""The terminal, run.log and the returned results carry the same warnings, each once."""

import logging

import pytest
from helpers import find_files_containing, write_class_directories, write_split_key

import fl_crypt
from fl_crypt.data import overview
from fl_crypt.jobs.sweep import run_sweep
from fl_crypt.system import logs

BASELINE_WARNING = "The ViT is no better than always guessing 'common' (88.2%)."
SKIPPED_FILE_WARNING = "Data: other files, not read as images: 1"
DUPLICATES_WARNING = "Data: scored images that are copies of training images, kept: 17"
NOISE_WARNING = "The noise will be"


@pytest.fixture
def overrides(runner):
    counts = {"train/common": 60, "train/rare": 2, "test/common": 15, "test/rare": 2}
    root = write_class_directories(runner.directory / "images", counts)
    (root / "train/rare/scan.p017").write_text("the extension is a patient id")
    return [
        "data=folder",
        f"data.path={root}",
        "data.train_size=null",
        "data.test_size=null",
        "data.source.drop_copies=false",
        "encryption=none",
        "federation.rounds=1",
    ]


@pytest.mark.parametrize(
    "runtime",
    [
        "inprocess",
        pytest.param("multiprocess", marks=pytest.mark.slow),
        pytest.param("simulation", marks=pytest.mark.slow),
    ],
)
def test_run_reports_each_warning_once(runner, overrides, capsys, runtime):
    results = runner.run(*overrides, f"runtime={runtime}")

    terminal = "".join(capsys.readouterr())
    run_log = (runner.last_directory / "run.log").read_text()
    assert {BASELINE_WARNING, SKIPPED_FILE_WARNING, DUPLICATES_WARNING} <= set(results["warnings"])
    assert terminal.count("Warning: ") == run_log.count(" WARNING ") == len(results["warnings"])
    for warning in results["warnings"]:
        assert terminal.count(warning) == run_log.count(warning) == 1
    assert runner.read_results()["warnings"] == results["warnings"]
    assert "p017" not in run_log
    assert "/images" not in run_log


@pytest.mark.slow
def test_sweep_returns_warnings_per_job(runner, overrides):
    jobs = run_sweep(runner.build_overrides(*overrides, "strategy=dp_fedavg,fedavg"))["jobs"]

    for job, noise_warning_count in zip(jobs, (1, 0), strict=True):
        run_log = (runner.last_directory / f"{job['job']}/run.log").read_text()
        for text in (job["warnings"], run_log):
            assert (text.count(SKIPPED_FILE_WARNING), text.count(NOISE_WARNING)) == (
                1,
                noise_warning_count,
            )


def test_resume_replaces_warnings_of_earlier_model(runner, overrides, caplog):
    runner.run(*overrides)
    fl_crypt.resume(runner.last_directory)
    assert caplog.messages.count(BASELINE_WARNING) == 1

    warnings = fl_crypt.resume(runner.last_directory, ["federation.rounds=2"])["warnings"]
    assert len(warnings) == len(set(warnings))
    assert SKIPPED_FILE_WARNING in warnings


def test_dp_sgd_keeps_data_overview_out_of_run_directory(runner, overrides, capsys):
    write_split_key(runner.keystore)
    runner.run(*overrides, "privacy=dp_sgd", "data.source.classes=[common,rare]")

    assert SKIPPED_FILE_WARNING in capsys.readouterr().err
    assert not find_files_containing(
        runner.last_directory, [b"Data: ", b"not read as images", b"are copies"]
    )


def test_run_log_omits_unmarked_records_of_data_package(tmp_path):
    warnings = []
    with logs.open_run_log(tmp_path / "run.log", warnings):
        for path, message in ((overview.__file__, "DOE_JANE.png"), (__file__, "shareable")):
            logs.logger.handle(logging.LogRecord("", logging.WARNING, path, 1, message, (), None))
    assert warnings == ["shareable"]
    assert "DOE_JANE" not in (tmp_path / "run.log").read_text()
