"""A failed write names its path and cause, and `run` or `resume` can recover from it."""

import errno
import itertools
import os
import re
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import fl_crypt
from fl_crypt.jobs.compose import compose_config
from fl_crypt.jobs.sweep import run_sweep
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.runs.store import StoredRun
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import InputError

OVERRIDES = [
    "federation.rounds=1",
    "federation.clients=1",
    "data.train_size=16",
    "data.test_size=8",
]
WRITE_FUNCTIONS = ("mkdir", "fsync", "replace", "rename")


@contextmanager
def limit_file_size(max_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def intercept_writes(callback):
    """Call `callback(index)` before each system call in `WRITE_FUNCTIONS`."""
    indices = itertools.count()

    def wrap_function(function):
        def call_with_callback(*args, **kwargs):
            is_noop = function.__name__ == "mkdir" and Path(args[0]).is_dir()
            if not is_noop:
                callback(next(indices))
            return function(*args, **kwargs)

        return call_with_callback

    with pytest.MonkeyPatch.context() as patch:
        for name in WRITE_FUNCTIONS:
            patch.setattr(os, name, wrap_function(getattr(os, name)))
        yield


def fill_disk_at(first_index):
    def raise_if_full(index):
        if index >= first_index:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return intercept_writes(raise_if_full)


def restart_or_resume(start, overrides, output_directory):
    """Start the run or sweep again, or resume it if `output_directory` already holds it."""
    try:
        return start(overrides)
    except InputError as error:
        assert "resume" in str(error)
    return fl_crypt.resume(output_directory)


def test_full_disk_at_first_write_leaves_nothing(runner):
    overrides = runner.build_overrides(*OVERRIDES)

    with pytest.raises(fl_crypt.FlCryptError) as raised, limit_file_size(0):
        fl_crypt.run(overrides)

    assert f"could not write {runner.last_directory}/config.yaml" in str(raised.value)
    assert os.strerror(errno.EFBIG) in str(raised.value)
    assert not runner.last_directory.exists()
    assert fl_crypt.run(overrides)["status"] == "finished"


def test_full_disk_at_first_write_of_sweep_allows_retry(runner):
    overrides = runner.build_overrides(*OVERRIDES)

    with pytest.raises(fl_crypt.FlCryptError) as raised, limit_file_size(0):
        run_sweep(overrides)

    assert f"could not write {runner.last_directory}/jobs/plan.json" in str(raised.value)
    assert run_sweep(overrides)["status"] == "finished"


def test_kill_during_creation_leaves_usable_directory(runner):
    config = compose_config(runner.build_overrides(*OVERRIDES))
    snapshots = []
    is_copying = False

    def copy_directory(index):
        nonlocal is_copying  # copying makes intercepted calls too
        if runner.last_directory.exists() and not is_copying:
            is_copying = True
            snapshots.append(
                shutil.copytree(runner.last_directory, runner.directory / f"killed{index}")
            )
            is_copying = False

    with intercept_writes(copy_directory):
        StoredRun.create(runner.last_directory, config)

    uncommitted = [path for path in snapshots if not (path / "results.json").exists()]
    assert 0 < len(uncommitted) < len(snapshots)
    for path in uncommitted:
        StoredRun.create(path, config)
        assert sorted(entry.name for entry in path.iterdir()) == [
            "config.yaml",
            "private",
            "results.json",
        ]
    for path in set(snapshots) - set(uncommitted):
        assert StoredRun(RunDirectory(path)).config == config


@pytest.mark.slow
def test_sweep_restarts_job_killed_during_creation(runner):
    overrides = runner.build_overrides(*OVERRIDES, "seed=0,1")
    run_sweep(overrides)
    shutil.rmtree(runner.last_directory / "1")
    (runner.last_directory / "1/private/staged").mkdir(parents=True)

    assert fl_crypt.resume(runner.last_directory)["status"] == "finished"
    assert runner.read_results(runner.last_directory / "1")["status"] == "finished"


def test_run_rejects_foreign_private_directory(runner):
    overrides = runner.build_overrides(*OVERRIDES)
    (runner.last_directory / "private").mkdir(parents=True)
    (runner.last_directory / "private/notes.txt").write_text("the user's")

    with pytest.raises(InputError, match="already holds"):
        fl_crypt.run(overrides)

    assert (runner.last_directory / "private/notes.txt").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("start", "stride"), [(fl_crypt.run, 3), (run_sweep, 11)])
def test_full_disk_at_any_write_is_recoverable(runner, capsys, start, stride):
    start(runner.build_overrides(*OVERRIDES))  # fills the cache and the keystore
    indices = []
    with intercept_writes(indices.append):
        start(runner.build_overrides(*OVERRIDES))
    (path,) = runner.last_directory.rglob("results.json")
    expected = runner.read_results(path.parent)["model_sha256"]

    for index in indices[::stride]:
        overrides = runner.build_overrides(*OVERRIDES)
        capsys.readouterr()
        with pytest.raises(fl_crypt.FlCryptError) as raised, fill_disk_at(index):
            start(overrides)

        is_client_error = ErrorCode.DISK_FULL.message in str(raised.value)
        details = capsys.readouterr().err if is_client_error else str(raised.value)
        assert re.search(r"(could not write|output_dir|the run in) /.*No space left", details)
        assert restart_or_resume(start, overrides, runner.last_directory)["status"] == "finished"
        (path,) = runner.last_directory.rglob("results.json")
        assert runner.read_results(path.parent)["model_sha256"] == expected
