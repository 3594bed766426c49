from pathlib import Path

import pytest

from fl_crypt.keys.filename_map import format_alias, resolve_aliases, store_filenames
from fl_crypt.keys.keystore import Keystore
from fl_crypt.system.errors import InputError


@pytest.fixture
def request_id(tmp_path):
    keystore = Keystore(tmp_path, "me")
    keystore.directory.mkdir()
    return store_filenames(keystore, [Path("a.png"), Path("scans/b.png")])


def test_resolve_aliases_maps_known_aliases_and_keeps_filenames(tmp_path, request_id):
    aliases = [
        format_alias(request_id, 1),
        "c.png",
        format_alias(request_id, 2),
        format_alias("0" * 16, 0),
    ]

    assert resolve_aliases(aliases, tmp_path) == ["scans/b.png", "c.png", None, None]


@pytest.mark.parametrize("content", ["{", "[]", '{"format": 2, "names": []}'])
def test_resolve_aliases_rejects_corrupt_or_newer_file(tmp_path, request_id, content):
    (tmp_path / "me" / f"{request_id}.names").write_text(content)

    with pytest.raises(InputError, match="is damaged, or needs a newer fl-crypt"):
        resolve_aliases([format_alias(request_id, 0)], tmp_path)
