"""`SecAggClient` against the server's aggregator, without a Grid."""

import subprocess
import sys

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from flwr.app import RecordDict

from fl_crypt.privacy.secure_aggregation.client import SecAggClient
from fl_crypt.protocol.channel import Field, pack_values
from fl_crypt.protocol.messages import MaskingRequest, ShareRequest
from fl_crypt.system.errors import RunError
from strategies.server.secure_aggregation import SecAggSession, SecureAggregator

FIELDS = {"update": Field((50,), "float32"), "moments": Field((3,))}
RECORD_NAME = "values"


class SecAggHarness:
    """The server and the clients of one session, after the keys have been advertised."""

    def __init__(self, directory, example_counts):
        client_ids = range(len(example_counts))
        identities = [X25519PrivateKey.generate() for _ in client_ids]
        self.session = SecAggSession(client_ids)
        self.clients = [
            SecAggClient(client_id, identity, directory / str(client_id), attempt_id="a" * 8)
            for client_id, identity in enumerate(identities)
        ]
        for client_id, client in enumerate(self.clients):
            identity_keys = {
                holder_id: identities[holder_id].public_key().public_bytes_raw()
                for holder_id in self.session.share_holders[client_id]
            }
            request = ShareRequest(unmask={}, prepare={self.session.id: identity_keys})
            reply = client.handle_share_request(request)
            self.session.advertisements[client_id] = reply.advertisements[self.session.id]
        self.aggregator = SecureAggregator(
            RECORD_NAME, FIELDS, self.session, dict(enumerate(example_counts))
        )

    def create_masking_request(self, client_id):
        records = RecordDict(self.aggregator.create_request_records(client_id))
        return MaskingRequest.from_records(records, MaskingRequest.get_record_name(RECORD_NAME))

    def send_values(self, client_id, values):
        request = self.create_masking_request(client_id)
        elements = self.clients[client_id].mask_values(values, FIELDS, request)
        records = RecordDict(pack_values(RECORD_NAME, elements))
        self.aggregator.add(client_id, self.aggregator.parse_values(records))

    def reveal_shares(self, client_id, claimed_contributors=None):
        unmasking = self.aggregator.create_unmasking_request(client_id)
        if claimed_contributors:
            update = {"contributors": frozenset(claimed_contributors)}
            unmasking = unmasking.model_copy(update=update)
        request = ShareRequest(unmask={self.session.id: unmasking}, prepare={})
        reply = self.clients[client_id].handle_share_request(request)
        return reply.revealed_shares[self.session.id]

    def compute_sum(self):
        self.aggregator.validate_contributors()
        for client_id in self.aggregator.contributors:
            self.aggregator.add_shares(client_id, self.reveal_shares(client_id))
        return self.aggregator.compute_result()


def sample_values(seed, example_count=1):
    rng = np.random.default_rng(seed)
    return {
        "update": example_count * rng.normal(size=50).astype(np.float32),
        "moments": example_count * rng.normal(size=3),
    }


@pytest.fixture
def harness(tmp_path):
    """A session of four clients, of which all but client 3 have sent values."""
    harness = SecAggHarness(tmp_path, [1] * 4)
    for client_id in range(3):
        harness.send_values(client_id, sample_values(client_id))
    return harness


def test_sum_is_precise_for_shards_of_very_unequal_size(tmp_path):
    example_counts = [1, 100_000, 1, 3]
    harness = SecAggHarness(tmp_path, example_counts)
    expected = np.zeros(50)
    for client_id, example_count in enumerate(example_counts):
        values = sample_values(client_id, example_count)
        harness.send_values(client_id, values)
        expected += values["update"]

    actual = harness.compute_sum()["update"]

    assert np.abs(actual - expected).max() / sum(example_counts) < 1e-7


def test_sum_is_rejected_as_imprecise_when_the_large_shard_drops_out(tmp_path):
    example_counts = [1, 100_000, 1, 3]
    harness = SecAggHarness(tmp_path, example_counts)
    for client_id in (0, 2, 3):
        harness.send_values(client_id, sample_values(client_id, example_counts[client_id]))

    with pytest.raises(RunError, match="only 5 of 100005"):
        harness.compute_sum()


def test_sum_tolerates_dropouts_in_a_sparse_neighbour_graph(tmp_path):
    harness = SecAggHarness(tmp_path, [1] * 48)
    assert max(map(len, harness.session.share_holders.values())) < 40
    contributor_ids = [client_id for client_id in range(48) if client_id % 6]
    for client_id in contributor_ids:
        harness.send_values(client_id, sample_values(client_id))

    expected = sum(sample_values(client_id)["moments"] for client_id in contributor_ids)
    np.testing.assert_allclose(harness.compute_sum()["moments"], expected, atol=1e-8)


def test_client_rejects_masking_with_one_neighbour(harness):
    neighbours = {0: harness.session.advertisements[0].mask_key}
    request = harness.create_masking_request(3).model_copy(update={"neighbours": neighbours})
    with pytest.raises(RunError, match="fewer than 3"):
        harness.clients[3].mask_values(sample_values(3), FIELDS, request)


def test_client_rejects_masking_twice(harness):
    with pytest.raises(RunError, match="twice"):
        harness.send_values(0, sample_values(9))


def test_client_rejects_revealing_shares_twice(harness):
    harness.reveal_shares(0)
    with pytest.raises(RunError, match="twice"):  # as if client 1 had dropped out
        harness.reveal_shares(0, claimed_contributors={0, 2, 3})


def test_client_rejects_restarting_a_finished_session(harness):
    harness.reveal_shares(0)
    identity_keys = dict.fromkeys(range(4), bytes(32))
    request = ShareRequest(unmask={}, prepare={harness.session.id: identity_keys})
    with pytest.raises(RunError, match="twice"):
        harness.clients[0].handle_share_request(request)


@pytest.mark.parametrize("claimed_contributors", [{0, 1}, {0, 2, 3}], ids=["two", "without itself"])
def test_client_rejects_revealing_shares_for_too_few_contributors(harness, claimed_contributors):
    with pytest.raises(RunError, match="fewer than 3"):
        harness.reveal_shares(1, claimed_contributors)


def test_share_handler_does_not_import_torch():
    program = (
        "import sys, clients.app, fl_crypt.privacy.secure_aggregation.client;"
        " sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
