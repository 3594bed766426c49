"""Privacy guarantees as reports show them.

An epsilon always appears with its delta, its adjacency relation, its replace-one value and the part
that the initial weights had already spent.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from fl_crypt.reporting.formatting import MISSING
from fl_crypt.reporting.metrics import join_alternatives
from fl_crypt.runs.privacy_record import ZERO_OUT_RELATION
from fl_crypt.runs.results import Results

PRIVACY_FIELDS = ("epsilon", "replace_one_epsilon", "prior_epsilon", "delta", "neighbours")

PrivacyFields = Mapping[str, Any]  # the `PRIVACY_FIELDS`, with None where one does not apply

# Some stored DP-SGD runs name this relation. They publish exact counts, so only zero-out holds.
_ADD_REMOVE_RELATION = "one training image added or removed"
_EPSILON_PREFIXES = {
    "epsilon": "",
    "replace_one_epsilon": "replace-one ",
    "prior_epsilon": "prior ",
}


def get_privacy(results: Results) -> dict[str, Any]:
    """Return a run's `PRIVACY_FIELDS`. All are None if it has no differential privacy."""
    privacy = {name: results.get("privacy", {}).get(name) for name in PRIVACY_FIELDS}
    if privacy["neighbours"] == _ADD_REMOVE_RELATION:
        privacy["neighbours"] = ZERO_OUT_RELATION
    return privacy


def merge_privacy(runs: Iterable[Results]) -> dict[str, Any]:
    """Return the `PRIVACY_FIELDS` that hold for all `runs`: maxima, or None if a run lacks one."""
    records = [get_privacy(results) for results in runs]
    merged = dict.fromkeys(PRIVACY_FIELDS)
    for name in PRIVACY_FIELDS:
        values = [record[name] for record in records]
        if name == "prior_epsilon":
            merged[name] = max(filter(None, values), default=None)
        elif values and None not in values:
            merged[name] = join_alternatives(values) if name == "neighbours" else max(values)
    return merged


def format_epsilons(privacy: PrivacyFields) -> str:
    """Return a table cell such as "3, replace-one 4.1, prior 1.2", or a dash."""
    parts = [
        f"{prefix}{privacy[name]:.3g}"
        for name, prefix in _EPSILON_PREFIXES.items()
        if privacy[name] is not None
    ]
    return ", ".join(parts) or MISSING


def describe_privacy(privacy: PrivacyFields) -> str:
    """Return sentences with one run's epsilons, delta and adjacency relation."""
    epsilon, _, other_epsilons = format_epsilons(privacy).partition(", ")
    remark = f" ({other_epsilons})" if other_epsilons else ""
    return f"Privacy spent: epsilon {epsilon}{remark} {_describe_guarantee(privacy)}"


def list_table_notes(rows: Iterable[tuple[str, PrivacyFields]]) -> list[str]:
    """Return a note for each distinct guarantee among `rows`, which are (name, fields) pairs."""
    names_by_guarantee: dict[str, list[str]] = {}
    for name, privacy in rows:
        if privacy["epsilon"] is not None:
            names_by_guarantee.setdefault(_describe_guarantee(privacy), []).append(name)
    notes = []
    for guarantee, names in names_by_guarantee.items():
        subject = f"ε of {'; '.join(dict.fromkeys(names))}" if len(names_by_guarantee) > 1 else "ε"
        notes.append(f"{subject} is the maximum over the seeds, {guarantee}")
    return notes


def _describe_guarantee(privacy: PrivacyFields) -> str:
    """Return the text that follows an epsilon, such as "at delta 1e-05; neighbours: ..."."""
    relation = f"; neighbours: {privacy['neighbours']}" if privacy["neighbours"] else ""
    sentences = [f"at delta {privacy['delta']:g}{relation}."]
    if privacy["replace_one_epsilon"] is not None:
        sentences.append("The replace-one epsilon holds for one training image replaced.")
    elif privacy["neighbours"] == ZERO_OUT_RELATION:
        sentences.append("The replace-one epsilon is larger, and was not recorded.")
    if privacy["prior_epsilon"]:
        sentences.append("The prior epsilon is the part that the initial weights had spent.")
    return " ".join(sentences)
