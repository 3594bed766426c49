import numpy as np
import pytest
from scipy import stats
from synthetic_runs import build_synthetic_run, estimate_accuracy_cells


def test_estimates_match_numpy_and_scipy():
    accuracies, baseline_accuracies = np.random.default_rng(0).uniform(0.5, 0.9, (2, 5)).tolist()
    runs = [
        build_synthetic_run("strategy=fedprox", seed, [accuracies[seed]])
        for seed in (4, 2, 0, 1, 3)
    ]
    # Seed 4 has no baseline run, so it is not paired.
    runs += [build_synthetic_run("", seed, [baseline_accuracies[seed]]) for seed in range(4)]

    cell = estimate_accuracy_cells(runs)["FedProx", "digits, iid"]

    assert (cell.seeds, cell.pairs, cell.baseline) == (5, 4, "FedAvg")
    assert cell.mean == pytest.approx(np.mean(accuracies))
    assert cell.std == pytest.approx(np.std(accuracies, ddof=1))
    expected = stats.ttest_rel(accuracies[:4], baseline_accuracies[:4]).confidence_interval(0.95)
    assert (cell.interval_low, cell.interval_high) == pytest.approx(tuple(expected))
    expected_difference = np.mean(accuracies[:4]) - np.mean(baseline_accuracies[:4])
    assert cell.difference == pytest.approx(expected_difference)


def test_estimates_count_rounds_and_bytes_to_target():
    runs = [
        build_synthetic_run("", 0, [0.2, 0.7, 0.6]),
        build_synthetic_run("", 1, [0.2, 0.3, 0.579]),
        build_synthetic_run("strategy=fedprox", 0, [0.9] * 3),
        build_synthetic_run("strategy=fedprox", 1, [0.1] * 3),
    ]

    fedavg, fedprox = estimate_accuracy_cells(runs).values()
    assert (fedavg.target, fedavg.rounds_to_target, fedavg.bytes_to_target) == (0.57, 2.5, 275)
    assert (fedprox.seeds_reaching_target, fedprox.rounds_to_target) == (1, None)

    fedavg, _ = estimate_accuracy_cells(runs, target=0.2).values()
    assert (fedavg.rounds_to_target, fedavg.bytes_to_target) == (1, 110)


def test_estimates_do_not_pair_runs_with_different_data():
    runs = [
        build_synthetic_run(clients=[{"data_sha256": "a"}]),
        build_synthetic_run("strategy=fedprox", clients=[{"data_sha256": "b"}]),
    ]
    _, fedprox = estimate_accuracy_cells(runs).values()
    assert (fedprox.pairs, fedprox.difference) == (0, None)
