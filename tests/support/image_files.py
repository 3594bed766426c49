"""Identifiable images, and encoders for the file formats that hospitals export."""

import io
import struct
import zlib
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pydicom
import tifffile
from PIL import Image
from pydicom.dataset import FileMetaDataset

from fl_crypt.data import cache
from fl_crypt.data.dataset import Dataset
from fl_crypt.data.images.decode import read_image
from fl_crypt.data.shards import load_shards
from fl_crypt.jobs.compose import compose_config

SIZE = 16
CLASSES = ("normal", "tb")

# Composing takes longer than decoding these data sets.
_compose_cached = lru_cache(compose_config)


def create_pixels(image_id, max_value=255, size=SIZE):
    """Return noise from 0 to `max_value`. At 8 bits, the first two pixels encode `image_id`."""
    values = np.random.default_rng(image_id).random((size, size))
    values[0, :4] = image_id // 256 / 255, image_id % 256 / 255, 0, 1
    return np.round(values * max_value).astype(np.uint8 if max_value == 255 else np.uint16)


def get_image_ids(split):
    """Return the id that `create_pixels` encoded in each image of `split`."""
    id_bytes = split.read_images(slice(None))[:, 0, :2, 0].astype(int)
    return (id_bytes[:, 0] * 256 + id_bytes[:, 1]).tolist()


def get_class_and_split_by_id(dataset):
    """Return each image's (class name, split name), by image id."""
    return {
        image_id: (dataset.classes[label], split_name)
        for split_name, split in dataset.splits.items()
        for image_id, label in zip(get_image_ids(split), split.labels, strict=True)
    }


def write_file(path, content):
    """Write text or an array of pixels, as PNG if `path` has no suffix, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content, encoding="utf-8")
    else:
        Image.fromarray(content).save(path, None if path.suffix else "PNG")
    return path


def write_images(root, counts, first_id=0):
    """Write `counts[directory]` images into each directory, and return the directories by id."""
    directories = [directory for directory, count in counts.items() for _ in range(count)]
    directory_by_id = dict(enumerate(directories, first_id))
    for image_id, directory in directory_by_id.items():
        write_file(root / directory / f"s{image_id:03}.png", create_pixels(image_id))
    return directory_by_id


def encode_tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def encode_png(values, significant_bits=None):
    """Return a 16-bit PNG of 1 to 4 channels, with an sBIT chunk if `significant_bits` is set."""

    def encode_chunk(kind, data):
        checksum = struct.pack(">I", zlib.crc32(kind + data))
        return struct.pack(">I", len(data)) + kind + data + checksum

    height, width, channel_count = np.atleast_3d(values).shape
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, 16, colour_type, 0, 0, 0))]
    if significant_bits:
        chunks.append((b"sBIT", bytes([significant_bits] * channel_count)))
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks += [(b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(encode_chunk(*chunk) for chunk in chunks)


def encode_with_pillow(image, file_format, **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def decode_file_content(content, **options):
    """Return the pixels of a file with this `content`, as signed integers."""
    return read_image(io.BytesIO(content), "scan", **options).astype(int)


def build_dicom(values, bits=None, photometric="MONOCHROME2", **fields):
    dicom = pydicom.Dataset()
    dicom.file_meta = FileMetaDataset()
    dicom.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dicom.set_pixel_data(values, photometric, bits or 8 * values.itemsize)
    dicom.update(fields)
    return dicom


def save_dicom(path, dicom):
    path.parent.mkdir(parents=True, exist_ok=True)
    dicom.save_as(path, enforce_file_format=True)
    return path


def encode_dicom(dicom):
    file = io.BytesIO()
    dicom.save_as(file, enforce_file_format=True)
    return file.getvalue()


def build_lut(entries, first_value, bit_count, data=None):
    """Return a VOI or modality LUT sequence. `data` replaces the default of a word per entry."""
    table = pydicom.Dataset()
    descriptor = [len(entries) % 2**16, first_value, bit_count]
    table.add_new("LUTDescriptor", "SS" if first_value < 0 else "US", descriptor)
    table.add_new("LUTData", "OW", data or entries.astype("<u2").tobytes())
    return [table]


def build_data_config(path, *overrides, data="folder"):
    """Return the config of a run on the data at `path`, with the config group `data`."""
    overrides = (f"data={data}", f"model.image_size={SIZE}", *overrides)
    if "partition=site" in overrides:  # composing it counts the sites at data.path
        return compose_config([*overrides, f"data.path={path}"])
    config = _compose_cached(overrides)
    return replace(config, data=replace(config.data, path=str(path)))


def load_full_dataset(path, *overrides, data="folder"):
    """Return the data set as it is cached, before it is shuffled and partitioned."""
    config = build_data_config(path, *overrides, data=data)
    return Dataset.read(cache.decode_dataset(config.data, is_complete=True))


def load_client_shards(path, *overrides, data="folder"):
    return load_shards(build_data_config(path, *overrides, data=data))
