"""Reading of user-supplied text files, in the encodings that editors and spreadsheets write."""

from pathlib import Path

import charset_normalizer


def read_text_file(path: Path) -> str:
    """Return the text of a UTF-8, UTF-16 or Windows-1252 file, without its byte order mark.

    Raises:
        UnicodeError: The file is in none of those encodings.
    """
    matches = charset_normalizer.from_bytes(
        path.read_bytes(),
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        threshold=float("inf"),  # the library's heuristic scores ids and paths as noise
        enable_fallback=False,
    )
    if not matches:
        raise UnicodeError("it is not text; save it as UTF-8")
    utf8_matches = (match for match in matches if "utf_8" in match.could_be_from_charset)
    return str(next(utf8_matches, matches.best()))
