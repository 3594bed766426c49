"""The attacks on block-wise encryption, on a run's own model and images, under a temporary key."""

import copy
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fl_crypt.attacks import image_similarity, key_recovery
from fl_crypt.attacks.table import Row
from fl_crypt.cipher.images import KeyMaterial, decrypt_images, encrypt_images
from fl_crypt.cipher.key import Key, KeyKind
from fl_crypt.data.dataset import Split
from fl_crypt.runs.loader import TrainedRun
from fl_crypt.training import batching, loops

# Batches of images in [0, 1], by the label of their row in the figure.
ImageGrid = dict[str, torch.Tensor]

_KNOWN_PAIR_COUNT = 4
_CIPHERTEXT_COUNT = 1000
_WRONG_KEY_COUNT = 100
_MAX_RECONSTRUCTION_COUNT = 200  # of the test images on which PSNR and SSIM are measured
_ENCRYPTION_BATCH_SIZE = 50

_T = TypeVar("_T")


class _AttackResult(NamedTuple):
    """The attack-specific fields of a row of `audit`, and the images that were reconstructed."""

    row: Row
    reconstructions: torch.Tensor


class CipherAudit:
    """Encrypts a copy of one model under a new key, and attacks it.

    The key is used only to encrypt and to evaluate. No attack receives it.

    Args:
        run: The run that provides the model and the attacker's images.
        model_name: The stage of the model, which must be encryptable.
        key_kind: The kind of key to generate.
        test_split: The images on which the attacks are evaluated.
        public_model: The checkpoint from which the model was trained. None skips that attack.
    """

    def __init__(
        self,
        run: TrainedRun,
        model_name: str,
        key_kind: KeyKind,
        test_split: Split,
        public_model: nn.Module | None,
    ) -> None:
        self._run = run
        self._model_name = model_name
        self._key_kind = key_kind
        self._test_split = test_split
        self._public_model = public_model
        self.key = Key.generate(key_kind)

        models = copy.deepcopy(run.models)
        self._encrypted_model = models[model_name]
        key_dependent_tensors = run.mode.keyed_tensors(model_name, run.models[model_name], self.key)
        self._encrypted_model.load_state_dict(key_dependent_tensors, strict=False)
        self._classifier = run.mode.classifier(model_name, models, run.hardware)
        assert self._classifier.patch_size
        self._patch_size = self._classifier.patch_size

        self._plaintexts = self._load_inputs(test_split, slice(_MAX_RECONSTRUCTION_COUNT))
        self._original_pixels = self._denormalize(self._plaintexts)
        self._ciphertexts = self._encrypt(self._plaintexts)

    def measure_accuracy(self, key: KeyMaterial | None, split: Split | None = None) -> float:
        """Return the encrypted model's accuracy on images that are encrypted with `key`.

        Args:
            key: The key for the images. None leaves them unencrypted.
            split: The images. None means the test split.
        """
        split = split or self._test_split
        classifier = self._classifier.with_image_key(key)
        logits = loops.predict_logits(classifier, split, self._run.hardware)
        return loops.evaluate_logits(logits, split).correct / len(split)

    def measure_wrong_key_accuracies(self, images_per_key: int) -> list[float]:
        """Return the accuracy under each of 100 random keys, which cycle through the test split."""
        test_count = len(self._test_split)
        image_count = min(images_per_key, test_count)
        indices = np.arange(_WRONG_KEY_COUNT * image_count) % test_count
        return [
            self.measure_accuracy(Key.generate(self._key_kind), self._test_split.select(batch))
            for batch in indices.reshape(_WRONG_KEY_COUNT, image_count)
        ]

    def run_attacks(self, images_per_key: int) -> tuple[list[Row], ImageGrid]:
        """Run every attack, and return the rows of `audit` and samples of the reconstructions."""
        right_key_accuracy = self.measure_accuracy(self.key)
        grid = {
            "plain": self._original_pixels,
            "encrypted": image_similarity.normalize_for_display(self._ciphertexts),
        }
        results = [
            self._attack_with_random_keys(images_per_key),
            self._attack_with_ciphertexts(),
            self._attack_with_known_plaintexts(),
        ]
        if self._public_model is not None:
            results.append(self._attack_with_public_checkpoint(self._public_model))

        rows = []
        for row, reconstructions in results:
            grid[row["attack"].replace("_", " ")] = reconstructions
            rows.append(
                {
                    "model": self._model_name,
                    "kind": self._key_kind,
                    **row,
                    "psnr": image_similarity.compute_psnr(reconstructions, self._original_pixels),
                    "ssim": image_similarity.compute_ssim(reconstructions, self._original_pixels),
                    "right_key_accuracy": right_key_accuracy,
                    "examples": len(self._test_split),
                }
            )
        column_count = image_similarity.GRID_COLUMN_COUNT
        # Cloned, so that the full batches can be freed.
        return rows, {label: images[:column_count].clone() for label, images in grid.items()}

    def _attack_with_random_keys(self, images_per_key: int) -> _AttackResult:
        accuracies, seconds = _time_call(self.measure_wrong_key_accuracies, images_per_key)
        mean_accuracy = float(np.mean(accuracies))
        row = _build_row("wrong_keys", f"{_WRONG_KEY_COUNT} random keys", seconds, mean_accuracy)
        reconstructions = self._decrypt_to_pixels(Key.generate(self._key_kind))
        return _AttackResult(row | {"accuracies": accuracies}, reconstructions)

    def _attack_with_ciphertexts(self) -> _AttackResult:
        extra_split = self._run.data.train.select(slice(_CIPHERTEXT_COUNT - len(self._plaintexts)))
        batches = [self._ciphertexts]
        for start in range(0, len(extra_split), _ENCRYPTION_BATCH_SIZE):
            inputs = self._load_inputs(extra_split, slice(start, start + _ENCRYPTION_BATCH_SIZE))
            batches.append(self._encrypt(inputs))
        thumbnails, seconds = _time_call(key_recovery.recover_thumbnails, batches, self._patch_size)

        # The symmetry is selected at low resolution: upsampling all 16 is slower than the attack.
        thumbnail_size = (thumbnails.shape[2], thumbnails.shape[3])
        true_thumbnails = F.adaptive_avg_pool2d(self._plaintexts, thumbnail_size)
        candidates = key_recovery.generate_symmetries(thumbnails[: len(true_thumbnails)])
        closest = min(candidates, key=lambda candidate: (candidate - true_thumbnails).norm().item())
        upsampled = F.interpolate(closest, self._original_pixels.shape[2:], mode="bicubic")
        row = _build_row("ciphertext_only", f"{len(thumbnails)} ciphertexts", seconds, None)
        return _AttackResult(row, self._denormalize(upsampled))

    def _attack_with_known_plaintexts(self) -> _AttackResult:
        plaintexts = self._load_inputs(self._run.data.train, slice(_KNOWN_PAIR_COUNT))
        key, seconds = _time_call(
            key_recovery.recover_key_from_pairs,
            self._encrypt(plaintexts),
            plaintexts,
            self._patch_size,
            self._key_kind,
        )
        requirements = f"{len(plaintexts)} plain and encrypted pairs"
        row = _build_row("known_plaintext", requirements, seconds, self.measure_accuracy(key))
        return _AttackResult(row, self._decrypt_to_pixels(key))

    def _attack_with_public_checkpoint(self, public_model: nn.Module) -> _AttackResult:
        encrypted_kernel, encrypted_positions = get_embeddings(self._encrypted_model)
        public_kernel, public_positions = get_embeddings(public_model)
        key, seconds = _time_call(
            key_recovery.recover_key_from_checkpoint,
            (encrypted_kernel, public_kernel),
            (encrypted_positions, public_positions),
            self._key_kind,
        )
        requirements = "the encrypted model and the public checkpoint"
        row = _build_row("public_checkpoint", requirements, seconds, self.measure_accuracy(key))
        return _AttackResult(row, self._decrypt_to_pixels(key))

    def _load_inputs(self, split: Split, selection: slice) -> torch.Tensor:
        """Return the selected images, resized and normalised for the model, on the CPU."""
        pixels = batching.load_pixels(split, selection, self._run.hardware.device)
        inputs: torch.Tensor = self._classifier.preprocess(pixels)
        return inputs.cpu()

    def _denormalize(self, inputs: torch.Tensor) -> torch.Tensor:
        preprocessor = self._classifier.preprocess
        pixels: torch.Tensor = inputs * preprocessor.std.cpu() + preprocessor.mean.cpu()
        return pixels.clamp(0, 1)

    def _encrypt(self, inputs: torch.Tensor) -> torch.Tensor:
        return encrypt_images(inputs, self.key, self._patch_size)

    def _decrypt_to_pixels(self, key: KeyMaterial) -> torch.Tensor:
        return self._denormalize(decrypt_images(self._ciphertexts, key, self._patch_size))


def get_embeddings(vit: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a ViT's key-dependent tensors: the patch kernel and the patch position embeddings."""
    patch_count = vit.patch_embed.num_patches
    positions = torch.zeros(1, patch_count, 1) if vit.pos_embed is None else vit.pos_embed
    return vit.patch_embed.proj.weight.cpu(), positions[0, -patch_count:].cpu()


def _build_row(attack: str, requirements: str, seconds: float, accuracy: float | None) -> Row:
    return {
        "attack": attack,
        "needs": requirements,
        "seconds": round(seconds, 3),
        "accuracy": accuracy,
    }


def _time_call(function: Callable[..., _T], *arguments: Any) -> tuple[_T, float]:
    """Return the result of `function(*arguments)` and its duration in seconds."""
    start_time = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start_time
