"""Detection and naming of the LDA head initialisation, which reports show as round 0."""

import math

from fl_crypt.runs.results import Results

NAME = "LDA head"
SUFFIX = f" + {NAME}"

_MIN_TRAFFIC_RATIO = 1.2  # the initialisation sends the weights to every client once more


def uses_lda_head(results: Results) -> bool:
    """Return whether the run began with the LDA head initialisation.

    Results without a `head_start` entry count its traffic as part of round 1. That traffic
    distinguishes them from runs that set `train.head_start` but kept the checkpoint's own head.
    """
    if "head_start" in results:
        return True
    settings = results.get("manifest", {}).get("settings", {})
    rounds = [entry for entry in results.get("rounds", []) if entry["stage"] == "vit"]
    if not (settings.get("train.head_start") and settings.get("model.pretrained") and rounds):
        return False
    sent_bytes = rounds[0]["bytes_to_clients"]
    if len(rounds) > 1:
        return bool(sent_bytes > _MIN_TRAFFIC_RATIO * rounds[1]["bytes_to_clients"])
    return not math.isclose(sent_bytes, rounds[0]["bytes_from_clients"], rel_tol=0.01)


def add_suffix(name: str) -> str:
    """Return a method's `name` with the suffix, as in "FedAdam + LDA head, eta=0.1"."""
    method, separator, details = name.partition(", ")
    return name if NAME in name else f"{method}{SUFFIX}{separator}{details}"


def format_round(round_number: int) -> str:
    """Return `round_number` as text. Round 0 is labelled as the LDA head."""
    return str(round_number) if round_number else f"0 ({NAME})"
