"""The Flower ClientApp, which is the same in every runtime: one handler for each message type.

The handlers that need torch import their modules lazily, so that the others reply without it.
"""

import functools
from collections.abc import Callable

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from clients.context import ClientContext
from fl_crypt.privacy.accounting import load_or_create_accountant_state
from fl_crypt.protocol.error_replies import create_error_reply
from fl_crypt.protocol.messages import (
    ClientInfo,
    KeyQuery,
    QueryType,
    Records,
    ShareRequest,
    get_task,
)
from fl_crypt.runs.error_log import log_exception
from fl_crypt.runs.integrity import fingerprint_shard, has_key
from fl_crypt.runtimes.flower import is_called_by_flower
from fl_crypt.system.environment import pause_gc
from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import get_error_code, set_default_error_code
from fl_crypt.system.process_state import claim_process

app = ClientApp()


def _wrap_handler(
    handler: Callable[[ClientContext, RecordDict], Records],
) -> Callable[[Message, Context], Message]:
    """Return a Flower handler that replies with `handler`'s records, or with an error code.

    No exception may escape: Flower would send its text, which may be private, to the server.
    """

    @functools.wraps(handler)
    def handle_message(message: Message, flower_context: Context) -> Message:
        message_type = message.metadata.message_type
        log_directory = None
        if is_called_by_flower():
            claim_process()
        try:
            client = ClientContext(message.content, flower_context.node_config)
            log_directory = client.error_log_directory
            is_handshake = message_type == QueryType.CLIENT_INFO.message_type
            with client.create_data_pins(is_starting=is_handshake).activate():
                return Message(RecordDict(handler(client, message.content)), reply_to=message)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # including SystemExit, and a Rust extension's panic
            log_exception(error, message_type, log_directory)
            return create_error_reply(message, get_error_code(error))

    return handle_message


@app.query(QueryType.CLIENT_INFO)
@_wrap_handler
def handle_handshake(client: ClientContext, content: RecordDict) -> Records:
    """Reply with this client's identity, a summary of its data, and its stored states."""
    data = client.data
    config = client.config
    salt = client.state_store.get_salt(create=True) if config.privacy else None
    fingerprint = fingerprint_shard(data, salt)
    if client.run_context.secure:
        fingerprint["label_counts"] = None
    with set_default_error_code(ErrorCode.KEYSTORE_UNUSABLE):
        public_key = client.keystore.identity.public_key().public_bytes_raw()
    state_checksums = tuple(client.state_store.list_valid_checksums())
    ledger = None
    if config.privacy:
        ledger = load_or_create_accountant_state(client.ledger_path, config, len(data.train))
    return ClientInfo(
        client_id=client.client_id,
        public_key=public_key,
        task=get_task(data),
        validation_examples=len(data.validation or ()),
        site=data.sites[0] if len(data.sites) == 1 else None,
        state_checksums=state_checksums,
        ledger=ledger,
        **fingerprint,
    ).to_records()


@app.train()
@app.evaluate()
@_wrap_handler
def handle_round(client: ClientContext, content: RecordDict) -> Records:
    """Evaluate the global model, train it, or both."""
    with pause_gc():
        from clients.update import run_client_update

    return run_client_update(client, content)


@app.query(QueryType.SHARES)
@_wrap_handler
def handle_share_request(client: ClientContext, content: RecordDict) -> Records:
    """Reveal shares for finished secure aggregation sessions, and advertise keys for new ones."""
    with set_default_error_code(ErrorCode.SECURE_AGGREGATION_FAILED):
        request = ShareRequest.from_records(content)
        return client.secagg_client.handle_share_request(request).to_records()


@app.query(QueryType.HAS_KEY)
@_wrap_handler
def handle_key_query(client: ClientContext, content: RecordDict) -> Records:
    """Reply whether this client can still open a key that it was given."""
    key_id = KeyQuery.from_records(content).key_id
    return KeyQuery(key_id=key_id if has_key(client.keystore, str(key_id)) else None).to_records()


@app.query(QueryType.KEY_DELIVERY)
@_wrap_handler
def handle_key_delivery(client: ClientContext, content: RecordDict) -> Records:
    """Store a key, and evaluate the model that is encrypted under it."""
    with pause_gc():
        from clients.key_delivery import accept_key

    return accept_key(client, content)


@app.query(QueryType.ROBUSTNESS)
@_wrap_handler
def handle_robustness_query(client: ClientContext, content: RecordDict) -> Records:
    """Attack the final models on this client's test images."""
    with pause_gc():
        from clients.queries import attack_models

    return attack_models(client, content).to_records()


@app.query(QueryType.MODE)
@_wrap_handler
def handle_mode_query(client: ClientContext, content: RecordDict) -> Records:
    """Forward a hook's query to the client mode."""
    with pause_gc():
        from clients.queries import answer_mode_query

    return answer_mode_query(client, content).to_records()
