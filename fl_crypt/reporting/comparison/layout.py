"""Lay out groups of runs as a table, with a row for each method and a column for each setting.

A setting is the data, partition, model and federation. All other config keys form the method.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fl_crypt.reporting import lda_head
from fl_crypt.reporting.comparison.grouping import (
    DEPENDENT_KEYS,
    RunGroup,
    drop_dependent_settings,
    drop_settings,
    format_override_value,
    serialize_settings,
)
from fl_crypt.reporting.comparison.settings import (
    Settings,
    find_differences,
    get_strategy_name,
    is_default,
)
from fl_crypt.system.errors import InputError

CellKey = tuple[str, str]  # the names of a method and of a setting

_SETTING_KEYS = ("data", "partition", "model", "federation")
_MAX_NAME_LENGTH = 48


@dataclass(frozen=True)
class MethodComparison:
    """The layout of a comparison table.

    Attributes:
        cells: The group of each (method, setting) that has finished runs.
        methods: The row names, in order.
        settings: The column names, in order.
        baseline: The method that the others are compared with.
        legend: The full name behind each numbered name.
        notes: Sentences on the dependent settings that vary but appear in no name.
    """

    cells: dict[CellKey, RunGroup]
    methods: list[str]
    settings: list[str]
    baseline: str
    legend: dict[str, str]
    notes: list[str]

    def get_baseline_group(self, setting: str) -> RunGroup | None:
        """Return the baseline's group in the column `setting`, if it has one."""
        return self.cells.get((self.baseline, setting))


class _RowNames(NamedTuple):
    """The names by which options may refer to a row, in order of precedence."""

    displayed: str
    derived: str
    displayed_without_suffix: str
    derived_without_suffix: str


def build_comparison(
    groups: Sequence[RunGroup], labels: Mapping[str, str], baseline: str | None
) -> MethodComparison:
    """Lay out the groups that have finished runs.

    Args:
        groups: The result of `group_runs`.
        labels: New names for rows and columns, by their derived names.
        baseline: The name of a row. None selects the method closest to the default config.

    Raises:
        InputError: If a label or `baseline` matches no name, or `labels` would merge two groups.
    """
    groups = [group for group in groups if group.finished_by_seed and group.has_config]
    # Each list below has one element per group.
    methods = [drop_settings(group.settings, _SETTING_KEYS) for group in groups]
    settings = drop_dependent_settings(
        [
            {key: value for key, value in group.settings.items() if key not in method}
            for group, method in zip(groups, methods, strict=True)
        ]
    )
    columns = _derive_column_names(settings)
    # Like a different column, the LDA head suffix already distinguishes two groups.
    scopes = [(column, group.uses_lda_head) for column, group in zip(columns, groups, strict=True)]
    methods = drop_dependent_settings(methods, scopes)
    rows = _derive_row_names(methods, scopes)

    short_names = _number_long_names(rows, columns, {method["label"] for method in methods})
    columns = [short_names.get(column, column) for column in columns]
    row_names = [
        _build_row_names(short_names.get(row, row), group, labels)
        for row, group in zip(rows, groups, strict=True)
    ]
    derived_rows = [name for row in row_names for name in (row.derived, row.derived_without_suffix)]
    _validate_names("labels", labels, [*derived_rows, *columns])

    cells: dict[CellKey, RunGroup] = {}
    for row, column, group in zip(row_names, columns, groups, strict=True):
        _add_cell(cells, (row.displayed, labels.get(column, column)), group)
    named_settings = [method | setting for method, setting in zip(methods, settings, strict=True)]
    return MethodComparison(
        cells=cells,
        methods=list(dict.fromkeys(method for method, _ in cells)),
        settings=list(dict.fromkeys(setting for _, setting in cells)),
        baseline=_select_baseline(baseline, row_names, methods),
        legend={labels.get(short, short): name for name, short in short_names.items()},
        notes=_describe_unnamed_settings(cells, named_settings),
    )


def _derive_column_names(settings: Sequence[Settings]) -> list[str]:
    # Deduplicated by serialisation, so that the values 1 and 1.0 get the same name.
    distinct = {serialize_settings(setting): setting for setting in settings}
    candidates = list(distinct.values())
    if len(candidates) == 1:
        return [f"{candidates[0]['data.name']}, {candidates[0]['partition']}"] * len(settings)
    differences = [find_differences(setting, candidates) for setting in candidates]
    names = dict(zip(distinct, _format_settings(differences), strict=True))
    return [names[serialize_settings(setting)] or "default" for setting in settings]


def _derive_row_names(methods: Sequence[Settings], scopes: Sequence[object]) -> list[str]:
    """Name each method by its label or strategy, followed by the settings that distinguish it.

    A label is a complete name, unless two methods with that label have the same scope.
    """
    distinct = {serialize_settings(method): method for method in methods}
    label_counts = Counter(zip((method["label"] for method in methods), scopes, strict=True))
    ambiguous_labels = {label for (label, _), count in label_counts.items() if count > 1}

    base_names = []
    differences = []
    for method in distinct.values():
        label = method["label"]
        same_label = [other for other in distinct.values() if other["label"] == label]
        is_complete = label and label not in ambiguous_labels
        difference = {} if is_complete else find_differences(method, same_label)
        if not label:
            difference.pop("strategy", None)  # it is the base name
        base_names.append(label or get_strategy_name(method))
        differences.append(difference)

    non_default_differences = [
        {key: value for key, value in difference.items() if not is_default(key, value)}
        for difference in differences
    ]
    # Default values are omitted, unless that gives two unlabelled methods the same name.
    for details in (non_default_differences, differences):
        parts = zip(distinct, base_names, _format_settings(details), strict=True)
        names = {key: ", ".join(filter(None, (base, text))) for key, base, text in parts}
        unlabelled_names = [names[key] for key, method in distinct.items() if not method["label"]]
        if len(set(unlabelled_names)) == len(unlabelled_names):
            break
    return [names[serialize_settings(method)] for method in methods]


