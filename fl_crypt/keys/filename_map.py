"""Pseudonyms for the file names of images that a client sends to a provider.

The names stay in the client's keystore. The provider sees only aliases of the form
`REQUEST-INDEX`, in which the request id is random.
"""

import json
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fl_crypt.keys.keystore import Keystore, get_keystore_root
from fl_crypt.system import files
from fl_crypt.system.errors import InputError

_FORMAT_VERSION = 1
_ALIAS_PATTERN = re.compile(r"(?P<request_id>[0-9a-f]{16})-\d+")


def store_filenames(keystore: Keystore, paths: Sequence[Path]) -> str:
    """Store the `paths` of a request's images in `keystore`, and return a new request id."""
    request_id = secrets.token_hex(8)
    record = json.dumps({"format": _FORMAT_VERSION, "names": list(map(str, paths))})
    files.write_bytes(keystore.directory / f"{request_id}.names", record.encode(), private=True)
    return request_id


def format_alias(request_id: str, index: int) -> str:
    """Return the alias of the image at `index` in a request."""
    return f"{request_id}-{index}"


def resolve_aliases(aliases: Sequence[str], keystore: str | Path | None) -> list[str | None]:
    """Return the file name of each alias, or None for an alias that the keystore does not have.

    Args:
        aliases: Results of `format_alias`. Any other string is a file name, and is returned as is.
        keystore: The keystore root, or None for the default. All its parties are searched.

    Raises:
        InputError: A stored list of names is damaged, or has a newer format.
    """
    filenames_by_request: dict[str, dict[str, str]] = {}
    filenames: list[str | None] = []
    for alias in aliases:
        match = _ALIAS_PATTERN.fullmatch(alias)
        if not match:
            filenames.append(alias)
            continue
        request_id = match["request_id"]
        if request_id not in filenames_by_request:
            filenames_by_request[request_id] = _load_filenames(request_id, keystore)
        filenames.append(filenames_by_request[request_id].get(alias))
    return filenames


def _load_filenames(request_id: str, keystore: str | Path | None) -> dict[str, str]:
    """Return a request's file names by alias. The dict is empty if no party has stored them."""
    path = next(get_keystore_root(keystore).glob(f"*/{request_id}.names"), None)
    if path is None:
        return {}
    with suppress(ValueError, LookupError, TypeError):
        record = json.loads(path.read_bytes())
        if record["format"] == _FORMAT_VERSION:
            names = record["names"]
            return {format_alias(request_id, index): name for index, name in enumerate(names)}
    raise InputError(f"{path} is damaged, or needs a newer fl-crypt")
