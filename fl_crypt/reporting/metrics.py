"""A run's final metrics, and the data split on which each metric was evaluated."""

from collections.abc import Iterable
from typing import Any

from fl_crypt.config.schema import Config
from fl_crypt.reporting.formatting import METRIC_FORMATS
from fl_crypt.runs.results import Results, compute_run_totals, get_round_entries

ACCURACY_FIELDS = ("plain_accuracy", "encrypted_accuracy", "no_key_accuracy", "wrong_key_accuracy")


def get_final_metrics(results: Results) -> dict[str, Any]:
    """Return the final ViT's metrics and the run's cost, with None for what was not measured.

    All tables and figures read them from here. `accuracy` is that of the final fp32 evaluation.
    """
    final = results.get("final") or {}
    totals = compute_run_totals(results) if "rounds" in results else {}
    defaults = dict.fromkeys([*METRIC_FORMATS, *ACCURACY_FIELDS, "seconds", "bytes", "epsilon"])
    return defaults | totals | final | {"accuracy": final.get("plain_accuracy")}


def get_scored_split(results: Results, config: Config | None = None) -> str:
    """Return the split of the final metrics: "test" or "validation".

    Args:
        results: The content of a run's results.json.
        config: The run's config. Format 1 records the split only there.
    """
    configured_split = config.data.source.get("evaluate") if config else None
    return results.get("scored_split") or ("validation" if configured_split == "val" else "test")


def get_round_split(results: Results, entry: dict[str, Any]) -> str:
    """Return the split of the round `entry`. With `keep_best`, it is not that of the final one."""
    return entry.get("split") or get_scored_split(results)


def get_curve_split(runs: Iterable[Results], stage: str | None = None) -> str:
    """Return the splits of all evaluated rounds as a label, such as "test or validation".

    Args:
        runs: The results of the runs in a figure or table.
        stage: The stage whose rounds count. None includes all stages.
    """
    splits = {
        get_round_split(results, entry)
        for results in runs
        for entry in get_round_entries(results)
        if stage in (None, entry["stage"]) and entry["accuracy"] is not None
    }
    return join_alternatives(splits) or "test"


def join_alternatives(values: Iterable[str]) -> str:
    """Return the distinct `values` in sorted order, joined by "or"."""
    return " or ".join(sorted(set(values)))
