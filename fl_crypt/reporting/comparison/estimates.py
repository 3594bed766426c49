"""The statistics of a comparison: means, paired differences, and the cost of a target accuracy."""

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from fl_crypt.reporting.comparison.grouping import RunGroup
from fl_crypt.reporting.comparison.layout import MethodComparison
from fl_crypt.reporting.comparison.summary import compute_mean_and_std
from fl_crypt.reporting.loader import ReportedRun
from fl_crypt.reporting.metrics import get_curve_split
from fl_crypt.reporting.privacy import merge_privacy
from fl_crypt.runs.results import get_round_entries

CONFIDENCE_LEVEL = 0.95


@dataclass(frozen=True)
class CellEstimate:
    """One method in one setting. The fields are the columns of table.csv; None is an empty cell."""

    method: str
    setting: str
    metric: str
    split: str
    personal: bool
    seeds: int
    mean: float | None
    std: float | None
    epsilon: float | None
    baseline: str
    pairs: int
    difference: float | None
    interval_low: float | None
    interval_high: float | None
    target: float | None
    target_split: str
    seeds_reaching_target: int
    rounds_to_target: float | None
    bytes_to_target: float | None
    lda_head: bool
    replace_one_epsilon: float | None
    prior_epsilon: float | None
    delta: float | None
    neighbours: str | None


class _CurvePoint(NamedTuple):
    round_number: int
    accuracy: float
    cumulative_bytes: int | None  # in both directions; None if the run did not record traffic


def compute_estimates(
    comparison: MethodComparison, metric: str, target: float | None
) -> list[CellEstimate]:
    """Return the statistics of every cell of `comparison`.

    Args:
        comparison: The table's layout.
        metric: A key of `METRIC_FORMATS`.
        target: The accuracy up to which rounds and traffic are counted. With None, each setting
            uses the highest whole percentage that its baseline reaches with every seed.
    """
    return [
        _estimate_cell(comparison, method, setting, metric, target)
        for method, setting in comparison.cells
    ]


def have_same_data(run: ReportedRun, other: ReportedRun) -> bool:
    """Return False only if the recorded digests of the two runs' client data differ."""
    digests = [client.get("data_sha256") for client in run.results.get("clients", [])]
    other_digests = [client.get("data_sha256") for client in other.results.get("clients", [])]
    is_recorded = digests and other_digests and None not in digests + other_digests
    return not is_recorded or digests == other_digests


def _estimate_cell(
    comparison: MethodComparison, method: str, setting: str, metric: str, target: float | None
) -> CellEstimate:
    group = comparison.cells[method, setting]
    baseline = comparison.get_baseline_group(setting)
    runs = group.finished_runs
    mean, std = compute_mean_and_std(run.final_metrics[metric] for run in runs)

    differences = []
    if baseline and baseline is not group:
        differences = _compute_paired_differences(group, baseline, metric)
    interval_low, interval_high = _compute_t_interval(differences)

    if target is None and baseline:
        target = _compute_default_target(baseline)
    target_points = []
    if target is not None:
        target_points = list(filter(None, (_find_target_point(run, target) for run in runs)))
    # A mean over only the seeds that reached the target would be biased in the method's favour.
    averaged_points = target_points if len(target_points) == len(runs) else []
    mean_rounds, _ = compute_mean_and_std(point.round_number for point in averaged_points)
    mean_bytes, _ = compute_mean_and_std(point.cumulative_bytes for point in averaged_points)

    return CellEstimate(
        method=method,
        setting=setting,
        metric=metric,
        split=runs[0].split,
        personal=runs[0].is_personalised,
        seeds=len(runs),
        mean=mean,
        std=std,
        baseline=comparison.baseline,
        pairs=len(differences),
        difference=statistics.fmean(differences) if differences else None,
        interval_low=interval_low,
        interval_high=interval_high,
        target=target,
        target_split=get_curve_split((run.results for run in runs), "vit"),
        seeds_reaching_target=len(target_points),
        rounds_to_target=mean_rounds,
        bytes_to_target=mean_bytes,
        lda_head=group.uses_lda_head,
        **merge_privacy(run.results for run in runs),
    )


def _compute_paired_differences(group: RunGroup, baseline: RunGroup, metric: str) -> list[float]:
    """Return the difference from the baseline for each seed, which gives both the same shards."""
    differences = []
    for seed, run in group.finished_by_seed.items():
        baseline_run = baseline.finished_by_seed.get(seed)
        if baseline_run and run.split == baseline_run.split and have_same_data(run, baseline_run):
            value = run.final_metrics[metric]
            baseline_value = baseline_run.final_metrics[metric]
            if value is not None and baseline_value is not None:
                differences.append(value - baseline_value)
    return differences


def _compute_t_interval(values: list[float]) -> tuple[float | None, float | None]:
    """Return Student's t interval of the mean. It requires at least two values."""
    if len(values) < 2:
        return None, None
    from scipy.special import stdtrit

    mean = statistics.fmean(values)
    standard_error = statistics.stdev(values) / math.sqrt(len(values))
    margin = float(stdtrit(len(values) - 1, (1 + CONFIDENCE_LEVEL) / 2)) * standard_error
    return mean - margin, mean + margin


def _compute_default_target(baseline: RunGroup) -> float:
    best_accuracies = [
        max((point.accuracy for point in _build_curve(run)), default=0.0)
        for run in baseline.finished_runs
    ]
    return math.floor(round(100 * min(best_accuracies), 9)) / 100


def _find_target_point(run: ReportedRun, target: float) -> _CurvePoint | None:
    """Return the first round whose accuracy is at least `target`, up to floating-point error."""
    return next((point for point in _build_curve(run) if round(point.accuracy, 12) >= target), None)


def _build_curve(run: ReportedRun) -> list[_CurvePoint]:
    """Return a point for each evaluated round of the ViT."""
    points = []
    total_bytes: int | None = 0
    for entry in get_round_entries(run.results):
        if entry["stage"] != "vit":
            continue
        traffic = [entry.get("bytes_to_clients"), entry.get("bytes_from_clients")]
        total_bytes = None if total_bytes is None or None in traffic else total_bytes + sum(traffic)
        if entry["accuracy"] is not None:
            points.append(_CurvePoint(entry["round"], entry["accuracy"], total_bytes))
    return points
