"""The encoding of results.json, with a cache for the rounds, clients and faults that are unchanged.

The file has a line for each top-level field, and for each entry of those three lists.
"""

import hashlib
import json
import marshal
from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from fl_crypt.runs.manifest import MANIFEST_KEY
from fl_crypt.runs.results import (
    ClientResult,
    FaultResult,
    Results,
    RoundResult,
    validate_result_fields,
)

_ENTRY_ADAPTERS: dict[str, TypeAdapter[Any]] = {
    "rounds": TypeAdapter(RoundResult),
    "clients": TypeAdapter(ClientResult),
    "faults": TypeAdapter(FaultResult),
}
_MARSHAL_VERSION = 2  # the output of later versions depends on reference counts

_encode = json.JSONEncoder(allow_nan=False).encode
_encode_sorted = json.JSONEncoder(sort_keys=True).encode


class _EncodedValue(NamedTuple):
    """A value's JSON: `text` for the file, and `sorted_text`, with sorted keys, for its hash."""

    text: str
    sorted_text: str


class ResultsEncoder:
    """Validates and encodes successive versions of one run's results.

    The cache is keyed by an entry's content, so it detects an in-place edit of any entry.
    """

    def __init__(self) -> None:
        self._cache_by_field: dict[str, dict[bytes, _EncodedValue]] = {}

    def encode(self, results: Results) -> bytes:
        """Set the manifest's `sha256` to `compute_results_checksum`, and return the file's content.

        Raises:
            ValidationError: `results` does not match `RunResults`.
            TypeError: A value has no JSON type.
            ValueError: A number is not finite.
        """
        try:
            fields = self._encode_fields(results)
        except ValidationError:
            validate_result_fields(json.loads(_encode(results)))  # names the entry's index too
            raise
        manifest = results[MANIFEST_KEY]
        sorted_texts = {name: value.sorted_text for name, value in fields.items()}
        sorted_texts[MANIFEST_KEY] = _encode_sorted(manifest | {"sha256": None})
        canonical_text = "{" + _join_members(sorted(sorted_texts.items()), ", ") + "}"
        manifest["sha256"] = hashlib.sha256(canonical_text.encode()).hexdigest()

        texts = {name: value.text for name, value in fields.items()}
        texts[MANIFEST_KEY] = _encode(manifest)
        return ("{\n " + _join_members(texts.items(), ",\n ") + "\n}").encode()

    def _encode_fields(self, results: Results) -> dict[str, _EncodedValue]:
        """Validate and encode the fields as a reader will parse them. The manifest is omitted."""
        list_names = [name for name in _ENTRY_ADAPTERS if isinstance(results.get(name), list)]
        other_fields = json.loads(_encode(results | dict.fromkeys([*list_names, MANIFEST_KEY], ())))
        validate_result_fields(other_fields)
        fields = {
            name: _EncodedValue(_encode(value), _encode_sorted(value))
            for name, value in other_fields.items()
        }
        return fields | {
            name: self._encode_entries(name, results[name]) for name in list_names if results[name]
        }

    def _encode_entries(self, name: str, entries: list[Any]) -> _EncodedValue:
        cache = self._cache_by_field.get(name, {})
        keys = list(map(_compute_cache_key, entries))
        values = [
            cache.get(key) or _encode_entry(entry, _ENTRY_ADAPTERS[name])
            for key, entry in zip(keys, entries, strict=True)
        ]
        self._cache_by_field[name] = dict(zip(keys, values, strict=True))
        return _EncodedValue(
            "[\n  " + ",\n  ".join([value.text for value in values]) + "\n ]",
            "[" + ", ".join([value.sorted_text for value in values]) + "]",
        )


def _compute_cache_key(entry: Any) -> bytes:
    """Return bytes that identify `entry`. Unlike `==`, they distinguish 1, 1.0 and True."""
    try:
        return marshal.dumps(entry, _MARSHAL_VERSION)
    except ValueError:  # it contains a subclass of a built-in type
        return _encode(entry).encode()


def _encode_entry(entry: Any, adapter: TypeAdapter[Any]) -> _EncodedValue:
    text = _encode(entry)
    parsed_entry = json.loads(text)
    adapter.validate_python(parsed_entry)
    return _EncodedValue(text, _encode_sorted(parsed_entry))


def _join_members(members: Iterable[tuple[str, str]], separator: str) -> str:
    return separator.join([f"{_encode(name)}: {text}" for name, text in members])
