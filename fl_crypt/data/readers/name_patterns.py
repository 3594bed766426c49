"""Heuristics that classify the name of a directory, a file or a table column.

The patterns recognise English names only.
"""

import re
import unicodedata
from typing import Literal

from fl_crypt.data.splits import SPLIT_NAME_BY_ALIAS

ColumnKind = Literal["image", "label", "split", "site", "group"]

# Matches the stem of `scan_mask.png`, `scan_mask_1.png` or `mask_scan.png`.
MASK_STEM_PATTERN = re.compile(
    r"(?P<stem_before>.+?)(?P<suffix>[-_. ](?:mask|seg|segmentation|gt))(?:[-_ ]?\d{1,2})?"
    r"|(?P<prefix>(?:mask|seg|gt)[-_ ])(?P<stem_after>.+)",
    re.IGNORECASE,
)

# These patterns apply to the output of `normalize_words`.
_CONTAINER_WORDS = (
    r"images?|imgs?|pictures?|pics|photos?|scans?|files|data|datasets?|raw|originals?|archive"
    r"|downloads?|exports?|png|jpe?g|tiff?|dicoms?|dcm"
)
_PART_WORDS = r"part|batch|fold|chunk|shard|folder|disk|set"
_PATIENT_WORDS = r"patient|subject|participant|case|sub|subj|pat|pid"
_MASK_WORDS = r"masks?|segs?|segmentations?|gt|groundtruth|ground truth|annotations?|labels"
_VARIANT_PATTERN = (
    rf"(all|cases|resized|cropped|(pre ?)?processed|\d+ x \d+|\d+ px)( ({_CONTAINER_WORDS}))?"
)

# These patterns apply to the output of `normalize_header`.
_HEADER_PATTERNS: dict[ColumnKind, str] = {
    "image": "(image|img|file|scan|picture|photo)(path|file|filename|name|id|index)?|path|id|name",
    "label": "(label|class|diagnosis|category|target|finding|grade)(name|id|labels?)?|labels|dx|y",
    "split": "(data)?(split|set)|subset|partition|phase|usage",
    "site": "(site|hospital|center|centre|institution|client)(id|name)?",
    "group": "(patient|subject|participant|person|case|lesion|group)(id|no|number)?|pid|mrn",
}


def normalize_unicode(name: str) -> str:
    """Return `name` in NFC, with undecodable bytes replaced. macOS stores file names in NFD."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def normalize_words(name: str) -> str:
    """Return the lower-case words and numbers of `name`: `TrainSet_01` gives `train set 01`."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return " ".join(re.findall(r"[^\W\d_]+|\d+", spaced_name))


def normalize_header(header: str) -> str:
    """Return `header` without case, spaces and punctuation: `Patient ID` gives `patientid`."""
    return normalize_words(header).replace(" ", "")


def parse_split_name(name: str) -> str | None:
    """Return the split for which the whole of `name` is an alias: `Valid` gives `val`."""
    return SPLIT_NAME_BY_ALIAS.get(name.lower())


def find_split_name(name: str) -> str | None:
    """Return the first split that a word of `name` refers to: `seg_train` gives `train`."""
    for word in normalize_words(name).split():
        if word in SPLIT_NAME_BY_ALIAS:
            return SPLIT_NAME_BY_ALIAS[word]
    return None


def is_container_name(name: str) -> bool:
    """Return whether `name` carries no label, like `images` or `images_part_2`."""
    word = f"(?:{_CONTAINER_WORDS})"
    pattern = rf"{word}( {word})*( \d+)?|(.* )?({_PART_WORDS}) \d+"
    return bool(re.fullmatch(pattern, normalize_words(name)))


def is_wrapper_name(name: str, class_name: str) -> bool:
    """Return whether a subdirectory of the class `class_name` only wraps images, like `resized`."""
    words = normalize_words(name)
    # `tb_images` is a wrapper in the class `tb`, but `tb_scan_17` belongs to one patient.
    if not re.search(r"\d", words):
        words = f" {words} ".replace(f" {normalize_words(class_name)} ", " ", 1).strip()
    if name == class_name or not words or re.fullmatch(_VARIANT_PATTERN, words):
        return True
    return is_container_name(words) and not re.fullmatch(r"scan \d+", words)


def is_part_name(name: str) -> bool:
    """Return whether `name` is a container name that cannot be a class, unlike `photo`."""
    pattern = r"\d|^(images|imgs?|data.*|files)$"
    return is_container_name(name) and bool(re.search(pattern, normalize_words(name)))


def is_patient_name(name: str) -> bool:
    """Return whether `name` identifies a patient, like `patient07` or `sub-01`."""
    pattern = rf"({_PATIENT_WORDS})( id)?( [a-z])? \d+( .*)?|p \d\d+"
    return bool(re.fullmatch(pattern, normalize_words(name)))


def is_site_name(name: str) -> bool:
    """Return whether `name` identifies a site, like `site1` or `hospital_a`."""
    pattern = r"(site|hospital|client|center|centre) (\d+|[a-z])"
    return bool(re.fullmatch(pattern, normalize_words(name)))


def is_unlabelled_name(name: str) -> bool:
    """Return whether `name` indicates unlabelled images, like `seg_pred` or `unlabeled`."""
    return bool(re.search(r"\b(pred|predict|predictions?|unlabell?ed)\b", normalize_words(name)))


def is_mask_directory_name(name: str) -> bool:
    """Return whether `name` indicates segmentation masks, like `masks` or `lung masks`."""
    return bool(re.search(rf"\b({_MASK_WORDS})\b", normalize_words(name)))


def is_standard_header(kind: ColumnKind, header: str) -> bool:
    """Return whether `header` is a conventional name for a column of this `kind`."""
    return bool(re.fullmatch(_HEADER_PATTERNS[kind], normalize_header(header)))


def is_secondary_label_header(header: str) -> bool:
    """Return whether `header` names an additional label, like `label2` or `other_diagnosis`."""
    label = f"(?:{_HEADER_PATTERNS['label']})"
    pattern = rf"{label}\d|(second|secondary|additional|other|extra){label}"
    return bool(re.fullmatch(pattern, normalize_header(header)))
