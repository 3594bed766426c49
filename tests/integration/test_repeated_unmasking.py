"""The server never requests shares for one sum with two different sets of contributors."""

import resource
import shutil
from collections import defaultdict

import pytest
from helpers import SEDA_OVERRIDES, write_parquet
from random_backbones import build_head_start_overrides
from tampering import drop_replies, is_train_request, run_with_tampering

from fl_crypt.protocol.channel import METRICS_RECORD, UPDATE_RECORD
from fl_crypt.protocol.messages import (
    ClassificationCounts,
    EvaluateRequest,
    MaskingRequest,
    ShareReply,
    ShareRequest,
    TrainRequest,
)
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.system.errors import InputError, RunError

SECURE_RUN = [
    "federation.secure=true",
    "federation.clients=4",
    "federation.rounds=1",
    "encryption=none",
    "data.train_size=32",
    "data.test_size=16",
]
ALL_CLIENTS = frozenset(range(4))
ROUND_1 = ("vit", 1)
REJECTION_MESSAGE = "already unmasked with other contributors.* client 3"


class UnmaskingObserver:
    """Records the contributors of each sum for which shares are requested, over all attempts.

    A sum of updates is keyed by its (stage, round), and every sum of metrics by `METRICS_RECORD`.
    """

    def __init__(self, runner):
        self.contributors = defaultdict(set)
        self._runner = runner
        self._key_by_session_id = {}

    def run(self, *overrides, tamper=None, interrupt_at=None, **options):
        """Execute a run, and interrupt it at the last share reply for the sum `interrupt_at`."""

        def observe(client_id, request, reply):
            self._record_sessions(request)
            share_request = ShareRequest.find_in(request.content)
            unmasking_requests = share_request.unmask if share_request else {}
            for session_id, unmasking in unmasking_requests.items():
                key = self._key_by_session_id[session_id]
                self.contributors[key].add(unmasking.contributors)
                if key == interrupt_at and client_id == max(unmasking.contributors):
                    raise KeyboardInterrupt
            return tamper(client_id, request, reply) if tamper else reply

        return run_with_tampering(self._runner, *overrides, tamper=observe, **options)

    def resume(self, *overrides, **options):
        directory = self._runner.last_directory
        return self.run(resume_directory=directory, resume_overrides=overrides, **options)

    def _record_sessions(self, request):
        update_masking = find_masking_request(request, UPDATE_RECORD)
        if update_masking:
            train_request = TrainRequest.from_records(request.content)
            key = (train_request.stage, train_request.round_number)
            self._key_by_session_id[update_masking.session_id] = key
        metrics_masking = find_masking_request(request, METRICS_RECORD)
        if metrics_masking:
            self._key_by_session_id[metrics_masking.session_id] = METRICS_RECORD


@pytest.fixture
def observer(runner):
    return UnmaskingObserver(runner)


def find_masking_request(request, record_name):
    return MaskingRequest.find_in(request.content, MaskingRequest.get_record_name(record_name))


def is_interim_evaluation(request):
    evaluate_request = EvaluateRequest.find_in(request.content)
    return evaluate_request is not None and not evaluate_request.exact


