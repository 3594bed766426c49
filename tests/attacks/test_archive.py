import json

from helpers import REPOSITORY_ROOT

from fl_crypt.attacks.archive import archive_results


def get_models_and_rounds(entry):
    return {(row["model"], row["round"]) for row in entry["robustness"]}


def test_archive_results_moves_only_replaced_stages():
    path = REPOSITORY_ROOT / "tests/fixtures/format-1-methods/seda/results.json"
    results = json.loads(path.read_text()) | {"detector": {"auc": 0.5}}
    stored_row_count = len(results["robustness"])
    rounds = {"vit": 1, "ensemble": 2, "student": 3}

    for stages in (["student"], ["student"], ["ensemble", "student"]):
        archive_results(results, stages, rounds)

    student_entry, ensemble_entry = results["archived_results"]
    assert get_models_and_rounds(student_entry) == {("student", 3)}
    assert get_models_and_rounds(ensemble_entry) == {("ensemble", 2)}
    assert {row["model"] for row in results["robustness"]} == {"vit"}
    parts = (student_entry, ensemble_entry, results)
    assert ["detector" in part for part in parts] == [False, True, False]
    assert sum(len(part["robustness"]) for part in parts) == stored_row_count