def _format_settings(all_settings: Sequence[Settings]) -> list[str]:
    """Format each dict briefly: a choice without its key, and a key by its last part if unique."""
    keys = {key for settings in all_settings for key in settings}
    leaf_counts = Counter(key.rpartition(".")[2] for key in keys)

    def format_entry(key: str, value: object) -> str:
        text = format_override_value(value)
        if key in ("strategy", "partition", "data", "model"):
            return text
        leaf = key.rpartition(".")[2]
        is_unambiguous = leaf_counts[leaf] == 1 and leaf not in ("name", "_target_")
        return f"{leaf if is_unambiguous else key}={text}"

    return [
        ", ".join(format_entry(key, value) for key, value in settings.items())
        for settings in all_settings
    ]


def _number_long_names(rows: list[str], columns: list[str], labels: set[str]) -> dict[str, str]:
    """Return a numbered name for each derived name that is too long, except `labels`."""
    long_rows = [row for row in rows if len(row) > _MAX_NAME_LENGTH and row not in labels]
    short_names = {
        row: f"{row.partition(', ')[0]} ({number})"
        for number, row in enumerate(dict.fromkeys(long_rows), 1)
    }
    if any(len(column) > _MAX_NAME_LENGTH for column in columns):
        for number, column in enumerate(dict.fromkeys(columns), 1):
            short_names[column] = f"Setting {number}"
    return short_names


def _build_row_names(row: str, group: RunGroup, labels: Mapping[str, str]) -> _RowNames:
    """Apply `labels` to the derived name `row`. A label never hides the LDA head suffix."""
    add_suffix = lda_head.add_suffix if group.uses_lda_head else str
    labelled_row = labels.get(add_suffix(row), labels.get(row, row))
    return _RowNames(add_suffix(labelled_row), add_suffix(row), labelled_row, row)


def _validate_names(option: str, names: Iterable[str], valid_names: list[str]) -> None:
    for name in names:
        if name not in valid_names:
            choices = ", ".join(map(repr, dict.fromkeys(valid_names)))
            raise InputError(f"{option}={name!r}: the table has no such name; it has {choices}")


def _add_cell(cells: dict[CellKey, RunGroup], key: CellKey, group: RunGroup) -> None:
    other = cells.setdefault(key, group)
    if other is group:
        return
    pair = (other.settings, group.settings)
    differing_keys = {name for settings in pair for name in find_differences(settings, pair)}
    raise InputError(
        f"{other.runs[0].name} and {group.runs[0].name} cannot be averaged as {key[0]}:"
        f" they differ in {', '.join(sorted(differing_keys))}; give them different labels"
    )


def _select_baseline(
    requested: str | None, rows: Sequence[_RowNames], methods: Sequence[Settings]
) -> str:
    """Return the displayed name of the baseline row, or "" for an empty table."""
    if requested is None:
        distances = [_measure_distance_from_default(method) for method in methods]
        return rows[distances.index(min(distances))].displayed if rows else ""
    matches = [(row.index(requested), row.displayed) for row in rows if requested in row]
    _, name = min(matches, default=(0, requested))
    _validate_names("baseline", [name], [row.displayed for row in rows])
    return name


def _measure_distance_from_default(method: Settings) -> tuple[bool, int]:
    """Return a sort key. All methods with a non-default strategy tie, after those without."""
    if not is_default("strategy", method["strategy"]):
        return True, 0
    return False, sum(not is_default(key, value) for key, value in method.items())


def _describe_unnamed_settings(
    cells: Mapping[CellKey, RunGroup], named_settings: Sequence[Settings]
) -> list[str]:
    """Return a note on each dependent key that varies, unless it is in all `named_settings`."""
    notes = []
    for key in DEPENDENT_KEYS:
        values = {
            cell: format_override_value(group.settings.get(key)) for cell, group in cells.items()
        }
        is_named = key == "train.head_start" or all(key in named for named in named_settings)
        if is_named or len(set(values.values())) == 1:
            continue
        names_by_value: dict[str, list[str]] = {}
        for cell, value in values.items():
            names_by_value.setdefault(value, []).append(_name_uniform_region(cell, values))
        parts = [
            f"{value} for {' and '.join(dict.fromkeys(names))}"
            for value, names in names_by_value.items()
        ]
        notes.append(f"{key} is {'; '.join(parts)}.")
    return notes


def _name_uniform_region(cell: CellKey, values: Mapping[CellKey, str]) -> str:
    """Return the name of the row or column of `cell` if all its values are equal, else both."""
    for axis, name in enumerate(cell):
        if all(value == values[cell] for other, value in values.items() if other[axis] == name):
            return name
    return ": ".join(cell)
