"""The rows of the benchmark's table: steady-state times, and their comparison with the targets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from baselines.launcher import TimedRun

from fl_crypt.reporting.console import print_table

MIN_ROUND_COUNT = 3  # the first and the last round are not in the steady state


class RunSummary(NamedTuple):
    name: str
    round_seconds: float  # the mean of the steady state
    command_seconds: float
    accuracy: float


@dataclass(frozen=True)
class Row:
    """A row of the table. `is_met` is None if the measurement does not decide the target."""

    work: str
    target: str
    measured: str
    is_met: bool | None = None
    runs: Sequence[RunSummary] = ()
    values: dict[str, float] = field(default_factory=dict)  # the numbers in `measured`


def summarize_run(name: str, run: TimedRun) -> RunSummary:
    """Average the wall time from the first round's evaluation to that of the last but one.

    The first round includes warm-up, and the last has a final evaluation that no other round has.
    """
    first, *_, last = steady_rounds = run.rounds[:-1]
    round_seconds = (last.seconds - first.seconds) / (len(steady_rounds) - 1)
    return RunSummary(name, round_seconds, run.seconds, run.final_accuracy)


def compare_runs(
    work: str, min_speed_up: float, run: RunSummary, baselines: Sequence[RunSummary]
) -> Row:
    """Return the speed-up of `run` over the baseline with the shortest round."""
    baseline = min(baselines, key=lambda summary: summary.round_seconds)
    speed_up = baseline.round_seconds / run.round_seconds
    return Row(
        work,
        f"at least {min_speed_up:g}x",
        f"{speed_up:.2f}x {baseline.name}",
        speed_up >= min_speed_up,
        [run, *baselines],
        {"speed_up": speed_up},
    )


def check_limit(
    work: str, limit: float, value: float, unit: str, runs: Sequence[RunSummary] = ()
) -> Row:
    """Return a row whose target is a `value` under `limit`."""
    measured = f"{value:.3g}{unit}"
    return Row(work, f"under {limit:.3g}{unit}", measured, value < limit, runs, {"value": value})


def format_run(run: RunSummary) -> list[str]:
    return [f"{run.round_seconds:.3f} s", f"{run.command_seconds:.1f} s", f"{run.accuracy:.1%}"]


def print_rows(rows: Sequence[Row]) -> None:
    """Print the targets, and then the runs from which they were measured."""
    verdicts = {True: "yes", False: "no", None: "-"}
    print_table(
        ["work", "target", "measured", "met"],
        [[row.work, row.target, row.measured, verdicts[row.is_met]] for row in rows],
    )
    run_cells = [[row.work, run.name, *format_run(run)] for row in rows for run in row.runs]
    if run_cells:
        print_table(["work", "run", "round", "whole command", "final accuracy"], run_cells)
