"""The provider's step, which classifies sealed queries, and the client's decoding of the result."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from fl_crypt.handover.predictions import (
    OUT_OF_RANGE,
    Prediction,
    read_predictions,
    write_predictions,
)
from fl_crypt.handover.queries import deserialize_query_batch
from fl_crypt.homomorphic.client import decrypt_labels
from fl_crypt.homomorphic.file_formats import MODEL_KIND, QUERIES_KIND
from fl_crypt.homomorphic.provider import write_encrypted_predictions
from fl_crypt.keys import filename_map, sealed_model
from fl_crypt.keys.keystore import find_recipient_keystore, get_keystore_root
from fl_crypt.keys.sealing import SealedFile, is_sealed_file, open_sealed_file, read_frames
from fl_crypt.models.device import configure_process, select_inference_hardware
from fl_crypt.models.preprocessing import InputSpec
from fl_crypt.system import files
from fl_crypt.system.errors import InputError
from fl_crypt.system.logs import logger
from fl_crypt.system.process_state import restore_process_state


@restore_process_state()
def predict(
    model: str | Path,
    queries: str | Path,
    output: str | Path | None = None,
    *,
    keystore: str | Path | None = None,
    device: str = "auto",
) -> list[Prediction]:
    """As the provider: classify sealed queries with an exported model.

    Args:
        model: The `model.sealed` that `export` wrote.
        queries: The file that `encrypt` wrote.
        output: A new file. With block-wise encryption it is optional, and receives the predictions
            as CSV. With a homomorphic student it is required, and receives the encrypted
            predictions, sealed to the client.
        keystore: The directory of your keys. None is the default keystore.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`. A homomorphic student runs on the CPU.

    Returns:
        A prediction for each image. With a homomorphic student the provider cannot read them, so
        the list is empty.

    Raises:
        InputError: `output` exists, a file is corrupt or sealed to another identity, or `queries`
            was encrypted for another model.
    """
    if output:
        files.validate_new_file(Path(output))
    with (
        open_sealed_file(Path(model), "export", MODEL_KIND) as model_file,
        open_sealed_file(Path(queries), "queries", QUERIES_KIND) as queries_file,
    ):
        is_homomorphic = model_file.header.kind == MODEL_KIND
        has_same_scheme = is_homomorphic == (queries_file.header.kind == QUERIES_KIND)
        if not has_same_scheme or queries_file.header.key_id != model_file.header.key_id:
            raise InputError(
                f"{queries} is under key {queries_file.header.key_id!r}, and {model} under key"
                f" {model_file.header.key_id!r}; encrypt the images again with the model's key"
            )
        if is_homomorphic:
            if not output:
                raise InputError(
                    "a homomorphic student's predictions are encrypted; name their file with -o"
                )
            if device not in ("auto", "cpu"):
                raise InputError(
                    f"device={device} is not supported: a homomorphic student runs on the CPU"
                )
            write_encrypted_predictions(model_file, Path(queries), Path(output), keystore)
            return []
        aliased_predictions = _predict_blockwise(model_file, queries_file, keystore, device)

    # A provider that is also the client has the file names in its keystore.
    aliases = [prediction.image for prediction in aliased_predictions]
    file_names = filename_map.resolve_aliases(aliases, keystore)
    predictions = [
        replace(prediction, image=file_name or prediction.image)
        for prediction, file_name in zip(aliased_predictions, file_names, strict=True)
    ]
    if output:
        write_predictions(Path(output), predictions)
    return predictions


def decrypt(
    answers: str | Path | Sequence[Prediction],
    output: str | Path | None = None,
    *,
    keystore: str | Path | None = None,
) -> list[Prediction]:
    """As the client: convert a provider's predictions to each image's file name and class.

    Args:
        answers: The output of `predict`. A homomorphic student's sealed file is decrypted. With
            block-wise encryption, the CSV file or list only needs its aliases replaced by the file
            names in the keystore.
        output: A new CSV file for the result.
        keystore: The directory of the keys with which the images were encrypted. None is the
            default keystore.

    Returns:
        A prediction for each image, in the order of `answers`.

    Raises:
        InputError: `output` exists, `answers` is corrupt, or `keystore` lacks the secret key or a
            file name.
    """
    if output:
        files.validate_new_file(Path(output))
    if not isinstance(answers, str | Path):
        aliased_predictions = answers
    elif is_sealed_file(Path(answers)):
        aliased_predictions = _decrypt_homomorphic_predictions(Path(answers), keystore)
    else:
        aliased_predictions = read_predictions(Path(answers))

    aliases = [prediction.image for prediction in aliased_predictions]
    file_names = filename_map.resolve_aliases(aliases, keystore)
    predictions = []
    for prediction, file_name in zip(aliased_predictions, file_names, strict=True):
        if file_name is None:
            raise InputError(
                f"{get_keystore_root(keystore)} has no file name for the image"
                f" {prediction.image!r}; use the keystore with which the images were encrypted"
            )
        predictions.append(replace(prediction, image=file_name))
    if output:
        write_predictions(Path(output), predictions)
    return predictions


@torch.no_grad()
def _predict_blockwise(
    model_file: SealedFile, queries_file: SealedFile, keystore_root: str | Path | None, device: str
) -> list[Prediction]:
    """Return the predictions as a list: a query file is authenticated only by its last frame."""
    # This imports timm, which a homomorphic student does not need.
    from fl_crypt.handover.model_builder import build_sealed_classifier

    hardware = select_inference_hardware(device)
    configure_process(hardware)
    queries_identity = find_recipient_keystore(queries_file, keystore_root).existing_identity
    frames = read_frames(queries_file, queries_identity)

    model_identity = find_recipient_keystore(model_file, keystore_root).existing_identity
    tensors, description_json = sealed_model.deserialize_model(model_file.open(model_identity))
    description = json.loads(description_json)
    network = build_sealed_classifier(description["model"], description, tensors, hardware).network
    input_spec = InputSpec(**description["input"])
    class_names = description["task"]["classes"]

    predictions = []
    for frame in frames:
        aliases, images = deserialize_query_batch(frame, input_spec, queries_file.name)
        with hardware.use_full_precision():
            logits = network(images.to(hardware.device))
            probabilities, class_indices = logits.softmax(dim=1).max(dim=1)
        rows = zip(aliases, class_indices.tolist(), probabilities.tolist(), strict=True)
        for alias, class_index, probability in rows:
            predictions.append(Prediction(alias, class_names[class_index], probability))
    return predictions


def _decrypt_homomorphic_predictions(
    path: Path, keystore_root: str | Path | None
) -> list[Prediction]:
    predictions = []
    out_of_range_count = 0
    for alias, decrypted in decrypt_labels(path, keystore_root).items():
        if decrypted is None:
            predictions.append(Prediction(alias, OUT_OF_RANGE, None))
            out_of_range_count += 1
        else:
            predictions.append(Prediction(alias, decrypted.label, decrypted.probability))
    if out_of_range_count:
        logger.warning(
            "%d of %d images are outside the student's training range, and are labelled %s",
            out_of_range_count,
            len(predictions),
            OUT_OF_RANGE,
        )
    return predictions