@pytest.mark.parametrize("round_number", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_resume_does_not_unmask_a_round_without_a_contributor(runner, observer, round_number):
    overrides = build_head_start_overrides(runner.directory / "base") if round_number == 0 else []
    with pytest.raises(KeyboardInterrupt):
        observer.run(*SECURE_RUN, *overrides, interrupt_at=("vit", round_number))

    with pytest.raises(RunError, match=REJECTION_MESSAGE):
        observer.resume(tamper=drop_replies({3}, is_train_request))

    assert observer.resume()["status"] == "finished"
    assert observer.contributors["vit", round_number] == {ALL_CLIENTS}


@pytest.mark.slow
def test_resume_does_not_add_a_client_to_an_unmasked_round(runner, observer):
    dropout = drop_replies({3}, is_train_request)
    expected = run_with_tampering(runner, *SECURE_RUN, tamper=dropout)
    with pytest.raises(KeyboardInterrupt):
        observer.run(*SECURE_RUN, tamper=dropout, interrupt_at=ROUND_1)

    actual = observer.resume()

    assert observer.contributors[ROUND_1] == {frozenset({0, 1, 2})}
    assert actual["model_sha256"] == expected["model_sha256"]


@pytest.mark.parametrize(
    "lost_state", ["run directory", pytest.param("keystore", marks=pytest.mark.slow)]
)
def test_unmasking_log_persists_despite_an_older_run_directory_or_a_lost_keystore(
    runner, observer, lost_state
):
    with pytest.raises(RunError, match="needs valid replies"):
        observer.run(*SECURE_RUN, tamper=drop_replies(ALL_CLIENTS, is_train_request))
    older_directory = shutil.copytree(runner.last_directory, runner.directory / "older")
    with pytest.raises(KeyboardInterrupt):
        observer.resume(interrupt_at=ROUND_1)
    if lost_state == "keystore":
        shutil.rmtree(runner.keystore)
    else:
        shutil.rmtree(runner.last_directory)
        older_directory.rename(runner.last_directory)

    with pytest.raises(RunError, match=REJECTION_MESSAGE):
        observer.resume(tamper=drop_replies({3}, is_train_request))

    assert observer.contributors[ROUND_1] == {ALL_CLIENTS}


@pytest.mark.slow
def test_resume_rejects_other_data_after_an_uncommitted_unmasking(runner, observer):
    labels = [0, 1] * 16
    write_parquet(runner.directory / "data", labels, labels)
    write_parquet(runner.directory / "other", labels, labels, seed=1)
    data = ["data=cifar10", f"data.path={runner.directory / 'data'}"]
    with pytest.raises(KeyboardInterrupt):
        observer.run(*data, *SECURE_RUN, interrupt_at=ROUND_1)

    with pytest.raises(InputError, match="not the data that the run began with"):
        observer.resume(f"data.path={runner.directory / 'other'}")


def test_dp_fedavg_does_not_unmask_an_incomplete_round(observer):
    overrides = [*SECURE_RUN, "strategy=dp_fedavg", "train.head_start=false"]
    with pytest.raises(RunError, match="needs all 4 updates"):
        observer.run(*overrides, tamper=drop_replies({3}, is_train_request))

    assert observer.resume()["status"] == "finished"
    assert observer.contributors[ROUND_1] == {ALL_CLIENTS}


def test_metrics_are_not_unmasked_without_a_client(observer):
    drop_client_3 = drop_replies({3}, is_interim_evaluation)
    correct_counts = []

    def record_and_drop(client_id, request, reply):
        if is_interim_evaluation(request) and client_id != 3:
            correct_counts.append(ClassificationCounts.from_records(reply.content).correct)
        return drop_client_3(client_id, request, reply)

    results = observer.run(*SECURE_RUN, "federation.rounds=2", tamper=record_and_drop)

    assert observer.contributors[METRICS_RECORD] == {ALL_CLIENTS}
    interim, final = results["rounds"]
    assert (interim["test_examples"], interim["loss"], interim["macro_auc"]) == (12, None, None)
    assert len(correct_counts) == 3
    assert interim["accuracy"] == sum(correct_counts) / 12
    assert final["test_examples"] == 16
    assert final["loss"] > 0


@pytest.mark.slow
def test_failed_sum_of_metrics_does_not_discard_the_sum_of_updates(observer):
    metrics_session_ids = set()

    def corrupt_metrics_shares(client_id, request, reply):
        if is_interim_evaluation(request):
            metrics_session_ids.add(find_masking_request(request, METRICS_RECORD).session_id)
        share_reply = ShareReply.find_in(reply.content)
        if share_reply:
            for session_id in metrics_session_ids & share_reply.revealed_shares.keys():
                share_reply.revealed_shares[session_id][0] = bytes(16)
            reply.content.update(share_reply.to_records())
        return reply

    results = observer.run(
        *SECURE_RUN, "federation.rounds=2", tamper=corrupt_metrics_shares, piggyback_evaluation=True
    )

    assert results["status"] == "finished"
    assert [entry["loss"] is None for entry in results["rounds"]] == [True, False]


@pytest.mark.slow
def test_full_disk_after_unmasking_allows_only_the_same_contributors(runner, observer):
    observer.run(*SECURE_RUN)
    checkpoint_bytes = (runner.last_directory / "private/checkpoint.safetensors").stat().st_size
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (checkpoint_bytes // 2, limits[1]))
    try:
        with pytest.raises(RunError, match=r"could not write .*checkpoint"):
            observer.resume("federation.rounds=2")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.raises(RunError, match=REJECTION_MESSAGE):
        observer.resume(tamper=drop_replies({3}, is_train_request))

    assert len(observer.resume()["rounds"]) == 2
    assert observer.contributors["vit", 2] == {ALL_CLIENTS}


@pytest.mark.slow
def test_unwritable_or_damaged_log_stops_the_round_before_unmasking(runner, observer):
    def occupy_log_path(client_id, request, reply):
        (RunDirectory(runner.last_directory).private / "unmasked").touch()
        return reply

    with pytest.raises(RunError, match="so the sum was not unmasked"):
        observer.run(*SECURE_RUN, tamper=occupy_log_path)
    (runner.last_directory / "private/unmasked").unlink()
    (entry_path,) = runner.keystore.glob("server/runs/*/unmasked/*.json")
    entry_path.write_text("{")
    with pytest.raises(RunError, match=r"vit-1\.json is damaged"):
        observer.resume()
    assert not observer.contributors

    entry_path.unlink()
    assert observer.resume()["status"] == "finished"


@pytest.mark.slow
def test_restarted_stage_is_not_bound_to_its_earlier_contributors(observer):
    one_round = ["client.ensemble.rounds=1", "client.student.rounds=1"]
    observer.run(
        *SEDA_OVERRIDES, *SECURE_RUN, *one_round, tamper=drop_replies({3}, is_train_request)
    )

    results = observer.resume("federation.rounds=2")

    assert [len(entry["clients"]) for entry in results["rounds"]] == [3, 4, 4, 4]
