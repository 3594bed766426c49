import pytest

from fl_crypt.runs.client_names import resolve_client_id
from fl_crypt.system.errors import InputError

RESULTS = {"clients": [{"id": 0, "site": "1"}, {"id": 1, "site": "7"}, {"id": 2, "site": "köln"}]}


@pytest.mark.parametrize(
    ("client", "expected_id"),
    [(1, 1), ("0", 0), ("7", 1), ("site=1", 0), ("number=1", 1), ("ko\u0308ln", 2)],
)
def test_resolve_client_id_accepts_id_or_site_name(client, expected_id):
    assert resolve_client_id(RESULTS, client) == expected_id


def test_resolve_client_id_rejects_ambiguous_name():
    with pytest.raises(InputError, match=r"--client site=1 for client 0 .* --client number=1 for"):
        resolve_client_id(RESULTS, "1")


@pytest.mark.parametrize("client", [7, "-1", "bonn"])
def test_resolve_client_id_rejects_unknown_client(client):
    with pytest.raises(InputError, match=r"clients 0 to 2 \(1, 7, köln\)"):
        resolve_client_id(RESULTS, client)
