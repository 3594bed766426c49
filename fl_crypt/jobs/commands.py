"""The commands that accept both a run and a sweep."""

from collections.abc import Sequence
from pathlib import Path

from fl_crypt.jobs.run import resume_run
from fl_crypt.jobs.sweep import resume_sweep
from fl_crypt.runs.results import Results
from fl_crypt.runs.sweep_directory import is_sweep


def resume(run_dir: str | Path, overrides: Sequence[str] = ()) -> Results:
    """Finish a run or a sweep that was stopped, and issue new keys for any that were lost.

    Args:
        run_dir: The directory of the run or the sweep.
        overrides: Changes to the few settings that allow them. For example,
            `["federation.rounds=20"]` continues to a total of 20 rounds.

    Returns:
        For a run, the content of its results.json. For a sweep, a dict with the rows of its two
        CSV files as `jobs` and `summary`.
    """
    if is_sweep(run_dir):
        return resume_sweep(run_dir, overrides)
    return resume_run(run_dir, overrides)
