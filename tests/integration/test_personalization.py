"""Every personalised model that a run reports has been trained."""

import pytest
from helpers import SEDA_OVERRIDES
from random_backbones import create_vit, save_checkpoint
from tampering import is_train_request, run_with_tampering

import fl_crypt
from fl_crypt.protocol.messages import TrainRequest
from fl_crypt.system.errors import InputError, RunError

SAMPLING_OVERRIDES = ["federation.clients=6", "federation.fraction=0.3", "encryption=none"]
FIRST_PERSONAL_ROUNDS = {"finetuned": 2, "local": 1, "ditto": 1, "fedper": 1}


def get_participant_counts(results):
    return [len(entry["clients"]) for entry in results["rounds"]]


@pytest.mark.parametrize(("strategy_name", "round_number"), FIRST_PERSONAL_ROUNDS.items())
def test_first_personal_round_includes_every_client(runner, strategy_name, round_number):
    results = runner.run(*SAMPLING_OVERRIDES, f"strategy={strategy_name}")

    assert get_participant_counts(results) == ([6, 2] if round_number == 1 else [2, 6])


def test_first_personal_round_of_custom_strategy_includes_every_client(runner):
    results = runner.run(*SAMPLING_OVERRIDES, "strategy._target_=plugins.CustomLocalStrategy")

    assert get_participant_counts(results) == [6, 2]


def test_config_without_personalize_all_keeps_its_sampling(runner):
    runner.run(*SAMPLING_OVERRIDES, "strategy=finetuned", "~strategy._personalize_all_")

    results = fl_crypt.resume(runner.last_directory, ["federation.rounds=3"])

    assert get_participant_counts(results) == [2, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("strategy_name", ["finetuned", "ditto"])
def test_resume_repeats_first_personal_round_after_dropout(runner, strategy_name):
    def drop_client_1(client_id, request, reply):
        if client_id == 1 and is_train_request(request):
            round_number = TrainRequest.from_records(request.content).round_number
            if round_number == FIRST_PERSONAL_ROUNDS[strategy_name]:
                reply.content.clear()
        return reply

    overrides = ["federation.clients=3", "encryption=none", f"strategy={strategy_name}"]
    with pytest.raises(RunError, match="from 3 of 3 clients"):
        run_with_tampering(runner, *overrides, tamper=drop_client_1)

    assert get_participant_counts(fl_crypt.resume(runner.last_directory)) == [3, 3]


def test_keep_best_never_selects_round_without_personalized_models(runner):
    """At this learning rate, round 1 is less accurate than the LDA head of round 0."""
    overrides = save_checkpoint(create_vit(), runner.directory / "base")
    overrides += ["strategy=ditto", "train.lr=0.1", "data.train_size=64", "federation.rounds=1"]

    assert runner.run(*overrides, "federation.keep_best=accuracy")["kept_round"] == 1


def test_finetuned_rejects_keep_best(runner):
    with pytest.raises(InputError, match=r"from round 2, but federation\.keep_best=loss"):
        runner.run("strategy=finetuned", "federation.keep_best=loss", "federation.patience=1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [(SEDA_OVERRIDES, "needs one global ViT"), (["train.mode=head"], "shares nothing")],
)
def test_fedper_rejects_incompatible_settings(runner, overrides, message):
    with pytest.raises(InputError, match=message):
        runner.run("strategy=fedper", *overrides)


def test_audit_rejects_run_with_personalized_models(runner):
    runner.run("strategy=fedper", "federation.rounds=1")

    with pytest.raises(InputError, match=r"personal(ised)? models"):
        fl_crypt.audit(runner.last_directory)
