import pytest

from fl_crypt.runtimes.deployment import credentials
from fl_crypt.runtimes.deployment.credentials import SiteCredentials
from fl_crypt.system.errors import InputError


@pytest.fixture
def site_credentials(tmp_path):
    return SiteCredentials(
        address="127.0.0.1:1",
        client=3,
        certificate=credentials.write_certificate(tmp_path).read_text(),
        key=credentials.serialize_node_key(credentials.generate_node_key()).decode(),
    )


@pytest.fixture
def invitation_path(tmp_path, site_credentials):
    path = tmp_path / "site-3.toml"
    site_credentials.write(path)
    return path


def test_site_credentials_round_trip(site_credentials, invitation_path):
    assert SiteCredentials.read(invitation_path) == site_credentials


def test_site_credentials_do_not_expose_private_key(site_credentials, invitation_path):
    assert invitation_path.stat().st_mode & 0o077 == 0
    assert "PRIVATE" not in repr(site_credentials)


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ("format = 1", "format = 2"),
        ("client = 3", "client = -1"),
        ("client = 3", "client = 3\ntrust-jobs = true"),  # the server cannot set a site's policy
        ("BEGIN CERTIFICATE", "BEGIN"),
        ("BEGIN OPENSSH", "BEGIN"),
        ("address =", "address"),
    ],
)
def test_site_credentials_reject_modified_file(invitation_path, original, replacement):
    invitation_path.write_text(invitation_path.read_text().replace(original, replacement))

    with pytest.raises(InputError, match="is not an invitation"):
        SiteCredentials.read(invitation_path)
