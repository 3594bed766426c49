"""The kinds of sealed file in homomorphic inference, and the JSON record that begins each.

A file is a sequence of frames, the first of which is its record. The `key_id` in its header is the
fingerprint of the model that it belongs to; for stored evaluation keys, it is their own.
"""

import hashlib
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from fl_crypt.config.schema import Positive
from fl_crypt.homomorphic.packing import MAX_CHANNELS
from fl_crypt.homomorphic.student import IMAGE_SIZE, Widths
from fl_crypt.models.preprocessing import InputSpec
from fl_crypt.system.errors import InputError

MODEL_KIND = "blind-model"
# An export's key.sealed, which contains no key: the client generates its own.
PUBLIC_PARAMETERS_KIND = "blind-key"
QUERIES_KIND = "blind-queries"
PREDICTIONS_KIND = "blind-answers"
SECRET_KEY_KIND = "blind-secret"
EVALUATION_KEYS_KIND = "blind-evaluation-keys"

SHORT_ID_LENGTH = 16

Fingerprint = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
ShortId = Annotated[str, Field(pattern=rf"^[0-9a-f]{{{SHORT_ID_LENGTH}}}$")]


class FileRecord(BaseModel):
    """The first frame of a file.

    Attributes:
        format: The version, which also fixes the architecture, the packing and CKKS's parameters.
    """

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, ser_json_bytes="hex", val_json_bytes="hex"
    )

    format: Literal[1] = 1

    def to_frame(self) -> bytes:
        """Return the record as JSON."""
        return self.model_dump_json().encode()

    @classmethod
    def read_from(cls, frames: Iterator[bytes], file_name: object) -> Self:
        """Consume one frame, and return the record in it.

        Args:
            frames: The remaining frames of the file.
            file_name: The file's name in error messages.

        Raises:
            InputError: The frame is missing, is invalid, or has a newer format.
        """
        try:
            return cls.model_validate_json(read_required_frame(frames, file_name))
        except ValidationError as error:
            if any(detail["loc"] == ("format",) for detail in error.errors()):
                raise InputError(f"{file_name} needs a newer fl-crypt") from None
            raise InputError(f"{file_name} has an invalid record for its kind of file") from None


class ModelRecord(FileRecord):
    """An exported student, followed by its weights as safetensors.

    Attributes:
        widths: The output channels of each convolution.
        classes: The number of classes. The provider does not receive their names.
    """

    widths: Widths
    classes: Annotated[int, Field(gt=0, le=MAX_CHANNELS)]


class PublicParameters(FileRecord):
    """What a client needs to encrypt queries for a model, and to decode its predictions.

    Attributes:
        model: The model's fingerprint.
        depth: The number of linear layers, which selects the CKKS parameters.
        classes: The class names, in the order of the logits.
        input: The model's preprocessing.
        logit_limit: The absolute logit above which an image is out of range.
    """

    model: ShortId
    depth: Annotated[int, Field(ge=4, le=6)]
    classes: Annotated[tuple[str, ...], Field(min_length=1, max_length=MAX_CHANNELS)]
    input: InputSpec
    logit_limit: Positive

    @model_validator(mode="after")
    def _validate_input_size(self) -> Self:
        expected_size = (IMAGE_SIZE, IMAGE_SIZE)
        if self.input.size != expected_size:
            raise ValueError(f"input.size is {self.input.size}, expected {expected_size}")
        return self


class SecretKeyRecord(FileRecord):
    """A client's stored keys, followed by the secret key and the two evaluation keys.

    Attributes:
        ticket: The parameters of the model for which the keys were generated.
    """

    ticket: PublicParameters


class QueriesRecord(FileRecord):
    """A client's request, followed by the two evaluation keys if `has_keys`, then the queries.

    Attributes:
        request: The id under which the client's keystore has the file names.
        count: The number of queries, each of which is one ciphertext.
        reply_to: The client's X25519 public key, to which the predictions are sealed.
        keys: The fingerprint of the evaluation keys.
        has_keys: False if the provider already has the evaluation keys.
    """

    request: ShortId
    count: PositiveInt
    reply_to: Annotated[bytes, Field(min_length=32, max_length=32)]
    keys: Fingerprint
    has_keys: bool


class PredictionsRecord(FileRecord):
    """A provider's reply, followed by one ciphertext of logits for each query.

    Attributes:
        model: The model's fingerprint.
        request: The id of the request.
        count: The number of ciphertexts.
        provider: The fingerprint of the provider, which has stored the evaluation keys.
        keys: The fingerprint of the evaluation keys.
    """

    model: ShortId
    request: ShortId
    count: PositiveInt
    provider: ShortId
    keys: Fingerprint


def compute_fingerprint(*frames: bytes) -> str:
    """Return the hexadecimal SHA-256 of the concatenated SHA-256 digests of `frames`."""
    digests = b"".join(hashlib.sha256(frame).digest() for frame in frames)
    return hashlib.sha256(digests).hexdigest()


def compute_model_id(serialized_weights: bytes) -> str:
    """Return the short fingerprint that identifies a student."""
    return compute_fingerprint(serialized_weights)[:SHORT_ID_LENGTH]


def read_required_frame(frames: Iterator[bytes], file_name: object) -> bytes:
    """Return the next of `frames`, or raise an InputError that names `file_name`."""
    frame = next(frames, None)
    if frame is None:
        raise InputError(f"{file_name} is missing a frame; ask its sender to write it again")
    return frame
