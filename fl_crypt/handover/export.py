"""The owner's step: sealing an encrypted model to a provider, and its key to a client."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import timm.data
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

from fl_crypt.cipher.key import Key, KeyKind
from fl_crypt.cipher.vit import compute_key_dependent_tensors
from fl_crypt.config.paths import LOCAL_MODEL_PREFIX
from fl_crypt.config.schema import ModelConfig
from fl_crypt.data.images.legacy import get_inference_reader_version
from fl_crypt.handover.model_builder import (
    REQUIRED_STAGES,
    ModelDescription,
    build_sealed_classifier,
)
from fl_crypt.homomorphic.export import export_student
from fl_crypt.homomorphic.student import HOMOMORPHIC_STAGE
from fl_crypt.keys import sealed_model
from fl_crypt.keys.keystore import (
    DEFAULT_PARTY,
    Keystore,
    get_client_party,
    read_public_key,
    seal_key,
)
from fl_crypt.keys.sealed_model import Tensors
from fl_crypt.keys.sealing import open_sealed_file
from fl_crypt.models.device import select_inference_hardware
from fl_crypt.models.factory import create_model, describe_model
from fl_crypt.models.preprocessing import CropConfig, InputSpec
from fl_crypt.modes import VIT
from fl_crypt.runs.client_names import format_client_choices, resolve_client_id
from fl_crypt.runs.directory import SEALED_BODY_FILE, RunDirectory
from fl_crypt.runs.integrity import get_verified_client_model
from fl_crypt.runs.loader import TrainedRun, open_run
from fl_crypt.runs.store import StoredRun
from fl_crypt.system import files
from fl_crypt.system.errors import InputError


@dataclass(frozen=True)
class _EncryptedModel:
    """A block-wise encrypted model, with its key."""

    name: str
    tensors: Tensors
    description: ModelDescription
    key: Key


def export_sealed(
    source: str | Path,
    output: str | Path,
    *,
    to: str | Path,
    key_to: str | Path | None = None,
    client: int | str | None = None,
    model: str = VIT,
    kind: str | None = None,
    keystore: str | Path | None = None,
) -> str:
    """Write `model.sealed` for a provider, and `key.sealed` for a client.

    For a homomorphic student, `key.sealed` contains the parameters from which the client generates
    its own key.

    Args:
        source: A run's directory, or a timm checkpoint, which is encrypted under a new key.
        output: The directory of the two new files.
        to: The provider's public key, or a file that contains it.
        key_to: The client's public key. None is the identity of `client` for a run, and your own
            for a checkpoint.
        client: The id or site name of the run's client whose key is used.
        model: `vit`, or for a run that has them, `ensemble`, `student` or `blind`.
        kind: The kind of a checkpoint's new key. None is `orthogonal`.
        keystore: The directory of your keys. None is the run's keystore, or the default one.

    Returns:
        The key's fingerprint, or the model's for a homomorphic student.

    Raises:
        InputError: An output file exists, or an option does not apply to `source`.
    """
    provider_key = read_public_key(to)
    client_key = read_public_key(key_to) if key_to else None
    model_path = Path(output) / "model.sealed"
    key_path = Path(output) / "key.sealed"
    files.validate_new_file(model_path)
    files.validate_new_file(key_path)

    if model == HOMOMORPHIC_STAGE:
        if kind or not _is_run_directory(source):
            raise InputError("--model blind needs a run as its source, and takes no --kind")
        with open_run(source) as trained_run:
            client_key = client_key or _load_client_public_key(trained_run, client, keystore)
            return export_student(trained_run, model_path, key_path, provider_key, client_key)

    if _is_run_directory(source):
        if client is None or kind:
            raise InputError(
                "a run's sealed export takes a client (--client), and uses that client's kind of"
                " key (no --kind)"
            )
        stored_run = StoredRun(RunDirectory(source))
        client_id = resolve_client_id(stored_run.results_dict, client)
        owner_keystore = Keystore(
            keystore or stored_run.config.keystore, get_client_party(client_id)
        )
        encrypted_model = _load_client_model(stored_run, client_id, model, owner_keystore)
    else:
        if client is not None or model != VIT:
            raise InputError(f"{source} is not a run, so --client and --model do not apply to it")
        owner_keystore = Keystore(keystore, DEFAULT_PARTY)
        key = Key.generate(cast(KeyKind, kind or "orthogonal"))
        encrypted_model = _encrypt_checkpoint(str(source), key)

    sealed_bytes, input_spec_fields = _seal_model(encrypted_model, provider_key)
    client_key = client_key or owner_keystore.identity.public_key()
    sealed_key = seal_key(encrypted_model.key, client_key, input_spec_fields)
    files.write_bytes(key_path, sealed_key, replace=False)
    files.write_bytes(model_path, sealed_bytes, replace=False)
    return encrypted_model.key.id


def _is_run_directory(source: str | Path) -> bool:
    """Return whether `source` is a run and not a checkpoint. Raise InputError if it is neither."""
    path = Path(source).expanduser()
    if path.is_dir():
        return not (path / "config.json").exists()
    if ":" not in str(source) and not timm.is_model(str(source)):
        raise InputError(f"{source} is neither a directory nor the name of a timm model")
    return False


def _load_client_public_key(
    run: TrainedRun, client: int | str | None, keystore_root: str | Path | None
) -> X25519PublicKey:
    if client is None:
        raise InputError(
            "name the client that will query the model: --client"
            f" {format_client_choices(run.results)}, or --key-to"
        )
    party = get_client_party(resolve_client_id(run.results, client))
    keystore = Keystore(keystore_root or run.config.keystore, party)
    return keystore.existing_identity.public_key()


def _load_client_model(
    run: StoredRun, client_id: int, model_name: str, keystore: Keystore
) -> _EncryptedModel:
    """Open a client's sealed model, and keep only the stages that `model_name` needs."""
    client_path = get_verified_client_model(run, client_id, keystore)
    with (
        open_sealed_file(client_path, "model") as client_file,
        open_sealed_file(run.verify_file(SEALED_BODY_FILE), "body") as shared_file,
    ):
        all_tensors, description_json = sealed_model.open_model(
            client_file, shared_file, keystore.existing_identity
        )
    full_description = json.loads(description_json)
    available_names = [name for name in REQUIRED_STAGES if name in full_description]
    if model_name not in available_names:
        raise InputError(
            f"the run has no encrypted {model_name}; --model takes {', '.join(available_names)}"
        )

    stages = REQUIRED_STAGES[model_name]
    tensors = {
        name: tensor for name, tensor in all_tensors.items() if name.partition(".")[0] in stages
    }
    description = {name: full_description[name] for name in ("task", *stages)}
    description["rules"] = get_inference_reader_version(run.config.data)
    key = keystore.load_key(str(client_file.header.key_id))
    return _EncryptedModel(model_name, tensors, description, key)


