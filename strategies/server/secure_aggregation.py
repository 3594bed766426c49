"""The server's side of secure aggregation. It sees masked values, and can unmask only their sum.

`fl_crypt.protocol.messages` describes the three phases of a session, and
`fl_crypt.privacy.secure_aggregation.client` implements the clients' side.
"""

import hashlib
import secrets
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from flwr.app import RecordDict

from fl_crypt.privacy.secure_aggregation import masking
from fl_crypt.privacy.secure_aggregation.fixed_point import FixedPointEncoder
from fl_crypt.protocol.channel import Fields, Values, unpack_values, validate_values
from fl_crypt.protocol.messages import (
    MIN_SECURE_CLIENTS,
    KeyAdvertisement,
    MaskingRequest,
    ProtocolError,
    QuantizationParams,
    QueryType,
    Records,
    ShareReply,
    ShareRequest,
    UnmaskingRequest,
    get_share_threshold,
)
from fl_crypt.system.errors import RunError
from strategies.server.aggregators import AggregationProtocol, Aggregator
from strategies.server.client_manager import ClientManager, Fault, Query
from strategies.server.neighbour_graph import get_radius


class SecureAggregationError(RunError):
    """A sum cannot be unmasked, or must not be."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"secure aggregation failed: {cause}; `fl-crypt resume` repeats the step")
        self.cause = cause


class SecAggSession:
    """The participants and the key material of one sum. A session is never reused.

    The clients form a ring in a random order, on which each is adjacent to the nearest ones. With
    few clients, the graph is complete.

    Attributes:
        id: A random token, which the masks are bound to.
        client_ids: The participants.
        share_holders: For each client, those that hold shares of its seeds: itself and its
            neighbours. The relation is symmetric.
        advertisements: The advertisements that have been received, by client id.
    """

    def __init__(self, client_ids: Sequence[int]) -> None:
        self.id = secrets.token_hex(16)
        self.client_ids = list(client_ids)
        self.advertisements: dict[int, KeyAdvertisement] = {}

        client_count = len(client_ids)
        ring = secrets.SystemRandom().sample(client_ids, client_count)
        radius = get_radius(client_count)
        offsets = range(-radius, radius + 1)
        self.share_holders = {
            client_id: {ring[(index + offset) % client_count] for offset in offsets}
            for index, client_id in enumerate(ring)
        }

    def get_mask_keys(self, client_id: int) -> dict[int, bytes]:
        """Return the mask keys that a client's neighbours have advertised, by neighbour id."""
        neighbour_ids = (self.share_holders[client_id] & self.advertisements.keys()) - {client_id}
        return {
            neighbour_id: self.advertisements[neighbour_id].mask_key
            for neighbour_id in neighbour_ids
        }


