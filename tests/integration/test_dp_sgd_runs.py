"""Whole runs with `privacy=dp_sgd`: the reported epsilon, the budget, and what clients withhold."""

import json
import math
import shutil

import dp_accounting
import numpy as np
import pytest
from helpers import SEDA_OVERRIDES, load_checkpoint_weights, snapshot_files
from scipy import optimize, stats
from tampering import is_train_request, read_model_update, run_with_tampering

import fl_crypt
from fl_crypt.privacy import accounting
from fl_crypt.protocol.messages import ClientInfo
from fl_crypt.system.errors import InputError

DELTA = 1e-5
DP_SGD = ["privacy=dp_sgd", "train.batch_size=16", "encryption=none"]
DP_SGD_ON_HEAD = [*DP_SGD, "train.mode=head"]
DP_FEDAVG = ["strategy=dp_fedavg", "encryption=none"]


def build_pretrained_overrides(path):
    return [f"model.name={path}", "model.pretrained=true", "+model.options={}"]


def load_accountant_states(runner):
    """Return each client's ledger.json for the last run, in order of client id."""
    run_id = runner.read_results()["run_id"]
    paths = sorted(runner.keystore.glob(f"*/runs/{run_id}/ledger.json"))
    return [json.loads(path.read_text()) for path in paths]


def compute_reference_epsilon(state, accountant_class=dp_accounting.rdp.RdpAccountant):
    """Return the epsilon of `state` by Google's dp-accounting, independently of Opacus."""
    gaussian_event = dp_accounting.GaussianDpEvent(state["noise_multiplier"])
    step_event = dp_accounting.PoissonSampledDpEvent(state["sample_rate"], gaussian_event)
    step_count = state["turns"] * state["steps_per_turn"]
    return accountant_class().compose(step_event, step_count).get_epsilon(DELTA)


@pytest.mark.parametrize("overrides", [[], ["federation.secure=true", "strategy=scaffold"]])
def test_epsilon_is_the_maximum_over_clients_by_a_reference_accountant(runner, overrides):
    results = runner.run(
        *DP_SGD_ON_HEAD,
        *overrides,
        "partition=square",
        "federation.clients=3",
        "encryption=orthogonal",
        "report=true",
    )

    assert results["final"]["encrypted_accuracy"] == results["final"]["plain_accuracy"]
    epsilon = results["privacy"]["epsilon"]
    states = load_accountant_states(runner)
    assert 2.98 < epsilon <= 3
    assert epsilon == pytest.approx(max(map(compute_reference_epsilon, states)), rel=0.01)
    assert compute_reference_epsilon(states[2], dp_accounting.pld.PLDAccountant) < epsilon
    assert results["rounds"][0]["epsilon"] < results["rounds"][1]["epsilon"] == epsilon


def test_replace_one_epsilon_matches_the_analytic_gaussian_mechanism(runner):
    privacy = runner.run(*DP_SGD, "train.batch_size=96")["privacy"]

    state = load_accountant_states(runner)[0]
    assert state["sample_rate"] == 1
    # Balle and Wang (2018): without sampling, the steps compose to one Gaussian of sensitivity 2.
    shift = 2 * (state["turns"] * state["steps_per_turn"]) ** 0.5 / state["noise_multiplier"]

    def compute_delta(epsilon):
        log_tail = stats.norm.logcdf(-shift / 2 - epsilon / shift)
        return stats.norm.cdf(shift / 2 - epsilon / shift) - math.exp(epsilon + log_tail)

    expected = optimize.brentq(lambda epsilon: compute_delta(epsilon) - DELTA, 0, 50)
    assert privacy["replace_one_epsilon"] == pytest.approx(expected, abs=0.01)
    assert privacy["epsilon"] == pytest.approx(3, abs=0.02)
    assert "zeroed out" in privacy["neighbours"]


def test_clients_withhold_what_the_epsilon_does_not_cover(runner):
    client_infos = []
    losses = set()

    def record_reply(client_id, request, reply):
        client_info = ClientInfo.find_in(reply.content)
        if client_info:
            client_infos.append(client_info)
        if is_train_request(request):
            losses.add(read_model_update(reply)["loss"])
        return reply

    for _ in range(2):
        results = run_with_tampering(runner, *DP_SGD_ON_HEAD, tamper=record_reply)

    assert {(info.label_counts, info.data_sha256) for info in client_infos} == {(None, None)}
    assert len({info.data_tag for info in client_infos}) == 4  # equal shards are not linkable
    assert losses == {0}
    assert results["rounds"][0]["train_loss"] is None
    assert fl_crypt.audit(runner.last_directory, examples=4, per_key=1, members=20)


