"""The hook that gives each client its own key, and the final model encrypted under that key.

An encrypted model is stored in two sealed files. The shared tensors, which no key changes, are
sealed once, in the file of kind `body`. Each client's key-dependent tensors are sealed to that
client, together with the content key of the shared file.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
from flwr.app import Array, ArrayRecord, RecordDict
from pydantic import PositiveInt
from torch import nn

from fl_crypt.cipher.key import Key, KeyKind
from fl_crypt.config.schema import Config
from fl_crypt.keys import sealed_model
from fl_crypt.keys.keystore import SERVER_PARTY, Keystore, seal_key
from fl_crypt.keys.sealing import SealedFile, compute_key_fingerprint, seal
from fl_crypt.modes import VIT, ClientMode, get_key_dependent_tensors
from fl_crypt.protocol.arrays import wrap_bytes
from fl_crypt.protocol.messages import (
    SEALED_RECORD,
    KeyDeliveryReply,
    KeyDeliveryRequest,
    KeyQuery,
    ProtocolError,
    QueryType,
    Records,
    get_record,
)
from fl_crypt.runs.commit_timer import CommitTimer
from fl_crypt.runs.directory import SEALED_BODY_FILE, get_client_model_path
from fl_crypt.runs.results import aggregate_comparisons, create_empty_comparison
from fl_crypt.runs.store import StoredRun
from fl_crypt.system.environment import count_usable_cores
from fl_crypt.system.errors import InputError, RunError
from fl_crypt.system.logs import logger
from fl_crypt.system.parallel import open_torch_thread_pool, parallel_map
from fl_crypt.system.progress import get_reporter
from strategies.hooks import Hook
from strategies.server.client_manager import Fault, Query
from strategies.server.context import ServerContext
from strategies.state import ServerState

_MAX_KEYS_IN_FLIGHT = 32
_MAX_THREAD_COUNT = 8  # a fifth of the work for a key holds the GIL, so more would only wait


class EncryptPerClient(Hook):
    """Delivers a key and an encrypted model to each client that lacks a usable key.

    In a new run, that is every client. After a resume, it is those whose key or model is lost.

    Args:
        kind: The kind of key.
        control_size: The maximum image count of each client's no-key and wrong-key baselines.
    """

    def __init__(self, kind: KeyKind, control_size: PositiveInt) -> None:
        self._kind: KeyKind = kind
        self._control_size = control_size

    def check(self, config: Config, mode: ClientMode, models: nn.ModuleDict) -> None:
        get_key_dependent_tensors(mode, models, Key.generate(self._kind))
        _ = Keystore(config.keystore, SERVER_PARTY).identity  # an unusable keystore fails early

    def run(self, server: ServerState) -> None:
        run = server.context.run
        initial_pending_count = len(_list_clients_without_key(run))
        for client_id in _find_clients_with_lost_key(server.context):
            server.context.reset_client_key(client_id)
        if not _list_clients_without_key(run):
            return

        delivery = _KeyDelivery(server, self._kind, self._control_size)  # may reset all keys
        pending_ids = _list_clients_without_key(run)
        lost_count = len(pending_ids) - initial_pending_count
        if lost_count:
            logger.warning(
                "A key or a sealed file is lost: issuing new keys to %d clients", lost_count
            )
        try:
            delivery.deliver_keys(pending_ids)
        finally:
            _aggregate_encrypted_evaluations(run)
            run.commit()

        failed_ids = _list_clients_without_key(run)
        if failed_ids:
            raise RunError(
                f"no key reached client {', '.join(map(str, failed_ids))}; `fl-crypt resume`"
                f" repeats the delivery. Last cause: {run.results['faults'][-1]['reason']}"
            )


@dataclass(frozen=True)
class _DeliveryResult:
    """A client's reply to a key delivery.

    Attributes:
        reply: The key's id, and the encrypted evaluations.
        personalized_model: The client's sealed tensors with its personalised values merged in,
            which the server cannot open. None if the reply has none.
    """

    reply: KeyDeliveryReply
    personalized_model: bytes | None

    @classmethod
    def from_records(cls, content: RecordDict) -> Self:
        model = get_record(content, SEALED_RECORD, ArrayRecord).get("model")
        return cls(KeyDeliveryReply.from_records(content), None if model is None else model.data)


class _KeyDelivery:
    """Generates, seals and sends the keys of one attempt, and stores the clients' sealed models.

    The constructor seals the shared tensors, unless the stored file is usable. Sealing them resets
    every client's key.
    """

    def __init__(self, server: ServerState, kind: KeyKind, control_size: int) -> None:
        self._context = server.context
        self._run = server.context.run
        self._clients = server.context.client_manager.clients
        self._models = server.models
        self._kind = kind
        self._is_personalized: bool = server.results["personal"]
        self._identity = Keystore(server.config.keystore, SERVER_PARTY).identity
        self._in_flight_models: dict[int, bytes] = {}  # sealed, by client id

        self._key_dependent_names = list(self._encrypt_tensors(Key.generate(kind)))
        stages = tuple(dict.fromkeys(map(_get_stage, self._key_dependent_names)))
        self._request = KeyDeliveryRequest(stages=stages, control_size=control_size)
        plaintext_tensors = {
            name: tensor
            for name, tensor in self._models.state_dict().items()
            if name in self._key_dependent_names
        }
        self._reference = sealed_model.serialize_tensors(plaintext_tensors)

        shared_file = self._load_shared_file() or self._create_shared_file()
        self._shared_file = wrap_bytes(shared_file)
        self._content_key = SealedFile(shared_file, "body").unwrap_content_key(self._identity)

    def deliver_keys(self, client_ids: Sequence[int]) -> None:
        """Send a new key to each client. One that fails is left without a `key_id`."""
        logger.info("Encrypting the model for %d clients", len(client_ids))
        thread_count = min(count_usable_cores(), _MAX_THREAD_COUNT)
        with open_torch_thread_pool(thread_count) as pool:
            sealed_files = parallel_map(
                pool, self._seal_client_files, client_ids, prefetch_count=2 * thread_count
            )
            self._collect_results(client_ids, map(self._create_query, client_ids, sealed_files))

    def _collect_results(self, client_ids: Sequence[int], queries: Iterable[Query]) -> None:
        total_count = sum(self._clients[client_id].test_examples for client_id in client_ids)
        get_reporter().start_task("Encrypted evaluation", total_count)
        results = self._context.client_manager.query_clients(
            QueryType.KEY_DELIVERY,
            queries,
            _DeliveryResult,
            step="key delivery",
            validate_reply=self._validate_result,
            max_in_flight=_MAX_KEYS_IN_FLIGHT,
        )
        completed_count = 0
        timer = CommitTimer()  # with many clients, a commit takes longer than a key delivery
        for client_id, result in results:
            sent_model = self._in_flight_models.pop(client_id)
            if not isinstance(result, Fault):
                self._store_result(client_id, result, sent_model)
            if timer.is_commit_due():
                with timer.measure_commit():
                    self._run.commit()
            completed_count += self._clients[client_id].test_examples
            get_reporter().set_completed(completed_count)

    def _load_shared_file(self) -> bytes | None:
        """Return the stored shared file, if a client depends on it and this server can open it."""
        if not any(client["key_id"] for client in self._run.results["clients"]):
            return None
        shared_file = self._run.verify_file(SEALED_BODY_FILE).read_bytes()
        server_fingerprint = compute_key_fingerprint(self._identity.public_key())
        is_recipient = SealedFile(shared_file, "body").header.recipient == server_fingerprint
        return shared_file if is_recipient else None

    def _create_shared_file(self) -> bytes:
        """Seal the shared tensors under a new content key, which invalidates all client files."""
        for client in self._clients:
            self._context.reset_client_key(client.client_id)
            self._run.stage_removal(get_client_model_path(client.client_id))

        task = self._context.client_manager.task
        # Without a pixel range, an export scales high-bit-depth images like reader version 1.
        uses_first_reader = self._context.config.data.source.get("rules", 1) == 1
        description = {
            "task": task.model_dump(exclude={"pixel_range"} if uses_first_reader else None)
        }
        for stage in self._request.stages:
            description[stage] = self._context.mode.describe(stage, self._models[stage], task)
        shared_tensors = {
            name: tensor
            for name, tensor in self._models.state_dict().items()
            if name not in self._key_dependent_names and _get_stage(name) in self._request.stages
        }
        shared_file = sealed_model.seal_model(
            shared_tensors, json.dumps(description), self._identity.public_key(), "body"
        )
        self._run.stage_bytes(SEALED_BODY_FILE, shared_file)
        return shared_file

    def _encrypt_tensors(self, key: Key) -> sealed_model.Tensors:
        return get_key_dependent_tensors(self._context.mode, self._models, key)

    def _seal_client_files(self, client_id: int) -> dict[str, Array]:
        """Generate a client's key, and return its sealed files by kind. This is thread-safe."""
        key = Key.generate(self._kind)
        recipient = X25519PublicKey.from_public_bytes(self._clients[client_id].public_key)
        tensors = self._encrypt_tensors(key)
        files = {
            "key": seal_key(key, recipient),
            "model": sealed_model.seal_client_tensors(
                tensors, self._content_key, recipient, key.id
            ),
        }
        if self._needs_model(client_id):
            # The client compares with these. Decrypted tensors would share any bug in encryption.
            files["reference"] = seal(self._reference, recipient, "reference")
        return {"body": self._shared_file} | {
            kind: wrap_bytes(data) for kind, data in files.items()
        }

    def _create_query(self, client_id: int, sealed_files: dict[str, Array]) -> Query:
        self._in_flight_models[client_id] = sealed_files["model"].data
        attachments: Records = {}
        if self._is_personalized:  # the client merges its personalised values into these weights
            attachments |= self._context.get_weight_records(VIT)
        if not self._needs_model(client_id):
            sealed_files = {"key": sealed_files["key"]}
        attachments[SEALED_RECORD] = ArrayRecord(sealed_files)
        return Query(client_id, self._request, attachments)

    def _needs_model(self, client_id: int) -> bool:
        """Return whether the client has test images, or personalised values to merge."""
        return self._clients[client_id].test_examples > 0 or self._is_personalized

    def _validate_result(self, client_id: int, result: _DeliveryResult) -> None:
        key_id = result.reply.key_id
        if not _is_sealed_for_key(self._in_flight_models[client_id], key_id):
            raise ProtocolError("it confirmed another key than the one that it was sent")
        expected_stages = self._request.stages if self._clients[client_id].test_examples else ()
        if set(result.reply.comparisons) != set(expected_stages):
            raise ProtocolError("it did not evaluate the encrypted model")
        if self._is_personalized and not _is_sealed_for_key(result.personalized_model, key_id):
            raise ProtocolError("it did not seal its personalised model")

    def _store_result(self, client_id: int, result: _DeliveryResult, sent_model: bytes) -> None:
        client_model = result.personalized_model if self._is_personalized else sent_model
        assert client_model is not None
        self._run.stage_bytes(get_client_model_path(client_id), client_model)
        evaluations = result.reply.model_dump()["comparisons"]
        self._run.results_dict["clients"][client_id] |= {
            **evaluations.get(VIT, create_empty_comparison()),
            "key_id": result.reply.key_id,
            "models": evaluations,
        }


