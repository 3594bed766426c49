"""Digests of a run's training images and patients, kept so that `evaluate` can exclude them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy

from fl_crypt.data import digests
from fl_crypt.data.dataset import Dataset, Split
from fl_crypt.data.shards import load_shards
from fl_crypt.runs.integrity import validate_shards
from fl_crypt.runs.store import StoredRun
from fl_crypt.system import files
from fl_crypt.system.errors import InputError, describe_error

TRAINING_INDEX = "private/training-index.safetensors"


@dataclass(frozen=True)
class TrainingIndex:
    """The digests of the stored pixels and of the patient ids that a run trained on."""

    image_digests: frozenset[int]
    patient_digests: frozenset[int]

    @classmethod
    def from_shards(cls, shards: Sequence[Dataset]) -> Self:
        """Hash the training images of `shards`, which `load_shards` returned."""
        # The shards share one store, so their patient ids are read in one pass.
        rows = np.concatenate([shard.train.rows for shard in shards])
        split = Split(shards[0].train.store, rows, np.zeros_like(rows))
        patient_digests = digests.read_patient_digests(split)[:, 1:].ravel().tolist()
        return cls(frozenset(_hash_images(split)), frozenset(patient_digests))

    @classmethod
    def load(cls, run: StoredRun) -> Self:
        """Read the index of `run`. If it has none, rebuild it from the run's unchanged data."""
        path = run.directory.path / TRAINING_INDEX
        if not path.exists():
            shards = load_shards(run.relocated_config)
            validate_shards(run, shards)
            return cls.from_shards(shards)
        try:
            arrays = safetensors.numpy.load(path.read_bytes())
            return cls(frozenset(arrays["images"].tolist()), frozenset(arrays["patients"].tolist()))
        except (OSError, KeyError, safetensors.SafetensorError) as error:
            raise InputError(
                f"{path} is damaged ({describe_error(error)}); restore it, or delete it to have it"
                " rebuilt from the run's data"
            ) from error

    def write(self, run_directory: str | Path) -> None:
        """Store the index in the private directory of the run."""
        arrays = {
            "images": np.array(sorted(self.image_digests), dtype=np.int64),
            "patients": np.array(sorted(self.patient_digests), dtype=np.int64),
        }
        path = Path(run_directory) / TRAINING_INDEX
        files.write_bytes(path, safetensors.numpy.save(arrays), private=True)

    def has_image(self, pixels: np.ndarray) -> bool:
        """Return whether a training image has these stored pixels."""
        return digests.hash_image(pixels) in self.image_digests

    def has_patient(self, site: str, patient_id: str) -> bool:
        """Return whether the run trained on this patient id. An empty site matches every site."""
        sites = (site, "") if site else (digests.ANY_SITE,)
        return not self.patient_digests.isdisjoint(
            digests.hash_patient(candidate_site, patient_id) for candidate_site in sites
        )

    def count_overlap(self, split: Split) -> int:
        """Count the images of the run's own `split` that match a training image or patient."""
        image_digests = zip(split.rows.tolist(), _hash_images(split), strict=True)
        rows = {row for row, digest in image_digests if digest in self.image_digests}
        records = digests.read_patient_digests(split).tolist()
        return len(rows | {row for row, digest, _ in records if digest in self.patient_digests})


def _hash_images(split: Split) -> list[int]:
    pixels = np.asarray(split.store)  # indexing a memmap is several times slower
    return [digests.hash_image(pixels[row]) for row in split.rows.tolist()]
