"""Writing CSV, with reversible escaping of cells that a spreadsheet would evaluate as formulas."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

# Leading apostrophes are matched too, so that a text that begins with one survives a round trip.
_FORMULA_PREFIX = re.compile(r"'*[=+\-@\t\r\n]")
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def escape_cell(value: object) -> object:
    """Prefix formula-like text with an apostrophe. A number such as "-1" is returned unchanged."""
    if isinstance(value, str) and _FORMULA_PREFIX.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def unescape_cell(text: str) -> str:
    """Return the text that `escape_cell` was given."""
    return text.removeprefix("'") if _FORMULA_PREFIX.match(text) else text


def format_csv(rows: Sequence[Mapping[str, Any]], *, header: bool = True) -> str:
    """Return `rows` as CSV, with `escape_cell` applied to each value.

    Args:
        rows: Mappings with the same keys in the same order.
        header: Whether to begin with a line of those keys.
    """
    text = io.StringIO()
    writer = csv.writer(text)
    if header and rows:
        writer.writerow(rows[0].keys())
    writer.writerows(map(escape_cell, row.values()) for row in rows)
    return text.getvalue()
