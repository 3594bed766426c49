"""`strategy=dp_fedavg`: its clipping, its noise, and its epsilon against another accountant."""

import dp_accounting
import numpy as np
import pytest
from helpers import SEDA_OVERRIDES, load_checkpoint_weights
from tampering import drop_replies, is_train_request, read_model_update, run_with_tampering

import fl_crypt
from fl_crypt.protocol.arrays import Weights
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.system.errors import InputError, RunError

DP_OVERRIDES = ["strategy=dp_fedavg", "encryption=none"]


def compute_expected_epsilon(noise_multiplier, round_count):
    """Replacing a client's data changes the sum by up to twice the clipping norm."""
    event = dp_accounting.GaussianDpEvent(noise_multiplier / 2)
    return dp_accounting.rdp.RdpAccountant().compose(event, round_count).get_epsilon(1e-5)


def test_default_epsilon_covers_replaced_client(runner):
    results = runner.run(*DP_OVERRIDES, "federation.rounds=3")

    assert results["privacy"]["epsilon"] == pytest.approx(21.4, abs=0.1)


def test_clipping_accepts_zero_update(runner):
    results = runner.run(*DP_OVERRIDES, "client._target_=plugins.NoOpMode")

    assert results["status"] == "finished"
    assert results["faults"] == []


def test_epsilon_matches_reference_accountant_across_resume(runner):
    results = runner.run(
        "strategy=dp_fedavg", "strategy.noise_multiplier=2", "strategy.clipping_norm=0.1"
    )
    assert results["privacy"] == {
        "epsilon": pytest.approx(compute_expected_epsilon(2, round_count=2)),
        "delta": 1e-5,
        "neighbours": "one client's data replaced",
    }

    results = fl_crypt.resume(runner.last_directory, ["federation.rounds=4"])

    expected = [compute_expected_epsilon(2, round_count) for round_count in (1, 2, 3, 4)]
    assert [entry["epsilon"] for entry in results["rounds"]] == pytest.approx(expected)
    assert results["final"]["encrypted_accuracy"] is not None


def test_round_is_unweighted_mean_of_clipped_updates_plus_noise(runner):
    clipping_norm = 0.01
    global_parameters = []
    updates = []

    def record_update(client_id, request, reply):
        if is_train_request(request):
            global_parameters.append(Weights.find_in(request.content, "vit").parameters)
            values = read_model_update(reply)
            updates.append(values["update"].astype(float) / values["examples"])
        return reply

    overrides = ["+model.options={depth:2,embed_dim:96,patch_size:4}", "partition=square"]
    overrides += ["federation.rounds=1", "encryption=none"]
    run_with_tampering(runner, *overrides, tamper=record_update)
    assert min(map(np.linalg.norm, updates)) > clipping_norm
    clipped_updates = [update * clipping_norm / np.linalg.norm(update) for update in updates]
    expected = global_parameters[0] + np.mean(clipped_updates, axis=0)

    for noise_multiplier in (1e-4, 3.0):
        runner.run(
            *overrides,
            *DP_OVERRIDES,
            f"strategy.noise_multiplier={noise_multiplier}",
            f"strategy.clipping_norm={clipping_norm}",
        )

        noise = load_checkpoint_weights(runner.last_directory).parameters - expected
        expected_std = noise_multiplier * clipping_norm / len(updates)
        assert np.sqrt(np.mean(noise**2)) == pytest.approx(expected_std, rel=0.02)


def test_noise_is_independent_of_every_seed(runner):
    model_hashes = set()
    for _ in range(2):
        np.random.seed(0)
        model_hashes.add(runner.run(*DP_OVERRIDES, "federation.rounds=1")["model_sha256"])

    assert len(model_hashes) == 2


def test_round_with_missing_update_releases_nothing(runner):
    with pytest.raises(RunError, match="needs all 2 updates"):
        run_with_tampering(runner, *DP_OVERRIDES, tamper=drop_replies({1}, is_train_request))

    assert runner.read_results()["rounds"] == []


@pytest.mark.parametrize(
    ("overrides", "uncovered"),
    [
        (SEDA_OVERRIDES, "ensemble and student"),
        (["model.name=resnet10t", "+model.options={}", "model.image_size=32"], "buffers"),
    ],
)
def test_check_rejects_settings_that_epsilon_would_not_cover(runner, overrides, uncovered):
    with pytest.raises(InputError, match=f"would not cover .*{uncovered}"):
        runner.run(*DP_OVERRIDES, *overrides)

    assert not runner.last_directory.exists()


def test_target_epsilon_sets_noise_and_limits_resume(runner):
    results = runner.run(*DP_OVERRIDES, "strategy.epsilon=4")

    run_directory = runner.last_directory
    noise_multiplier = RunDirectory(run_directory).read_config().strategy["noise_multiplier"]
    assert 3.98 < results["privacy"]["epsilon"] <= 4
    assert compute_expected_epsilon(noise_multiplier, round_count=2) == pytest.approx(4, abs=0.02)
    assert "will not learn. Use train.mode=head with" in (run_directory / "run.log").read_text()

    with pytest.raises(InputError, match=r"past strategy\.epsilon=4"):
        fl_crypt.resume(run_directory, ["federation.rounds=3"])
    results = fl_crypt.resume(run_directory, ["federation.rounds=3", "strategy.epsilon=6"])
    expected = compute_expected_epsilon(noise_multiplier, round_count=3)
    assert results["privacy"]["epsilon"] == pytest.approx(expected, rel=0.01)


def test_secure_aggregation_matches_plaintext_sum_of_clipped_updates(runner):
    overrides = [*DP_OVERRIDES, "federation.clients=3", "federation.rounds=1", "partition=square"]
    overrides += ["strategy.noise_multiplier=1e-6", "strategy.clipping_norm=0.01"]
    runner.run(*overrides)
    expected = load_checkpoint_weights(runner.last_directory).parameters

    runner.run(*overrides, "federation.secure=true")

    actual = load_checkpoint_weights(runner.last_directory).parameters
    np.testing.assert_allclose(actual, expected, atol=2e-7)
