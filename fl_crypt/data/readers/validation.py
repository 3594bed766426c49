"""Rejection of datasets that would train without an error, but on the wrong task or groups.

Each public function raises an InputError that names the setting or the change that corrects the
dataset. docs/reference/data.md lists the checks.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fl_crypt.data.groups import assign_group_ids, assign_units
from fl_crypt.data.images.decode import convert_to_rgb, decode_image
from fl_crypt.data.index import Sample
from fl_crypt.data.readers import name_patterns
from fl_crypt.data.readers.column_detection import ColumnDetector
from fl_crypt.data.readers.directory_tree import DirectoryNode, DirectoryTree, FileIndex
from fl_crypt.data.readers.group_keys import DIRECTORY_KIND
from fl_crypt.data.readers.layout_detection import (
    ClassDirectory,
    has_single_subdirectories,
    walk_patient_directories,
)
from fl_crypt.data.readers.table_file import TableFile, read_table
from fl_crypt.system.errors import InputError

_TRUST_NAMES_HINT = "If they are the classes, set data.source.trust_names=true"
_MAX_COMPARED_ROW_COUNT = 1000
_MIN_BINARY_PIXEL_FRACTION = 0.95  # below 1, because JPEG compression blurs a mask's edges


def reject_unused_table(tree: DirectoryTree) -> None:
    """Reject a table that gives the images patients, or labels other than their directories."""
    file_index = FileIndex(tree)
    for path in tree.find_candidate_tables():
        try:
            table = read_table(path, file_index.has_match)
            detector = ColumnDetector(table, file_index)
            image_column = detector.find_image_column(None, is_strict=False)
        except InputError:
            continue  # not a table, or not about these images
        has_other_labels = detector.has_label_candidate(image_column) and not _repeats_directories(
            table, image_column, tree, file_index
        )
        if not (has_other_labels or detector.has_group_column(image_column)):
            continue
        problem = f"the table {path} refers to these images, but data=folder does not read it."
        if name_patterns.parse_split_name(path.parent.name) in ("val", "test"):
            raise InputError(
                f"{problem} Move that split's images into class directories, or exclude it with"
                f" {tree.format_ignore_override(path.parent)}"
            )
        raise InputError(
            f"{problem} Use data=table or, if the directories are the classes, set"
            f" {tree.format_ignore_override(path)}"
        )


def reject_masks(tree: DirectoryTree) -> None:
    """Reject segmentation masks, which would be read as images of their directory's class."""
    for node in tree.root.walk():
        _reject_mask_directories(tree, node)
        _reject_mask_files(tree, node)


def reject_implausible_classes(
    tree: DirectoryTree, class_directories: Sequence[ClassDirectory]
) -> None:
    """Reject class names that indicate splits, unlabelled images, sites, patients or parts."""
    nodes_by_label = {
        directory.label: directory.node
        for directory in class_directories
        if directory.node.name == directory.label
    }
    _reject_splits_as_classes(tree, nodes_by_label)
    _reject_unlabelled_images(tree, nodes_by_label, class_directories)

    half_count = len(nodes_by_label) // 2
    patient_remedy = "set data.source.group_by=top_folder if they contain classes"
    part_remedy = "move the images into class directories"
    for has_pattern, max_match_count, description, remedy in (
        (name_patterns.is_site_name, half_count, "sites", "set partition=site"),
        (name_patterns.is_patient_name, half_count, "patients", patient_remedy),
        (name_patterns.is_part_name, 0, "parts of a download", part_remedy),
    ):
        matches = [node for label, node in nodes_by_label.items() if has_pattern(label)]
        if len(matches) > max_match_count:
            raise InputError(
                f"directories such as {matches[0].path} look like {description}, not classes;"
                f" {remedy}, or use data=table with a label table. {_TRUST_NAMES_HINT}"
            )


