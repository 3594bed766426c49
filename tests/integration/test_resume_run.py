"""Resuming a run: added rounds, rejected changes, a full disk and killed processes."""

import json
import random
import resource
import signal
import time

import pytest
from helpers import TinyRunner, wait_for_exit, wait_until, write_parquet

import fl_crypt
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.system.errors import InputError, RunError

FLOWER_STRATEGY = "strategy._target_=flwr.serverapp.strategy"
STRATEGY_OVERRIDES = {
    "fedavg": [],
    "fedadam": [f"{FLOWER_STRATEGY}.FedAdam", "+strategy._checkpoint_=[m_t,v_t]"],
    "fedavgm": [
        f"{FLOWER_STRATEGY}.FedAvgM",
        "+strategy.server_momentum=0.9",
        "+strategy._checkpoint_=[current_arrays,momentum_vector]",
    ],
}


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """The directory and the results of a run that no test changes."""
    runner = TinyRunner(tmp_path_factory.mktemp("finished"))
    results = runner.run()
    return RunDirectory(runner.last_directory), results


def get_learning_curve(results):
    return [(entry["round"], entry["accuracy"], entry["loss"]) for entry in results["rounds"]]


@pytest.mark.parametrize("strategy_name", STRATEGY_OVERRIDES)
def test_resume_with_added_rounds_matches_uninterrupted_run(runner, strategy_name):
    overrides = [
        *STRATEGY_OVERRIDES[strategy_name],
        "federation.clients=4",
        "federation.fraction=0.5",
    ]
    expected = runner.run(*overrides, "federation.rounds=4")
    initial = runner.run(*overrides)

    resumed = fl_crypt.resume(runner.last_directory, ["federation.rounds=4"])

    assert resumed["model_sha256"] == expected["model_sha256"] != initial["model_sha256"]
    assert get_learning_curve(resumed) == get_learning_curve(expected)
    assert resumed["clients"][0]["key_id"] != initial["clients"][0]["key_id"]
    checkpoint_paths = runner.last_directory.glob("private/*checkpoint*")
    assert [path.name for path in checkpoint_paths] == ["checkpoint.safetensors"]
    assert fl_crypt.resume(runner.last_directory) == resumed


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lr=0.5", "train.lr cannot change"),
        ("federation.rounds=1", "cannot go back"),
        ("federation.rounds=0", "greater than 0"),
    ],
)
def test_resume_rejects_override_without_changing_run(finished_run, override, message):
    directory, results = finished_run

    with pytest.raises(InputError, match=message):
        fl_crypt.resume(directory.path, [override])

    assert json.loads((directory.path / "results.json").read_text()) == results
    assert directory.read_config().federation.rounds == 2


def test_resume_rejects_locked_run(finished_run):
    directory, _ = finished_run
    with directory.lock(), pytest.raises(InputError, match="still going"):
        fl_crypt.resume(directory.path, ["federation.rounds=3"])


def test_resume_rejects_changed_data(runner):
    data_path = runner.directory / "data"
    write_parquet(data_path, [0, 1, 2] * 40, [0, 1] * 20)
    runner.run("data=cifar10", f"data.path={data_path}")
    write_parquet(data_path, [0, 1, 1] * 40, [0, 1] * 20)

    with pytest.raises(InputError, match="not the data that the run began with"):
        fl_crypt.resume(runner.last_directory, ["federation.rounds=3"])


def test_resume_rejects_directory_without_run(tmp_path):
    with pytest.raises(InputError, match="holds no run"):
        fl_crypt.resume(tmp_path)


def test_resume_names_truncated_or_newer_file(runner):
    results = runner.run()

    checkpoint_path = runner.last_directory / "private/checkpoint.safetensors"
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-10])
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is not the file that this run"):
        fl_crypt.resume(runner.last_directory, ["federation.rounds=3"])

    (runner.last_directory / "results.json").write_text(json.dumps(results | {"format": 3}))
    with pytest.raises(InputError, match="has format 3"):
        fl_crypt.resume(runner.last_directory)


def test_resume_on_full_disk_keeps_checkpoint(runner):
    expected = runner.run("federation.rounds=3")
    runner.run()
    checkpoint_path = runner.last_directory / "private/checkpoint.safetensors"
    initial_content = checkpoint_path.read_bytes()

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(initial_content) // 2, limits[1]))
    try:
        with pytest.raises(RunError, match="could not write"):
            fl_crypt.resume(runner.last_directory, ["federation.rounds=3"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert checkpoint_path.read_bytes() == initial_content
    assert runner.read_results()["status"] == "failed"
    assert fl_crypt.resume(runner.last_directory)["model_sha256"] == expected["model_sha256"]


@pytest.mark.slow
def test_resume_after_ten_kills_matches_uninterrupted_run(runner):
    overrides = ["federation.rounds=40", "federation.clients=48", "federation.fraction=0.5"]
    expected = runner.run(*overrides)
    run_arguments = ["run", *runner.build_overrides(*overrides)]
    resume_arguments = ["resume", runner.last_directory]
    log_path = runner.last_directory / "run.log"
    rng = random.Random(0)

    def count_in_log(text):
        return log_path.read_text().count(text) if log_path.exists() else 0

    def kill_within(process, max_delay):
        time.sleep(rng.uniform(0, max_delay))
        process.kill()
        assert wait_for_exit(process)[0] == -signal.SIGKILL

    def kill_resume_after(log_text, max_delay):
        initial_count = count_in_log(log_text)
        process = runner.start_command(*resume_arguments)
        wait_until(lambda: count_in_log(log_text) > initial_count)
        kill_within(process, max_delay)

    # The kills hit the imports, the rounds, and the encryption hook.
    first_process = runner.start_command(*run_arguments)
    wait_until((runner.last_directory / "config.yaml").exists)
    kill_within(first_process, max_delay=0.6)
    for _ in range(7):
        kill_resume_after("test images", max_delay=0.6)
    for _ in range(2):
        kill_resume_after("Encrypting", max_delay=0.05)

    assert runner.run_command(*resume_arguments)[0] == 0
    assert runner.read_results()["model_sha256"] == expected["model_sha256"]
    assert get_learning_curve(runner.read_results()) == get_learning_curve(expected)
    assert not list(runner.last_directory.rglob(".*"))
