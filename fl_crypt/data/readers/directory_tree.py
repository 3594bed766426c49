"""A lazily scanned tree of a dataset's image files, and a lookup of those files by name."""

import glob
import json
import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from fl_crypt.data.images import discovery
from fl_crypt.data.images.legacy import ReaderVersion
from fl_crypt.data.readers.name_patterns import normalize_unicode

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".xlsm", ".xls", ".ods")

# More text files than this in one directory are per-image annotations, not label tables.
_MAX_TEXT_TABLES_PER_DIRECTORY = 10
_EXCEL_LOCK_FILE_PREFIX = "~$"


class DirectoryTree:
    """The image files under a directory. Each subdirectory is scanned on first access.

    `skipped_counts`, `table_paths` and the DICOM attributes are filled during the scan, so they are
    complete only after `image_paths` has been read. Image paths are strings, because `Path` objects
    are too slow for datasets of millions of files.

    Args:
        path: The root directory.
        ignore_patterns: Glob patterns of entries to exclude. A pattern matches a name at any depth
            or, if it starts with a slash, a path relative to the root.
        reader_version: Determines which files count as images.

    Attributes:
        root: The node of the root directory.
        skipped_counts: The number of excluded entries, by reason.
        table_paths: The files with one of `TABLE_SUFFIXES`.
        dicom_paths: The DICOM files.
        patient_digests: A digest of the PatientID of each DICOM image that has one, by path.
    """

    def __init__(
        self, path: Path, ignore_patterns: Sequence[str] = (), reader_version: ReaderVersion = 2
    ) -> None:
        self.path = path
        self.root = DirectoryNode(self, str(path), ())
        self.skipped_counts: Counter[str] = Counter()
        self.table_paths: list[Path] = []
        self.dicom_paths: set[str] = set()
        self.patient_digests: dict[str, bytes] = {}
        self._ignore_patterns = list(ignore_patterns)
        self._reader_version = reader_version

    @cached_property
    def image_paths(self) -> list[str]:
        """The path of every image, in depth-first order."""
        return list(self.root.walk_images())

    def find_candidate_tables(self) -> list[Path]:
        """Return `table_paths` without the text files that annotate single images."""
        text_paths = {path for path in self.table_paths if path.suffix.lower() == ".txt"}
        text_counts = Counter(path.parent for path in text_paths)
        return [
            path
            for path in self.table_paths
            if path not in text_paths or text_counts[path.parent] <= _MAX_TEXT_TABLES_PER_DIRECTORY
        ]

    def get_relative_path(self, path: str | Path) -> str:
        """Return `path`, which is inside the tree, relative to the root."""
        return str(path)[len(str(self.path)) :].lstrip(os.sep)

    def format_ignore_override(self, *entries: str | Path) -> str:
        """Return a shell-quoted `data.source.ignore` override that also excludes `entries`.

        Args:
            entries: Each string is a glob pattern, and each `Path` is a path inside the tree.
        """
        patterns = list(self._ignore_patterns)
        for entry in entries:
            if isinstance(entry, str):
                patterns.append(entry)
            else:
                patterns.append(f"/{glob.escape(self.get_relative_path(entry))}")
        return shlex.quote(f"data.source.ignore=[{','.join(map(_quote_for_hydra, patterns))}]")

    def scan_directory(self, path: Path) -> tuple[list[str], list[str]]:
        """Return the paths of the images and of the subdirectories directly in `path`.

        The other entries are recorded in the tree's attributes, so call this once per directory.
        """
        image_paths = []
        subdirectory_paths = []
        for entry in discovery.list_visible_entries(path):
            if self._is_ignored(entry):
                self.skipped_counts["files left out by data.source.ignore"] += _count_files(entry)
            elif entry.is_dir():
                subdirectory_paths.append(entry.path)
            elif self._register_file(entry):
                image_paths.append(entry.path)
        return image_paths, subdirectory_paths

    def _is_ignored(self, entry: os.DirEntry[str]) -> bool:
        for pattern in self._ignore_patterns:
            is_anchored = pattern.startswith("/")
            name = f"/{self.get_relative_path(entry.path)}" if is_anchored else entry.name
            if fnmatchcase(name, pattern):
                return True
        return False

    def _register_file(self, entry: os.DirEntry[str]) -> bool:
        """Record a table, a DICOM file or a skipped file, and return whether it is an image."""
        name = entry.name.lower()
        if self._reader_version == 1:
            return name.endswith(discovery.get_pillow_suffixes())
        if name.endswith(TABLE_SUFFIXES) and entry.is_file():
            if not name.startswith(_EXCEL_LOCK_FILE_PREFIX):
                self.table_paths.append(Path(entry.path))
            return False
        file_kind = discovery.detect_file_kind(entry, self._reader_version)
        if file_kind == "dicom":
            return self._register_dicom_file(entry.path)
        if file_kind is None:
            # The count is logged, and a longer suffix could be a patient's surname.
            suffix = re.search(r"\.[a-z][a-z0-9]{0,3}$", name)
            file_type = suffix[0] if suffix else "other"
            self.skipped_counts[f"{file_type} files, not read as images"] += 1
        return file_kind is not None

    def _register_dicom_file(self, path: str) -> bool:
        self.dicom_paths.add(path)
        is_image, patient_digest = discovery.identify_dicom(path)
        if not is_image:
            self.skipped_counts["DICOM files without an image"] += 1
        elif patient_digest:
            self.patient_digests[path] = patient_digest
        return is_image