def reject_nested_classes(class_directories: Sequence[ClassDirectory], *, has_sites: bool) -> None:
    """Reject subdirectory names that several classes share, since those may be the real classes.

    Args:
        class_directories: The detected classes.
        has_sites: Whether `data.source.sites` is set. If not, the detected classes may be sites.
    """
    labels_by_name = defaultdict(set)
    for directory in class_directories:
        names = _get_subdirectory_names(directory.node)
        if not has_sites:
            names |= _get_descendant_names(directory.node)
        for name in (directory.label, *names):
            labels_by_name[name].add(directory.label)

    for name, labels in labels_by_name.items():
        is_shared = len(labels) > 1 or name_patterns.parse_split_name(name)
        if not is_shared or labels == {name}:
            continue
        if has_sites:
            raise InputError(
                f"{name!r} is inside several of the sites' subdirectories, such as {min(labels)!r},"
                " so the classes may be one level deeper; set data.source.group_by=top_folder if"
                f" those are patients, or move the classes up. {_TRUST_NAMES_HINT}"
            )
        raise InputError(
            f"the directories in {class_directories[0].node.path.parent} could be sites or classes,"
            f" since {name!r} is inside them. Set partition=site for sites,"
            " data.source.sites=false for classes, or data.source.group_by=top_folder for patients"
        )

    confirmed_labels = {
        directory.label for directory in class_directories if not directory.is_only_class
    }
    for directory in class_directories:
        if directory.label in confirmed_labels:
            continue
        if len(_get_subdirectory_names(directory.node)) > 1:
            raise InputError(
                f"{directory.node.path} could be a class or a wrapper of the classes. If it is a"
                " wrapper, rename it to images; if it is a class, set data.source.trust_names=true"
            )


def reject_ambiguous_wrappers(
    class_directories: Sequence[ClassDirectory], samples: Sequence[Sample]
) -> None:
    """Reject classes that each have one subdirectory, which could be a patient or a wrapper."""
    if not has_single_subdirectories(class_directories):
        return
    paths_grouped_by_directory = {
        sample.image
        for sample in samples
        if any(key[0] == DIRECTORY_KIND for key in sample.groups)  # type: ignore[index]
    }
    for directory in class_directories:
        (child,) = directory.node.children
        is_wrapper = name_patterns.is_wrapper_name(child.name, directory.label)
        if not is_wrapper and paths_grouped_by_directory.issuperset(child.walk_images()):
            raise InputError(
                f"{child.path} is its class's only subdirectory, so it could be one patient or a"
                " wrapper. If it is a wrapper, rename it to images, or set data.source.group_by to"
                " file_name, patient_id or none; if it is a patient, set"
                " data.source.group_by=subfolder"
            )


def reject_zero_as_placeholder(samples: Sequence[Sample], origin: object) -> None:
    """Reject the dataset `origin` if the patient id 0 has far more images than any other id."""
    image_counts = Counter(name for sample in samples for _, name in sample.patient_ids)
    zero_count = image_counts.pop("0", 0)
    if zero_count > max(10, 4 * max(image_counts.values(), default=0)):
        raise InputError(
            f"{zero_count:,} images of {origin} have the patient id 0, far more than any other id."
            " If 0 means unknown, leave those cells empty or set data.source.group_by=none; if it"
            " is a patient, give it another id"
        )


def reject_unevaluable_sites(samples: Sequence[Sample]) -> None:
    """Reject a site without splits in which no class has a second group to hold out."""
    samples_by_site = defaultdict(list)
    for sample in samples:
        samples_by_site[sample.site].append(sample)
    for site, site_samples in sorted(samples_by_site.items()):
        if not site or any(sample.split_name != "train" for sample in site_samples):
            continue
        group_ids = assign_group_ids(site_samples)
        if group_ids is None:
            continue
        labels = np.array([sample.label for sample in site_samples])
        _, representative_indices = assign_units(labels, group_ids)
        group_labels = labels[representative_indices].tolist()
        if len(set(group_labels)) == len(group_labels):
            raise InputError(
                f"the {len(site_samples):,} images of the site {site!r} form {len(group_labels)}"
                " group(s), too few to hold one out, so the site would never be evaluated. If they"
                " are not one patient's, correct the ids or set data.source.group_by (none disables"
                " grouping); otherwise give the site a test split, or exclude it"
            )


def _repeats_directories(
    table: TableFile, image_column: int, tree: DirectoryTree, file_index: FileIndex
) -> bool:
    """Return whether each row that refers to an image also contains one of its directory names."""
    for row in table.rows[:_MAX_COMPARED_ROW_COUNT]:
        paths = file_index.find_paths(row[image_column])
        directory_names = {
            name for path in paths for name in Path(tree.get_relative_path(path)).parts[:-1]
        }
        if paths and directory_names.isdisjoint(row):
            return False
    return True


def _reject_mask_directories(tree: DirectoryTree, node: DirectoryNode) -> None:
    has_image_directory = any(
        name_patterns.is_container_name(child.name) for child in node.children
    )
    for child in node.children:
        if not name_patterns.is_mask_directory_name(child.name):
            continue
        if has_image_directory or _is_binary_image(next(child.walk_images())):
            raise _create_mask_error(tree, child.path, child.name)


