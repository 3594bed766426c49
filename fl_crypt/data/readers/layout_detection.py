"""Detection of the wrapper, site, split, class and patient levels of a directory tree.

A wrapper is a directory that adds a level but no information, such as `download` or `images`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fl_crypt.data import splits
from fl_crypt.data.readers.directory_tree import DirectoryNode, DirectoryTree
from fl_crypt.data.readers.name_patterns import (
    find_split_name,
    is_container_name,
    is_patient_name,
    parse_split_name,
)
from fl_crypt.system.errors import InputError

_MAX_LISTED_IMAGE_COUNT = 3  # in the `data.source.ignore` override that an error suggests


@dataclass(frozen=True)
class ClassDirectory:
    """A directory whose images, at any depth, have the same label, split and site.

    Attributes:
        node: The directory.
        label: The class name.
        split_name: `train`, `val` or `test`.
        site: The site's name, or "" if the dataset has no sites.
        patient: The name of the enclosing directory in the layout `PATIENT/CLASS/`.
        is_only_class: Whether the directory has no sibling.
    """

    node: DirectoryNode
    label: str
    split_name: str
    site: str
    patient: str | None = None
    is_only_class: bool = False


@dataclass(frozen=True)
class LayoutDetector:
    """Finds the class directories of a tree. The module `validation` checks their plausibility.

    Attributes:
        tree: The dataset's directory tree.
        evaluate: The value of `data.source.evaluate`. The split that it does not use is skipped.
        needs_train: Whether split directories must include a training split.
        has_top_level_patients: Whether the layout is `PATIENT/CLASS/`.
    """

    tree: DirectoryTree
    evaluate: splits.EvaluationSetting
    needs_train: bool = True
    has_top_level_patients: bool = False

    def detect_single_site(self, *, has_all_classes: bool) -> list[ClassDirectory]:
        """Return the class directories of a tree that has no site directories.

        Args:
            has_all_classes: False if the tree is one site of a federation. It may then have a
                single class, which must not be skipped as a wrapper.
        """
        root = self.tree.root
        while has_all_classes and (child := _get_only_child(root)):
            has_patients = any(is_patient_name(node.name) for node in child.children)
            if (has_patients and not self.has_top_level_patients) or parse_split_name(child.name):
                break
            root = child
        return list(self._detect_in_site(root, ""))

    def detect_sites(self) -> list[ClassDirectory]:
        """Return the class directories of a tree with sites, above or below its splits."""
        root = self.tree.root
        while (child := _get_only_child(root)) and all(node.children for node in child.children):
            is_site = self._has_classes_in_splits(child) and not is_container_name(child.name)
            if is_site or parse_split_name(child.name):
                break
            root = child

        class_directories: list[ClassDirectory] = []
        nodes_by_split = self._select_used_splits(root)
        if nodes_by_split:  # SPLIT/SITE/CLASS/
            for split_name, split_node in nodes_by_split.items():
                for site_node in self._get_subdirectories(split_node):
                    class_directories += self._detect_in_split(
                        site_node, split_name, site_node.name
                    )
        else:
            for site_node in self._get_subdirectories(root):
                class_directories += self._detect_in_site(site_node, site_node.name)
        return class_directories

    def find_splits(self, node: DirectoryNode) -> dict[str, DirectoryNode]:
        """Return the children of `node` by split name, or an empty dict if they are classes.

        Raises:
            InputError: The training split is missing, or has a sibling that is no distinct split.
        """
        split_names = {child: parse_split_name(child.name) for child in node.children}
        nodes_by_split = {name: child for child, name in split_names.items() if name}
        other_nodes = [child for child, name in split_names.items() if not name]

        if "train" not in nodes_by_split:
            if not nodes_by_split or other_nodes:
                return {}
            if self.needs_train:
                raise InputError(
                    f"{node.path} has no train directory; rename the training split to train"
                )
            return nodes_by_split if len(nodes_by_split) == len(split_names) else {}
        if other_nodes and len(nodes_by_split) == 1:  # `train` can be a class name
            return {}

        unexpected_nodes = other_nodes or [
            child for child, name in split_names.items() if name and nodes_by_split[name] != child
        ]
        if unexpected_nodes:
            override = self.tree.format_ignore_override(*(child.path for child in unexpected_nodes))
            raise InputError(
                f"{unexpected_nodes[0].path} is a sibling of a train directory, but only one val"
                f" and one test directory may be. Rename it, or set {override}"
            )
        return nodes_by_split

    def _has_classes_in_splits(self, node: DirectoryNode) -> bool:
        split_nodes = self.find_splits(node).values()
        return any(child.image_paths for split in split_nodes for child in split.children)

    def _select_used_splits(self, node: DirectoryNode) -> dict[str, DirectoryNode]:
        """Return the splits in `node` that the run uses, and count the other images as skipped."""
        nodes_by_split = self.find_splits(node)
        skipped_counts = self.tree.skipped_counts
        if nodes_by_split:
            reason = "images outside the split directories, left out"
            skipped_counts[reason] += len(node.image_paths)
        unused_split = splits.find_unused_split(nodes_by_split, self.evaluate)
        if unused_split:
            image_count = sum(1 for _ in nodes_by_split.pop(unused_split).walk_images())
            skipped_counts[splits.describe_unused_split(unused_split)] += image_count
        return nodes_by_split

    def _detect_in_site(self, node: DirectoryNode, site: str) -> Iterator[ClassDirectory]:
        node = _skip_wrappers(node)
        nodes_by_split = self._select_used_splits(node) or {"train": node}
        for split_name, split_node in nodes_by_split.items():
            yield from self._detect_in_split(split_node, split_name, site)

    def _detect_in_split(
        self, node: DirectoryNode, split_name: str, site: str
    ) -> Iterator[ClassDirectory]:
        children = self._get_subdirectories(_skip_wrappers(node))
        for child in children:
            if self.has_top_level_patients:  # PATIENT/CLASS/
                for class_node in self._get_subdirectories(_skip_wrappers(child)):
                    yield ClassDirectory(class_node, class_node.name, split_name, site, child.name)
            elif split_name == "train" and _has_only_leaf_splits(child):  # CLASS/SPLIT/
                for split_node in child.children:
                    inner_split_name = splits.SPLIT_NAME_BY_ALIAS[split_node.name.lower()]
                    yield ClassDirectory(split_node, child.name, inner_split_name, site)
            else:
                yield ClassDirectory(
                    child, child.name, split_name, site, is_only_class=len(children) == 1
                )

    def _get_subdirectories(self, node: DirectoryNode) -> list[DirectoryNode]:
        """Return the children of `node`, or raise InputError if it directly contains images."""
        if not node.image_paths:
            return node.children
        problem = f"{node.image_paths[0]} is in no class directory"
        if not node.children and not parse_split_name(node.name):
            raise InputError(f"{problem}; create a directory for each class, or use data=table")
        if node.children and len(node.image_paths) > _MAX_LISTED_IMAGE_COUNT:
            raise InputError(
                f"{problem}; move it and the {len(node.image_paths) - 1} other images of that"
                " directory into class directories"
            )
        ignored_paths = map(Path, node.image_paths) if node.children else [node.path]
        override = self.tree.format_ignore_override(*ignored_paths)
        raise InputError(f"{problem}; move it into one, or set {override}")


def has_single_subdirectories(class_directories: Sequence[ClassDirectory]) -> bool:
    """Return whether every class directory contains exactly one subdirectory and no image."""
    return all(
        len(directory.node.children) == 1 and not directory.node.image_paths
        for directory in class_directories
    )


def walk_patient_directories(
    node: DirectoryNode, *, is_wrapped: bool = False
) -> Iterator[tuple[DirectoryNode, str | None]]:
    """Yield each directory of a class, with the name of the patient directory that encloses it.

    A patient directory is the outermost subdirectory that is no wrapper. The name is None outside
    of one.

    Args:
        node: The class directory.
        is_wrapped: Whether its children are wrappers unless they have a patient's name.
    """
    yield node, None
    for child in node.children:
        is_wrapper = is_wrapped and not is_patient_name(child.name)
        if is_wrapper or is_container_name(child.name) or child.name == node.name:
            yield from walk_patient_directories(child)
        else:
            for descendant in child.walk():
                yield descendant, child.name


def _get_only_child(node: DirectoryNode) -> DirectoryNode | None:
    """Return the only entry of `node`, if that is a directory with subdirectories."""
    if len(node.children) == 1 and not node.image_paths and node.children[0].children:
        return node.children[0]
    return None


def _skip_wrappers(node: DirectoryNode) -> DirectoryNode:
    """Descend from `node` through the wrappers that cannot be a class."""
    while child := _get_only_child(node):
        if parse_split_name(child.name) and child.name != node.name:
            break
        is_redundant = child.name == node.name or find_split_name(child.name)
        has_splits = any(
            parse_split_name(split.name) and split.children for split in child.children
        )
        if not (is_redundant or has_splits or is_container_name(child.name)):
            break
        node = child
    return node


def _has_only_leaf_splits(node: DirectoryNode) -> bool:
    if node.image_paths or not node.children:
        return False
    return all(parse_split_name(child.name) and not child.children for child in node.children)