def _encrypt_checkpoint(checkpoint_name: str, key: Key) -> _EncryptedModel:
    """Load a timm checkpoint, by name or from a directory, and encrypt it under `key`."""
    checkpoint_path = Path(checkpoint_name).expanduser()
    if checkpoint_path.is_dir():
        checkpoint_name = f"{LOCAL_MODEL_PREFIX}{checkpoint_path}"
    config = ModelConfig(checkpoint_name, pretrained=True, image_size=None, options={})
    vit: Any = create_model(config, None, load_weights=True)
    state_dict = vit.state_dict() | compute_key_dependent_tensors(vit, key)
    if not vit.num_classes or vit.patch_embed.proj.in_channels != 3:
        raise InputError(f"{checkpoint_name} is not a classifier of RGB images")

    class_names = _get_class_names(vit)
    description = {
        "task": {"classes": class_names},
        "crop": CropConfig(**timm.data.resolve_model_data_config(vit)).model_dump(),
        VIT: describe_model(vit, class_names),
    }
    tensors = {f"{VIT}.{name}": tensor for name, tensor in state_dict.items()}
    return _EncryptedModel(VIT, tensors, description, key)


def _get_class_names(vit: Any) -> list[str]:
    """Return the checkpoint's label names, else ImageNet's, else the class indices as text."""
    label_names = vit.pretrained_cfg.get("label_names")
    class_indices = range(vit.num_classes)
    if isinstance(label_names, dict):
        return [label_names.get(str(index), str(index)) for index in class_indices]
    if label_names:
        return [str(name) for name in label_names]
    imagenet_subset = timm.data.infer_imagenet_subset(vit)
    if imagenet_subset:
        imagenet_info = timm.data.ImageNetInfo(imagenet_subset)
        return [imagenet_info.index_to_description(index) for index in class_indices]
    return [str(index) for index in class_indices]


def _seal_model(
    model: _EncryptedModel, provider_key: X25519PublicKey
) -> tuple[bytes, dict[str, Any]]:
    """Return the content of model.sealed, and the model's `InputSpec` as JSON fields."""
    # Building the classifier verifies that the provider will be able to build it too.
    classifier = build_sealed_classifier(
        model.name, model.description, model.tensors, select_inference_hardware("cpu")
    )
    input_spec = InputSpec.from_description(
        classifier.preprocess, classifier.patch_size, model.description
    )
    input_spec_fields = input_spec.model_dump(mode="json")
    description = model.description | {"model": model.name, "input": input_spec_fields}
    sealed_bytes = sealed_model.seal_model(
        model.tensors, json.dumps(description), provider_key, "export", model.key.id
    )
    return sealed_bytes, input_spec_fields
