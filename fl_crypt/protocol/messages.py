"""The typed records of which requests and replies consist.

A round is a Flower `train` message, or an `evaluate` message for a client that only evaluates.
Every other request is a `query` message with one of the actions in `QueryType`.

Secure aggregation (Bonawitz et al. 2017; Bell et al. 2020 for many clients) has three phases:

1. Each client advertises a fresh mask key, and shares of its two seeds, sealed to its neighbours.
2. Each client sends its values under a self mask, and one pairwise mask for each neighbour.
3. Each contributor reveals one share for each neighbour: of the self mask's seed if the neighbour
   contributed too, and of the mask key's seed if it dropped out.

Phase 3 of one round and phase 1 of the next use the same `ShareRequest`.
"""

from enum import StrEnum
from typing import Annotated, Any, Literal, Self, TypeVar

from flwr.app import ArrayRecord, ConfigRecord, MessageType, MetricRecord, RecordDict
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from fl_crypt.system.error_codes import ErrorCode
from fl_crypt.system.errors import FlCryptError

MIN_SECURE_CLIENTS = 3
SEALED_RECORD = "sealed"  # the name of the record with a key delivery's sealed files
VERSION_HINT = "check that the server and the sites have the same fl-crypt version"

# Flower records by name: the content of a message, or a part of it.
Records = dict[str, Any]

RecordT = TypeVar("RecordT", ArrayRecord, ConfigRecord, MetricRecord)

Proportion = Annotated[float, Field(ge=0, le=1)]
Token = Annotated[str, Field(pattern=r"^[0-9a-f]{8,64}$")]  # safe as a file name
PublicKey = Annotated[bytes, Field(min_length=32, max_length=32)]
SeedShare = Annotated[bytes, Field(min_length=16, max_length=16)]
SealedShares = Annotated[bytes, Field(max_length=128)]


class ProtocolError(FlCryptError):
    """A message is missing, malformed, or inconsistent with its request."""


class QueryType(StrEnum):
    """The action of a Flower `query` message, which selects the client's handler."""

    CLIENT_INFO = "hello"  # the same in every version, so that any client can report a mismatch
    SHARES = "shares"
    HAS_KEY = "has_key"
    KEY_DELIVERY = "key"
    ROBUSTNESS = "robustness"
    MODE = "mode"

    @property
    def message_type(self) -> str:
        """The full Flower message type, such as `query.shares`."""
        return f"{MessageType.QUERY}.{self.value}"


class JsonRecord(BaseModel):
    """A small immutable value that is transmitted as JSON, by default under its class name."""

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, ser_json_bytes="hex", val_json_bytes="hex"
    )

    def to_records(self, name: str | None = None) -> Records:
        """Serialise this value as one record, named `name` or after its class."""
        return {name or type(self).__name__: ConfigRecord({"json": self.model_dump_json()})}

    @classmethod
    def from_records(cls, content: RecordDict, name: str | None = None) -> Self:
        """Parse the value that `to_records` put into a message.

        Args:
            content: The content of the message.
            name: The name of the record. None is the class name.

        Raises:
            ProtocolError: If the record is missing or invalid.
        """
        text = get_record(content, name or cls.__name__, ConfigRecord).get("json")
        if not isinstance(text, str):
            raise ProtocolError(
                f"the {cls.__name__} record is missing; {VERSION_HINT}",
                code=ErrorCode.INVALID_REQUEST,
            )
        try:
            return cls.model_validate_json(text, strict=True)
        except ValidationError as error:
            details = error.errors()[0]  # its `input` is the sender's text, so it is not quoted
            field_path = ".".join(map(str, (cls.__name__, *details["loc"][:1])))
            raise ProtocolError(
                f"{field_path} is invalid: {details['msg']}", code=ErrorCode.INVALID_REQUEST
            ) from None

    @classmethod
    def find_in(cls, content: RecordDict, name: str | None = None) -> Self | None:
        """Like `from_records`, but return None if the message has no such record."""
        if (name or cls.__name__) not in content:
            return None
        return cls.from_records(content, name)


