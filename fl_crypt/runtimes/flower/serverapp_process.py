"""`serverapp_process TASK_TYPE ARGUMENT...` runs one ServerApp. It reads its token from stdin."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from flwr.supercore.constant import TaskType

from fl_crypt.runtimes.flower import patch_attribute, shorten_pull_backoff


def main() -> None:
    """Run the task. Flower's entry points parse the remaining `sys.argv`."""
    runners = {TaskType.SERVER_APP: _run_deployment, TaskType.SIMULATION: _run_simulation}
    run_task = runners[TaskType(sys.argv.pop(1))]
    sys.argv += ["--token", sys.stdin.read()]  # this does not change the visible command line
    run_task()


def remove_simulation_thread_limit() -> None:
    """Let the simulation engine use more than 32 Ray workers.

    It drives each worker from a thread, in a pool whose default size is at most 32.
    """
    from flwr.server.superlink.fleet.vce import vce_api

    unbounded_executor = partial(ThreadPoolExecutor, max_workers=sys.maxsize)
    patch_attribute(vce_api, "ThreadPoolExecutor", unbounded_executor)


def _run_deployment() -> None:
    from flwr.superlink.cli.flwr_serverapp import flwr_serverapp
    from flwr.superlink.grid import http_grid

    shorten_pull_backoff(http_grid)
    flwr_serverapp()


def _run_simulation() -> None:
    from flwr.simulation.app import flwr_simulation

    remove_simulation_thread_limit()
    flwr_simulation()


if __name__ == "__main__":
    main()
