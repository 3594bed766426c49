"""The provider's step: computing encrypted logits from a file of encrypted images."""

from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

from fl_crypt.homomorphic.circuit import compile_circuit
from fl_crypt.homomorphic.ckks import EvaluationKeys, import_sealapi
from fl_crypt.homomorphic.evaluator import evaluate_queries
from fl_crypt.homomorphic.file_formats import (
    EVALUATION_KEYS_KIND,
    PREDICTIONS_KIND,
    QUERIES_KIND,
    FileRecord,
    ModelRecord,
    PredictionsRecord,
    QueriesRecord,
    compute_fingerprint,
    compute_model_id,
    read_required_frame,
)
from fl_crypt.homomorphic.student import HomomorphicStudent
from fl_crypt.keys import sealed_model
from fl_crypt.keys.keystore import Keystore, find_recipient_keystore
from fl_crypt.keys.sealing import (
    SealedFile,
    compute_key_fingerprint,
    open_sealed_file,
    read_frames,
    write_frames,
)
from fl_crypt.system import environment
from fl_crypt.system.errors import InputError, describe_error


def write_encrypted_predictions(
    model_file: SealedFile, queries_path: Path, output_path: Path, keystore_root: str | Path | None
) -> None:
    """Evaluate every query on all cores, and seal the encrypted logits to the client.

    Args:
        model_file: The export's model.sealed.
        queries_path: The client's query file.
        output_path: The new file. Nothing is written if any query fails.
        keystore_root: The directory of the provider's keystore. None is the default one.

    Raises:
        InputError: A file is corrupt, or neither the queries nor the keystore have the client's
            evaluation keys.
    """
    import_sealapi()
    student = _load_student(model_file, find_recipient_keystore(model_file, keystore_root))

    # A first pass authenticates every frame, so that corruption is not found hours later.
    with open_sealed_file(queries_path, QUERIES_KIND) as queries_file:
        keystore = find_recipient_keystore(queries_file, keystore_root)
        identity = keystore.existing_identity
        frame_count = sum(1 for _ in read_frames(queries_file, identity))

    with open_sealed_file(queries_path, QUERIES_KIND) as queries_file:
        frames = read_frames(queries_file, identity)
        request = QueriesRecord.read_from(frames, queries_path)
        key_frame_count = len(EvaluationKeys._fields) if request.has_keys else 0
        if frame_count != 1 + key_frame_count + request.count:
            raise InputError(
                f"{queries_path} does not contain the {request.count} queries that it declares"
            )
        reply = PredictionsRecord(
            model=str(model_file.header.key_id),
            request=request.request,
            count=request.count,
            provider=compute_key_fingerprint(identity.public_key()),
            keys=request.keys,
        )
        if request.has_keys:
            keys = _read_evaluation_keys(frames, request.keys, queries_path)
            _store_evaluation_keys(keystore, keys, request.keys)
        else:
            keys = _load_evaluation_keys(keystore, request.keys)

        client_key = X25519PublicKey.from_public_bytes(request.reply_to)
        encrypted_logits = evaluate_queries(
            compile_circuit(student),
            keys,
            queries=frames,
            query_count=request.count,
            max_process_count=environment.count_usable_cores(),
        )
        with closing(encrypted_logits):
            reply_frames = chain([reply.to_frame()], encrypted_logits)
            write_frames(output_path, reply_frames, client_key, PREDICTIONS_KIND, reply.model)


def _load_student(model_file: SealedFile, keystore: Keystore) -> HomomorphicStudent:
    # The list authenticates the whole file before any frame is used.
    frames = iter(list(read_frames(model_file, keystore.existing_identity)))
    record = ModelRecord.read_from(frames, model_file.name)
    serialized_weights = read_required_frame(frames, model_file.name)
    student = HomomorphicStudent(record.widths, record.classes)
    try:
        student.load_state_dict(sealed_model.deserialize_tensors(serialized_weights))
    except RuntimeError as error:
        raise InputError(f"the sealed model cannot be built: {describe_error(error)}") from error
    if compute_model_id(serialized_weights) != model_file.header.key_id:
        raise InputError(f"the weights in {model_file.name} do not match their fingerprint")
    return student.eval()


def _read_evaluation_keys(
    frames: Iterator[bytes], expected_fingerprint: str, queries_path: Path
) -> EvaluationKeys:
    """Consume the two key frames of a query file.

    Keys are stored by fingerprint, so without this check one client could corrupt another's.
    """
    keys = EvaluationKeys(next(frames), next(frames))
    if compute_fingerprint(*keys) != expected_fingerprint:
        raise InputError(f"the evaluation keys in {queries_path} do not match their fingerprint")
    return keys


def _store_evaluation_keys(keystore: Keystore, keys: EvaluationKeys, fingerprint: str) -> None:
    path = _get_evaluation_keys_path(keystore, fingerprint)
    frames = [FileRecord().to_frame(), *keys]
    public_key = keystore.existing_identity.public_key()
    with suppress(FileExistsError):
        write_frames(path, frames, public_key, EVALUATION_KEYS_KIND, fingerprint, private=True)


def _load_evaluation_keys(keystore: Keystore, fingerprint: str) -> EvaluationKeys:
    path = _get_evaluation_keys_path(keystore, fingerprint)
    if not path.is_file():
        raise InputError(
            f"{keystore.directory} lacks this client's evaluation keys; ask the client to encrypt"
            " the images again with --send-keys"
        )
    with open_sealed_file(path, EVALUATION_KEYS_KIND) as sealed_file:
        frames = read_frames(sealed_file, keystore.existing_identity)
        FileRecord.read_from(frames, path)
        return EvaluationKeys(*frames)


def _get_evaluation_keys_path(keystore: Keystore, fingerprint: str) -> Path:
    return keystore.directory / f"{fingerprint}.evaluation"