class SecureAggregator(Aggregator):
    """Sums masked values, in memory that is independent of the client count, and unmasks the sum.

    Args:
        name: The name under which the clients pack the values.
        fields: The schema of the values before they are encoded and masked.
        session: The session of this sum.
        example_counts: The image count of each of the session's clients, which bounds its values.

    Attributes:
        contributors: The ids of the clients whose values have been added.
    """

    def __init__(
        self, name: str, fields: Fields, session: SecAggSession, example_counts: Mapping[int, int]
    ) -> None:
        super().__init__(name, fields)
        self.session = session
        self.contributors: set[int] = set()
        self._example_counts = example_counts
        self._quantization = QuantizationParams(
            client_count=len(example_counts), example_count=max(1, sum(example_counts.values()))
        )
        self._encoder = FixedPointEncoder(fields, self._quantization)
        self._masked_sums = self._encoder.create_zeros()
        self._shares: dict[int, dict[int, bytes]] = defaultdict(dict)  # by owner, then by holder

    def is_client_ready(self, client_id: int) -> bool:
        return client_id in self.session.advertisements

    def create_request_records(self, client_id: int) -> Records:
        request = MaskingRequest(
            session_id=self.session.id,
            neighbours=self.session.get_mask_keys(client_id),
            quantization=self._quantization,
            example_count=self._example_counts[client_id],
        )
        return request.to_records(MaskingRequest.get_record_name(self.name))

    def parse_values(self, content: RecordDict) -> Values:
        return validate_values(unpack_values(content, self.name), self._encoder.ring_fields)

    def add(self, client_id: int, values: Values) -> None:
        for name, masked_sum in self._masked_sums.items():
            masked_sum += values[name]
        self.contributors.add(client_id)

    def validate_contributors(self) -> None:
        """Check that the sum may be unmasked. Call this before any share is revealed.

        Raises:
            SecureAggregationError: If the contributors are too few to hide each other, have too few
                images for the fixed-point precision, or hold too few shares of some seed.
        """
        contributor_count = len(self.contributors)
        min_count = max(MIN_SECURE_CLIENTS, get_share_threshold(len(self.session.client_ids)))
        if contributor_count < min_count:
            raise SecureAggregationError(
                f"it needs values from {min_count} clients, and had {contributor_count}"
            )
        example_count = sum(self._example_counts[client_id] for client_id in self.contributors)
        if not self._encoder.is_precise(contributor_count, example_count):
            raise SecureAggregationError(
                f"the remaining clients hold only {example_count} of"
                f" {self._quantization.example_count} images, too few for its fixed-point precision"
            )
        for owner_id in self.session.advertisements:
            holder_ids = self.session.share_holders[owner_id]
            if len(holder_ids & self.contributors) < get_share_threshold(len(holder_ids)):
                raise _create_missing_shares_error(owner_id)

    def create_unmasking_request(self, holder_id: int) -> UnmaskingRequest:
        """Return the request for the shares that the contributor `holder_id` holds."""
        advertisements = self.session.advertisements
        owner_ids = self.session.share_holders[holder_id] & advertisements.keys()
        return UnmaskingRequest(
            shares={owner_id: advertisements[owner_id].shares[holder_id] for owner_id in owner_ids},
            contributors=frozenset(owner_ids & self.contributors),
        )

    def add_shares(self, holder_id: int, revealed_shares: Mapping[int, bytes]) -> None:
        """Store the shares that the contributor `holder_id` has revealed, given by owner id."""
        for owner_id, share in revealed_shares.items():
            self._shares[owner_id][holder_id] = share

    def compute_result(self) -> Values:
        """Return the unmasked sum.

        Raises:
            SecureAggregationError: If the revealed shares are too few or incorrect.
        """
        corrections: list[masking.Mask] = []
        for owner_id in self.session.advertisements:
            corrections += self._derive_corrections(owner_id)
        sums = self._masked_sums
        self._masked_sums = {}
        masking.apply_masks(sums, corrections)
        result = self._encoder.decode(sums)
        if not 0 < result.get("examples", 1) <= self._quantization.example_count:
            raise SecureAggregationError(
                "the unmasked example count is out of range, so the masks did not cancel"
            )
        return result

    def _derive_corrections(self, owner_id: int) -> list[masking.Mask]:
        """Reconstruct a client's seed, and return the masks that cancel its effect on the sum."""
        session = self.session
        advertisement = session.advertisements[owner_id]
        seed = masking.reconstruct_seed(self._shares[owner_id], session.share_holders[owner_id])
        if seed is None:
            raise _create_missing_shares_error(owner_id)

        if owner_id in self.contributors:
            # Its pairwise masks cancel, so only its self mask must be subtracted.
            is_seed_correct = hashlib.sha256(seed).digest() == advertisement.seed_sha256
            corrections = [(masking.derive_self_mask(seed, session.id)[0], False)]
        else:
            # It dropped out. The masks that it would have added cancel those of its neighbours.
            mask_key = masking.derive_mask_key(seed)
            is_seed_correct = mask_key.public_key().public_bytes_raw() == advertisement.mask_key
            contributor_keys = {
                neighbour_id: public_key
                for neighbour_id, public_key in session.get_mask_keys(owner_id).items()
                if neighbour_id in self.contributors
            }
            corrections = masking.derive_pairwise_masks(
                owner_id, mask_key, contributor_keys, session.id
            )
        if not is_seed_correct:
            raise SecureAggregationError(f"a share of client {owner_id}'s seed is wrong")
        return corrections


