"""The Flower ServerApp, which is the same in every runtime."""

import logging
import sys
from dataclasses import replace
from functools import partial

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fl_crypt.config.schema import config_from_json, config_to_json
from fl_crypt.jobs.compose import compose_config, parse_run_config
from fl_crypt.reporting.console import print_results
from fl_crypt.runs.results import Results
from fl_crypt.runtimes.deployment.log_relay import run_with_log_relay
from fl_crypt.runtimes.grid import is_deployment_grid
from fl_crypt.system.environment import pause_gc
from fl_crypt.system.logs import attach_log_handler, buffer_startup_log
from fl_crypt.system.process_state import claim_process
from strategies.server.client_manager import count_nodes

app = ServerApp()

_NODE_DISCOVERY_TIMEOUT_SECONDS = 60


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Execute the run that `context.run_config` describes, on the nodes of `grid`."""
    run_config = context.run_config
    if run_config.get("relay", True):  # only the in-process runtime shares its caller's process
        claim_process()
    if "config" not in run_config:
        _run_without_launcher(grid, context)
        return

    execute_run = partial(
        _import_and_run_server,
        grid,
        str(run_config["config"]),
        directory_exists=bool(run_config["directory-exists"]),
        piggyback_evaluation=bool(run_config["piggyback-evaluation"]),
    )
    with buffer_startup_log(str(run_config.get("startup-log", "[]"))):
        if run_config["relay"]:
            run_with_log_relay(execute_run)
        else:
            execute_run()


def _run_without_launcher(grid: Grid, context: Context) -> None:
    """Handle a plain `flwr run .`, for which no launcher composes the config or shows the log."""
    overrides = parse_run_config(context.run_config)
    if not any(override.startswith("federation.clients=") for override in overrides):
        node_count = count_nodes(grid, _NODE_DISCOVERY_TIMEOUT_SECONDS)
        overrides.append(f"federation.clients={node_count}")
    config = compose_config(overrides)
    if config.federation.secure == "auto" and is_deployment_grid(grid):  # as in runtime=remote
        config = replace(config, federation=replace(config.federation, secure=True))
    with attach_log_handler(logging.StreamHandler(sys.stdout)), buffer_startup_log():
        results = _import_and_run_server(
            grid, config_to_json(config), directory_exists=False, piggyback_evaluation=False
        )
        print_results(results)


def _import_and_run_server(
    grid: Grid, config_json: str, *, directory_exists: bool, piggyback_evaluation: bool
) -> Results:
    with pause_gc():  # imported here, so that the log relay reports a failed import too
        from strategies.server.run import run_server

    return run_server(
        grid,
        config_from_json(config_json),
        directory_exists=directory_exists,
        piggyback_evaluation=piggyback_evaluation,
    )
