"""DICOM's lookup tables and windows (PS3.3, C.11.1 and C.11.2)."""

import numpy as np
from pydicom import Dataset

from fl_crypt.data.images.bit_depth import PixelRange


def get_first_number(dataset: Dataset, keyword: str, default: float) -> float:
    """Return the first value of the element `keyword`, or `default` if it is absent or empty."""
    value = dataset.get(keyword)
    if value in (None, ""):
        return default
    return float(np.ravel(value)[0])


def apply_modality_lut(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Return `values` mapped through the first table of the ModalityLUTSequence."""
    table = dataset.ModalityLUTSequence[0]
    return _look_up_values(values, table, _read_entries(table))


def apply_voi(values: np.ndarray, dataset: Dataset) -> tuple[np.ndarray, PixelRange] | None:
    """Apply the first valid window, or else the first VOI LUT.

    Returns:
        The values and the range from black to white, or None if `dataset` has neither.
    """
    window_result = _apply_window(values, dataset)
    if window_result or not dataset.get("VOILUTSequence"):
        return window_result
    table = dataset.VOILUTSequence[0]
    entries = _read_entries(table)
    declared_bits = table.LUTDescriptor[2]
    used_bits = int(entries.max()).bit_length()
    # Writers declare the 16-bit container for entries of 10, 12 or 14 bits.
    is_declaration_plausible = declared_bits - used_bits in (0, 1)
    bit_count = declared_bits if is_declaration_plausible else max(8, used_bits)
    return _look_up_values(values, table, entries), (0, 2**bit_count - 1)


def _apply_window(values: np.ndarray, dataset: Dataset) -> tuple[np.ndarray, PixelRange] | None:
    centre = get_first_number(dataset, "WindowCenter", 0)
    width = get_first_number(dataset, "WindowWidth", 0)
    function = dataset.get("VOILUTFunction")
    if width <= 0:
        return None
    if function == "SIGMOID":
        return np.tanh(2 * (values - centre) / width), (-1, 1)
    # LINEAR is defined for integer steps and widths from 1. A narrower window on fractional
    # values can only mean LINEAR_EXACT, and on integers it is invalid.
    if function == "LINEAR_EXACT" or (width <= 1 and values.dtype.kind == "f"):
        return (values.astype(np.float64) - centre) / width, (-0.5, 0.5)
    if width == 1:
        return (values > centre - 0.5).astype(np.uint8), (0, 1)
    if width > 1:
        return values, (centre - width / 2, centre + width / 2 - 1)
    return None


def _read_entries(table: Dataset) -> np.ndarray:
    """Return LUTData, which holds one entry per 16-bit word, or two entries of 8 bits."""
    entry_count = table.LUTDescriptor[0] % 2**16 or 2**16  # 0 stands for 65,536 entries
    if isinstance(table.LUTData, bytes):
        is_big_endian = table.original_encoding[1] is False
        words = np.frombuffer(table.LUTData, ">u2" if is_big_endian else "<u2").astype("<u2")
    else:
        words = np.atleast_1d(table.LUTData).astype("<u2")
    is_packed = table.LUTDescriptor[2] == 8 and len(words) == (entry_count + 1) // 2
    return (words.view(np.uint8) if is_packed else words)[:entry_count]


def _look_up_values(values: np.ndarray, table: Dataset, entries: np.ndarray) -> np.ndarray:
    """Return each value's entry. pydicom's own lookup overflows in the entries' dtype."""
    first_value = table.LUTDescriptor[1]
    if first_value >= 2**15 and values.max() < 2**15:  # a negative value that was parsed as US
        first_value -= 2**16
    indices = np.rint(values).astype(np.int64) if values.dtype.kind == "f" else values
    return entries.take(indices.astype(np.int64) - first_value, mode="clip")