# The handshake, and the records that accompany every later request.


class Task(JsonRecord):
    """The classification task: the classes, and the format of the images."""

    classes: tuple[str, ...]
    image_shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    scored_split: Literal["test", "validation"] = "test"
    pixel_range: tuple[float, float] | None = None


class RunContext(JsonRecord):
    """The part of every request that identifies the run.

    Attributes:
        protocol_version: Increment it with any incompatible change to the messages. A client with
            another version then replies with `ErrorCode.INVALID_REQUEST`.
        config: The run's config, as JSON.
        run_id: The same for every attempt at the run.
        attempt: New for each start and resume, so that no process reuses what it has cached.
        secure: Whether the run uses secure aggregation.
        task: None until the server has reconciled the clients' tasks.
        reuse_data: Whether a client keeps the data that it pinned in the previous attempt.
    """

    protocol_version: Literal[1] = 1
    config: str
    run_id: Token
    attempt: Token
    secure: bool
    task: Task | None = None
    reuse_data: bool = False


class AccountantState(JsonRecord):
    """A client's DP-SGD parameters, and the number of local rounds (`turns`) that it has spent."""

    format: Literal[1] = 1
    noise_multiplier: Annotated[float, Field(gt=0)]
    sample_rate: Annotated[float, Field(gt=0, le=1)]
    steps_per_turn: PositiveInt
    turns: NonNegativeInt


class ClientInfo(JsonRecord):
    """A client's handshake reply: its identity, a summary of its data, and its stored states.

    Under secure aggregation or DP-SGD, `label_counts` is None. Under DP-SGD, `data_tag`, a hash
    with a secret salt, replaces `data_sha256`.
    """

    client_id: NonNegativeInt
    public_key: PublicKey
    task: Task
    train_examples: PositiveInt
    test_examples: NonNegativeInt
    validation_examples: NonNegativeInt
    label_counts: tuple[NonNegativeInt, ...] | None
    data_sha256: Token | None
    data_tag: Token | None
    ledger: AccountantState | None
    site: Annotated[str, Field(max_length=255)] | None
    state_checksums: tuple[Token, ...]

    @model_validator(mode="after")
    def _validate_label_counts(self) -> Self:
        if self.label_counts is not None and len(self.label_counts) != len(self.task.classes):
            raise ValueError("label_counts must have one entry for each of task.classes")
        return self


class ClientStateRef(JsonRecord):
    """Identifies the stored client states that belong to the weights in a request.

    Attributes:
        checksum_by_stage: The state from the client's last accepted update in each stage.
        retained_checksums: States that the client must not delete, as the run may return to them.
    """

    checksum_by_stage: dict[str, Token] = {}
    retained_checksums: tuple[Token, ...] = ()


class FrozenWeightsDigest(JsonRecord):
    """The hash of the weights that `train.mode` freezes, which are not transmitted."""

    sha256: str | None


# Training and evaluation.


class TrainRequest(JsonRecord):
    """Requests a model update for one round of `stage`."""

    stage: str
    round_number: NonNegativeInt


class TrainReply(JsonRecord):
    """Accompanies a model update: the client's hardware, and the checksum of its new state."""

    machine: Annotated[str, Field(pattern=r"^[a-z]{1,16}, (bf16|fp32), threads=[0-9]{1,6}$")]
    state: Token | None


class EvaluateRequest(JsonRecord):
    """Requests an evaluation of the weights in the message, before any training.

    Attributes:
        stage: The stage whose model is evaluated.
        validation: Whether to use the validation split instead of the test split.
        exact: Whether to compute in fp32, whatever `train.precision` is.
        fraction: The fraction of the split to use. The image count is rounded up.
    """

    stage: str
    validation: bool
    exact: bool
    fraction: Proportion = 1.0


