import pytest

from fl_crypt.runtimes.deployment import credentials
from fl_crypt.runtimes.deployment.workspace import find_free_port
from fl_crypt.system.errors import InputError


def test_remote_rejects_other_secret_as_token_without_quoting_it(runner):
    credentials.write_certificate(runner.directory)
    key_path = runner.directory / credentials.CERTIFICATE_KEY_FILE
    overrides = ["runtime=remote", f"runtime.address=127.0.0.1:{find_free_port()}"]

    with pytest.raises(InputError, match="is not the file `token`") as raised:
        runner.run(*overrides, f"runtime.token_file={key_path}")

    assert "PRIVATE" not in str(raised.value)
