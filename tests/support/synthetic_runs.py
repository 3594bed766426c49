"""Finished runs with synthetic results, for tests of the reports."""

import csv
import functools
from dataclasses import replace

from fl_crypt.jobs.compose import compose_config
from fl_crypt.reporting.comparison import grouping
from fl_crypt.reporting.comparison.estimates import compute_estimates
from fl_crypt.reporting.comparison.layout import build_comparison
from fl_crypt.reporting.loader import ReportedRun
from fl_crypt.runs.results import create_results


@functools.cache
def _compose_cached(overrides):
    return compose_config(overrides.split())


def build_synthetic_run(overrides="", seed=0, curve=(0.5,), final=None, f1=None, **extra_results):
    """Return a finished run whose every round sends 100 bytes to clients and receives 10.

    Args:
        overrides: The run's overrides, separated by spaces.
        seed: The run's seed.
        curve: The accuracy after each round.
        final: The final accuracy. None means the last value of `curve`.
        f1: The macro F1 of every round.
        extra_results: Further top-level fields of the results.
    """
    traffic = {"bytes_to_clients": 100, "bytes_from_clients": 10, "clients": [0], "seconds": 1.0}
    results = create_results() | {"status": "finished", "models": {"vit": {}}} | extra_results
    results["rounds"] = [
        {"stage": "vit", "round": index + 1, "accuracy": accuracy, "macro_f1": f1, **traffic}
        for index, accuracy in enumerate(curve)
    ]
    results["final"]["plain_accuracy"] = curve[-1] if final is None else final
    config = replace(_compose_cached(overrides), seed=seed)
    return ReportedRun(f"{overrides} seed={seed}", "finished", config, results)


def compare_synthetic_runs(runs, labels=None, baseline=None):
    return build_comparison(grouping.group_runs(runs), labels or {}, baseline)


def estimate_accuracy_cells(runs, target=None):
    """Return the accuracy estimates of the comparison of `runs`, by (method, setting)."""
    estimates = compute_estimates(compare_synthetic_runs(runs), "accuracy", target)
    return {(estimate.method, estimate.setting): estimate for estimate in estimates}


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
