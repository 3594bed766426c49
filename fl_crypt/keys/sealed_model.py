"""Tensors and models as the payload of sealed files, in the safetensors format.

A run's encrypted model is stored in two parts. The shared tensors, which no cipher key changes, are
in one file of kind `body`. Each client's key-dependent tensors are in a file of kind `model`. The
shared tensors are as confidential as the whole model, so their content key is stored inside each
client's file.
"""

import safetensors.torch
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fl_crypt.keys.sealing import SealedFile, seal
from fl_crypt.system.errors import InputError

Tensors = dict[str, torch.Tensor]

# The names of the uint8 tensors that store metadata.
_SHARED_CONTENT_KEY_NAME = "__body_key__"
_DESCRIPTION_NAME = "__description__"


def seal_model(
    tensors: Tensors,
    description: str,
    recipient: X25519PublicKey,
    kind: str,
    key_id: str | None = None,
) -> bytes:
    """Return a sealed file whose payload `deserialize_model` reads.

    Args:
        tensors: The model's state dict, or a part of it.
        description: The JSON from which the model is rebuilt.
        recipient: The recipient's public key.
        kind: The sealed file's kind.
        key_id: The id of the cipher key that `tensors` are encrypted with, if any.
    """
    return seal(serialize_model(tensors, description), recipient, kind, key_id)


def seal_client_tensors(
    tensors: Tensors, shared_content_key: bytes, recipient: X25519PublicKey, key_id: str
) -> bytes:
    """Return a sealed file of kind `model`.

    Args:
        tensors: The client's key-dependent tensors.
        shared_content_key: The content key of the file of shared tensors.
        recipient: The client's public key.
        key_id: The id of the client's cipher key.
    """
    payload = serialize_tensors(
        {**tensors, _SHARED_CONTENT_KEY_NAME: _convert_to_tensor(shared_content_key)}
    )
    return seal(payload, recipient, "model", key_id)


def open_model(
    client_file: SealedFile, shared_file: SealedFile, identity: X25519PrivateKey
) -> tuple[Tensors, str]:
    """Return the complete state dict of a client's encrypted model, and its description.

    Args:
        client_file: The client's file of kind `model`.
        shared_file: The run's file of kind `body`.
        identity: The client's private key.
    """
    client_tensors = open_tensors(client_file, identity)
    content_key = pop_shared_content_key(client_tensors)
    shared_tensors, description = deserialize_model(shared_file.read_payload(content_key))
    return shared_tensors | client_tensors, description


def open_tensors(sealed_file: SealedFile, identity: X25519PrivateKey) -> Tensors:
    """Return all tensors in `sealed_file`, including those that store metadata."""
    return deserialize_tensors(sealed_file.open(identity))


def pop_shared_content_key(client_tensors: Tensors) -> bytes:
    """Remove the content key that `seal_client_tensors` added, and return it."""
    return _pop_bytes(client_tensors, _SHARED_CONTENT_KEY_NAME)


def serialize_model(tensors: Tensors, description: str) -> bytes:
    """Return `tensors` and the string `description` in the safetensors format."""
    return serialize_tensors(
        {**tensors, _DESCRIPTION_NAME: _convert_to_tensor(description.encode())}
    )


def deserialize_model(payload: bytes) -> tuple[Tensors, str]:
    """Return the tensors and the description that `serialize_model` stored in `payload`."""
    tensors = deserialize_tensors(payload)
    description = _pop_bytes(tensors, _DESCRIPTION_NAME).decode(errors="replace")
    return tensors, description


def serialize_tensors(tensors: Tensors) -> bytes:
    """Return `tensors` in the safetensors format."""
    return safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})


def deserialize_tensors(payload: bytes) -> Tensors:
    """Return the tensors in a sealed file's `payload`, or raise InputError if it is malformed."""
    try:
        return safetensors.torch.load(payload)
    except safetensors.SafetensorError as error:
        raise InputError(f"a sealed file contains no readable tensors: {error}") from None


def _convert_to_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _pop_bytes(tensors: Tensors, name: str) -> bytes:
    if name not in tensors:
        raise InputError(f"a sealed file lacks the tensor {name}")
    return tensors.pop(name).view(torch.uint8).numpy().tobytes()
