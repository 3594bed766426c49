"""A client's state persists between rounds, and stays consistent with the server's weights."""

import shutil

import pytest
from helpers import snapshot_files
from tampering import drop_replies, is_train_request, run_with_tampering

import fl_crypt
from fl_crypt.protocol.messages import TrainRequest
from fl_crypt.system.errors import InputError

# Its training loss is the number of local rounds that the client's state has counted.
STATEFUL_MODE = "client._target_=plugins.StatefulMode"


def corrupt_state_file(client_directory):
    next(client_directory.glob("vit/*")).write_text("x")


def test_client_state_persists_but_mode_attributes_do_not(runner):
    results = runner.run(STATEFUL_MODE, "federation.rounds=4")

    assert [entry["train_loss"] for entry in results["rounds"]] == [0, 1, 2, 3]
    state_paths = list(runner.last_directory.glob("private/clients/*/vit/*"))
    assert len(state_paths) == 2  # only the latest of each client
    assert not any(path.stat().st_mode & 0o077 for path in state_paths)


def test_excluded_reply_does_not_advance_client_state(runner):
    def is_round_1(request):
        train_request = TrainRequest.find_in(request.content)
        return train_request is not None and train_request.round_number == 1

    results = run_with_tampering(runner, STATEFUL_MODE, tamper=drop_replies({0}, is_round_1))

    assert [entry["train_loss"] for entry in results["rounds"]] == [0, 0.5]


@pytest.mark.parametrize("corrupt", [shutil.rmtree, corrupt_state_file])
def test_resume_rejects_lost_client_state_without_writing(runner, corrupt):
    runner.run("strategy=scaffold")
    corrupt(runner.last_directory / "private/clients/1")
    expected_files = snapshot_files(runner.last_directory)

    with pytest.raises(InputError, match="client 1 has lost the state"):
        fl_crypt.resume(runner.last_directory, ["federation.rounds=3"])

    assert snapshot_files(runner.last_directory) == expected_files


def test_run_stops_if_client_state_is_lost(runner):
    def delete_state(client_id, request, reply):
        if client_id == 1 and is_train_request(request):
            shutil.rmtree(runner.last_directory / "private/clients/1")
        return reply

    with pytest.raises(InputError, match="lost or damaged"):
        run_with_tampering(runner, "strategy=scaffold", "federation.clients=3", tamper=delete_state)


def test_hook_queries_mode_and_stores_answers_under_any_key(runner):
    results = runner.run(STATEFUL_MODE, "+hooks.ask._target_=plugins.QueryingHook")

    test_counts = [client["test_examples"] for client in results["clients"]]
    expected = [{"twice": 2, "images": test_counts[0]}, {"twice": 4, "images": test_counts[1]}]
    assert results["settings"] == results["metrics"] == expected
    assert fl_crypt.resume(runner.last_directory)["settings"] == expected
