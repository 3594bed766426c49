"""The input validation of `fl-crypt server` and `fl-crypt site`, before any process starts."""

import socket

import pytest

from fl_crypt.cli.deploy import handle_server, handle_site
from fl_crypt.runtimes.deployment import credentials
from fl_crypt.runtimes.deployment.workspace import find_free_port
from fl_crypt.system.errors import InputError


@pytest.mark.parametrize(
    ("address", "site_count", "expected_message"),
    [
        ("127.0.0.1", 1, "HOST:PORT"),
        ("127.0.0.1:0", 1, "HOST:PORT"),
        ("127.0.0.1:65536", 1, "HOST:PORT"),
        ("https://127.0.0.1:8000", 1, "HOST:PORT"),
        ("127.0.0.1:8000", 0, "--sites"),
        ("127.0.0.1:8000", 10**9, "--sites"),
    ],
)
def test_server_rejects_invalid_options_without_creating_directory(
    tmp_path, address, site_count, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        handle_server(tmp_path / "new", address, site_count)

    assert not list(tmp_path.iterdir())


def test_server_rejects_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

        with pytest.raises(InputError, match=f"port {port} of --address cannot be used"):
            handle_server(tmp_path, f"127.0.0.1:{port}", 1)


def test_server_rejects_unrelated_directory_without_modifying_it(tmp_path):
    (tmp_path / "config.toml").write_text("user content")

    with pytest.raises(InputError, match="not a server directory"):
        handle_server(tmp_path, f"127.0.0.1:{find_free_port()}", 1)

    assert [path.read_text() for path in tmp_path.iterdir()] == ["user content"]


def test_server_rejects_certificate_of_another_host(tmp_path):
    credentials.write_certificate(tmp_path)

    with pytest.raises(InputError, match="not a certificate for localhost"):
        handle_server(tmp_path, f"localhost:{find_free_port()}", 1)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "cannot read the invitation"),
        ({"data_path": "nowhere"}, "--data-path.* does not exist"),
        ({"max_epsilon": 0.0}, "--max-epsilon"),
        ({"max_epsilon": float("nan")}, "--max-epsilon"),
    ],
)
def test_site_rejects_invalid_options(tmp_path, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        handle_site(tmp_path / "missing.toml", **options)
