"""Whole runs with `federation.secure=true`: correctness, dropouts, secrecy and cost."""

import functools
import itertools
from collections import Counter, defaultdict

import numpy as np
import pytest
from flwr.app import Error, Message
from helpers import SEDA_OVERRIDES, TinyRunner, load_checkpoint_weights
from tampering import drop_replies, is_train_request, read_model_update, run_with_tampering

import fl_crypt
from clients.app import app
from fl_crypt.jobs.compose import compose_config
from fl_crypt.privacy.secure_aggregation import masking
from fl_crypt.protocol.arrays import count_array_bytes
from fl_crypt.protocol.channel import METRICS_RECORD, UPDATE_RECORD
from fl_crypt.protocol.messages import (
    ClassificationCounts,
    ClientInfo,
    ClientStateRef,
    MaskingRequest,
    ShareReply,
)
from fl_crypt.runtimes.grid import InProcessGrid
from fl_crypt.runtimes.inprocess import run_server_app
from fl_crypt.system.errors import InputError, RunError

SECURE = "federation.secure=true"
CLIENT_COUNT = 5
UNEQUAL_SHARDS = [
    f"federation.clients={CLIENT_COUNT}",
    "partition=exponential",
    "federation.rounds=1",
    "encryption=none",
]
LOW_QUORUM = "federation.quorum=0.2"
PHASES = ["advertise", "mask", "unmask"]


class Transcript:
    """A `tamper` that records the clients' replies of a one-round run."""

    def __init__(self):
        self.updates = {}
        self.session_ids = {}
        self.advertisements = {}  # by (session id, client id)
        self.shares = defaultdict(dict)  # by (session id, owner id), then by holder id
        self.replies = []

    def __call__(self, client_id, request, reply):
        self.replies.append(reply)
        share_reply = ShareReply.find_in(reply.content)
        if is_train_request(request):
            self.updates[client_id] = read_model_update(reply)
            record_name = MaskingRequest.get_record_name(UPDATE_RECORD)
            masking_request = MaskingRequest.find_in(request.content, record_name)
            if masking_request:
                self.session_ids[client_id] = masking_request.session_id
        elif share_reply:
            for session_id, advertisement in share_reply.advertisements.items():
                self.advertisements[session_id, client_id] = advertisement
            for session_id, shares in share_reply.revealed_shares.items():
                for owner_id, share in shares.items():
                    self.shares[session_id, owner_id][client_id] = share
        return reply

    def reconstruct_seed(self, client_id):
        shares = self.shares[self.session_ids[client_id], client_id]
        return masking.reconstruct_seed(shares, range(CLIENT_COUNT))

    def list_observable_arrays(self):
        """Return the arrays that the server received, and those without their self masks."""
        arrays = []
        for client_id, values in self.updates.items():
            arrays += [value for value in values.values() if np.ndim(value)]
            if client_id in self.session_ids:
                seed = self.reconstruct_seed(client_id)
                stream_key, _ = masking.derive_self_mask(seed, self.session_ids[client_id])
                elements = {dtype: array.copy() for dtype, array in values.items()}
                masking.apply_masks(elements, [(stream_key, False)])
                arrays.append(elements["uint32"])
        return [array.view(np.int32) if array.dtype == np.uint32 else array for array in arrays]


def record_run(directory, *overrides):
    transcript = Transcript()
    transcript.results = run_with_tampering(
        TinyRunner(directory), *UNEQUAL_SHARDS, *overrides, tamper=transcript
    )
    return transcript


@pytest.fixture(scope="module")
def plaintext_transcript(tmp_path_factory):
    return record_run(tmp_path_factory.mktemp("plaintext"), "federation.secure=false")


@pytest.fixture(scope="module")
def secure_transcript(tmp_path_factory):
    return record_run(tmp_path_factory.mktemp("secure"), SECURE)


@pytest.fixture(scope="module")
def compute_plaintext_parameters(tmp_path_factory):
    """A cached function from a set of dropouts to the parameters of a plaintext round."""
    runner = TinyRunner(tmp_path_factory.mktemp("dropouts"))

    @functools.cache
    def compute(dropout_ids):
        tamper = drop_replies(dropout_ids, is_train_request)
        run_with_tampering(runner, *UNEQUAL_SHARDS, LOW_QUORUM, tamper=tamper)
        return load_checkpoint_weights(runner.last_directory).parameters

    return compute


