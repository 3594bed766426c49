import shutil

import pytest
from helpers import REPOSITORY_ROOT

from fl_crypt.jobs.attacks import _rebuild_report_on_change
from fl_crypt.reporting import build
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.runs.store import StoredRun


@pytest.fixture
def directory(tmp_path):
    """A stored run whose config has `report: true`."""
    source = REPOSITORY_ROOT / "tests/fixtures/format-1/run"
    return RunDirectory(shutil.copytree(source, tmp_path / "run"))


@pytest.fixture
def reported_paths(monkeypatch):
    paths = []
    monkeypatch.setattr(build, "report", paths.append)
    return paths


def test_report_is_rebuilt_after_commit_even_if_later_attack_fails(directory, reported_paths):
    with pytest.raises(MemoryError), _rebuild_report_on_change(directory):
        StoredRun(directory).commit()
        raise MemoryError
    assert reported_paths == [directory.path]


def test_report_is_not_rebuilt_without_commit(directory, reported_paths):
    with _rebuild_report_on_change(directory):
        pass
    assert reported_paths == []


def test_report_is_not_rebuilt_if_disabled(directory, reported_paths):
    with (directory.path / "config.yaml").open("a") as file:
        file.write("report: false\n")
    with _rebuild_report_on_change(directory):
        StoredRun(directory).commit()
    assert reported_paths == []
