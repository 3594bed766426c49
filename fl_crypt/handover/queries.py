"""The client's first step: encrypting images into a sealed query file.

With block-wise encryption, each frame of a query file is a safetensors file with a batch of images.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
from pydantic import BaseModel, ValidationError

from fl_crypt.cipher.images import encrypt_images
from fl_crypt.data.images.bit_depth import PixelRange, parse_pixel_range
from fl_crypt.data.images.discovery import expand_image_paths
from fl_crypt.homomorphic.client import encrypt_queries
from fl_crypt.homomorphic.file_formats import PUBLIC_PARAMETERS_KIND
from fl_crypt.keys import filename_map, sealed_model
from fl_crypt.keys.keystore import Keystore, find_recipient_keystore, open_key, read_public_key
from fl_crypt.keys.sealing import SealedFile, open_sealed_file, write_frames
from fl_crypt.models.preprocessing import InputSpec
from fl_crypt.system import files, progress
from fl_crypt.system.errors import InputError

_IMAGES_PER_FRAME = 16


class _QueryBatchMetadata(BaseModel):
    """The description of one frame: its images' aliases, and how they were preprocessed."""

    names: list[str]
    input: InputSpec


def encrypt(
    images: str | Path | Sequence[str | Path],
    output: str | Path,
    *,
    key: str | Path,
    to: str | Path,
    send_keys: bool = False,
    keystore: str | Path | None = None,
    pixel_range: Sequence[float] | None = None,
) -> int:
    """As the client: encrypt images for an exported model.

    Args:
        images: An image file or a directory, or a list of them. Their names stay in the keystore.
        output: The new query file.
        key: The `key.sealed` that `export` wrote.
        to: The provider's public key, or a file that contains it.
        send_keys: For a homomorphic student, the evaluation keys are included with the queries
            until the provider has replied once. True includes them again after that.
        keystore: The directory of your keys. None is the default keystore.
        pixel_range: The values of black and white, such as `(0, 4095)`, in files of more than
            8 bits that declare no bit depth. By default it is the model's range, and a file
            that does not fit it is rejected.

    Returns:
        The number of images.

    Raises:
        InputError: `output` exists, an image cannot be read, or `key` is not sealed to an identity
            in `keystore`.
    """
    provider_key = read_public_key(to)
    image_paths = expand_image_paths(images)
    file_range = parse_pixel_range(pixel_range)
    output_path = Path(output)
    files.validate_new_file(output_path)

    with open_sealed_file(Path(key), "key", PUBLIC_PARAMETERS_KIND) as key_file:
        client_keystore = find_recipient_keystore(key_file, keystore)
        if key_file.header.kind == PUBLIC_PARAMETERS_KIND:
            encrypt_queries(
                image_paths,
                output_path,
                key_file,
                client_keystore,
                provider_key,
                file_range,
                send_keys=send_keys,
            )
        elif send_keys:
            raise InputError(
                f"{key} is for block-wise encryption, which has no evaluation keys; remove"
                " --send-keys"
            )
        else:
            _encrypt_blockwise(
                image_paths, output_path, key_file, client_keystore, provider_key, file_range
            )
    return len(image_paths)


def deserialize_query_batch(
    frame: bytes, expected_spec: InputSpec, file_name: object
) -> tuple[list[str], torch.Tensor]:
    """Return the aliases and the block-wise encrypted NCHW images in one frame of a query file.

    Args:
        frame: The decrypted frame.
        expected_spec: The preprocessing of the model that will classify the images.
        file_name: The query file's name in error messages.

    Raises:
        InputError: The frame is malformed, or its images were preprocessed for another model.
    """
    tensors, metadata_json = sealed_model.deserialize_model(frame)
    try:
        metadata = _QueryBatchMetadata.model_validate_json(metadata_json)
        images = tensors["images"]
    except (ValidationError, KeyError):
        raise InputError(f"{file_name} does not contain batches of queries") from None
    # A client's ViT and SEDA student share a key, but have different block sizes.
    expected_shape = (len(metadata.names), 3, *expected_spec.size)
    if metadata.input != expected_spec or images.shape != expected_shape:
        raise InputError(f"{file_name} was prepared for another model; use this model's key.sealed")
    return metadata.names, images.float()


def _encrypt_blockwise(
    image_paths: list[Path],
    output_path: Path,
    key_file: SealedFile,
    keystore: Keystore,
    provider_key: X25519PublicKey,
    file_range: PixelRange | None,
) -> None:
    cipher_key, input_spec_fields = open_key(key_file, keystore.existing_identity)
    if not input_spec_fields:
        raise InputError(
            f"{key_file.name} describes no model input; use the key.sealed that `fl-crypt export`"
            " writes"
        )
    input_spec = InputSpec.model_validate(input_spec_fields)
    request_id = filename_map.store_filenames(keystore, image_paths)

    def generate_frames() -> Iterator[bytes]:
        progress.get_reporter().start_task("Encrypting", len(image_paths))
        for start in range(0, len(image_paths), _IMAGES_PER_FRAME):
            batch_paths = image_paths[start : start + _IMAGES_PER_FRAME]
            images = input_spec.load_batch(batch_paths, file_range)
            encrypted_images = encrypt_images(images, cipher_key, input_spec.patch_size)
            indices = range(start, start + len(batch_paths))
            aliases = [filename_map.format_alias(request_id, index) for index in indices]
            metadata_json = _QueryBatchMetadata(names=aliases, input=input_spec).model_dump_json()
            yield sealed_model.serialize_model({"images": encrypted_images}, metadata_json)

    write_frames(output_path, generate_frames(), provider_key, "queries", cipher_key.id)
