import pytest
from synthetic_runs import build_synthetic_run, compare_synthetic_runs

from fl_crypt.system.errors import InputError


@pytest.fixture
def two_strategies():
    return [build_synthetic_run(), build_synthetic_run("strategy=fedprox", 1)]


def test_comparison_has_methods_as_rows_and_settings_as_columns():
    methods = ["strategy=fedadam", "strategy=fedadam strategy.eta=0.1", "", "train.augment=true"]
    settings = ["", "partition=dirichlet partition.alpha=0.1", "partition=dirichlet"]
    runs = [
        build_synthetic_run(f"{method} {setting}") for method in methods for setting in settings
    ]

    comparison = compare_synthetic_runs(runs)

    expected_methods = ["FedAdam, eta=0.01", "FedAdam, eta=0.1", "FedAvg", "FedAvg, augment=true"]
    assert comparison.methods == expected_methods
    assert comparison.settings == ["iid", "dirichlet, alpha=0.1", "dirichlet, alpha=0.5"]
    assert comparison.baseline == "FedAvg"
    assert len(comparison.cells) == 12


def test_comparison_numbers_long_names_in_legend():
    setting = "data.train_size=1000 data.test_size=1000 federation.clients=10 federation.rounds=10"
    method = "train.lr=0.5 train.batch_size=64 train.augment=true train.schedule=cosine"
    runs = [build_synthetic_run(), build_synthetic_run(f"{setting} {method}")]

    comparison = compare_synthetic_runs(runs, {"Setting 2": "Large"})

    assert comparison.methods[1] == "FedAvg (1)"
    assert comparison.settings == ["Setting 1", "Large"]
    assert comparison.legend["Large"] == "train_size=1000, test_size=1000, clients=10, rounds=10"
    assert "schedule=cosine" in comparison.legend["FedAvg (1)"]


def test_config_label_joins_methods_of_different_columns():
    runs = [
        build_synthetic_run("label=Ours train.lr=0.1"),
        build_synthetic_run("label=Ours train.lr=0.2 partition=linear"),
    ]
    assert compare_synthetic_runs(runs).methods == ["Ours"]


def test_config_label_separates_methods_of_one_column():
    runs = [
        build_synthetic_run("label=Ours train.lr=0.1"),
        build_synthetic_run("label=Ours train.lr=0.2", 1),
    ]
    assert compare_synthetic_runs(runs).methods == ["Ours, lr=0.1", "Ours, lr=0.2"]


def test_labels_rename_rows_columns_and_baseline(two_strategies):
    labels = {"FedProx": "Ours", "digits, iid": "IID"}
    comparison = compare_synthetic_runs(two_strategies, labels, baseline="Ours")
    assert comparison.methods == ["FedAvg", "Ours"]
    assert comparison.settings == ["IID"]
    assert comparison.baseline == "Ours"


def test_labels_cannot_merge_methods(two_strategies):
    with pytest.raises(InputError, match="cannot be averaged as FedAvg: they differ in strategy"):
        compare_synthetic_runs(two_strategies, {"FedProx": "FedAvg"})


def test_comparison_rejects_unknown_baseline(two_strategies):
    with pytest.raises(InputError, match=r"'Fed': .* it has 'FedAvg', 'FedProx'"):
        compare_synthetic_runs(two_strategies, baseline="Fed")