def _reject_mask_files(tree: DirectoryTree, node: DirectoryNode) -> None:
    stems = set(map(_get_stem, node.image_paths))
    is_first_match = True  # decoding is slow, so only one file per directory is inspected
    for path in node.image_paths:
        match = name_patterns.MASK_STEM_PATTERN.fullmatch(_get_stem(path))
        if not match:
            continue
        has_paired_image = (match["stem_before"] or match["stem_after"]) in stems
        if has_paired_image or (is_first_match and _is_binary_image(path)):
            pattern = f"{match['prefix']}*" if match["prefix"] else f"*{match['suffix']}*"
            raise _create_mask_error(tree, path, pattern)
        is_first_match = False


def _create_mask_error(tree: DirectoryTree, path: str | Path, ignore_pattern: str) -> InputError:
    return InputError(
        f"{path} looks like segmentation masks, which would be used as training images; set"
        f" {tree.format_ignore_override(ignore_pattern)}. If they are not masks, set"
        " data.source.trust_names=true"
    )


def _is_binary_image(path: str) -> bool:
    """Return whether nearly all pixels fall into two of 32 intensity bins."""
    pixels = convert_to_rgb(decode_image(path, path), None, (0, 255))
    bin_counts = np.sort(np.bincount((pixels >> 3).ravel()))
    return bool(bin_counts[-2:].sum() > _MIN_BINARY_PIXEL_FRACTION * pixels.size)


def _get_stem(path: str) -> str:
    return path.rpartition(os.sep)[2].rpartition(".")[0]


def _reject_splits_as_classes(
    tree: DirectoryTree, nodes_by_label: Mapping[str, DirectoryNode]
) -> None:
    splits_by_label = {}
    for label in nodes_by_label:
        split_name = name_patterns.find_split_name(label)
        if split_name:
            splits_by_label[label] = split_name

    has_several_splits = len(set(splits_by_label.values())) > 1
    are_frequent = 3 * len(splits_by_label) >= len(nodes_by_label)
    has_definite_split = any(
        name_patterns.parse_split_name(label) in ("val", "test")
        or _get_subdirectory_names(nodes_by_label[label])
        for label in splits_by_label
    )
    if not (has_definite_split or (has_several_splits and are_frequent)):
        return

    parent = nodes_by_label[min(splits_by_label)].path.parent
    remedies = [
        f"rename {label} to {split_name}"
        for label, split_name in splits_by_label.items()
        if label != split_name
    ]
    sibling_paths = [
        node.path
        for label, node in nodes_by_label.items()
        if label not in splits_by_label and node.path.parent == parent
    ]
    if sibling_paths:
        remedies.append(f"set {tree.format_ignore_override(*sibling_paths)}")
    remedy = ", and ".join(remedies) or "create class directories inside each"
    raise InputError(
        f"the directories in {parent} look like splits, not classes: {remedy}. {_TRUST_NAMES_HINT}"
    )


def _reject_unlabelled_images(
    tree: DirectoryTree,
    nodes_by_label: Mapping[str, DirectoryNode],
    class_directories: Sequence[ClassDirectory],
) -> None:
    unlabelled_paths = [
        node.path
        for label, node in nodes_by_label.items()
        if name_patterns.is_unlabelled_name(label)
    ]
    # An evaluation split such as `test/images/` has no classes.
    unlabelled_paths += [
        directory.node.path.parent
        for directory in class_directories
        if directory.split_name != "train"
        and directory.is_only_class
        and name_patterns.is_part_name(directory.label)
    ]
    if unlabelled_paths:
        raise InputError(
            f"{unlabelled_paths[0]} looks like unlabelled images, not a class; set"
            f" {tree.format_ignore_override(*unlabelled_paths)}. {_TRUST_NAMES_HINT}"
        )


def _get_subdirectory_names(node: DirectoryNode) -> set[str]:
    """Return the names of the outermost subdirectories that are neither wrappers nor patients."""
    names = {name for _, name in walk_patient_directories(node) if name}
    return {name for name in names if not name_patterns.is_patient_name(name)}


def _get_descendant_names(node: DirectoryNode) -> set[str]:
    """Return the names of all descendants, except containers and numbered names like `study1`."""
    names = {descendant.name for child in node.children for descendant in child.walk()}
    return {
        name
        for name in names
        if not name_patterns.is_container_name(name)
        and (name.isdecimal() or not re.search(r"\d", name))
    }
