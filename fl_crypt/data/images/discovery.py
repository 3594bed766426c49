"""Listing a user's files, and identifying the images among them by suffix or file signature."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import BinaryIO, Literal

from PIL import Image, UnidentifiedImageError

from fl_crypt.system.errors import InputError, describe_error

DICOM_PREAMBLE_BYTES = 128
DICOM_PREFIX = b"DICM"

_HEADER_BYTES = DICOM_PREAMBLE_BYTES + len(DICOM_PREFIX)
# Hidden files, and the directories that archivers and file servers add.
_IGNORED_PREFIXES = (".", "__MACOSX", "@eaDir")

_DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
_VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".mgz", ".mnc")
# No decoder reads these. They count as images so that they are rejected, not skipped silently.
_UNSUPPORTED_SUFFIXES = (
    *_VOLUME_SUFFIXES,
    *(".heic", ".heif", ".jxl", ".cr2", ".nef", ".arw", ".dng", ".svs", ".ndpi", ".czi"),
)
_PILLOW_STUB_FORMATS = {"BUFR", "GRIB", "HDF5", "MPEG", "WMF"}  # identified, but not decoded

_IMAGE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*")  # PNG, JPEG, classic TIFF
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # classic TIFF and BigTIFF
_DICOM_GROUP_8_TAG = re.compile(rb"\x08\x00[\x00-\x18]\x00")
# First elements that identify DICOM without a preamble, whatever the file's suffix.
_DICOM_FIRST_ELEMENT = re.compile(
    rb"""(DICM)? \x02\x00[\x00-\x10]\x00 (UL|OB|UI|[\x02-\x40]\x00{3})  # file meta information
    | (\x08\x00[\x00-\x18]\x00 | \x00\x08\x00[\x00-\x18]) (UL|CS|DA|UI)  # explicit VR
    | \x08\x00[\x00-\x18]\x00 [\x00-\x40]\x00{3} (.{4}\x08\x00|ISO|ORIG|DERI|1\.2\.)  # implicit VR
    """,
    re.VERBOSE | re.DOTALL,
)


def expand_image_paths(images: str | Path | Sequence[str | Path]) -> list[Path]:
    """Return the files in `images`, with each directory replaced by the images under it.

    Raises:
        InputError: `images` is empty, a path does not exist, or a directory has no image.
    """
    if isinstance(images, str | Path):
        images = [images]
    paths = []
    for image in images:
        path = Path(image).expanduser()
        if not path.exists():
            raise InputError(f"{path} does not exist")
        image_paths = find_images(path) if path.is_dir() else [path]
        if not image_paths:
            raise InputError(f"{path} holds no images")
        paths += image_paths
    if not paths:
        raise InputError("no images were given; specify at least one file or directory")
    return paths


def find_images(directory: Path) -> list[Path]:
    """Return the image files under `directory`, in the order of `walk_files`."""
    paths = []
    for entry in walk_files(directory):
        kind = detect_file_kind(entry)
        is_image = identify_dicom(entry.path)[0] if kind == "dicom" else kind == "image"
        if is_image:
            paths.append(Path(entry.path))
    return paths


def walk_files(
    directory: str | Path, ancestors: tuple[str, ...] = ()
) -> Iterator[os.DirEntry[str]]:
    """Yield the visible files under `directory`, depth first by name, following symbolic links.

    A broken link is yielded too, so that reading it reports its name.

    Args:
        directory: The root of the walk.
        ancestors: The result of `check_symlink_cycle` for the parent of `directory`.
    """
    ancestors = check_symlink_cycle(directory, ancestors)
    for entry in list_visible_entries(directory):
        if entry.is_dir():
            yield from walk_files(entry.path, ancestors)
        else:
            yield entry


def list_visible_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    """Return the entries of `directory` by name, without hidden files and archivers' metadata."""
    try:
        with os.scandir(directory) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(_IGNORED_PREFIXES)]
    except OSError as error:
        raise InputError(f"cannot read {directory}: {describe_error(error)}") from error
    return sorted(visible, key=lambda entry: entry.name)


