"""Every Python name that README.md and docs/ show can be imported."""

import pkgutil
import re

from helpers import REPOSITORY_ROOT

PACKAGE = r"(?:fl_crypt|strategies|clients)"
DOTTED_PATH = re.compile(rf"(?<![\w./-])({PACKAGE}(?:\.[A-Za-z_]\w*)+)")
FROM_IMPORT = re.compile(rf"from ({PACKAGE}[\w.]*) import (\([^)]*\)|\w+(?:, \w+)*)")
FILE_SUFFIXES = (".csv", ".svg", ".py")


def find_import_paths(text):
    paths = {path for path in DOTTED_PATH.findall(text) if not path.endswith(FILE_SUFFIXES)}
    for module, names in FROM_IMPORT.findall(text):
        paths.update(f"{module}.{name}" for name in re.findall(r"\w+", names))
    return paths


def is_importable(path):
    try:
        pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    return True


def test_find_import_paths_matches_dotted_paths_and_imports():
    text = "`fl_crypt.run`, clients.csv, data.clients.count\nfrom clients.plain import A, B\n"
    expected = {"fl_crypt.run", "clients.plain", "clients.plain.A", "clients.plain.B"}
    assert find_import_paths(text) == expected


def test_documented_paths_are_importable():
    pages = [REPOSITORY_ROOT / "README.md", *(REPOSITORY_ROOT / "docs").rglob("*.md")]
    paths = find_import_paths("\n".join(page.read_text() for page in pages))
    assert "fl_crypt.methods.strategy.Strategy" in paths
    assert [path for path in sorted(paths) if not is_importable(path)] == []
