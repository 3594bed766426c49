"""The archive of audit and robustness results for models that further rounds have replaced."""

from collections.abc import Collection, Mapping

from fl_crypt.attacks.table import ROW_KEYS, Results, get_model_names, remove_model_results

ARCHIVE_KEY = "archived_results"  # in results.json


def archive_results(results: Results, stages: Collection[str], rounds: Mapping[str, int]) -> None:
    """Move the results about the models of `stages` into a new entry of `results[ARCHIVE_KEY]`.

    Args:
        results: The run's results, which are changed in place.
        stages: The stages whose models are being replaced.
        rounds: The round of every trained stage's model, before the replacement.
    """
    entry = {key: results[key] for key in (*ROW_KEYS, "robustness_method") if key in results}
    measured_models = get_model_names([row for key in ROW_KEYS for row in entry.get(key, [])])
    remove_model_results(entry, [model for model in measured_models if model not in stages])
    detector = results.get("detector")
    remove_model_results(results, stages)
    if detector and "detector" not in results:
        entry["detector"] = detector
    if not entry:
        return
    for key in entry.keys() & ROW_KEYS:
        entry[key] = [row | {"round": rounds.get(row["model"], 0)} for row in entry[key]]
    model_version = {"rounds": dict(rounds), "model_sha256": results["model_sha256"]}
    results.setdefault(ARCHIVE_KEY, []).append(model_version | entry)


def count_archived_audits(results: Results, model_name: str) -> int:
    """Return how many archived entries of `results` contain an audit of `model_name`."""
    entries = results.get(ARCHIVE_KEY, [])
    return sum(model_name in get_model_names(entry.get("audit", [])) for entry in entries)


def describe_rounds(entry: Results) -> str:
    """Return the rounds of an archived entry, such as "vit round 2, student round 5"."""
    rounds = entry["rounds"]
    return ", ".join(f"{stage} round {round_number}" for stage, round_number in rounds.items())
