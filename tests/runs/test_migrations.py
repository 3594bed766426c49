import json
import pkgutil
import shutil

import pytest
import yaml
from helpers import REPOSITORY_ROOT

from fl_crypt.config import schema
from fl_crypt.jobs.compose import compose_config
from fl_crypt.reporting.comparison import grouping, settings
from fl_crypt.runs import migrations
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.runs.store import StoredRun
from fl_crypt.runs.sweep_directory import SweepDirectory
from fl_crypt.system.errors import InputError

FIXTURES = REPOSITORY_ROOT / "tests/fixtures"
STORED_RUNS = sorted(
    str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.rglob("config.yaml")
)


def read_stored_values(run_name):
    return yaml.safe_load((FIXTURES / run_name / "config.yaml").read_text())


def read_stored_reader_path(run_name):
    return read_stored_values(run_name)["data"]["source"]["_target_"]


def get_class_paths(config):
    values = schema.flatten_config(schema.config_to_dict(config))
    return [value for key, value in values.items() if key.endswith("._target_")]


@pytest.fixture
def reader_paths(monkeypatch):
    """Map each reader to its `module:Class` spelling, which no stored file or conf/ contains."""
    paths = {
        old_path: ":".join(new_path.rsplit(".", 1))
        for old_path, new_path in migrations._FORMAT_2_CLASS_PATHS.items()
    }
    monkeypatch.setattr(migrations, "_FORMAT_2_CLASS_PATHS", paths)
    return paths


def test_class_path_tables_name_existing_classes():
    paths = migrations._FORMAT_1_CLASS_PATHS | migrations._FORMAT_2_CLASS_PATHS
    for path in paths.values():
        assert isinstance(pkgutil.resolve_name(path), type)


@pytest.mark.parametrize("run_name", STORED_RUNS)
def test_stored_config_names_existing_classes(run_name):
    for path in get_class_paths(RunDirectory(FIXTURES / run_name).read().config):
        assert isinstance(pkgutil.resolve_name(path), type)


@pytest.mark.parametrize("run_name", STORED_RUNS)
def test_stored_config_gets_moved_reader(reader_paths, run_name):
    config = RunDirectory(FIXTURES / run_name).read().config
    assert config.data.source["_target_"] == reader_paths[read_stored_reader_path(run_name)]
    assert (
        settings.add_group_choices(grouping.flatten_run_config(config))["data"] == config.data.name
    )


def test_stored_config_gets_legacy_defaults():
    config = RunDirectory(FIXTURES / "format-1/run").read().config
    assert (config.train.lora_rank, config.train.lora_alpha) == (8, 16)
    assert config.train.head_start is False
    assert config.federation.secure is False
    assert config.federation.evaluate_every == 1


def test_migrate_config_is_idempotent():
    migrated = migrations.migrate_config(read_stored_values("format-1/run"), run_format=1)
    assert migrations.migrate_config(migrated, run_format=2) == migrated


def test_migrated_run_reopens_after_commit(reader_paths, tmp_path):
    run_name = "format-2-methods/folder"
    shutil.copytree(FIXTURES / run_name, tmp_path / "run")
    run = StoredRun(RunDirectory(tmp_path / "run"))

    run.commit()

    assert RunDirectory(tmp_path / "run").read().config == run.config
    manifest = json.loads((tmp_path / "run/results.json").read_text())["manifest"]
    expected_path = reader_paths[read_stored_reader_path(run_name)]
    assert manifest["settings"]["data.source._target_"] == expected_path


def test_migrated_run_rejects_edited_reader(reader_paths, tmp_path):
    shutil.copytree(FIXTURES / "format-2-methods/folder", tmp_path / "run")
    values = read_stored_values("format-2-methods/folder")
    values["data"]["source"]["_target_"] = read_stored_reader_path("format-2-methods/table")
    (tmp_path / "run/config.yaml").write_text(yaml.safe_dump(values))

    with pytest.raises(InputError, match=r"data\.source\._target_=.*LabelTable"):
        RunDirectory(tmp_path / "run").read()


def test_sweep_plan_gets_same_config_as_its_run(reader_paths):
    (job,) = SweepDirectory(FIXTURES / "format-2/sweep").read_plan().jobs
    run_config = RunDirectory(FIXTURES / "format-2/sweep/0").read().config
    assert job.config.data == run_config.data
    assert job.config.data.source["_target_"] in reader_paths.values()
    assert job.config.train.lora_rank == run_config.train.lora_rank


def test_user_config_group_gets_moved_reader(reader_paths, tmp_path):
    old_path = read_stored_reader_path("format-2-methods/folder")
    for site_name in ("bonn", "leeds"):
        shutil.copytree(FIXTURES / "format-2-methods/folder-data", tmp_path / "scans" / site_name)
    (tmp_path / "conf/data").mkdir(parents=True)
    values = {"name": "folder", "source": {"_target_": old_path, "size": 8, "sites": True}}
    (tmp_path / "conf/data/scans.yaml").write_text(yaml.safe_dump(values))

    overrides = ["data=scans", f"data.path={tmp_path / 'scans'}", "partition=site"]
    config = compose_config(overrides, tmp_path / "conf")

    assert config.data.source["_target_"] == reader_paths[old_path]
    assert config.federation.clients == 2
    assert config.train.lora_rank == 12  # conf/'s default, not the legacy one
