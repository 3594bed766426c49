"""The server's entry point: validate the run, train each stage, and run the hooks."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.serverapp import Grid

from fl_crypt.config.paths import generate_output_dir
from fl_crypt.config.schema import Config
from fl_crypt.methods.factory import HookProtocol, load_strategy
from fl_crypt.models.device import configure_process, select_hardware
from fl_crypt.models.factory import save_model
from fl_crypt.modes import VIT
from fl_crypt.reporting.model_warnings import log_model_warnings
from fl_crypt.runs.checkpoint import compute_model_sha256
from fl_crypt.runs.directory import MODEL_DIRECTORY, RunDirectory
from fl_crypt.runs.manifest import get_unevaluated_stages
from fl_crypt.runs.results import FaultResult, Results, create_empty_comparison, get_round_entries
from fl_crypt.runs.store import StoredRun, record_failure
from fl_crypt.system.environment import pause_gc
from fl_crypt.system.errors import RunError
from fl_crypt.system.logs import logger, open_run_log
from strategies.server.context import ServerContext
from strategies.server.evaluation import describe_missing_clients
from strategies.server.round_loop import RoundLoop
from strategies.server.validation import validate_run
from strategies.state import ServerState


def run_server(
    grid: Grid, config: Config, *, directory_exists: bool, piggyback_evaluation: bool
) -> Results:
    """Execute a new or a stored run to its end. A failure is recorded in its results.json.

    Args:
        grid: Flower's connection to the clients' nodes.
        config: The run's settings. Without `output_dir`, a new directory name is generated.
        directory_exists: Whether `config.output_dir` already contains this run.
        piggyback_evaluation: Whether to evaluate each round's model in the next round's message.

    Returns:
        The content of results.json.

    Raises:
        InputError: If the settings, the stored files or the clients do not match the run.
        RunError: If the run fails. `fl-crypt resume` continues it from its last commit.
    """
    directory = RunDirectory(config.output_dir or generate_output_dir())
    config = replace(config, output_dir=str(directory.path))
    if not directory_exists:
        StoredRun.create(directory.path, config)
    faults: list[FaultResult] = []  # shared, so that a failure stores the uncommitted ones too
    with record_failure(directory, is_new=not directory_exists, faults=faults), directory.lock():
        configure_process(select_hardware("cpu", config.train))
        run = StoredRun(directory)
        run.config = config
        faults += run.results["faults"]
        run.results["faults"] = faults
        context, hooks = validate_run(grid, run)

        run.results["warnings"] = []
        with open_run_log(directory.log_path, run.results["warnings"]):
            _execute_run(context, hooks, piggyback_evaluation=piggyback_evaluation)
        if config.report:
            with pause_gc():  # imported here, because matplotlib loads slowly
                from fl_crypt.reporting.build import report

            report(directory.path)
    return run.results_dict


def _execute_run(
    context: ServerContext, hooks: Sequence[HookProtocol], *, piggyback_evaluation: bool
) -> None:
    run = context.run
    run.results["status"] = "running"
    run.results["error"] = None
    run.commit()
    _log_run_summary(context)
    _warn_about_absent_classes(run.results_dict)

    for stage in context.mode.stages():
        RoundLoop(context, stage, piggyback_evaluation=piggyback_evaluation).run()
    server = ServerState(context)
    _commit_final_model(server)

    # Deliver the keys first, so that one client's missing evaluation does not block the others'.
    encryption_hook_count = 1 if context.config.encryption else 0
    _run_hooks(server, hooks[:encryption_hook_count])
    _validate_final_evaluation(run)
    _run_hooks(server, hooks[encryption_hook_count:])

    log_model_warnings(run.results_dict)
    run.results["status"] = "finished"
    run.commit()


def _commit_final_model(server: ServerState) -> None:
    """Store the ViT in timm's format, and the hash and the test accuracy of all final models."""
    run = server.context.run
    results = server.results
    stages = list(server.context.stage_states)
    if not results["model_sha256"]:
        results["model_sha256"] = compute_model_sha256(map(server.weights, stages))
        results["models"] = {stage: _create_model_result(results, stage) for stage in stages}
    with run.stage_file(MODEL_DIRECTORY) as model_directory:
        save_model(server.models[VIT], results["classes"], model_directory)
    run.commit()


def _create_model_result(results: Results, stage: str) -> dict[str, Any]:
    """Return the entry of `results["models"]` for a model that is not encrypted yet."""
    confusion = results.get("confusion", {}).get(stage, [])
    accuracy = None
    if confusion:
        correct_count = sum(count for true, predicted, count in confusion if true == predicted)
        accuracy = correct_count / sum(count for *_, count in confusion)
    return {"encrypted": False, **create_empty_comparison(), "plain_accuracy": accuracy}


def _run_hooks(server: ServerState, hooks: Sequence[HookProtocol]) -> None:
    for hook in hooks:
        hook.run(server)
        server.context.run.commit()


def _validate_final_evaluation(run: StoredRun) -> None:
    """Raise RunError unless every client has evaluated every stage's final model."""
    unevaluated_stages = get_unevaluated_stages(run.results, run.manifest)
    if unevaluated_stages:
        stage = unevaluated_stages[0]
        client_ids = run.manifest.stages[stage].unevaluated_clients
        raise RunError(
            f"the model is trained and stored, but the final evaluation of {stage} lacks"
            f" {describe_missing_clients(run.results, client_ids)}"
        )


def _log_run_summary(context: ServerContext) -> None:
    config = context.config
    results = context.run.results
    clients = results["clients"]
    action = "Starting"
    if get_round_entries(results):
        action = f"Resuming after {len(results['rounds'])} rounds"
    logger.info(
        "%s in %s: %s on %s, %d clients, %d training and %d %s images",
        action,
        context.run.directory.path,
        config.model.name,
        config.data.name,
        len(clients),
        sum(client["train_examples"] for client in clients),
        sum(client["test_examples"] for client in clients),
        context.client_manager.task.scored_split,
    )
    if context.client_manager.is_secure:
        logger.info(
            "Secure aggregation is on: the server sees only the sum of the clients' updates"
        )
    else:
        logger.info("Secure aggregation is off: the server sees each client's update")
    if config.runtime.get("cohort_size") and context.message_requirement:
        logger.info("Each client gets its own message: %s", context.message_requirement)
    warning = load_strategy(config).advice(config, context.layouts[VIT])
    if warning:
        logger.warning("%s", warning)


def _warn_about_absent_classes(results: Results) -> None:
    """Log the classes that no client trains on, unless a client withholds its label counts."""
    label_counts = [client["label_counts"] for client in results["clients"]]
    if None in label_counts:
        return
    is_present = np.any(label_counts, axis=0)
    absent_classes = [
        name for index, name in enumerate(results["classes"]) if not is_present[index]
    ]
    if absent_classes:
        class_list = textwrap.shorten(", ".join(absent_classes), 200)
        logger.warning("No client has a training image of: %s", class_list)