def check_symlink_cycle(directory: str | Path, ancestors: tuple[str, ...]) -> tuple[str, ...]:
    """Return `ancestors` extended by the real path of `directory`.

    Args:
        directory: The directory that a walk is about to enter.
        ancestors: The real paths of the directories that the walk has entered, outermost first.

    Raises:
        InputError: `directory` is a symbolic link to one of `ancestors`.
    """
    if ancestors and not os.path.islink(directory):  # noqa: PTH114
        # realpath would stat every parent directory.
        real_path = os.path.join(ancestors[-1], os.path.basename(directory))  # noqa: PTH118, PTH119
    else:
        real_path = os.path.realpath(directory)
    if real_path in ancestors:
        raise InputError(f"{directory} is a link to a directory that contains it; remove the link")
    return (*ancestors, real_path)


def detect_file_kind(
    entry: os.DirEntry[str], reader_version: int = 3
) -> Literal["image", "dicom"] | None:
    """Return the kind of a file, or None if it is neither an image nor DICOM.

    Args:
        entry: The file. It is opened only if its suffix is unknown.
        reader_version: A file that this version skipped stays skipped, so that a stored run keeps
            its images.
    """
    file_name = entry.name.lower()
    if file_name.endswith(get_pillow_suffixes()) or file_name.endswith(_UNSUPPORTED_SUFFIXES):
        return "image"
    if file_name.endswith(_DICOM_SUFFIXES):
        return "dicom"
    if not entry.is_file():  # opening a pipe would block
        return None

    has_suffix = re.search(r"\.[a-z]\w*~?$", file_name)
    try:
        with Path(entry).open("rb") as file:
            header = file.read(_HEADER_BYTES)
    except OSError:
        return None if has_suffix else "image"  # so that decoding it reports the cause
    if has_dicom_preamble(header) or (reader_version >= 3 and _DICOM_FIRST_ELEMENT.match(header)):
        return "dicom"
    if has_suffix:
        return None
    if _DICOM_GROUP_8_TAG.match(header):
        return "dicom"
    if header.startswith(_IMAGE_SIGNATURES) or (reader_version >= 3 and is_tiff(header)):
        return "image"
    return None


def identify_dicom(path: str) -> tuple[bool, bytes | None]:
    """Return whether a DICOM file is an image, and the digest of its PatientID if it has one."""
    from fl_crypt.data.images import dicom  # importing pydicom is slow

    with translate_decode_errors(path):
        return dicom.identify_file(path)


@cache
def get_pillow_suffixes() -> tuple[str, ...]:
    """Return the suffixes of the formats that Pillow decodes, each with its leading dot."""
    format_by_suffix = Image.registered_extensions()  # this also fills `Image.OPEN`
    decodable_formats = Image.OPEN.keys() - _PILLOW_STUB_FORMATS
    return tuple(suffix for suffix, name in format_by_suffix.items() if name in decodable_formats)


def read_header(file: BinaryIO) -> bytes:
    """Return the first bytes of `file`, which identify its format, and rewind it."""
    file.seek(0)
    header = file.read(_HEADER_BYTES)
    file.seek(0)
    return header


def has_dicom_preamble(header: bytes) -> bool:
    """Return whether `header`, from `read_header`, is DICOM's preamble and prefix."""
    return header[DICOM_PREAMBLE_BYTES:] == DICOM_PREFIX


def is_dicom(header: bytes) -> bool:
    """Return whether `header`, from `read_header`, is that of DICOM, with or without preamble."""
    starts_with_element = _DICOM_GROUP_8_TAG.match(header) or _DICOM_FIRST_ELEMENT.match(header)
    return has_dicom_preamble(header) or bool(starts_with_element)


def is_tiff(header: bytes) -> bool:
    """Return whether `header`, from `read_header`, is that of TIFF or BigTIFF."""
    return header.startswith(_TIFF_SIGNATURES)


@contextmanager
def translate_decode_errors(name: object) -> Iterator[None]:
    """Convert any exception from the block to an InputError that identifies the file as `name`."""
    try:
        yield
    except InputError:
        raise
    except UnidentifiedImageError:
        if str(name).lower().endswith(_VOLUME_SUFFIXES):
            raise InputError(f"{name} is a volume; export the slices to classify") from None
        raise InputError(
            f"cannot read {name}: it is damaged, or in a format that is not supported;"
            " convert it to PNG, or remove it"
        ) from None
    except Exception as error:  # on a damaged file, decoders raise arbitrary exception types
        raise InputError(f"cannot read {name}: {describe_error(error)}") from error