class ClassificationCounts(JsonRecord):
    """The outcome of an evaluation. `confusion` has (true, predicted, count) entries.

    Under secure aggregation, `confusion` is empty, and the matrix is among the masked values.
    """

    examples: NonNegativeInt
    correct: NonNegativeInt
    confusion: list[tuple[NonNegativeInt, NonNegativeInt, PositiveInt]]


# Secure aggregation.


class KeyAdvertisement(JsonRecord):
    """A client's mask key, the hash of its self mask's seed, and its sealed shares by holder."""

    mask_key: PublicKey
    seed_sha256: bytes
    shares: dict[int, SealedShares]


class QuantizationParams(JsonRecord):
    """A session's client count and total example count, which determine its fixed-point scale."""

    client_count: PositiveInt
    example_count: PositiveInt


class MaskingRequest(JsonRecord):
    """Tells one client how to mask its values.

    Attributes:
        session_id: The session for which the client has advertised a mask key.
        neighbours: The neighbours' mask keys, by client id.
        quantization: The same for all clients of the session.
        example_count: The client's own example count, which bounds its values.
    """

    session_id: Token
    neighbours: dict[int, PublicKey]
    quantization: QuantizationParams
    example_count: NonNegativeInt

    @staticmethod
    def get_record_name(values_name: str) -> str:
        """Return the name of the record with the masking request for the values `values_name`."""
        return f"{values_name}/masking"


class UnmaskingRequest(JsonRecord):
    """The sealed shares that a client holds, by owner, and the owners that have contributed."""

    shares: dict[int, SealedShares]
    contributors: frozenset[int]


class ShareRequest(JsonRecord):
    """Ends some sessions and prepares others. Both fields are keyed by session id.

    Attributes:
        unmask: The shares to reveal.
        prepare: The identity keys of the clients that will hold the recipient's shares.
    """

    unmask: dict[Token, UnmaskingRequest]
    prepare: dict[Token, dict[int, PublicKey]]


class ShareReply(JsonRecord):
    """By session id: the revealed shares by owner, and the advertisements for new sessions."""

    revealed_shares: dict[Token, dict[int, SeedShare]]
    advertisements: dict[Token, KeyAdvertisement]


# The hooks' queries.


class ModeQuery(JsonRecord):
    """A hook's query to the client mode, or the mode's reply."""

    name: str
    values: dict[str, JsonValue]


class KeyQuery(JsonRecord):
    """Asks whether a client can open the key `key_id`. The reply has the same id, or None."""

    key_id: Token | None


class KeyDeliveryRequest(JsonRecord):
    """Accompanies the `SEALED_RECORD` with a client's key and its encrypted model.

    Attributes:
        stages: The stages whose models are encrypted.
        control_size: The maximum image count for the no-key and wrong-key baselines.
    """

    stages: tuple[str, ...]
    control_size: PositiveInt


class EncryptedEvaluation(JsonRecord):
    """A model's accuracy on one client's test split: plaintext, encrypted, and two baselines."""

    plain_accuracy: Proportion
    encrypted_accuracy: Proportion
    max_logit_difference: Annotated[float, Field(ge=0)]
    no_key_accuracy: Proportion
    wrong_key_accuracy: Proportion


class KeyDeliveryReply(JsonRecord):
    """Confirms a key. `comparisons` is by stage, and empty for a client without test images."""

    key_id: str
    comparisons: dict[str, EncryptedEvaluation]


def get_task(dataset: object) -> Task:
    """Return the task of `dataset`, which is a `fl_crypt.data.dataset.Dataset`."""
    return Task.model_validate(dataset, from_attributes=True)


def get_share_threshold(holder_count: int) -> int:
    """Return how many of `holder_count` shares reconstruct a seed: a majority."""
    return holder_count // 2 + 1


def get_record(content: RecordDict, name: str, record_type: type[RecordT]) -> RecordT:
    """Return the record `name`, or an empty one if it is missing or not a `record_type`.

    Use this instead of Flower's `content.array_records` and its siblings. They create a reference
    cycle, which keeps a message's weights in memory until the next garbage collection.
    """
    record = content.get(name)
    return record if isinstance(record, record_type) else record_type()
