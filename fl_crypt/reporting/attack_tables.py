"""Tables and notes for adversarial robustness, model extraction and the audit."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, get_args

from fl_crypt.attacks.table import (
    WHITE_BOX,
    WORST,
    AttackName,
    Row,
    get_model_names,
    get_robustness_rows,
)
from fl_crypt.reporting.formatting import MISSING, TableData, format_percent
from fl_crypt.runs.results import Results

MEMBERSHIP_INFERENCE_NOTE = (
    "Membership inference: whether a model's loss distinguishes its training images from others,"
    " with 95% intervals. Guessing has an AUC of 0.5, and a true positive rate (TPR) of 1% at a"
    " false positive rate (FPR) of 1%. A low value is no proof of privacy: stronger attacks exist."
)

_ATTACK_NAMES = get_args(AttackName)
_ATTACK_TEMPLATES = {
    "fgsm": "fgsm",
    "pgd": "{}-step pgd",
    "apgd": "{}-step apgd",
    "square": "{}-query square",
}


def build_robustness_table(results: Results) -> TableData:
    """Return a row for each model and epsilon, with a cell for each gradient attack.

    A cell has one accuracy per threat model, and a dash for one that was not run. The Square attack
    counts only toward the worst case.
    """
    rows = get_robustness_rows(results)
    accuracies = {
        (row["model"], row["attack"], row["epsilon"], row["threat"]): row["accuracy"]
        for row in rows
    }
    measured_attacks = {row["attack"] for row in rows} - {"square"}
    attacks = [name for name in _ATTACK_NAMES if name in measured_attacks]
    threats = _list_threat_models(rows)

    table_rows = []
    for worst_case in (row for row in rows if row["attack"] == WORST):
        model = worst_case["model"]
        epsilon = worst_case["epsilon"]
        low, high = worst_case["interval"]
        cells = [
            f"{model} (short)" if worst_case["form"] == "short" else model,
            f"{epsilon:.3g}",
            format_percent(accuracies[model, "none", 0, WHITE_BOX]),
            f"{worst_case['accuracy']:.1%} ({100 * low:.0f}-{100 * high:.0f})",
        ]
        for attack in attacks:
            values = [accuracies.get((model, attack, epsilon, threat)) for threat in threats]
            cells.append(_format_threat_accuracies(values))
        table_rows.append(cells)
    return ["model", "epsilon", "clean", "worst case", *attacks], table_rows


def list_robustness_notes(results: Results) -> list[str]:
    """Return the table's legend, each model's attack budget, and any signs of gradient masking."""
    rows = get_robustness_rows(results)
    threats = " / ".join(_list_threat_models(rows)).replace("_", "-")
    notes = [f"Accuracy under each attack is {threats}; the worst case has its 95% interval."]
    models_by_budget = defaultdict(list)
    for model in get_model_names(rows):
        budget = _describe_budget([row for row in rows if row["model"] == model])
        models_by_budget[budget].append(model)
    notes += [f"For {', '.join(models)}: {budget}." for budget, models in models_by_budget.items()]
    if any(row["form"] == "short" for row in rows):
        notes.append("A short check is too weak to publish: see fl-crypt robustness.")
    notes += [f"Gradients may be masked. {sign}." for sign in results["masked_gradients"]]
    return notes


def build_extraction_table(rows: list[Row]) -> TableData:
    """Return how well a surrogate imitates each model. Format 1 has no image count or epsilon."""
    headers = ["model", "queries", "images", "accuracy", "agreement", "epsilon", "under attack"]
    return headers, [
        [
            row["model"],
            row["queries"],
            row.get("examples", MISSING),
            format_percent(row["accuracy"]),
            format_percent(row["agreement"]),
            f"{row['epsilon']:.3g}" if "epsilon" in row else MISSING,
            format_percent(row["attacked_accuracy"]),
        ]
        for row in rows
    ]


def build_membership_table(rows: Sequence[dict[str, Any]]) -> TableData:
    """Return the membership inference metrics of each model, with their intervals."""
    return ["model", "members", "non-members", "AUC", "TPR at 1% FPR"], [
        [
            row["model"],
            row["members"],
            row["non_members"],
            f"{row['auc']:.3f} ({row['auc_low']:.2f}-{row['auc_high']:.2f})",
            f"{row['tpr']:.1%} ({100 * row['tpr_low']:.1f}-{100 * row['tpr_high']:.1f})",
        ]
        for row in rows
    ]


def build_audit_table(rows: Sequence[dict[str, Any]]) -> TableData:
    """Return a row for each key-recovery attack on the block-wise encryption."""
    return ["model", "key", "the attacker has", "seconds", "accuracy", "PSNR", "SSIM"], [
        [
            row["model"],
            row["kind"],
            row["needs"],
            f"{row['seconds']:.1f}",
            f"{format_percent(row['accuracy'])} of {format_percent(row['right_key_accuracy'])}",
            f"{row['psnr']:.1f}",
            f"{row['ssim']:.2f}",
        ]
        for row in rows
    ]


def build_records_table(records: Sequence[dict[str, Any]]) -> TableData:
    """Return a table with a column for each key of `records`, which all have the same keys."""
    headers = [name.replace("_", " ") for name in records[0]]
    return headers, [[_format_cell(value) for value in record.values()] for record in records]


def _list_threat_models(rows: list[Row]) -> list[str]:
    return sorted({row["threat"] for row in rows})


def _format_threat_accuracies(values: list[float | None]) -> str:
    if all(value is None for value in values):
        return MISSING
    return " / ".join(MISSING if value is None else f"{100 * value:.1f}" for value in values)


def _describe_budget(model_rows: list[Row]) -> str:
    step_counts = {row["attack"]: row["steps"] for row in model_rows}
    attacks = [
        _ATTACK_TEMPLATES[name].format(step_counts[name])
        for name in _ATTACK_NAMES
        if name in step_counts
    ]
    prefix = "a short check on " if model_rows[0]["form"] == "short" else ""
    return f"{prefix}{model_rows[0]['examples']} images, with {', '.join(attacks)}"


def _format_cell(value: Any) -> str:
    if value is None:
        return MISSING
    return f"{value:.4g}" if isinstance(value, float) else str(value)
