"""`federation.keep_best` and `federation.patience`."""

import numpy as np
import pytest
from helpers import load_checkpoint_weights
from tampering import run_with_tampering

import fl_crypt
from fl_crypt.protocol.messages import EvaluateRequest

# At this learning rate, the validation loss oscillates.
KEEP_BEST_OVERRIDES = ["federation.keep_best=loss", "train.lr=0.3"]


def get_losses(results):
    return [entry["loss"] for entry in results["rounds"]]


@pytest.mark.parametrize("strategy_name", ["fedavg", "fedper"])
def test_keep_best_selects_lowest_validation_loss_and_tests_once(runner, strategy_name):
    tested_client_ids = []

    def record_test_evaluation(client_id, request, reply):
        evaluate_request = EvaluateRequest.find_in(request.content)
        if evaluate_request and not evaluate_request.validation:
            tested_client_ids.append(client_id)
        return reply

    overrides = [*KEEP_BEST_OVERRIDES, f"strategy={strategy_name}"]
    results = run_with_tampering(
        runner, *overrides, "federation.rounds=6", tamper=record_test_evaluation
    )
    best_round = results["kept_round"]
    assert best_round == 1 + np.argmin(get_losses(results)) < 6
    assert {entry["split"] for entry in results["rounds"]} == {"validation"}
    assert tested_client_ids == [0, 1]
    fl_crypt.rotate(runner.last_directory)

    # The result is that of a run that ends with the best round.
    truncated = runner.run(
        *overrides,
        f"federation.rounds={best_round}",
        "federation.keep_best=null",
        "data.source.evaluate=both",
    )
    assert truncated["model_sha256"] == results["model_sha256"]
    assert truncated["final_metrics"] == results["final_metrics"]
    assert truncated["final"]["encrypted_accuracy"] == results["final"]["encrypted_accuracy"]

    # Added rounds continue from the latest round, not from the best.
    runner.run(*overrides, f"federation.rounds={best_round + 1}")
    resumed = fl_crypt.resume(runner.last_directory, ["federation.rounds=6"])
    assert get_losses(resumed) == get_losses(results)
    assert resumed["model_sha256"] == results["model_sha256"]


def test_early_stopping_persists_across_resume(runner):
    results = runner.run(*KEEP_BEST_OVERRIDES, "federation.rounds=30", "federation.patience=2")
    assert len(results["rounds"]) == results["kept_round"] + 2 < 30
    expected_parameters = load_checkpoint_weights(runner.last_directory).parameters

    resumed = fl_crypt.resume(runner.last_directory, ["federation.rounds=40"])

    assert resumed["rounds"] == results["rounds"]
    assert resumed["clients"] == results["clients"]
    actual_parameters = load_checkpoint_weights(runner.last_directory).parameters
    np.testing.assert_array_equal(actual_parameters, expected_parameters)
