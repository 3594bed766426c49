"""The client's steps: generating the keys, encrypting images, and decrypting predictions."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

from fl_crypt.data.images.bit_depth import PixelRange
from fl_crypt.homomorphic.circuit import pack_image, unpack_logits
from fl_crypt.homomorphic.ckks import (
    CkksSecretKey,
    EvaluationKeys,
    get_scheme,
    serialize_seal_object,
)
from fl_crypt.homomorphic.file_formats import (
    PREDICTIONS_KIND,
    QUERIES_KIND,
    SECRET_KEY_KIND,
    SHORT_ID_LENGTH,
    PredictionsRecord,
    PublicParameters,
    QueriesRecord,
    SecretKeyRecord,
    compute_fingerprint,
)
from fl_crypt.keys import filename_map
from fl_crypt.keys.keystore import Keystore, find_recipient_keystore
from fl_crypt.keys.sealing import (
    SealedFile,
    compute_key_fingerprint,
    open_sealed_file,
    read_frames,
    write_frames,
)
from fl_crypt.system import files, progress
from fl_crypt.system.errors import InputError

_DECODE_BATCH_SIZE = 16
_PROBABILITY_DIGITS = 3  # further digits are CKKS noise, which leaks information on the secret key


class DecryptedLabel(NamedTuple):
    """An image's most likely class name, and the probability of that class."""

    label: str
    probability: float


class ClientKeys:
    """A client's CKKS keys for one model, loaded from its keystore, where they are sealed.

    Args:
        keystore: The client's keystore.
        model_id: The model's fingerprint.

    Raises:
        InputError: `keystore` has no keys for this model.
    """

    def __init__(self, keystore: Keystore, model_id: str) -> None:
        self._path = _get_secret_key_path(keystore, model_id)
        if not self._path.is_file():
            raise InputError(
                f"the keystore {keystore.directory} has no secret key for model {model_id}"
            )
        with open_sealed_file(self._path, SECRET_KEY_KIND) as sealed_file:
            frames = read_frames(sealed_file, keystore.existing_identity)
            self.parameters = SecretKeyRecord.read_from(frames, sealed_file.name).ticket
            secret_key_frame, *evaluation_key_frames = frames
        scheme = get_scheme(self.parameters.depth)
        seal_key = scheme.deserialize("SecretKey", secret_key_frame, keystore.directory)
        self.secret_key = CkksSecretKey(scheme, seal_key)
        self.evaluation_keys = EvaluationKeys(*evaluation_key_frames)
        self.fingerprint = compute_fingerprint(*self.evaluation_keys)

    @classmethod
    def load_or_generate(cls, keystore: Keystore, parameters: PublicParameters) -> Self:
        """Return the keys for the model of `parameters`, which are generated on first use."""
        model_id = parameters.model
        path = _get_secret_key_path(keystore, model_id)
        public_key = keystore.existing_identity.public_key()
        if not path.exists():
            secret_key = CkksSecretKey(get_scheme(parameters.depth))
            frames = [
                SecretKeyRecord(ticket=parameters).to_frame(),
                serialize_seal_object(secret_key.seal_key, keystore.directory),
                *secret_key.generate_evaluation_keys(),
            ]
            with suppress(FileExistsError):  # a concurrent command stored keys first; use those
                write_frames(path, frames, public_key, SECRET_KEY_KIND, model_id, private=True)
        return cls(keystore, model_id)

    def get_receipt_path(self, provider_fingerprint: str) -> Path:
        """Return the empty marker file that exists once this provider has the evaluation keys."""
        short_id = self.fingerprint[:SHORT_ID_LENGTH]
        return self._path.with_name(f"{short_id}-{provider_fingerprint}.received")


def encrypt_queries(
    image_paths: list[Path],
    output_path: Path,
    parameters_file: SealedFile,
    keystore: Keystore,
    provider_key: X25519PublicKey,
    file_range: PixelRange | None,
    *,
    send_keys: bool,
) -> None:
    """Write a query file with one ciphertext per image.

    Args:
        image_paths: The images. Their names are stored in `keystore`, and are not transmitted.
        output_path: The new file.
        parameters_file: The export's key.sealed, with the model's `PublicParameters`.
        keystore: The client's keystore.
        provider_key: The public key to which the file is sealed.
        file_range: The pixel range of high bit depth files that declare none.
        send_keys: Include the evaluation keys even if this provider has already replied once.
    """
    identity = keystore.existing_identity
    parameter_frames = read_frames(parameters_file, identity)
    parameters = PublicParameters.read_from(parameter_frames, parameters_file.name)
    keys = ClientKeys.load_or_generate(keystore, parameters)
    provider_has_keys = keys.get_receipt_path(compute_key_fingerprint(provider_key)).exists()
    record = QueriesRecord(
        request=filename_map.store_filenames(keystore, image_paths),
        count=len(image_paths),
        reply_to=identity.public_key().public_bytes_raw(),
        keys=keys.fingerprint,
        has_keys=send_keys or not provider_has_keys,
    )

    def generate_frames() -> Iterator[bytes]:
        yield record.to_frame()
        if record.has_keys:
            yield from keys.evaluation_keys
        progress.get_reporter().start_task("Encrypting", len(image_paths))
        for start in range(0, len(image_paths), _DECODE_BATCH_SIZE):
            batch_paths = image_paths[start : start + _DECODE_BATCH_SIZE]
            for image in parameters.input.load_batch(batch_paths, file_range):
                yield keys.secret_key.encrypt(pack_image(image))

    write_frames(output_path, generate_frames(), provider_key, QUERIES_KIND, parameters.model)


def decrypt_labels(
    predictions_path: Path, keystore_root: str | Path | None
) -> dict[str, DecryptedLabel | None]:
    """Decrypt a provider's predictions, and record that it has the evaluation keys.

    Args:
        predictions_path: The sealed file that the provider wrote.
        keystore_root: The directory of the client's keystore. None is the default one.

    Returns:
        Each image's label by its alias, in the order of the queries. The value is None for an
        image that was out of range.

    Raises:
        InputError: The file is corrupt, or the keystore lacks the matching secret key.
    """
    with open_sealed_file(predictions_path, PREDICTIONS_KIND) as sealed_file:
        keystore = find_recipient_keystore(sealed_file, keystore_root)
        frames = read_frames(sealed_file, keystore.existing_identity)
        record = PredictionsRecord.read_from(frames, predictions_path)
        keys = ClientKeys(keystore, record.model)
        if keys.fingerprint != record.keys:
            raise InputError(
                f"{predictions_path} is encrypted under another secret key than the one in"
                f" {keystore.directory}"
            )
        labels = {
            filename_map.format_alias(record.request, index): _decrypt_label(ciphertext, keys)
            for index, ciphertext in enumerate(frames)
        }
    if len(labels) != record.count:
        raise InputError(
            f"{predictions_path} contains {len(labels)} predictions for {record.count} queries"
        )
    files.write_bytes(keys.get_receipt_path(record.provider), b"", private=True)
    return labels


def _get_secret_key_path(keystore: Keystore, model_id: str) -> Path:
    return keystore.directory / f"{model_id}.secret"


def _decrypt_label(ciphertext: bytes, keys: ClientKeys) -> DecryptedLabel | None:
    class_names = keys.parameters.classes
    slots = keys.secret_key.decrypt(ciphertext)
    logits = unpack_logits(slots, len(class_names), keys.parameters.logit_limit)
    if logits is None:
        return None
    probability, class_index = torch.from_numpy(logits).softmax(dim=0).max(dim=0)
    return DecryptedLabel(class_names[class_index], round(probability.item(), _PROBABILITY_DIGITS))
