"""The three tables of a comparison, with the notes that are needed to interpret them."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from fl_crypt.reporting import privacy
from fl_crypt.reporting.comparison.estimates import CONFIDENCE_LEVEL, CellEstimate, have_same_data
from fl_crypt.reporting.comparison.layout import MethodComparison
from fl_crypt.reporting.formatting import (
    METRIC_FORMATS,
    MISSING,
    append_remarks,
    format_bytes,
    format_percent,
)
from fl_crypt.reporting.html import Table
from fl_crypt.reporting.metrics import join_alternatives

_PERSONALISED_NOTE = "† Personalised models, each evaluated on its own client's images."
_LDA_HEAD_NOTE = (
    "LDA head: the classifier was initialised in closed form from the clients' features, before"
    " round 1 and outside the method."
)


def build_comparison_tables(
    comparison: MethodComparison, estimates: Sequence[CellEstimate]
) -> list[Table]:
    """Return the metric, its difference from the baseline, and the cost of the target accuracy.

    The second table is omitted if no run has a pair, and all are if `estimates` is empty.
    """
    if not estimates:
        return []
    builder = _TableBuilder(comparison, estimates)
    tables = [builder.build_metric_table()]
    if any(estimate.pairs for estimate in estimates):
        tables.append(builder.build_difference_table())
    return [*tables, builder.build_cost_table()]


def list_pairing_warnings(comparison: MethodComparison) -> list[str]:
    """Return a sentence for each run whose data differ from the baseline's with the same seed."""
    warnings = []
    for (_, setting), group in comparison.cells.items():
        baseline = comparison.get_baseline_group(setting)
        for seed, run in group.finished_by_seed.items():
            baseline_run = baseline.finished_by_seed.get(seed) if baseline else None
            if baseline_run and not have_same_data(run, baseline_run):
                warnings.append(
                    f"{run.name} and {baseline_run.name} held different images, and are not paired."
                )
    return warnings


class _TableBuilder:
    """Formats a nonempty list of estimates, which all have the same metric."""

    def __init__(self, comparison: MethodComparison, estimates: Sequence[CellEstimate]) -> None:
        self._comparison = comparison
        self._estimates = estimates
        self._metric_format = METRIC_FORMATS[estimates[0].metric]

    def build_metric_table(self) -> Table:
        seed_counts = {estimate.seeds for estimate in self._estimates}
        splits = join_alternatives(estimate.split for estimate in self._estimates)
        format_number = self._metric_format.format_number

        def format_cell(estimate: CellEstimate) -> str:
            if estimate.mean is None:
                return MISSING
            text = format_number(estimate.mean)
            if estimate.std is not None:
                text += f" ± {format_number(estimate.std)}"
            remarks = []
            if len(seed_counts) > 1:
                remarks.append(f"n={estimate.seeds}")
            if estimate.epsilon is not None:
                remarks.append(f"ε={privacy.format_epsilons(asdict(estimate))}")
            return append_remarks(text, remarks + _list_split_remarks(estimate.split, splits))

        if seed_counts == {1}:
            statistic = "one seed"
        else:
            seed_count = "n" if len(seed_counts) > 1 else max(seed_counts)
            statistic = f"mean ± sample standard deviation over {seed_count} seeds"
        unit = " (%)" if self._metric_format.is_percentage else ""
        caption = f"{self._metric_format.title}{unit} on {splits} images: {statistic}"
        methods = self._comparison.methods
        return self._build_table(caption, format_cell, methods, self._list_metric_notes())

    def build_difference_table(self) -> Table:
        pair_counts = sorted({estimate.pairs for estimate in self._estimates} - {0})
        format_number = self._metric_format.format_number

        def format_cell(estimate: CellEstimate) -> str:
            if estimate.difference is None:
                return MISSING
            text = format_number(estimate.difference, "+")
            if estimate.interval_low is not None and estimate.interval_high is not None:
                low = format_number(estimate.interval_low, "+")
                high = format_number(estimate.interval_high, "+")
                text += f" [{low}, {high}]"
            return f"{text} (n={estimate.pairs})" if len(pair_counts) > 1 else text

        baseline = self._comparison.baseline
        unit = ", in points" if self._metric_format.is_percentage else ""
        caption = f"Difference in {self._metric_format.name} from {baseline}{unit}"
        note = (
            f"Runs are paired by seed (n={', '.join(map(str, pair_counts))}). In brackets is the"
            f" {CONFIDENCE_LEVEL:.0%} Student's t interval, which needs two pairs, and is not"
            " corrected for making several comparisons."
        )
        methods = [method for method in self._comparison.methods if method != baseline]
        return self._build_table(caption, format_cell, methods, [note])

    def build_cost_table(self) -> Table:
        splits = join_alternatives(estimate.target_split for estimate in self._estimates)

        def format_cell(estimate: CellEstimate) -> str:
            if estimate.target is None:
                return MISSING
            if not estimate.seeds_reaching_target:
                return "not reached"
            if estimate.rounds_to_target is None:
                return f"{estimate.seeds_reaching_target} of {estimate.seeds} seeds"
            text = f"{estimate.rounds_to_target:.1f} / {format_bytes(estimate.bytes_to_target)}"
            return append_remarks(text, _list_split_remarks(estimate.target_split, splits))

        caption = f"Rounds / traffic to a target accuracy on {splits} images"
        note = (
            "The first evaluated round at or above the target, and the weights sent both ways until"
            " then: means over the seeds, if all reach it."
        )
        table = self._build_table(caption, format_cell, self._comparison.methods, [note])
        targets = {estimate.setting: estimate.target for estimate in self._estimates}
        target_cells = [format_percent(targets[setting]) for setting in self._comparison.settings]
        return replace(table, rows=[["Target", *target_cells], *table.rows])

    def _list_metric_notes(self) -> list[str]:
        notes = [f"{short_name}: {name}." for short_name, name in self._comparison.legend.items()]
        notes += self._comparison.notes
        if any(estimate.lda_head for estimate in self._estimates):
            notes.append(_LDA_HEAD_NOTE)
        notes += privacy.list_table_notes(
            (estimate.method, asdict(estimate)) for estimate in self._estimates
        )
        runs = [run for group in self._comparison.cells.values() for run in group.finished_runs]
        if any(len(run.results.get("models", ())) > 1 for run in runs):
            notes.append("For SEDA, the metrics are the ViT's.")
        has_format_1 = any(run.results.get("format") == 1 for run in runs)
        if has_format_1 and self._estimates[0].metric != "accuracy":
            notes.append(
                "Runs in format 1 measured this in their last round, at the training precision."
            )
        return notes

    def _build_table(
        self,
        caption: str,
        format_cell: Callable[[CellEstimate], str],
        methods: list[str],
        notes: list[str],
    ) -> Table:
        settings = self._comparison.settings
        cells = {
            (estimate.method, estimate.setting): format_cell(estimate)
            for estimate in self._estimates
        }
        personalised_methods = {
            estimate.method for estimate in self._estimates if estimate.personal
        }
        rows = []
        for method in methods:
            name = f"{method} †" if method in personalised_methods else method
            rows.append([name, *(cells.get((method, setting), MISSING) for setting in settings)])
        if personalised_methods:
            notes = [*notes, _PERSONALISED_NOTE]
        return Table(caption, ["Method", *settings], rows, note=" ".join(notes))


def _list_split_remarks(split: str, caption_splits: str) -> list[str]:
    """Return a cell's split as a remark if the caption names several, unless it is "test"."""
    return [] if split in (caption_splits, "test") else [split]
