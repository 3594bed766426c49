"""The client's side of a key delivery: store the key, and evaluate the encrypted model."""

import hashlib
from dataclasses import dataclass
from functools import cache
from weakref import WeakKeyDictionary

import torch
from flwr.app import ArrayRecord, RecordDict
from torch import nn

from clients.context import ClientContext
from clients.model_cache import ModelCache, get_model_cache
from fl_crypt.cipher.key import Key, KeyKind
from fl_crypt.data.dataset import Split
from fl_crypt.keys import sealed_model
from fl_crypt.keys.sealed_model import Tensors
from fl_crypt.keys.sealing import SealedFile
from fl_crypt.models.classifier import Classifier
from fl_crypt.models.device import Hardware
from fl_crypt.modes import VIT, ClientMode, get_key_dependent_tensors, get_merged_models, load_mode
from fl_crypt.protocol.arrays import Weights, wrap_bytes
from fl_crypt.protocol.messages import (
    SEALED_RECORD,
    EncryptedEvaluation,
    KeyDeliveryReply,
    KeyDeliveryRequest,
    Records,
    get_record,
)
from fl_crypt.training.loops import evaluate_logits, predict_logits

# The latest shared tensors of each model cache, by the SHA-256 of their content key.
_shared_tensor_cache: WeakKeyDictionary[ModelCache, dict[bytes, Tensors]] = WeakKeyDictionary()


def accept_key(client: ClientContext, content: RecordDict) -> Records:
    """Store the delivered key, and compare the encrypted models with the plaintext ones.

    Args:
        client: The recipient.
        content: A `KeyDeliveryRequest` and the sealed files. With personalised models, it also has
            the ViT's global weights.

    Returns:
        A `KeyDeliveryReply`. With personalised models, also the client's sealed tensors with its
        personalised values merged in, for the server to store.
    """
    request = KeyDeliveryRequest.from_records(content)
    test_split = client.data.test
    sealed_record = get_record(content, SEALED_RECORD, ArrayRecord)
    sealed_files = {kind: array.data for kind, array in sealed_record.items()}
    identity = client.keystore.identity
    key = client.keystore.add_key(sealed_files["key"])
    is_personalized = Weights.find_in(content, VIT) is not None
    if not len(test_split) and not is_personalized:
        return KeyDeliveryReply(key_id=key.id, comparisons={}).to_records()

    mode = load_mode(client.config)
    model_cache = get_model_cache(client.run_context, merged=not is_personalized)
    client_tensors = sealed_model.open_tensors(SealedFile(sealed_files["model"], "model"), identity)
    content_key = sealed_model.pop_shared_content_key(client_tensors)
    shared_tensors = _open_shared_tensors(model_cache, sealed_files["body"], content_key)
    encrypted_tensors = shared_tensors | client_tensors
    reference_file = SealedFile(sealed_files["reference"], "reference")
    reference_tensors = sealed_model.open_tensors(reference_file, identity)

    models = model_cache.models.eval()
    reply: Records = {}
    if is_personalized:
        model_cache.load_personalized_weights(client, content)
        models = get_merged_models(models)
        client_tensors = _copy_differing_tensors(models, encrypted_tensors | reference_tensors)
        reference_tensors = {
            name: client_tensors.get(name, tensor) for name, tensor in reference_tensors.items()
        }
        client_tensors |= get_key_dependent_tensors(mode, models, key)
        encrypted_tensors |= client_tensors
        client_file = sealed_model.seal_client_tensors(
            client_tensors, content_key, identity.public_key(), key.id
        )
        reply[SEALED_RECORD] = ArrayRecord({"model": wrap_bytes(client_file)})

    evaluations = {}
    if len(test_split):
        evaluator = _EncryptedEvaluator(
            mode, models, model_cache.hardware, key, encrypted_tensors, reference_tensors
        )
        # The rounding of bf16 alone would change the logits by 0.06.
        with model_cache.hardware.use_full_precision():
            for stage in request.stages:
                evaluations[stage] = evaluator.evaluate(stage, test_split, request.control_size)
    return reply | KeyDeliveryReply(key_id=key.id, comparisons=evaluations).to_records()


@dataclass(frozen=True)
class _EncryptedEvaluator:
    """Loads the encrypted and the plaintext tensors into `models` in turn, and compares them.

    Attributes:
        encrypted_tensors: The complete state of the encrypted models.
        reference_tensors: The plaintext values of the key-dependent tensors.
    """

    mode: ClientMode
    models: nn.ModuleDict
    hardware: Hardware
    key: Key
    encrypted_tensors: Tensors
    reference_tensors: Tensors

    def evaluate(self, stage: str, split: Split, baseline_size: int) -> EncryptedEvaluation:
        """Evaluate one stage on `split`, and its baselines on the first `baseline_size` images."""
        baseline_split = split.select(slice(baseline_size))  # it is already shuffled
        classifier = self._load_classifier(stage, self.encrypted_tensors)
        encrypted_logits = self._predict(classifier, split, self.key)
        no_key_logits = self._predict(classifier, baseline_split, None)
        wrong_key_logits = self._predict(classifier, baseline_split, _get_wrong_key(self.key.kind))

        classifier = self._load_classifier(stage, self.reference_tensors)
        plaintext_logits = self._predict(classifier, split, None)
        return EncryptedEvaluation(
            plain_accuracy=_compute_accuracy(plaintext_logits, split),
            encrypted_accuracy=_compute_accuracy(encrypted_logits, split),
            max_logit_difference=(plaintext_logits - encrypted_logits).abs().max().item(),
            no_key_accuracy=_compute_accuracy(no_key_logits, baseline_split),
            wrong_key_accuracy=_compute_accuracy(wrong_key_logits, baseline_split),
        )

    def _load_classifier(self, stage: str, tensors: Tensors) -> Classifier:
        self.models.load_state_dict(tensors, strict=False)
        return self.mode.classifier(stage, self.models, self.hardware)

    def _predict(self, classifier: Classifier, split: Split, image_key: Key | None) -> torch.Tensor:
        return predict_logits(classifier.with_image_key(image_key), split, self.hardware)


def _open_shared_tensors(
    model_cache: ModelCache, shared_file: bytes, content_key: bytes
) -> Tensors:
    """Return the tensors that all clients share, on the device. A process decrypts them once.

    The cache is keyed by `content_key`, so only a client that could open the file gets them.
    """
    digest = hashlib.sha256(content_key).digest()
    if digest not in _shared_tensor_cache.get(model_cache, {}):
        tensors, _ = sealed_model.deserialize_model(
            SealedFile(shared_file, "body").read_payload(content_key)
        )
        device = model_cache.hardware.device
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        _shared_tensor_cache[model_cache] = {digest: tensors}
    return _shared_tensor_cache[model_cache][digest]


@cache
def _get_wrong_key(kind: KeyKind) -> Key:
    """Return a key that no client has. One suffices, since each client's own key is random."""
    return Key.generate(kind)


def _copy_differing_tensors(models: nn.ModuleDict, global_tensors: Tensors) -> Tensors:
    """Return CPU copies of the tensors in which the personalised `models` differ."""
    tensors = {name: tensor.cpu() for name, tensor in models.state_dict().items()}
    return {
        name: tensor.clone()
        for name, tensor in tensors.items()
        if not torch.equal(tensor, global_tensors[name].cpu())
    }


def _compute_accuracy(logits: torch.Tensor, split: Split) -> float:
    return evaluate_logits(logits, split).correct / len(split)
