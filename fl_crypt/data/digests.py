"""64-bit digests of images and patient ids, by which training images are recognised later."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fl_crypt.data.dataset import Split
from fl_crypt.data.index import Sample

ANY_SITE = None


def hash_image(pixels: np.ndarray) -> int:
    """Return the digest of an image's stored pixels."""
    return _hash_bytes(np.ascontiguousarray(pixels).data)


def hash_patient(site: str | None, name: str) -> int:
    """Return the digest of a patient id at `site`, which may be `ANY_SITE`."""
    return _hash_bytes(json.dumps([site, name]).encode())


def write_patient_digests(directory: Path, split_name: str, samples: Sequence[Sample]) -> None:
    """Store the digests of the patient ids of `samples`, which are the rows of a decoded split."""
    records = [
        (row, hash_patient(site, name), hash_patient(ANY_SITE, name))
        for row, sample in enumerate(samples)
        for site, name in sample.patient_ids
    ]
    if records:
        np.save(directory / f"{split_name}-patients.npy", np.array(records, dtype=np.int64))


def read_patient_digests(split: Split) -> np.ndarray:
    """Return a record for each patient id of the images in `split`, in an array of shape (n, 3).

    The columns are the image's row in the store, the digest at its site, and that at `ANY_SITE`.
    """
    store_path = Path(split.store.filename)  # type: ignore[attr-defined]  # it is a memmap
    path = store_path.with_name(store_path.name.replace("-images.npy", "-patients.npy"))
    records: np.ndarray = np.load(path) if path.exists() else np.empty((0, 3), dtype=np.int64)
    return records[np.isin(records[:, 0], split.rows)]


def _hash_bytes(data: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)
