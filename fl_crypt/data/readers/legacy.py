"""The layouts and groups of reader versions 1 and 2 (`data.source.rules`).

A stored run verifies the hash of its data when it resumes, so the results of these functions must
not change. The readers compare the version only to call this module, or to skip validation and
column detection rules that a later version added. `fl_crypt.data.images.legacy` has the decoders.
"""

import os
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence

from fl_crypt.data import splits
from fl_crypt.data.readers.directory_tree import DirectoryTree
from fl_crypt.data.readers.layout_detection import (
    ClassDirectory,
    LayoutDetector,
    has_single_subdirectories,
    walk_patient_directories,
)
from fl_crypt.data.readers.name_patterns import is_patient_name
from fl_crypt.data.readers.table_rows import MISSING_PATIENT_NOTE, TableRow, is_missing_value
from fl_crypt.system.errors import InputError

Groups = tuple[Hashable, ...]


def walk_version_1_images(
    detector: LayoutDetector, *, has_sites: bool
) -> Iterator[tuple[ClassDirectory, str]]:
    """Yield each image's class directory and path, for the fixed layout `[SITE/][SPLIT/]CLASS/`.

    Version 1 skips no wrappers, and sorts a class's images by path.
    """
    root = detector.tree.root
    for site_node in root.children if has_sites else [root]:
        site = site_node.name if has_sites else ""
        nodes_by_split = detector.find_splits(site_node) or {"train": site_node}
        unused_split = splits.find_unused_split(nodes_by_split, detector.evaluate)
        for split_name, split_node in nodes_by_split.items():
            if split_name == unused_split:
                continue
            if split_node.image_paths:
                raise InputError(f"{split_node.image_paths[0]} is in no class directory")
            for node in split_node.children:
                class_directory = ClassDirectory(node, node.name, split_name, site)
                for path in sorted(node.walk_images(), key=lambda path: path.split(os.sep)):  # noqa: PTH206
                    yield class_directory, path


def build_version_2_directory_groups(
    tree: DirectoryTree, class_directories: Sequence[ClassDirectory], group_by: str
) -> dict[str, Groups]:
    """Return each image's groups by path: its patient directory and its DICOM PatientID."""
    uses_directories = group_by in ("auto", "subfolder", "top_folder")
    is_wrapped = has_single_subdirectories(class_directories)
    groups_by_path = {}
    for directory in class_directories:
        for node, subdirectory in walk_patient_directories(directory.node, is_wrapped=is_wrapped):
            patient = directory.patient or subdirectory
            groups: Groups = ()
            if patient and uses_directories:
                groups = ((directory.site, directory.split_name, patient),)
            for path in node.image_paths:
                groups_by_path[path] = groups + _get_dicom_groups(tree, path, group_by)
    return groups_by_path


def build_version_2_table_groups(
    tree: DirectoryTree,
    rows_by_path: Mapping[str, Sequence[TableRow]],
    group_by: str,
    skipped_counts: Counter[str],
) -> dict[str, Groups]:
    """Return each image's groups by path: its group cells or patient directory, and its PatientID.

    Rows whose group cells are all missing are counted in `skipped_counts`.
    """
    directory_groups: dict[str, Groups] = {}
    if group_by == "auto":
        for node in tree.root.walk():
            if node is not tree.root and is_patient_name(node.name):
                directory_groups.update(dict.fromkeys(node.walk_images(), (node.name,)))

    groups_by_path = {}
    for path, rows in rows_by_path.items():
        groups: Groups = ()
        for row in rows:
            row_groups = tuple(
                (header.lower(), cell.casefold())
                for header, cell in row.group_cells
                if not is_missing_value(cell)
            )
            if row.group_cells and not row_groups:
                skipped_counts[MISSING_PATIENT_NOTE] += 1
            groups += row_groups
        groups = groups or directory_groups.get(path, ())
        groups_by_path[path] = groups + _get_dicom_groups(tree, path, group_by)
    return groups_by_path


def build_version_2_huggingface_groups(ids_by_column: Mapping[str, object]) -> Groups:
    """Return the groups of a Hugging Face row, given its value in each group column."""
    return tuple((name, str(value)) for name, value in ids_by_column.items() if value is not None)


def _get_dicom_groups(tree: DirectoryTree, path: str, group_by: str) -> Groups:
    if group_by in ("auto", "patient_id") and path in tree.patient_digests:
        return (tree.patient_digests[path],)
    return ()