def _list_clients_without_key(run: StoredRun) -> list[int]:
    return [client["id"] for client in run.results["clients"] if not client["key_id"]]


def _find_clients_with_lost_key(context: ServerContext) -> list[int]:
    """Return the clients that were given a key, but have lost it or one of their sealed files."""
    run = context.run
    key_ids = {
        client["id"]: client["key_id"] for client in run.results["clients"] if client["key_id"]
    }
    queries = [
        Query(client_id, KeyQuery(key_id=key_id))
        for client_id, key_id in key_ids.items()
        if run.has_file(SEALED_BODY_FILE) and run.has_file(get_client_model_path(client_id))
    ]
    replies = context.client_manager.query_clients(
        QueryType.HAS_KEY, queries, KeyQuery, step="key check"
    )
    # A client that does not reply is not known to have lost its key, so it keeps its model.
    intact_ids = {
        client_id
        for client_id, reply in replies
        if isinstance(reply, Fault) or reply.key_id == key_ids[client_id]
    }
    return [client_id for client_id in key_ids if client_id not in intact_ids]


def _is_sealed_for_key(client_model: bytes | None, key_id: str) -> bool:
    """Return whether `client_model` is a sealed file whose header names the key `key_id`."""
    with suppress(InputError):
        return (
            client_model is not None and SealedFile(client_model, "model").header.key_id == key_id
        )
    return False


def _get_stage(tensor_name: str) -> str:
    return tensor_name.partition(".")[0]


def _aggregate_encrypted_evaluations(run: StoredRun) -> None:
    """Pool the clients' encrypted evaluations into the run's final and per-model results."""
    clients = run.results["clients"]
    test_counts = [client["test_examples"] for client in clients]
    run.results["final"] = aggregate_comparisons(clients, test_counts)
    for stage, model_result in run.results_dict["models"].items():
        evaluations = [
            client.get("models", {}).get(stage, create_empty_comparison()) for client in clients
        ]
        pooled = aggregate_comparisons(evaluations, test_counts)
        if pooled["encrypted_accuracy"] is not None:
            model_result |= {"encrypted": True, **pooled}
