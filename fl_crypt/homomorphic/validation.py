"""Checking encrypted inference against plaintext inference, on a sample of a client's test images.

Only counts and the maximum logit difference leave the client.
"""

import copy
from typing import Any, Self

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from fl_crypt.data.dataset import Split
from fl_crypt.homomorphic.circuit import compile_circuit, pack_image, unpack_logits
from fl_crypt.homomorphic.ckks import CkksSecretKey, get_scheme
from fl_crypt.homomorphic.evaluator import evaluate_queries
from fl_crypt.homomorphic.student import HomomorphicStudent
from fl_crypt.models.classifier import Classifier
from fl_crypt.models.device import Hardware
from fl_crypt.protocol.messages import JsonRecord
from fl_crypt.training import loops

# The name of the query with which the server requests `EncryptedSampleCounts`.
ENCRYPTED_SAMPLE_QUERY = "blind-sample"

_OUT_OF_RANGE_LABEL = -1


class EncryptedSampleCounts(JsonRecord):
    """A client's results on its sample. An image that is out of range is never correct.

    Attributes:
        examples: The number of images in the sample.
        vit_correct: The number that the ViT classified correctly.
        plain_correct: The number that the student classified correctly in plaintext.
        encrypted_correct: The number that the student classified correctly under CKKS.
        same_answer: The number for which the plaintext and encrypted predictions are equal.
        out_of_range: The number that were out of range under CKKS.
        max_logit_difference: The largest absolute difference between the plaintext and encrypted
            logits, over the images that were in range.
    """

    examples: PositiveInt
    vit_correct: NonNegativeInt
    plain_correct: NonNegativeInt
    encrypted_correct: NonNegativeInt
    same_answer: NonNegativeInt
    out_of_range: NonNegativeInt
    max_logit_difference: NonNegativeFloat

    @model_validator(mode="after")
    def _validate_counts(self) -> Self:
        counts = self.model_dump(exclude={"max_logit_difference"})
        if max(counts.values()) > self.examples:
            raise ValueError(f"a count is larger than examples={self.examples}")
        return self


def evaluate_encrypted_sample(
    student: Classifier, vit: Classifier, sample: Split, hardware: Hardware
) -> EncryptedSampleCounts:
    """Classify `sample` under CKKS with an ephemeral key, and with both models in plaintext.

    Args:
        student: The classifier whose network is a `HomomorphicStudent`.
        vit: The teacher.
        sample: The labelled images.
        hardware: Runs the plaintext models. CKKS runs on the CPU.
    """
    network: Any = copy.deepcopy(student.network).cpu()
    with hardware.use_full_precision():
        images = loops.predict_logits(student.preprocess, sample, hardware)
        plaintext_logits = loops.predict_logits(student, sample, hardware).numpy()
        vit_labels = loops.predict_logits(vit, sample, hardware).argmax(dim=1).numpy()
    is_in_range = np.abs(plaintext_logits).max(axis=1) <= network.logit_limit
    plaintext_labels = np.where(is_in_range, plaintext_logits.argmax(axis=1), _OUT_OF_RANGE_LABEL)

    encrypted_labels = np.full(len(sample), _OUT_OF_RANGE_LABEL)
    max_logit_difference = 0.0
    for index, logits in enumerate(_predict_under_encryption(network, images)):
        if logits is not None:
            encrypted_labels[index] = logits.argmax()
            difference = np.abs(logits - plaintext_logits[index]).max()
            max_logit_difference = max(max_logit_difference, difference)

    return EncryptedSampleCounts(
        examples=len(sample),
        vit_correct=(vit_labels == sample.labels).sum(),
        plain_correct=(plaintext_labels == sample.labels).sum(),
        encrypted_correct=(encrypted_labels == sample.labels).sum(),
        same_answer=(encrypted_labels == plaintext_labels).sum(),
        out_of_range=(encrypted_labels == _OUT_OF_RANGE_LABEL).sum(),
        max_logit_difference=max_logit_difference,
    )


def _predict_under_encryption(
    student: HomomorphicStudent, images: torch.Tensor
) -> list[np.ndarray | None]:
    """Return the decrypted logits of each normalised image, or None if it is out of range."""
    secret_key = CkksSecretKey(get_scheme(student.depth))
    queries = (secret_key.encrypt(pack_image(image)) for image in images)
    # A client's process may be a daemon or hold a GPU context, and then must not fork.
    ciphertexts = evaluate_queries(
        compile_circuit(student),
        secret_key.generate_evaluation_keys(),
        queries,
        query_count=len(images),
        max_process_count=1,
    )
    class_count = student.head.out_features
    return [
        unpack_logits(secret_key.decrypt(ciphertext), class_count, student.logit_limit)
        for ciphertext in ciphertexts
    ]