def drop_in_phase(dropout_ids, phase):
    """Return a `tamper` with which `dropout_ids` fail once, in this phase of the first round."""
    request_counts = Counter()
    pending_ids = set(dropout_ids)

    def tamper(client_id, request, reply):
        request_counts[client_id] += request.metadata.message_type in ("query.shares", "train")
        is_in_phase = request_counts[client_id] == PHASES.index(phase) + 1
        if client_id in pending_ids and is_in_phase and ClientStateRef.find_in(request.content):
            pending_ids.remove(client_id)
            return Message(Error(0, "killed"), reply_to=request)
        return reply

    return tamper


def compute_max_correlation(transcript, plaintext_transcript):
    """Return the highest correlation of a true update with an observable array or a pair's sum."""
    true_updates = [values["update"] for values in plaintext_transcript.updates.values()]
    shape = true_updates[0].shape
    arrays = [array for array in transcript.list_observable_arrays() if array.shape == shape]
    arrays += [first + second for first, second in itertools.combinations(arrays, 2)]
    return max(abs(np.corrcoef(array, update)[0, 1]) for array in arrays for update in true_updates)


@pytest.mark.parametrize("strategy", ["fedavg", "fedadam", "scaffold", "fedper", "fednova"])
def test_secure_round_matches_the_plaintext_round_on_unequal_shards(runner, strategy):
    overrides = [*UNEQUAL_SHARDS, f"strategy={strategy}"]
    plaintext_results = runner.run(*overrides)
    expected = load_checkpoint_weights(runner.last_directory).parameters

    secure_results = runner.run(*overrides, SECURE)

    actual = load_checkpoint_weights(runner.last_directory).parameters
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert (plaintext_results["secure"], secure_results["secure"]) == (False, True)
    assert secure_results["clients"][0]["train_examples"] == 1
    expected_loss = plaintext_results["rounds"][0]["train_loss"]
    assert secure_results["rounds"][0]["train_loss"] == pytest.approx(expected_loss)
    assert "Secure aggregation is on" in (runner.last_directory / "run.log").read_text()
    assert runner.run(*overrides, SECURE)["model_sha256"] == secure_results["model_sha256"]


def test_secure_seda_run_aggregates_buffers_and_encrypts_every_stage(runner):
    overrides = [
        *SEDA_OVERRIDES,
        "federation.clients=3",
        "client.student.rounds=1",
        "client.student.lr=1e-9",
    ]
    runner.run(*overrides)
    expected = load_checkpoint_weights(runner.last_directory, "student").buffers

    results = runner.run(*overrides, SECURE, "report=true")

    actual = load_checkpoint_weights(runner.last_directory, "student").buffers
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert all(model["encrypted"] for model in results["models"].values())


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("dropout_ids", [{3}, {0, 3}], ids=str)
def test_secure_round_tolerates_a_minority_of_dropouts(
    runner, compute_plaintext_parameters, phase, dropout_ids
):
    tamper = drop_in_phase(dropout_ids, phase)

    results = run_with_tampering(runner, *UNEQUAL_SHARDS, LOW_QUORUM, SECURE, tamper=tamper)

    # A client that drops out while unmasking has already contributed.
    missing_ids = frozenset() if phase == "unmask" else frozenset(dropout_ids)
    assert results["rounds"][0]["clients"] == sorted(set(range(CLIENT_COUNT)) - missing_ids)
    actual = load_checkpoint_weights(runner.last_directory).parameters
    np.testing.assert_allclose(actual, compute_plaintext_parameters(missing_ids), atol=1e-6)


@pytest.mark.parametrize("phase", PHASES)
def test_secure_round_fails_with_a_majority_of_dropouts(runner, phase):
    tamper = drop_in_phase({0, 1, 3}, phase)
    with pytest.raises(RunError, match="secure aggregation"):
        run_with_tampering(runner, *UNEQUAL_SHARDS, LOW_QUORUM, SECURE, tamper=tamper)
    assert runner.read_results()["rounds"] == []


def test_server_observes_nothing_that_correlates_with_an_update(
    secure_transcript, plaintext_transcript
):
    assert compute_max_correlation(secure_transcript, plaintext_transcript) < 0.05
    assert compute_max_correlation(plaintext_transcript, plaintext_transcript) > 0.999


def test_revealed_shares_do_not_give_the_mask_key_of_a_contributor(secure_transcript):
    assert len(secure_transcript.session_ids) == CLIENT_COUNT
    for client_id, session_id in secure_transcript.session_ids.items():
        candidate_key = masking.derive_mask_key(secure_transcript.reconstruct_seed(client_id))
        advertisement = secure_transcript.advertisements[session_id, client_id]
        assert candidate_key.public_key().public_bytes_raw() != advertisement.mask_key


