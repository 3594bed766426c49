"""Short rounds are committed by elapsed time, and an exception stores every completed round."""

import math
import signal
import sys

import pytest
from helpers import SEDA_OVERRIDES

import fl_crypt
from fl_crypt.runs import commit_timer
from fl_crypt.runs.checkpoint import compute_model_sha256, load_checkpoint
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.runs.store import StoredRun
from fl_crypt.system.errors import RunError
from strategies.server import committer
from strategies.server.evaluation import RoundEvaluator
from strategies.server.round_loop import RoundLoop

OVERRIDES = ["federation.rounds=5", "encryption=none", "runtime.cohort_size=auto"]

# Defers every commit but the first, and kills itself once round 5 has been aggregated.
KILLED_RUN_PROGRAM = """
import math, os, signal, sys
import fl_crypt
from fl_crypt.runs import commit_timer
from strategies.server import round_loop

commit_timer._INTERVAL_FACTOR = commit_timer._MAX_INTERVAL_SECONDS = math.inf
commit_round = round_loop.RoundLoop._commit_round

def commit_or_kill(loop, result):
    if result["round"] == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    commit_round(loop, result)

round_loop.RoundLoop._commit_round = commit_or_kill
fl_crypt.run(sys.argv[1:])
"""


@pytest.fixture
def checkpointed_rounds(monkeypatch):
    """Defer every commit that can be, and list each checkpoint's (stage, round, is_evaluated)."""
    monkeypatch.setattr(commit_timer, "_INTERVAL_FACTOR", math.inf)
    monkeypatch.setattr(commit_timer, "_MAX_INTERVAL_SECONDS", math.inf)
    entries = []
    save_checkpoint = committer.save_checkpoint

    def record_checkpoint(run, states):
        entry = run.results["rounds"][-1]
        entries.append((entry["stage"], entry["round"], entry["accuracy"] is not None))
        save_checkpoint(run, states)

    monkeypatch.setattr(committer, "save_checkpoint", record_checkpoint)
    return entries


def raise_after_call(monkeypatch, owner, method_name, call_number, error):
    """Make a method raise `error` once, after all the effects of its call `call_number`."""
    method = getattr(owner, method_name)
    call_count = 0

    def call_and_raise(*arguments):
        nonlocal call_count
        result = method(*arguments)
        call_count += 1
        if call_count == call_number:
            raise error
        return result

    monkeypatch.setattr(owner, method_name, call_and_raise)


def read_stored_state(directory):
    """Return the deterministic part of a stored run."""
    run = StoredRun(RunDirectory(directory))
    results = run.results_dict
    progress = run.manifest.stages["vit"]
    state = load_checkpoint(run)["vit"]
    return {
        **{name: results.get(name) for name in ("status", "clients", "confusion", "final_metrics")},
        "rounds": [entry | {"seconds": None} for entry in results["rounds"]],
        "progress": (progress.rounds_done, progress.scored, progress.ended),
        "selected_round": progress.selected_round,
        "weights": compute_model_sha256([state.weights]),
        "variate": state.strategy["variate"].tobytes(),
    }


def test_only_first_round_and_stage_end_are_checkpointed(runner, checkpointed_rounds):
    results = runner.run(*OVERRIDES, *SEDA_OVERRIDES, "~hooks.robustness")
    assert checkpointed_rounds == [
        (stage, *entry)
        for stage, last_round in zip(results["models"], (5, 2, 2), strict=True)
        for entry in [(1, False), (last_round, True)]
    ]


def test_due_commit_includes_evaluation(runner, checkpointed_rounds, monkeypatch):
    monkeypatch.setattr(commit_timer.CommitTimer, "is_commit_due", lambda timer: True)
    runner.run(*OVERRIDES, "federation.evaluate_every=2")
    assert [is_evaluated for *_, is_evaluated in checkpointed_rounds] == [
        False,
        True,
        False,
        True,
        True,
    ]


@pytest.mark.parametrize(
    "override", ["federation.secure=true", "privacy=dp_sgd", "strategy=dp_fedavg"]
)
def test_private_run_checkpoints_every_round(runner, checkpointed_rounds, override):
    runner.run(*OVERRIDES, "federation.clients=3", "federation.rounds=3", override)
    assert checkpointed_rounds == [("vit", number, False) for number in (1, 2, 3)]


@pytest.mark.parametrize(
    ("owner", "method_name", "call_number", "error", "extra_overrides"),
    [
        (RoundLoop, "_record_train_replies", 4, KeyboardInterrupt(), []),
        (RoundEvaluator, "record_latest_round", 3, RunError("failed"), []),
        (
            RoundEvaluator,
            "record_latest_round",
            4,
            KeyboardInterrupt(),
            ["federation.keep_best=loss", "train.lr=0.3"],
        ),
    ],
)
def test_exception_stores_same_state_as_immediate_commits(
    runner,
    checkpointed_rounds,
    monkeypatch,
    owner,
    method_name,
    call_number,
    error,
    extra_overrides,
):
    overrides = [*OVERRIDES, "strategy=scaffold", *extra_overrides]
    expected_sha256 = runner.run(*overrides)["model_sha256"]
    states = []
    for is_deferred in (False, True):
        checkpointed_rounds.clear()
        with monkeypatch.context() as patch:
            if not is_deferred:
                patch.setattr(commit_timer, "_MAX_INTERVAL_SECONDS", 0)
            raise_after_call(patch, owner, method_name, call_number, error)
            with pytest.raises(type(error)):
                runner.run(*overrides)
        assert (len(checkpointed_rounds) == 1) == is_deferred
        states.append(read_stored_state(runner.last_directory))

    assert states[1] == states[0]
    assert len(states[1]["rounds"]) >= 3
    assert fl_crypt.resume(runner.last_directory)["model_sha256"] == expected_sha256


def test_interrupted_commit_leaves_resumable_run(runner, checkpointed_rounds, monkeypatch):
    overrides = [*OVERRIDES, "strategy=scaffold"]
    expected = runner.run(*overrides)
    raise_after_call(monkeypatch, committer, "save_checkpoint", 2, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        runner.run(*overrides)

    assert read_stored_state(runner.last_directory)["progress"] == (5, False, False)
    results = fl_crypt.resume(runner.last_directory)
    assert results["model_sha256"] == expected["model_sha256"]
    assert results["final_metrics"] == expected["final_metrics"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "extra_overrides", [["strategy=scaffold"], ["strategy=fedper", "federation.keep_best=loss"]]
)
def test_killed_run_resumes_from_client_states_of_last_commit(runner, extra_overrides):
    overrides = [*OVERRIDES, *extra_overrides]
    expected = runner.run(*overrides)
    exit_code, output = runner.run_command(
        *runner.build_overrides(*overrides), command=(sys.executable, "-c", KILLED_RUN_PROGRAM)
    )
    assert exit_code == -signal.SIGKILL, output
    assert len(runner.read_results()["rounds"]) == 1

    results = fl_crypt.resume(runner.last_directory)
    assert results["model_sha256"] == expected["model_sha256"]
    assert results["final_metrics"] == expected["final_metrics"]
