"""The checks that every built-in strategy must pass. A new file in conf/strategy gets them all."""

from functools import cache

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, TinyRunner
from tampering import is_train_request, read_model_update, run_with_tampering

import fl_crypt
from fl_crypt.protocol.arrays import count_array_bytes
from fl_crypt.protocol.messages import TrainRequest

STRATEGY_NAMES = sorted(path.stem for path in (REPOSITORY_ROOT / "conf/strategy").glob("*.yaml"))
RANDOMIZED_NAMES = {"dp_fedavg"}
# Added rounds move the local round of `finetuned`, which is its last.
EXTENDABLE_NAMES = sorted(set(STRATEGY_NAMES) - RANDOMIZED_NAMES - {"finetuned"})
NPY_HEADER_BYTES = 128


def build_overrides(strategy_name, round_count):
    return [
        f"strategy={strategy_name}",
        f"federation.rounds={round_count}",
        "federation.clients=6",
        "federation.fraction=0.5",
        "partition=linear",
    ]


def get_learning_curve(results):
    return [(entry["accuracy"], entry["loss"], entry["clients"]) for entry in results["rounds"]]


def interrupt_round_3(client_id, request, reply):
    if is_train_request(request) and TrainRequest.from_records(request.content).round_number == 3:
        raise KeyboardInterrupt  # after this client has stored its state
    return reply


@pytest.fixture(scope="module")
def get_uninterrupted_results(tmp_path_factory):
    """Return a function from a strategy's name to the results of four rounds. Each runs once."""
    runner = TinyRunner(tmp_path_factory.mktemp("uninterrupted"))
    return cache(lambda strategy_name: runner.run(*build_overrides(strategy_name, round_count=4)))


@pytest.mark.parametrize("strategy_name", STRATEGY_NAMES)
def test_encrypted_model_matches_plaintext_model(get_uninterrupted_results, strategy_name):
    results = get_uninterrupted_results(strategy_name)

    final = results["final"]
    assert final["encrypted_accuracy"] == final["plain_accuracy"]
    assert final["plain_accuracy"] == pytest.approx(results["rounds"][-1]["accuracy"])
    assert final["max_logit_difference"] < 1e-3


@pytest.mark.parametrize("strategy_name", STRATEGY_NAMES)
def test_resume_matches_uninterrupted_run_unless_randomized(
    runner, get_uninterrupted_results, strategy_name
):
    expected = get_uninterrupted_results(strategy_name)
    overrides = build_overrides(strategy_name, round_count=4)
    with pytest.raises(KeyboardInterrupt):
        run_with_tampering(runner, *overrides, "encryption=none", tamper=interrupt_round_3)

    actual = fl_crypt.resume(runner.last_directory)

    is_deterministic = strategy_name not in RANDOMIZED_NAMES
    assert (actual["model_sha256"] == expected["model_sha256"]) == is_deterministic
    assert (get_learning_curve(actual) == get_learning_curve(expected)) == is_deterministic


@pytest.mark.parametrize("strategy_name", EXTENDABLE_NAMES)
def test_added_round_matches_longer_run(runner, get_uninterrupted_results, strategy_name):
    expected = get_uninterrupted_results(strategy_name)
    runner.run(*build_overrides(strategy_name, round_count=3), "encryption=none")

    actual = fl_crypt.resume(runner.last_directory, ["federation.rounds=4"])

    assert actual["model_sha256"] == expected["model_sha256"]
    assert get_learning_curve(actual) == get_learning_curve(expected)


@pytest.mark.parametrize("strategy_name", STRATEGY_NAMES)
def test_lora_run_reports_transmitted_bytes(runner, strategy_name):
    request_sizes = []
    reply_sizes = []

    def record_sizes(client_id, request, reply):
        if is_train_request(request):
            arrays = [value for value in read_model_update(reply).values() if np.ndim(value)]
            request_sizes.append(count_array_bytes(request.content))
            reply_sizes.append(sum(array.nbytes + NPY_HEADER_BYTES for array in arrays))
        return reply

    overrides = [*build_overrides(strategy_name, round_count=2), "train.mode=lora"]
    results = run_with_tampering(runner, *overrides, tamper=record_sizes)

    rounds = results["rounds"]
    assert sum(entry["bytes_to_clients"] for entry in rounds) == sum(request_sizes)
    assert sum(entry["bytes_from_clients"] for entry in rounds) == sum(reply_sizes)
    assert results["final"]["encrypted_accuracy"] == pytest.approx(rounds[-1]["accuracy"])


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["simulation", "multiprocess"])
@pytest.mark.parametrize("strategy_name", ["scaffold", "fedper"])
def test_client_state_survives_resume_in_other_runtime(runner, strategy_name, runtime):
    overrides = [f"strategy={strategy_name}", "federation.clients=3", "federation.fraction=0.5"]
    expected = runner.run(*overrides, "federation.rounds=3")
    runner.run(*overrides, "federation.rounds=1")

    exit_code, output = runner.run_command(
        "resume", runner.last_directory, "federation.rounds=3", f"runtime={runtime}"
    )

    assert exit_code == 0, output
    actual = runner.read_results()
    assert actual["model_sha256"] == expected["model_sha256"]
    assert get_learning_curve(actual) == get_learning_curve(expected)
    assert actual["final"]["encrypted_accuracy"] == expected["final"]["encrypted_accuracy"]