def test_server_receives_label_counts_and_confusion_only_as_sums(
    secure_transcript, plaintext_transcript
):
    contents = [reply.content for reply in secure_transcript.replies]
    client_infos = list(filter(None, map(ClientInfo.find_in, contents)))
    client_counts = list(filter(None, map(ClassificationCounts.find_in, contents)))

    assert len(client_infos) == CLIENT_COUNT
    assert not any(info.label_counts for info in client_infos)
    assert client_counts
    assert not any(counts.confusion for counts in client_counts)
    for record_name in (METRICS_RECORD, UPDATE_RECORD):
        assert not any(dict(content.get(f"{record_name}/numbers", {})) for content in contents)
    assert secure_transcript.results["confusion"] == plaintext_transcript.results["confusion"]


def test_retried_round_uses_fresh_masks(runner, secure_transcript):
    masked_updates = []

    def interrupt_client_0(client_id, request, reply):
        if is_train_request(request) and client_id == 0:
            masked_updates.append(read_model_update(reply)["uint32"])
            raise KeyboardInterrupt
        return reply

    with pytest.raises(KeyboardInterrupt):
        run_with_tampering(runner, *UNEQUAL_SHARDS, SECURE, tamper=interrupt_client_0)
    with pytest.raises(KeyboardInterrupt):
        run_with_tampering(
            runner, tamper=interrupt_client_0, resume_directory=runner.last_directory
        )

    first_update, second_update = masked_updates
    assert np.mean(first_update == second_update) < 0.001
    resumed = fl_crypt.resume(runner.last_directory)
    assert resumed["model_sha256"] == secure_transcript.results["model_sha256"]


def test_secure_round_adds_one_exchange_and_little_traffic(runner):
    def measure_traffic(*overrides):
        """Return the types of client 0's requests, and the total size of all messages."""
        message_types = []
        sizes = []

        def record_messages(client_id, request, reply):
            if client_id == 0:
                message_types.append(request.metadata.message_type)
            for content in (request.content, reply.content):
                sizes.append(count_array_bytes(content) + len(repr(content.config_records)))
            return reply

        run_with_tampering(
            runner,
            "+model.options={depth:2,embed_dim:96,patch_size:4}",
            "federation.clients=4",
            "federation.rounds=3",
            "encryption=none",
            *overrides,
            tamper=record_messages,
            piggyback_evaluation=True,
        )
        return message_types, sum(sizes)

    plaintext_types, plaintext_bytes = measure_traffic()
    secure_types, secure_bytes = measure_traffic(SECURE)

    assert plaintext_types == ["query.hello", "train", "train", "train", "evaluate"]
    assert secure_types[::2] == plaintext_types
    assert secure_types[1::2] == ["query.shares"] * len(plaintext_types)
    assert secure_bytes < 1.1 * plaintext_bytes


@pytest.mark.parametrize("override", ["strategy=median", "federation.clients=2"])
def test_secure_true_rejects_an_incompatible_config(runner, override):
    with pytest.raises(InputError, match=r"federation\.secure=true, but"):
        runner.run("federation.clients=3", override, SECURE)
    assert not runner.last_directory.exists()


@pytest.mark.parametrize(
    ("site_policy", "rejected_overrides", "accepted_overrides"),
    [
        ({"require-secure": True}, [], [SECURE]),
        ({"max-epsilon": 3}, ["privacy=dp_sgd", "privacy.epsilon=4"], ["privacy=dp_sgd"]),
    ],
)
def test_site_enforces_its_privacy_policy(
    runner, site_policy, rejected_overrides, accepted_overrides
):
    def site_app(request, context):
        context.node_config |= site_policy
        return app(request, context)

    def run_on_sites(overrides):
        config = compose_config(
            runner.build_overrides("federation.clients=3", "train.mode=head", *overrides)
        )
        return run_server_app(InProcessGrid(site_app, 3), config, directory_exists=False)

    with pytest.raises(InputError, match="this site requires"):
        run_on_sites(rejected_overrides)
    assert run_on_sites(accepted_overrides)["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["simulation", "multiprocess"])
def test_secure_model_does_not_depend_on_the_runtime(runner, runtime):
    overrides = [*UNEQUAL_SHARDS, "federation.clients=3", SECURE]
    expected = runner.run(*overrides)

    exit_code, output = runner.run_command(
        "run", *runner.build_overrides(*overrides, f"runtime={runtime}")
    )

    assert exit_code == 0, output
    actual = runner.read_results()
    assert actual["model_sha256"] == expected["model_sha256"]
    assert actual["confusion"] == expected["confusion"]
