"""Decoding DICOM files as a viewer displays them.

Only the fields listed here are parsed, so no other field can reach an error message or a warning.
"""

import hashlib
import io
from collections.abc import Callable
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, BinaryIO

import numpy as np
import pydicom
from joblib.externals import loky
from PIL import JpegImagePlugin
from pydicom import encaps, pixels, uid

from fl_crypt.data.images import dicom_luts, discovery
from fl_crypt.data.images.bit_depth import HighBitDepthImage, PixelRange
from fl_crypt.data.images.pixel_arrays import get_bit_range
from fl_crypt.system import extras
from fl_crypt.system.errors import InputError

ModalityTransform = Callable[[np.ndarray, pydicom.Dataset], np.ndarray]
VoiTransform = Callable[[np.ndarray, pydicom.Dataset], tuple[np.ndarray, PixelRange] | None]

PILLOW_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEG2000, uid.JPEG2000Lossless)
_GDCM_SYNTAXES = {*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes} - {*PILLOW_SYNTAXES}
_LOSSY_JPEG_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)

_PIXEL_DATA_FIELDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_PIXEL_FIELDS: list[Any] = [
    *("Modality", "SamplesPerPixel", "PhotometricInterpretation", "PlanarConfiguration"),
    *("NumberOfFrames", "Rows", "Columns", "BitsAllocated", "BitsStored", "PixelRepresentation"),
    *("PixelPaddingValue", "RescaleIntercept", "RescaleSlope", "ModalityLUTSequence"),
    *("WindowCenter", "WindowWidth", "VOILUTFunction", "VOILUTSequence", "PresentationLUTShape"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
    *_PIXEL_DATA_FIELDS,
    *range(0x00281101, 0x00281104),  # the palette's descriptors
    *range(0x00281201, 0x00281204),  # the palette's entries
    *range(0x00281221, 0x00281224),  # the palette's segments
]

_ADOBE_SEGMENT = b"\xff\xee\x00\x0eAdobe"
_IGNORED_SEGMENT = b"\xff\xef\x00\x0eAdobe"  # APP15, which no decoder interprets

_WORKER_IDLE_SECONDS = 5
_WORKER_ENVIRONMENT = {"PYTHONFAULTHANDLER": ""}  # a crash prints no traceback
# Each executor has one process and one call at a time, so a crash is attributed to the right file.
_idle_executors: SimpleQueue[Any] = SimpleQueue()


def identify_file(path: str) -> tuple[bool, bytes | None]:
    """Return whether a DICOM file is an image, and the digest of its PatientID if it has one.

    Raises:
        InputError: The image's decoder is not installed. This is found while files are listed,
            before any is decoded.
    """
    with Path(path).open("rb") as file:
        header = parse_file(file, ["PatientID", "Rows", "SOPClassUID"], stop_before_pixels=True)
    raw_element = header.get_item("PatientID")  # pydicom's validation would quote an invalid value
    patient_id = (raw_element and raw_element.value) or b""
    patient_id = patient_id.strip(b" \0")
    sop_class = header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID")
    # A truncated image must be rejected when it is decoded, not skipped like a report.
    is_image = "Rows" in header or not sop_class or "Image" in sop_class.name
    if is_image:
        _require_decoder(header, path)
    patient_digest = hashlib.sha256(patient_id).digest()[:16] if patient_id else None
    return is_image, patient_digest


def read_dicom(file: BinaryIO, name: object) -> HighBitDepthImage:
    """Return the values after the modality transform, with the file's window and polarity.

    Args:
        file: A single-frame DICOM file.
        name: Identifies the file in error messages.
    """
    dataset = load_dataset(file, name)
    _correct_jpeg_colour_space(dataset)
    values = decode_pixels(dataset, name)
    return interpret_pixels(
        values, dataset, name, dicom_luts.apply_modality_lut, dicom_luts.apply_voi
    )


def parse_file(
    file: BinaryIO, fields: list[Any], *, stop_before_pixels: bool = False
) -> pydicom.Dataset:
    """Parse some elements of a DICOM file, which may lack its preamble.

    Args:
        file: The open file.
        fields: The keywords or tags of the elements.
        stop_before_pixels: Whether to stop reading at the pixel data.
    """
    header = discovery.read_header(file)
    if header.startswith(discovery.DICOM_PREFIX) and not discovery.has_dicom_preamble(header):
        # pydicom needs both the preamble and the prefix, or neither.
        file = io.BytesIO(bytes(discovery.DICOM_PREAMBLE_BYTES) + file.read())
    return pydicom.dcmread(
        file, stop_before_pixels=stop_before_pixels, force=True, specific_tags=fields
    )


def load_dataset(file: BinaryIO, name: object) -> pydicom.Dataset:
    """Return the pixel data of `file`, with the elements that describe it.

    Raises:
        InputError: The file has no pixel data or several frames, or its decoder is not installed.
    """
    dataset = parse_file(file, _PIXEL_FIELDS)
    if not any(field in dataset for field in _PIXEL_DATA_FIELDS):
        raise InputError(f"cannot read {name}: the DICOM file has no pixel data, or is truncated")
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    if frame_count > 1:
        raise InputError(
            f"{name} is a volume of {frame_count} frames; export the slices to classify"
        )
    if "TransferSyntaxUID" not in dataset.file_meta:  # old scanners write no file meta information
        dataset.file_meta.TransferSyntaxUID = _infer_transfer_syntax(dataset)
    _require_decoder(dataset, name)
    return dataset


def decode_pixels(dataset: pydicom.Dataset, name: object) -> np.ndarray:
    """Return the stored values, with colour as RGB, from the decoder that pydicom selects."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if "gdcm" in pixels.get_decoder(syntax).available_plugins:
        return np.asarray(call_in_subprocess(pixels.pixel_array, dataset))
    try:
        return pixels.pixel_array(dataset)
    except RuntimeError:
        if syntax in PILLOW_SYNTAXES:
            extras.require_extra("gdcm", f"{name}, which Pillow cannot decode,")
        raise


def interpret_pixels(
    values: np.ndarray,
    dataset: pydicom.Dataset,
    name: object,
    apply_modality_lut: ModalityTransform,
    apply_voi: VoiTransform,
) -> HighBitDepthImage:
    """Return the image that stored values encode under the file's PhotometricInterpretation.

    Args:
        values: The result of `decode_pixels`.
        dataset: The result of `load_dataset`.
        name: Identifies the file in error messages.
        apply_modality_lut: Applies a ModalityLUTSequence to greyscale values.
        apply_voi: Applies a window or a VOI LUT to greyscale values.
    """
    if values.ndim != (2 if dataset.SamplesPerPixel == 1 else 3):
        raise InputError(f"{name} has several frames; export the slices to classify")
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(values, dataset)[..., :3]
        return HighBitDepthImage(colours, (0, 255 if colours.max() < 256 else 65535))
    if values.ndim == 3:
        return HighBitDepthImage(values, _get_stored_range(dataset))

    values, declared_range = _transform_greyscale(values, dataset, apply_modality_lut, apply_voi)
    is_inverted = (
        dataset.PhotometricInterpretation == "MONOCHROME1"
        or dataset.get("PresentationLUTShape") == "INVERSE"
    )
    return HighBitDepthImage(values, declared_range, is_inverted)


def call_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, computed in a worker process.

    This isolates GDCM, which can abort its process on a damaged file, and which holds the GIL.

    Raises:
        OSError: The call terminated the worker process.
    """
    try:
        executor = _idle_executors.get_nowait()
    except Empty:
        executor = loky.ProcessPoolExecutor(
            1, timeout=_WORKER_IDLE_SECONDS, env=_WORKER_ENVIRONMENT
        )
    future = executor.submit(function, *arguments)
    if isinstance(future.exception(), loky.BrokenProcessPool):
        raise OSError("it is damaged, and crashed the decoder; remove it")
    _idle_executors.put(executor)
    return future.result()


def _infer_transfer_syntax(dataset: pydicom.Dataset) -> uid.UID:
    is_implicit_vr, is_little_endian = dataset.original_encoding
    if is_implicit_vr:
        return uid.ImplicitVRLittleEndian
    return uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian


def _require_decoder(dataset: pydicom.Dataset, name: object) -> None:
    if dataset.file_meta.get("TransferSyntaxUID") in _GDCM_SYNTAXES:
        extras.require_extra("gdcm", f"the compression of {name}")


def _correct_jpeg_colour_space(dataset: pydicom.Dataset) -> None:
    """Set PhotometricInterpretation to YBR if a lossy JPEG codestream shows that it holds YCbCr.

    pydicom checks only for a JFIF segment and for components named R, G and B. Without an Adobe
    segment, chroma that is subsampled or quantised unlike the first component shows it too.
    """
    is_lossy = dataset.file_meta.TransferSyntaxUID in _LOSSY_JPEG_SYNTAXES
    if not is_lossy or dataset.get("SamplesPerPixel") != 3 or dataset.get("BitsStored") != 8:
        return
    frame = encaps.get_frame(dataset.PixelData, 0, number_of_frames=1)
    header = JpegImagePlugin.JpegImageFile(io.BytesIO(frame))
    component_codings = {
        (horizontal_sampling, vertical_sampling, *header.quantization.get(table_id, ()))
        for _, horizontal_sampling, vertical_sampling, table_id in header.layer
    }
    if header.info.get("adobe_transform", len(component_codings) > 1):
        dataset.PhotometricInterpretation = "YBR_FULL_422"
        # Pillow, unlike GDCM, would apply this segment, and pydicom would convert a second time.
        dataset.PixelData = dataset.PixelData.replace(_ADOBE_SEGMENT, _IGNORED_SEGMENT, 1)


def _transform_greyscale(
    stored_values: np.ndarray,
    dataset: pydicom.Dataset,
    apply_modality_lut: ModalityTransform,
    apply_voi: VoiTransform,
) -> tuple[np.ndarray, PixelRange | None]:
    """Return the values after the modality and VOI transforms, and their range if it is known."""
    modality_group = _get_functional_group(dataset, "PixelValueTransformationSequence")
    slope = dicom_luts.get_first_number(modality_group, "RescaleSlope", 1)
    intercept = dicom_luts.get_first_number(modality_group, "RescaleIntercept", 0)
    values = stored_values
    if modality_group.get("ModalityLUTSequence"):
        values = apply_modality_lut(stored_values, modality_group)
    elif (slope, intercept) != (1, 0):
        values = stored_values * slope + intercept
        if slope % 1 == 0 and intercept % 1 == 0:
            values = values.astype(np.int64)

    voi_result = apply_voi(values, _get_functional_group(dataset, "FrameVOILUTSequence"))
    if voi_result:
        return voi_result
    has_physical_units = values is not stored_values or dataset.get("Modality") == "CT"
    stored_range = None if has_physical_units else _get_stored_range(dataset)
    if stored_range:
        return values, stored_range

    # Physical units must map to the same grey in every file, so the dataset's range applies.
    is_padding = stored_values == dataset.get("PixelPaddingValue")
    if is_padding.any() and not is_padding.all():
        values = np.where(is_padding, values[~is_padding].min(), values)
    return values, None


def _get_stored_range(dataset: pydicom.Dataset) -> PixelRange | None:
    bit_count = dataset.get("BitsStored") or 32
    return get_bit_range(bit_count, signed=bool(dataset.get("PixelRepresentation")))


def _get_functional_group(dataset: pydicom.Dataset, keyword: str) -> Any:
    """Return the first item of an enhanced file's functional group `keyword`, or else `dataset`."""
    for groups_keyword in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        groups = dataset.get(groups_keyword)
        if groups and groups[0].get(keyword):
            return groups[0].get(keyword)[0]
    return dataset
