"""With runtime=remote, plaintext aggregation requires federation.secure=false."""

import shlex
from unittest import mock

import pytest
from flwr.app import Context, RecordDict
from flwr.superlink.grid import HttpGrid
from tampering import run_with_tampering

from clients.app import app as client_app
from fl_crypt.jobs.compose import compose_config
from fl_crypt.jobs.run import apply_resume_overrides
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.runs.store import StoredRun
from fl_crypt.runtimes.grid import InProcessGrid
from fl_crypt.system.errors import InputError
from strategies.app import app as server_app

SHORT_RUN = ["federation.rounds=1", "encryption=none", "data.train_size=24", "data.test_size=12"]
REMOTE = [
    "runtime=remote",
    "runtime.address=127.0.0.1:1",
]  # never contacted: the Grid is in-process
PLAINTEXT = "federation.secure=false"
ADDED_ROUND = "federation.rounds=2"


def fail_on_any_message(client_id, request, reply):
    pytest.fail("a client was contacted")


@pytest.mark.parametrize(
    "overrides",
    [
        ["federation.clients=2"],
        ["federation.clients=3", "strategy=median"],
        ["federation.clients=4", "federation.fraction=0.5"],
    ],
)
def test_remote_run_requires_consent_to_plaintext(runner, overrides):
    with pytest.raises(InputError, match=r"set federation\.secure=false"):
        run_with_tampering(runner, *SHORT_RUN, *REMOTE, *overrides, tamper=fail_on_any_message)
    assert not runner.last_directory.exists()
    assert run_with_tampering(runner, *SHORT_RUN, *REMOTE, *overrides, PLAINTEXT)["secure"] is False


@pytest.mark.slow
def test_remote_run_is_secure_by_default_and_stays_secure(runner):
    assert run_with_tampering(runner, *SHORT_RUN, *REMOTE, "federation.clients=3")["secure"] is True
    with pytest.raises(InputError, match="has aggregated securely"):
        run_with_tampering(
            runner,
            resume_directory=runner.last_directory,
            resume_overrides=[ADDED_ROUND, PLAINTEXT],
        )


def test_remote_resume_of_a_local_run_requires_consent_to_plaintext(runner):
    stored = runner.run(*SHORT_RUN, "federation.clients=3")
    overrides = [*REMOTE, ADDED_ROUND]
    with pytest.raises(InputError, match=r"set federation\.secure=false"):
        run_with_tampering(
            runner,
            resume_directory=runner.last_directory,
            resume_overrides=overrides,
            tamper=fail_on_any_message,
        )
    assert runner.read_results() == stored

    resumed = run_with_tampering(
        runner, resume_directory=runner.last_directory, resume_overrides=[*overrides, PLAINTEXT]
    )

    assert (len(resumed["rounds"]), resumed["secure"]) == (2, False)
    assert RunDirectory(runner.last_directory).read_config().federation.secure is False


@pytest.mark.slow
def test_resume_continues_a_stored_remote_run_that_fell_back_to_plaintext(runner):
    runner.run(*SHORT_RUN)
    run = StoredRun(RunDirectory(runner.last_directory))
    run.config = apply_resume_overrides(run.config, REMOTE)
    run.manifest.was_remote = None  # as in a run stored without that field
    run.commit()

    for round_count in (2, 3):
        resumed = run_with_tampering(
            runner,
            resume_directory=runner.last_directory,
            resume_overrides=[f"federation.rounds={round_count}"],
        )
        assert (len(resumed["rounds"]), resumed["secure"]) == (round_count, False)


@pytest.mark.parametrize("overrides", [[PLAINTEXT], [*REMOTE, "federation.secure=true"]])
def test_resume_rejects_other_changes_of_federation_secure(runner, overrides):
    with pytest.raises(InputError, match="only from auto to false, with runtime=remote"):
        apply_resume_overrides(compose_config(runner.build_overrides()), overrides)


def test_flwr_run_on_real_nodes_requires_consent_to_plaintext(runner):
    def run_server_app(*overrides):
        run_config = {"overrides": shlex.join(runner.build_overrides(*SHORT_RUN, *overrides))}
        # The class of a deployment's Grid, with the methods of the in-process one.
        grid = mock.Mock(spec=HttpGrid, wraps=InProcessGrid(client_app, 2))
        server_app(grid, Context(1, 1, {}, RecordDict(), run_config))

    with pytest.raises(InputError, match=r"set federation\.secure=false"):
        run_server_app()
    run_server_app(PLAINTEXT)
    assert runner.read_results()["secure"] is False
