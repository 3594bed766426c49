"""Parsing and classification of patient ids in file names, directory names and metadata.

Each result depends on one value alone, so that one file never changes the group of another.
"""

import re
import unicodedata

from fl_crypt.data.readers.name_patterns import is_patient_name, normalize_words

# The values that anonymisers and exporters write in place of a patient id.
_PLACEHOLDER_PATTERN = re.compile(
    r"""(?:patient|pat|subject)?(?:id)?
    (?:
        anon(?:ym(?:e|o|ous|i[sz](?:ed|e|er|iert))?|im[oa])? | de(?:id|identified)
        | pseudonymi[sz]ed | unknown | unk | unbekannt
        | unspecified | undefined | unidentified | unassigned
        | not(?:available|applicable|specified|provided|known|set) | no(?:id|name|patientid)
        | na | nan | none | null | nil | empty | blank | missing
        | removed | redacted | hidden | masked | default | dummy | placeholder
        | 0+ | x{3,}
    )?
    (?:patient|pat|subject)?(?:id)?""",
    re.VERBOSE,
)
_NUMERIC_PLACEHOLDER_PATTERN = re.compile(r"-1(?:\.0+)?")

_ID = r"(?:[-_ ]?id)?[-_ #]?(?:(?-i:[A-Z]{0,4}|[a-rt-z])[-_]?\d+|(?-i:[A-Z])(?![^\W_]))"
_WORD_START = r"(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))"
# Abbreviations match only at the start: `img001_sub_3` is a crop, not a subject.
_PATIENT_PATTERN = re.compile(
    rf"(?:{_WORD_START}(?:patient|subject|participant|mrn)|^(?:subj|pat|pid)(?![a-z]))(?:{_ID})"
    r"|^sub(?:-[a-z]*\d[a-z\d]*|_?\d+)"  # BIDS
    r"|TCGA-[a-z\d]{2}-[a-z\d]{4}",
    re.IGNORECASE,
)
_NUMBER_SUFFIX_PATTERN = re.compile(r"(?:[-_. ]\d+)*")

_VOLUME_WORDS = r"vol|volume|scan|series|study|exam|slide|video|seq|sequence|sample|image|img"
_SERIES_PATTERN = re.compile(
    r"(?P<case>(?:case|person)[-_ ]?\d+|p\d{2,4})[-_ ].+"
    rf"|(?!class|label|grade)(?P<series>(?:(?:{_VOLUME_WORDS})[-_ ]?)?\d|.*?\d\d)"
    r"[-_ ](?:(?:slice|frame|patch|tile)[-_ ]?\d.*|left|right)",
    re.IGNORECASE,
)

_DATE_PATTERN = re.compile(r"(?<!\d)(?:19|20)\d\d[01]\d[0-3]\d(?:[-_T]?\d{6})?(?!\d)")
# Cameras and DICOM exporters restart these counters at 1.
_COUNTER_PATTERN = re.compile(rf"(?:(?:{_VOLUME_WORDS}|im|se|ser|st|pa|dsc) )?\d{{1,3}}")
_REGISTRY_ID_PATTERN = re.compile(r"[1-9]\d{4}|[A-Z]{2}[A-Z\d_-]*\d{3}")


def normalize_id(name: str) -> str:
    """Return `name` without case, punctuation and leading zeros: `Patient_007` is `patient 7`."""
    folded_name = unicodedata.normalize("NFKC", name).casefold()
    tokens = re.findall(r"[^\W\d_]+|\d+", folded_name)
    return " ".join(token.lstrip("0") or "0" for token in tokens) or folded_name


def parse_directory_name(name: str) -> str | None:
    """Return the normalised patient id in a directory name such as `patient007_visit2`.

    Numbers that follow directly are part of the id, as in `patient_2021_0042`.
    """
    match = _PATIENT_PATTERN.search(name)
    if not match:
        return None
    suffix = _NUMBER_SUFFIX_PATTERN.match(name, match.end())
    return normalize_id(match[0] + (suffix[0] if suffix else ""))


def parse_file_name(name: str) -> str | None:
    """Return the normalised patient id in a file name such as `patient007_slice3.png`."""
    match = _PATIENT_PATTERN.search(name)
    return normalize_id(match[0]) if match else None


def parse_series_prefix(file_name: str) -> str | None:
    """Return the prefix that the files of a case or a volume share: `0042` of `0042_slice3.png`."""
    stem = re.sub(r"\.[A-Za-z]\w{1,4}$", "", file_name)
    match = _SERIES_PATTERN.fullmatch(stem)
    return (match["case"] or match["series"]) if match else None


def is_placeholder_id(value: str) -> bool:
    """Return whether `value` identifies no patient, like "Anonymous", "N/A", "0" or "".

    Case, spaces and punctuation are ignored. A numbered value like "ANON0042" or "patient0" is an
    id.
    """
    text = re.sub(r"[\W_]", "", value.casefold())
    if re.fullmatch(r"\D+0+", text):
        return False
    return bool(
        _PLACEHOLDER_PATTERN.fullmatch(text)
        or _NUMERIC_PLACEHOLDER_PATTERN.fullmatch(value.strip())
    )


def is_counter(name: str) -> bool:
    """Return whether `name` is a small sequence number, like `0017` or `study2`."""
    return bool(_COUNTER_PATTERN.fullmatch(normalize_id(name)))


def is_identifier(name: str) -> bool:
    """Return whether `name` unambiguously identifies a case, like `case07` or `LIDC-IDRI-0001`."""
    if is_patient_name(name) or re.fullmatch(r"person \d+", normalize_words(name)):
        return True
    return not is_counter(name) and bool(_REGISTRY_ID_PATTERN.search(_DATE_PATTERN.sub("", name)))
