import pytest
from synthetic_runs import build_synthetic_run, compare_synthetic_runs, estimate_accuracy_cells

from fl_crypt.config.choices import list_config_groups
from fl_crypt.reporting.comparison.grouping import group_runs, list_exclusion_warnings


def count_seeds_per_cell(*runs):
    return [cell.seeds for cell in estimate_accuracy_cells(runs).values()]


@pytest.mark.parametrize("config_group", ["strategy", "client", "encryption", "model"])
def test_group_runs_recovers_every_builtin_choice(config_group):
    choices = list_config_groups()[config_group]
    runs = [build_synthetic_run(f"{config_group}={choice}") for choice in choices]
    assert [group.settings[config_group] for group in group_runs(runs)] == choices
    assert len(compare_synthetic_runs(runs).cells) == len(choices)


@pytest.mark.parametrize(
    "override",
    ["federation.rounds=2", "train.lr=0.5", "data.path=/a/b", "data.source.evaluate=val"],
)
def test_group_runs_separates_different_settings(override):
    assert count_seeds_per_cell(build_synthetic_run(), build_synthetic_run(override, 1)) == [1, 1]


def test_group_runs_separates_different_classes():
    first = build_synthetic_run(classes=["a", "b"])
    second = build_synthetic_run(seed=1, classes=["a", "c"])
    assert count_seeds_per_cell(first, second) == [1, 1]


def test_group_runs_ignores_machine_settings_across_seeds():
    overrides = "device=cpu train.threads=3 output_dir=x keystore=y runtime=multiprocess"
    assert count_seeds_per_cell(build_synthetic_run(), build_synthetic_run(overrides, 1)) == [2]


def test_group_runs_compares_machine_settings_within_seed():
    comparison = compare_synthetic_runs([build_synthetic_run(), build_synthetic_run("device=cpu")])
    assert comparison.methods == ["FedAvg", "FedAvg, device=cpu"]


def test_group_runs_uses_lora_settings_only_in_lora_mode():
    unused_rank = build_synthetic_run("train.lora_rank=2", 1)
    assert count_seeds_per_cell(build_synthetic_run(), unused_rank) == [2]

    lora_runs = [
        build_synthetic_run("train.mode=lora"),
        build_synthetic_run("train.mode=lora train.lora_rank=2", 1),
    ]
    assert compare_synthetic_runs(lora_runs).methods == ["FedAvg", "FedAvg, lora_rank=2"]


def test_group_runs_excludes_repeated_seed():
    runs = [build_synthetic_run(curve=[0.5]), build_synthetic_run(curve=[0.9])]
    (cell,) = estimate_accuracy_cells(runs).values()
    assert (cell.seeds, cell.mean) == (1, 0.5)
    (warning,) = list_exclusion_warnings(group_runs(runs))
    assert "has the settings and seed of" in warning