def test_repeated_round_spends_budget_again_and_never_exceeds_it(runner):
    def interrupt_round_2(client_id, request, reply):
        if is_train_request(request) and runner.read_results()["rounds"]:
            raise KeyboardInterrupt
        return reply

    with pytest.raises(KeyboardInterrupt):
        run_with_tampering(runner, *DP_SGD_ON_HEAD, tamper=interrupt_round_2)
    assert [state["turns"] for state in load_accountant_states(runner)] == [2, 1]
    assert runner.read_results()["privacy"]["epsilon"] > 2.98

    initial_files = snapshot_files(runner.directory)
    with pytest.raises(InputError, match=r"take client 0 to epsilon 3.*past its budget of 3"):
        fl_crypt.resume(runner.last_directory)
    assert snapshot_files(runner.directory) == initial_files

    results = fl_crypt.resume(runner.last_directory, ["privacy.epsilon=5"])
    states = load_accountant_states(runner)
    assert [state["turns"] for state in states] == [3, 2]
    expected = compute_reference_epsilon(states[0])
    assert results["privacy"]["epsilon"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("completed_round_count", [0, 1])
def test_epsilon_counts_an_interrupted_round_after_the_keystore_is_rolled_back(
    runner, completed_round_count
):
    backup_keystore = runner.directory / "backup"

    def interrupt_training(client_id, request, reply):
        if not is_train_request(request):
            shutil.copytree(runner.keystore, backup_keystore, dirs_exist_ok=True)
        elif len(runner.read_results()["rounds"]) == completed_round_count:
            raise KeyboardInterrupt
        return reply

    with pytest.raises(KeyboardInterrupt):
        run_with_tampering(runner, *DP_SGD, tamper=interrupt_training)
    rollback = f"keystore={backup_keystore}"
    with pytest.raises(InputError, match="past its budget of 3"):
        fl_crypt.resume(runner.last_directory, [rollback])

    results = fl_crypt.resume(runner.last_directory, [rollback, "privacy.epsilon=9"])

    expected = max(
        accounting.get_epsilon(
            state["noise_multiplier"], state["sample_rate"], 3 * state["steps_per_turn"], DELTA
        )
        for state in load_accountant_states(runner)
    )
    assert results["privacy"]["epsilon"] == pytest.approx(expected)


def test_resume_rejects_a_lost_accountant_state(runner):
    runner.run(*DP_SGD_ON_HEAD)
    expected = load_checkpoint_weights(runner.last_directory).parameters
    shutil.rmtree(runner.keystore / "client-1/runs")

    with pytest.raises(InputError, match="client 1 has lost its privacy ledger"):
        fl_crypt.resume(runner.last_directory, ["federation.rounds=3", "privacy.epsilon=9"])

    actual = load_checkpoint_weights(runner.last_directory).parameters
    np.testing.assert_array_equal(actual, expected)


def test_epsilon_does_not_decrease_when_an_unsampled_client_loses_its_state(runner):
    one_of_four_clients = ["federation.clients=4", "federation.fraction=0.25", "seed=2"]
    initial = runner.run(*DP_SGD, *one_of_four_clients, "federation.rounds=1")
    shutil.rmtree(runner.keystore)

    resumed = fl_crypt.resume(runner.last_directory, ["federation.rounds=2"])

    assert resumed["rounds"][0]["clients"] != resumed["rounds"][1]["clients"]
    for field in ("epsilon", "replace_one_epsilon"):
        assert resumed["privacy"][field] == initial["privacy"][field]


@pytest.mark.parametrize(
    ("overrides", "key"), [(DP_SGD, "privacy.epsilon"), (DP_FEDAVG, "strategy.epsilon")]
)
def test_resume_rejects_a_budget_below_the_spent_epsilon(runner, overrides, key):
    runner.run(*overrides, f"{key}=3")
    initial_files = snapshot_files(runner.directory)

    with pytest.raises(InputError, match=rf"{key}=0.1 is below the epsilon of (2.99|3) "):
        fl_crypt.resume(runner.last_directory, [f"{key}=0.1"])

    assert snapshot_files(runner.directory) == initial_files


@pytest.mark.parametrize("is_exported", [False, True])
def test_epsilon_composes_with_that_of_the_initial_weights(runner, is_exported):
    prior = runner.run(*DP_SGD)["privacy"]
    model_path = runner.last_directory
    if is_exported:
        model_path = fl_crypt.export(model_path, runner.directory / "exported", plain=True)

    results = runner.run(*DP_SGD, *build_pretrained_overrides(model_path))

    assert results["privacy"]["prior_epsilon"] == prior["epsilon"]
    for field in ("epsilon", "replace_one_epsilon", "delta"):
        assert results["privacy"][field] == pytest.approx(2 * prior[field])
    assert results["rounds"][-1]["epsilon"] == results["privacy"]["epsilon"]
    resumed = fl_crypt.resume(runner.last_directory, ["federation.rounds=3", "privacy.epsilon=4"])
    assert 3 < resumed["privacy"]["epsilon"] - prior["epsilon"] < 4


@pytest.mark.parametrize("overrides", [DP_SGD, DP_FEDAVG])
def test_initial_weights_without_an_epsilon_are_rejected_unless_public(runner, overrides):
    runner.run("encryption=none")
    run_path = runner.last_directory
    export_path = runner.directory / "exported"
    fl_crypt.export(run_path, export_path, plain=True)
    legacy_export_path = shutil.copytree(export_path, runner.directory / "legacy")
    (legacy_export_path / "privacy.json").unlink()

    for path in (run_path, export_path, legacy_export_path):
        with pytest.raises(InputError, match=r"model\.public_data=true"):
            runner.run(*overrides, *build_pretrained_overrides(path))
        assert not runner.last_directory.exists()
    results = runner.run(
        *overrides, *build_pretrained_overrides(run_path), "model.public_data=true"
    )
    assert "prior_epsilon" not in results["privacy"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (SEDA_OVERRIDES, "this client mode"),
        (["client=noisy"], "this client mode"),
        (["train.head_start=true"], "LDA head"),
        (["train.loss=class_weighted"], "label counts"),
        (["model.name=resnet10t", "+model.options={}", "model.image_size=32"], "buffers"),
        (["strategy=ditto"], "trains twice"),
        (["strategy=pooled"], "centralises the images"),
    ],
)
def test_config_that_dp_sgd_cannot_cover_is_rejected_before_training(runner, overrides, message):
    with pytest.raises(InputError, match=message):
        runner.run(*DP_SGD, *overrides)
    assert not runner.last_directory.exists()
