import copy
import json
import subprocess
import sys

import numpy as np
import pytest
from correlated_scores import sample_correlated_scores
from helpers import REPOSITORY_ROOT
from pydantic import ValidationError
from scipy.stats import binomtest, norm

from fl_crypt.attacks.table import (
    AttackCounts,
    AttackKey,
    Budget,
    build_robustness_results,
    merge_results,
    remove_model_results,
)
from fl_crypt.metrics.confidence_intervals import GroupSums
from fl_crypt.reporting.attack_tables import build_robustness_table, list_robustness_notes

CLEAN_KEY = AttackKey("vit", "none", 0.0, "white_box")


@pytest.fixture
def format_1_results():
    path = REPOSITORY_ROOT / "tests/fixtures/format-1-methods/seda/results.json"
    return json.loads(path.read_text())


def build_results(models, form="short", epsilon=0.03, example_count=10, unbounded_count=0):
    """Return results of 7-step PGD with five rows for each model."""
    counts = {("none", 0): 9, ("unbounded", 1): unbounded_count}
    counts |= {(attack, epsilon): 4 for attack in ("pgd", "gradient", "worst")}
    correct = [
        (AttackKey(model, attack, attack_epsilon, "white_box"), count)
        for model in models
        for (attack, attack_epsilon), count in counts.items()
    ]
    budget = Budget(attacks=["pgd"], epsilons=[epsilon], threats=["white_box"], pgd_steps=7)
    attack_counts = AttackCounts(examples=example_count, correct=correct)
    return build_robustness_results([attack_counts], budget, form)


def build_grouped_counts(outcomes, groups):
    sums = GroupSums.from_outcomes(outcomes, groups)
    correct = [(CLEAN_KEY, sums.successes)]
    return AttackCounts(examples=len(outcomes), correct=correct, group_sums=[sums])


def compute_interval(client_counts):
    (row,) = build_robustness_results(client_counts, Budget(), "full")["robustness"]
    return row["interval"]


def test_robustness_interval_covers_the_accuracy_of_correlated_patients():
    rng = np.random.default_rng(0)
    miss_count = 0
    for _ in range(200):
        clients = [sample_correlated_scores(rng, patient_count=15) for _ in range(2)]
        low, high = compute_interval(
            [build_grouped_counts(scores < norm.ppf(0.3), groups) for scores, groups in clients]
        )
        miss_count += not low <= 0.3 <= high
    assert 0.01 < miss_count / 200 < 0.08


@pytest.mark.parametrize("success_count", [0, 7, 20])
@pytest.mark.parametrize("duplicate_count", [1, 10])
def test_robustness_interval_counts_duplicates_once(success_count, duplicate_count):
    groups = np.repeat(np.arange(20), duplicate_count)
    expected = binomtest(success_count, 20).proportion_ci(method="wilson")

    actual = compute_interval([build_grouped_counts(groups < success_count, groups)])

    assert actual == pytest.approx(list(expected))


@pytest.mark.parametrize("sums", [(9, 4, 9, 4, 4), (10, 4, 0, 4, 4), (10, 4, 10, -1, 4)])
def test_attack_counts_rejects_inconsistent_group_sums(sums):
    with pytest.raises(ValidationError, match="group_sums"):
        AttackCounts(examples=10, correct=[(CLEAN_KEY, 4)], group_sums=[sums])


def test_merge_results_replaces_only_the_rows_of_the_new_models():
    stored = build_results(["vit", "ensemble", "student"], unbounded_count=5)
    new = build_results(["ensemble"], "full", epsilon=0.1, example_count=20)

    merged = merge_results(stored, new)

    stored_rows = stored["robustness"]
    assert merged["robustness"] == stored_rows[:5] + new["robustness"] + stored_rows[10:]
    assert [message.split(":")[0] for message in merged["masked_gradients"]] == ["vit", "student"]
    assert merged["robustness_method"]["models"] == ["ensemble"]


def test_merge_results_keeps_the_step_counts_of_format_1_rows(format_1_results):
    stored_step_count = format_1_results["robustness_method"]["pgd_steps"]

    rows = merge_results(format_1_results, build_results(["student"], "full"))["robustness"]

    pgd_rows = [row for row in rows if row["attack"] == "pgd"]
    assert {(row["model"], row["form"], row["steps"]) for row in pgd_rows} == {
        ("vit", "short", stored_step_count),
        ("ensemble", "short", stored_step_count),
        ("student", "full", 7),
    }


def test_merged_results_are_reported_with_the_attacks_of_each_model(format_1_results):
    _, stored_rows = build_robustness_table(format_1_results)
    new = build_results(["student"], "full", epsilon=0.1, example_count=20)

    merged = merge_results(format_1_results, new)

    headers, rows = build_robustness_table(merged)
    stored_models = format_1_results["models"]
    assert [row[0] for row in stored_rows] == [f"{model} (short)" for model in stored_models]
    assert headers == ["model", "epsilon", "clean", "worst case", "fgsm", "pgd"]
    assert rows[:2] == stored_rows[:2]
    assert rows[2] == ["student", "0.1", "45.0%", "20.0% (8-42)", "-", "- / 20.0"]
    assert list_robustness_notes(merged)[1:3] == [
        "For vit, ensemble: a short check on 4 images, with fgsm, 1-step pgd.",
        "For student: 20 images, with 7-step pgd.",
    ]


def test_remove_model_results_leaves_the_results_of_the_other_models():
    def build_all_results(models):
        rows = [{"model": model} for model in models]
        results = {"seed": 1, **build_results(models, unbounded_count=5)}
        results |= dict.fromkeys(("extraction", "cost", "audit", "membership"), rows)
        if "ensemble" in models:
            results["detector"] = {"auc": 0.5}
        return copy.deepcopy(results)

    results = build_all_results(["vit", "ensemble", "student"])
    remove_model_results(results, ["student"])
    assert results == build_all_results(["vit", "ensemble"])
    remove_model_results(results, ["ensemble", "student"])
    assert results == build_all_results(["vit"])
    for _ in range(2):
        remove_model_results(results, {"vit"})
        assert results == {"seed": 1}


def test_table_module_does_not_import_torch():
    program = "import sys, fl_crypt.attacks.table; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
