"""Runs of `runtime=inprocess` with real worker processes."""

import signal

import pytest
import yaml
from helpers import SEDA_OVERRIDES, build_sleeping_overrides, wait_for_exit, wait_until

import fl_crypt
from clients.plain import PlainClient
from fl_crypt.system import environment
from fl_crypt.system.errors import InputError

UNEVEN_SHARDS = ["federation.clients=4", "partition=square"]
# Its weights exceed 1 MiB, so the workers cache them between messages.
LARGE_MODEL = "+model.options={depth:2,embed_dim:120,patch_size:4,drop_rate:0.1}"


def get_deterministic_results(results):
    return {
        "model_sha256": results["model_sha256"],
        "faults": results["faults"],
        "rounds": [{**entry, "seconds": 0} for entry in results["rounds"]],
        "accuracies": [client["encrypted_accuracy"] for client in results["clients"]],
    }


def start_run_with_worker(runner):
    """Start a run with one worker process, and return both processes once a client trains."""
    pid_path = runner.directory / "client.pid"
    sleeping_mode = build_sleeping_overrides(pid_path, seconds=2)
    overrides = runner.build_overrides(*UNEVEN_SHARDS, *sleeping_mode, "runtime.workers=2")
    launcher = runner.start_command("run", *overrides)
    wait_until(pid_path.exists)
    (worker,) = (process for process in runner.list_processes() if process.pid != launcher.pid)
    return launcher, worker


@pytest.mark.parametrize(
    "overrides",
    [
        [LARGE_MODEL, "strategy=scaffold"],
        pytest.param([*SEDA_OVERRIDES, "train.augment=true"], marks=pytest.mark.slow),
        pytest.param(["federation.secure=true", "train.mode=lora"], marks=pytest.mark.slow),
        pytest.param(["strategy=fedper", "train.threads=null"], marks=pytest.mark.slow),
    ],
    ids=["scaffold", "seda", "secure-lora", "fedper"],
)
def test_results_are_independent_of_worker_count(runner, overrides):
    expected = runner.run(*UNEVEN_SHARDS, *overrides, "runtime.workers=1")

    actual = runner.run(*UNEVEN_SHARDS, *overrides, "runtime.workers=2")

    assert get_deterministic_results(actual) == get_deterministic_results(expected)
    assert actual["faults"] == []


def test_workers_are_rejected_for_class_in_main_module(runner, monkeypatch):
    monkeypatch.setattr("__main__.CustomMode", PlainClient, raising=False)

    with pytest.raises(InputError, match=r"cannot import __main__\.CustomMode"):
        runner.run("client._target_=__main__.CustomMode", "runtime.workers=2")


def test_selected_thread_count_is_stored(runner):
    runner.run("train.threads=null", "federation.rounds=1", "encryption=none")

    stored_config = yaml.safe_load((runner.last_directory / "config.yaml").read_text())
    assert stored_config["train"]["threads"] == environment.count_usable_cores()


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_worker_exits_with_launcher(runner, signal_number):
    launcher, _ = start_run_with_worker(runner)

    launcher.send_signal(signal_number)
    launcher.wait()

    wait_until(lambda: not runner.list_processes(), timeout=60)
    _, output = wait_for_exit(launcher)
    assert "Traceback" not in output


@pytest.mark.slow
def test_killed_worker_fails_run_and_resume_matches_uninterrupted_run(runner):
    launcher, worker = start_run_with_worker(runner)

    worker.kill()

    exit_code, output = wait_for_exit(launcher)
    assert exit_code == 1
    assert "a worker process died" in output
    resumed = fl_crypt.resume(runner.last_directory, ["runtime.workers=1"])
    assert resumed["model_sha256"] == runner.run(*UNEVEN_SHARDS)["model_sha256"]