class DirectoryNode:
    """One directory of a `DirectoryTree`.

    Args:
        tree: The tree that scans the directory.
        path: The directory's path.
        ancestor_paths: The real paths of its ancestors, to detect symbolic link cycles.
    """

    def __init__(self, tree: DirectoryTree, path: str, ancestor_paths: tuple[str, ...]) -> None:
        self.path = Path(path)
        self.name = normalize_unicode(self.path.name)
        self._tree = tree
        self._ancestor_paths = ancestor_paths

    @property
    def image_paths(self) -> list[str]:
        """The paths of the images directly in this directory."""
        image_paths, _ = self._contents
        return image_paths

    @cached_property
    def children(self) -> list["DirectoryNode"]:
        """The subdirectories that contain images at any depth."""
        _, subdirectories = self._contents
        children = [node for node in subdirectories if node.image_paths or node.children]
        empty_count = len(subdirectories) - len(children)
        if empty_count:
            self._tree.skipped_counts["directories without images"] += empty_count
        return children

    def walk(self) -> Iterator["DirectoryNode"]:
        """Yield this directory and its descendants that contain images, in pre-order."""
        yield self
        for child in self.children:
            yield from child.walk()

    def walk_images(self) -> Iterator[str]:
        """Yield the paths of the images at any depth, in the order of `walk`."""
        for node in self.walk():
            yield from node.image_paths

    @cached_property
    def _contents(self) -> tuple[list[str], list["DirectoryNode"]]:
        real_paths = discovery.check_symlink_cycle(self.path, self._ancestor_paths)
        image_paths, subdirectory_paths = self._tree.scan_directory(self.path)
        subdirectories = [
            DirectoryNode(self._tree, path, real_paths) for path in subdirectory_paths
        ]
        return image_paths, subdirectories


class FileIndex:
    """Resolves a table cell to the images of `tree`, by path, path suffix, file name or stem."""

    def __init__(self, tree: DirectoryTree) -> None:
        self._tree = tree
        self._image_paths = tree.image_paths
        self._lookup_by_depth: dict[int, dict[str, list[str]]] = {}
        self._paths_by_cell: dict[str, list[str]] = {}

    def find_paths(self, cell: str) -> list[str]:
        """Return every image that `cell` could refer to. Letter case only breaks ties."""
        # Memoised: a cell such as `1` can match a file of every patient, and occur in every row.
        if cell not in self._paths_by_cell:
            self._paths_by_cell[cell] = self._search_paths(cell)
        return self._paths_by_cell[cell]

    def has_match(self, cell: str) -> bool:
        """Return whether `cell` refers to at least one image."""
        return bool(self.find_paths(cell))

    def _search_paths(self, cell: str) -> list[str]:
        """Return the matches of the longest suffix of the path in `cell` that has any."""
        parts = [part for part in re.split(r"[/\\]", cell) if part not in ("", ".", "..")]
        folded_parts = [_fold_case(part) for part in parts]
        for start in range(len(parts)):
            depth = len(parts) - start
            key = "/".join(folded_parts[start:])
            matches = self._get_lookup(depth).get(key, [])
            if not matches and key.isdecimal():
                matches = self._get_lookup(1).get(_format_numeric_key(key), [])
            if len(matches) == 1 and start == 0:
                return matches

            # A path from another machine may start above the root. Once leading parts have been
            # dropped, the remainder must be a complete path from the root.
            matches_from_root = [
                path for path in matches if self._tree.get_relative_path(path).count(os.sep) < depth
            ]
            if start > 0 or (matches_from_root and depth > 1):
                matches = matches_from_root
            if matches:
                exact_suffix = os.sep + os.sep.join(parts[start:])  # noqa: PTH118
                return [path for path in matches if path.endswith(exact_suffix)] or matches
        return []

    def _get_lookup(self, depth: int) -> dict[str, list[str]]:
        if depth not in self._lookup_by_depth:
            self._lookup_by_depth[depth] = self._build_lookup(depth)
        return self._lookup_by_depth[depth]

    def _build_lookup(self, depth: int) -> dict[str, list[str]]:
        """Index the images by their last `depth` path parts, with and without the extension."""
        lookup = defaultdict(list)
        for path in self._image_paths:
            parts = _fold_case(self._tree.get_relative_path(path)).split(os.sep)  # noqa: PTH206
            if len(parts) < depth:
                continue
            key = "/".join(parts[-depth:])
            lookup[key].append(path)
            stem, _, extension = key.rpartition(".")
            # A DICOM UID such as 1.2.840.7 has no extension.
            if stem and not extension.isdecimal() and "/" not in extension:
                key = stem
                lookup[key].append(path)
            if key.isdecimal():
                lookup[_format_numeric_key(key)].append(path)
        return lookup


def _count_files(entry: os.DirEntry[str]) -> int:
    return sum(1 for _ in discovery.walk_files(entry.path)) if entry.is_dir() else 1


def _quote_for_hydra(pattern: str) -> str:
    if re.fullmatch(r"[a-zA-Z/*][\w/*.-]*", pattern, re.ASCII):
        return pattern
    return json.dumps(pattern, ensure_ascii=False)


def _fold_case(name: str) -> str:
    return name.lower() if name.isascii() else normalize_unicode(name).casefold()


def _format_numeric_key(digits: str) -> str:
    """Return a key without the leading zeros, which spreadsheets drop. No path key equals it."""
    return f"/{digits.lstrip('0')}"
