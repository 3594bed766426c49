"""`federation.evaluate_every`."""

import csv

import pytest
from helpers import SEDA_OVERRIDES
from random_backbones import build_head_start_overrides
from tampering import run_with_tampering
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import fl_crypt
from fl_crypt.protocol.channel import METRICS_RECORD
from fl_crypt.runs.results import get_values_by_round
from fl_crypt.system.errors import InputError
from strategies.server.secure_aggregation import SecureAggregationProtocol

OVERRIDES = ["federation.evaluate_every=2", "federation.rounds=5", "encryption=none"]


def get_losses(results, stage="vit"):
    return get_values_by_round(results, stage, "loss")


@pytest.mark.parametrize("piggyback_evaluation", [False, True])
def test_schedule_omits_only_metrics_of_other_rounds(runner, piggyback_evaluation):
    expected = runner.run(*OVERRIDES, "federation.evaluate_every=1")
    results = run_with_tampering(runner, *OVERRIDES, piggyback_evaluation=piggyback_evaluation)

    assert get_losses(results) == {number: get_losses(expected)[number] for number in (2, 4, 5)}
    assert list(get_values_by_round(results, "vit", "train_loss")) == [1, 2, 3, 4, 5]
    assert results["model_sha256"] == expected["model_sha256"]
    assert results["final_metrics"] == expected["final_metrics"]


def test_resume_continues_schedule_and_cannot_change_it(runner):
    runner.run(*OVERRIDES, "federation.rounds=3")
    results = fl_crypt.resume(runner.last_directory, ["federation.rounds=7"])
    assert list(get_losses(results)) == [2, 3, 4, 6, 7]
    with pytest.raises(InputError, match="evaluate_every cannot change on resume"):
        fl_crypt.resume(runner.last_directory, ["federation.evaluate_every=1"])


def test_early_stopping_selects_and_stops_at_evaluated_rounds(runner):
    overrides = [*OVERRIDES, "train.lr=0.3", "data.source.evaluate=both"]
    best_overrides = ["federation.keep_best=loss", "federation.patience=3", "federation.rounds=30"]
    results = runner.run(*overrides, *best_overrides)

    losses = get_losses(results)
    best_round = results["kept_round"]
    assert best_round == min(losses, key=losses.get)
    assert list(losses) == list(range(2, best_round + 5, 2))
    assert len(results["rounds"]) == best_round + 4
    truncated = runner.run(*overrides, f"federation.rounds={best_round}")
    assert results["model_sha256"] == truncated["model_sha256"]


def test_secure_run_prepares_metric_sessions_only_for_evaluated_rounds(runner, monkeypatch):
    scheduled_names = []
    schedule_aggregation = SecureAggregationProtocol.schedule_aggregation

    def record_name(protocol, name, client_ids):
        scheduled_names.append(name)
        schedule_aggregation(protocol, name, client_ids)

    monkeypatch.setattr(SecureAggregationProtocol, "schedule_aggregation", record_name)
    overrides = [*OVERRIDES, "federation.secure=true", "federation.clients=3"]
    results = run_with_tampering(runner, *overrides, piggyback_evaluation=True)

    assert list(get_losses(results)) == [2, 4, 5]
    assert scheduled_names.count(METRICS_RECORD) == 3


def test_each_stage_follows_schedule(runner):
    results = runner.run(
        *OVERRIDES, *SEDA_OVERRIDES, "client.student.rounds=3", "~hooks.robustness"
    )
    evaluated_rounds = [list(get_losses(results, stage)) for stage in results["models"]]
    assert evaluated_rounds == [[2, 4, 5], [2], [2, 3]]


def test_outputs_have_round_zero_and_evaluated_rounds(runner):
    overrides = build_head_start_overrides(runner.directory / "base")
    runner.run(*overrides, *OVERRIDES, "federation.rounds=3", "report=true")

    report_directory = runner.last_directory / "report"
    with (report_directory / "rounds.csv").open(encoding="utf-8-sig") as file:
        rows = [(bool(row["accuracy"]), row["split"]) for row in csv.DictReader(file)]
    assert rows == [(True, "test"), (False, ""), (True, "test"), (True, "test")]
    events = EventAccumulator(str(report_directory)).Reload().Tensors("vit/accuracy")
    assert [event.step for event in events] == [0, 2, 3]
    assert len(list(report_directory.glob("events.*"))) == 1
    log = (runner.last_directory / "run.log").read_text()
    assert [number for number in range(4) if f"round {number}/3" in log] == [0, 2, 3]