class SecureAggregationProtocol(AggregationProtocol):
    """Exchanges the keys and the shares of each session with the clients.

    The message that unmasks one step's sums also prepares the scheduled sessions, so a step usually
    needs only one additional message for each client.
    """

    def __init__(self, client_manager: ClientManager) -> None:
        self._client_manager = client_manager
        self._scheduled_sessions: dict[str, SecAggSession] = {}

    def create_aggregator(
        self,
        name: str,
        fields: Fields,
        example_counts: Mapping[int, int],
        required_client_ids: Collection[int] = (),
    ) -> Aggregator:
        client_ids = list(example_counts)
        session = self._scheduled_sessions.pop(name, None)
        if (
            session is None
            or session.client_ids != client_ids
            or not session.advertisements.keys() >= set(required_client_ids)
        ):
            session = SecAggSession(client_ids)
        return SecureAggregator(name, fields, session, example_counts)

    def schedule_aggregation(self, name: str, client_ids: Sequence[int]) -> None:
        self._scheduled_sessions[name] = SecAggSession(client_ids)

    def prepare(self, step: str, aggregators: Sequence[Aggregator]) -> None:
        sessions = [aggregator.session for aggregator in _filter_secure(aggregators)]
        self._exchange_shares(f"{step} (mask keys)", [], sessions)

    def finish(self, step: str, aggregators: Sequence[Aggregator]) -> None:
        sessions = self._scheduled_sessions.values()
        self._exchange_shares(f"{step} (unmasking)", _filter_secure(aggregators), sessions)

    def _exchange_shares(
        self,
        step: str,
        aggregators: Sequence[SecureAggregator],
        sessions: Collection[SecAggSession],
    ) -> None:
        """Collect the shares for `aggregators`, and advertisements for `sessions` without any."""
        new_sessions = [session for session in sessions if not session.advertisements]

        def create_request(client_id: int) -> ShareRequest:
            return self._create_share_request(client_id, aggregators, new_sessions)

        def validate_reply(client_id: int, reply: ShareReply) -> None:
            _validate_share_reply(create_request(client_id), reply)

        client_ids: set[int] = set()
        client_ids.update(*(aggregator.contributors for aggregator in aggregators))
        client_ids.update(*(session.client_ids for session in new_sessions))
        queries = (Query(client_id, create_request(client_id)) for client_id in sorted(client_ids))
        replies = self._client_manager.query_clients(
            QueryType.SHARES, queries, ShareReply, step=step, validate_reply=validate_reply
        )
        for client_id, reply in replies:
            if isinstance(reply, Fault):
                continue
            for aggregator in aggregators:
                revealed_shares = reply.revealed_shares.get(aggregator.session.id, {})
                aggregator.add_shares(client_id, revealed_shares)
            for session in new_sessions:
                if session.id in reply.advertisements:
                    session.advertisements[client_id] = reply.advertisements[session.id]

    def _create_share_request(
        self,
        client_id: int,
        aggregators: Sequence[SecureAggregator],
        new_sessions: Sequence[SecAggSession],
    ) -> ShareRequest:
        clients = self._client_manager.clients
        unmasking_requests = {
            aggregator.session.id: aggregator.create_unmasking_request(client_id)
            for aggregator in aggregators
            if client_id in aggregator.contributors
        }
        holder_keys = {
            session.id: {
                holder_id: clients[holder_id].public_key
                for holder_id in session.share_holders[client_id]
            }
            for session in new_sessions
            if client_id in session.share_holders
        }
        return ShareRequest(unmask=unmasking_requests, prepare=holder_keys)


def _filter_secure(aggregators: Sequence[Aggregator]) -> list[SecureAggregator]:
    return [aggregator for aggregator in aggregators if isinstance(aggregator, SecureAggregator)]


def _validate_share_reply(request: ShareRequest, reply: ShareReply) -> None:
    """Raise ProtocolError unless `reply` has exactly the requested shares for each session."""
    expected = {session_id: entry.shares.keys() for session_id, entry in request.unmask.items()}
    expected |= {session_id: holders.keys() for session_id, holders in request.prepare.items()}
    actual = {session_id: shares.keys() for session_id, shares in reply.revealed_shares.items()}
    actual |= {
        session_id: entry.shares.keys() for session_id, entry in reply.advertisements.items()
    }
    if actual != expected:
        raise ProtocolError("it did not send the requested shares")


def _create_missing_shares_error(owner_id: int) -> SecureAggregationError:
    return SecureAggregationError(
        f"too few of client {owner_id}'s neighbours are left to reconstruct its seed"
    )
