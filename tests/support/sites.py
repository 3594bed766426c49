"""Sites with their own data directories, on the in-process Grid."""

from clients.app import app
from fl_crypt.jobs.compose import compose_config
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.runtimes.grid import InProcessGrid
from strategies.server.run import run_server

ALL_IMAGES_OVERRIDES = [
    "data=folder",
    "data.train_size=null",
    "data.test_size=null",
    "encryption=none",
]


def run_sites(runner, data_paths, *overrides, before_request=None, resume=False):
    """Execute a run with one site per data path, and return its results.

    Args:
        runner: The `TinyRunner` that provides the directories.
        data_paths: Each site's `data-path`. No site sets `trust-jobs`.
        overrides: Extra overrides for a new run.
        before_request: Called with the client id and the request, before a site handles it.
        resume: Whether to resume `runner.last_directory` instead of starting a run.
    """

    def site_app(request, context):
        client_id = context.node_config["partition-id"]
        context.node_config |= {
            "trust-jobs": False,
            "data-path": str(data_paths[client_id]),
            "keystore": str(runner.directory / f"keys{client_id}"),
        }
        if before_request:
            before_request(client_id, request)
        return app(request, context)

    if resume:
        config = RunDirectory(runner.last_directory).read_config()
    else:
        site_overrides = ["data.path=unused", f"federation.clients={len(data_paths)}"]
        config = compose_config(
            runner.build_overrides(*ALL_IMAGES_OVERRIDES, *site_overrides, *overrides)
        )
    grid = InProcessGrid(site_app, len(data_paths))
    return run_server(grid, config, directory_exists=resume, piggyback_evaluation=False)
