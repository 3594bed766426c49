"""Group keys: images that share a key, such as one patient's, stay in one split and one client.

An image's keys depend only on its own path, DICOM header or table row, and on the settings. The
sensitivity analysis of differential privacy relies on that. Keys are hashed for the DP split, so
their strings must not change.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fl_crypt.data.readers import patient_ids
from fl_crypt.data.readers.name_patterns import normalize_header

# The kind of evidence, the site and the split within which the name is unique ("" if it is unique
# across them), and the normalised name.
GroupKey = tuple[str, str, str, str]
PatientId = tuple[str, str]  # the site and the name, as in a GroupKey

_STUDY_KIND = "study"  # a DICOM StudyInstanceUID
DIRECTORY_KIND = "directory"  # a name in the path that need not be an identifier
_PATH_KIND = "path"  # an identifier in the path
_COLUMN_KIND = "column"  # a group column other than the patient column
_DICOM_KIND = "dicom"  # a DICOM PatientID
_PATIENT_COLUMN_KIND = "patient column"
_KINDS_BY_PRECEDENCE = (
    _STUDY_KIND,
    DIRECTORY_KIND,
    _PATH_KIND,
    _COLUMN_KIND,
    _DICOM_KIND,
    _PATIENT_COLUMN_KIND,
)

_PATIENT_HEADER_PATTERN = re.compile(r"(patient|subject|participant|person)(id|no|number)?|pid|mrn")


@dataclass(frozen=True)
class GroupKeyBuilder:
    """Builds the keys of the images of one site and split.

    Attributes:
        group_by: The value of `data.source.group_by`.
        site: The site. Identifiers in paths are unique only within it.
        split_name: The split. Counters such as `17` or `study2` are unique only within it.
        ids_per_split: Whether identifiers, too, are unique only within the split.
    """

    group_by: str
    site: str
    split_name: str
    ids_per_split: bool = False

    def build_path_keys(
        self, directories: Sequence[str], file_name: str, default_directory: str | None
    ) -> list[GroupKey]:
        """Return at most one key, from the strongest evidence in an image's path.

        Args:
            directories: The names of the directories that may identify a patient, outermost first.
            file_name: The image's file name.
            default_directory: The directory that is the group unless a name identifies a patient.
        """
        if self.group_by == "auto":
            directory_ids = map(patient_ids.parse_directory_name, reversed(directories))
            patient_id = next(filter(None, directory_ids), None)
            patient_id = patient_id or patient_ids.parse_file_name(file_name)
            if patient_id:
                return [self._build_identifier_key(_PATH_KIND, patient_id, self.site)]

        name = default_directory if self.group_by in ("auto", "subfolder", "top_folder") else None
        if name is None and self.group_by in ("auto", "file_name"):
            name = patient_ids.parse_file_name(file_name)
            name = name or patient_ids.parse_series_prefix(file_name)
        if name is None:
            return []

        normalized_name = patient_ids.normalize_id(name)
        is_declared_id = self.group_by != "auto" and not patient_ids.is_counter(name)
        if is_declared_id or patient_ids.is_identifier(name):
            return [self._build_identifier_key(_PATH_KIND, normalized_name, self.site)]
        return [(DIRECTORY_KIND, self.site, self.split_name, normalized_name)]

    def build_dicom_keys(self, path: str) -> list[GroupKey]:
        """Return the key of a DICOM file's patient or, without a real PatientID, of its study."""
        if self.group_by not in ("auto", "patient_id"):
            return []
        patient_id, study_uid = _read_dicom_ids(path)
        if not patient_ids.is_placeholder_id(patient_id):
            return [self._build_identifier_key(_DICOM_KIND, patient_ids.normalize_id(patient_id))]
        if not patient_ids.is_placeholder_id(study_uid):
            return [self._build_identifier_key(_STUDY_KIND, f"study:{study_uid}")]
        return []

    def build_column_keys(self, cells: Mapping[str, str], *, is_declared: bool) -> list[GroupKey]:
        """Return a key for each of a row's group columns that contains an identifier.

        Args:
            cells: The row's values, by column header.
            is_declared: Whether `data.source.group_column` names the column.
        """
        cells_by_header = {normalize_header(header): cell for header, cell in cells.items()}
        patient_headers = [
            header
            for header in cells_by_header
            if is_declared or _PATIENT_HEADER_PATTERN.fullmatch(header)
        ]
        patient_header = min(patient_headers, key=_rank_patient_header, default=None)
        keys = []
        for header, cell in cells_by_header.items():
            # Tables number their patients from 0 more often than they write 0 for a missing id.
            if cell != "0" and patient_ids.is_placeholder_id(cell):
                continue
            name = patient_ids.normalize_id(cell)
            if header == patient_header:
                keys.append(self._build_identifier_key(_PATIENT_COLUMN_KIND, name))
            else:
                namespace = header.removesuffix("id")
                keys.append(self._build_identifier_key(_COLUMN_KIND, f"{namespace}:{name}"))
        return keys

    def _build_identifier_key(self, kind: str, name: str, site: str = "") -> GroupKey:
        return kind, site, self.split_name if self.ids_per_split else "", name


def sort_keys(keys: Iterable[GroupKey]) -> tuple[GroupKey, ...]:
    """Return the distinct `keys` that no other overrides, with the highest precedence last.

    A patient column overrides the path, whose patient numbers may restart in each directory. Any
    key overrides a DICOM study.
    """
    sorted_keys = sorted(set(keys), key=lambda key: (_KINDS_BY_PRECEDENCE.index(key[0]), key))
    sorted_keys = [key for key in sorted_keys if key[0] != _STUDY_KIND] or sorted_keys
    if sorted_keys and sorted_keys[-1][0] == _PATIENT_COLUMN_KIND:
        return tuple(key for key in sorted_keys if key[0] not in (DIRECTORY_KIND, _PATH_KIND))
    return tuple(sorted_keys)


def get_patient_ids(keys: Iterable[GroupKey]) -> tuple[PatientId, ...]:
    """Return the identifiers among `keys` that are valid across splits, and so across datasets."""
    return tuple((site, name) for _, site, split_name, name in keys if not split_name)


def _rank_patient_header(header: str) -> tuple[bool, str]:
    return not header.startswith("patient"), header


def _read_dicom_ids(path: str) -> tuple[str, str]:
    """Return the raw PatientID and StudyInstanceUID: pydicom's validation would log the values."""
    from fl_crypt.data.images import dicom

    keywords = ["PatientID", "StudyInstanceUID"]
    with Path(path).open("rb") as file:
        header = dicom.parse_file(file, keywords, stop_before_pixels=True)
    values = []
    for keyword in keywords:
        element = header.get_item(keyword)
        raw_value = (element and element.value) or b""
        values.append(raw_value.strip(b" \0").decode("latin-1"))
    patient_id, study_uid = values
    return patient_id, study_uid
