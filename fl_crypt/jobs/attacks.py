"""The `robustness` and `audit` commands: attack a finished run, then rebuild its report."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fl_crypt.runs.directory import RESULTS_FILE, RunDirectory
from fl_crypt.runs.results import Results
from fl_crypt.system.environment import pause_gc


def robustness(run_dir: str | Path, *, extraction_queries: int = 2000, **settings: Any) -> Results:
    """Evaluate a finished run's models under adversarial and model extraction attacks.

    The results go into results.json and into the report. Models that are not attacked keep their
    earlier results.

    Args:
        run_dir: A finished run's directory.
        extraction_queries: The number of predictions on which a surrogate of each model is trained.
            0 skips model extraction.
        settings: Any fields of a `Budget`, such as `epsilons=[8 / 255]`.

    Returns:
        The content of results.json.
    """
    with pause_gc():
        from fl_crypt.attacks import robustness_study

    with _rebuild_report_on_change(RunDirectory(run_dir)):
        return robustness_study.run_robustness_study(
            run_dir, extraction_queries=extraction_queries, **settings
        )


def audit(
    run_dir: str | Path, *, examples: int = 200, per_key: int = 20, members: int = 1000
) -> list[dict[str, Any]]:
    """Run key-recovery attacks on a run's cipher, and a membership inference attack on its models.

    The results go into results.json as `audit` and `membership`, and into the report.

    Args:
        run_dir: A finished run's directory.
        examples: The number of images on which each recovered key is evaluated.
        per_key: The number of images on which each random key is evaluated.
        members: The maximum number of training images for membership inference. Each is paired
            with a test or validation image.

    Returns:
        The rows of `audit` in results.json.
    """
    with pause_gc():
        from fl_crypt.attacks import audit as audit_study

    with _rebuild_report_on_change(RunDirectory(run_dir)):
        return audit_study.run_audit(run_dir, examples=examples, per_key=per_key, members=members)


@contextmanager
def _rebuild_report_on_change(directory: RunDirectory) -> Iterator[None]:
    """Rebuild the report if the block changed results.json, also if a later attack failed."""
    initial_content = _read_results_file(directory)
    try:
        yield
    finally:
        if _read_results_file(directory) != initial_content and directory.read_config().report:
            with pause_gc():
                from fl_crypt.reporting.build import report

            report(directory.path)


def _read_results_file(directory: RunDirectory) -> bytes | None:
    try:
        return (directory.path / RESULTS_FILE).read_bytes()
    except OSError:
        return None
