from pathlib import Path
from urllib.request import proxy_bypass_environment

import pytest

from fl_crypt.runtimes.deployment.workspace import build_flower_environment


@pytest.mark.parametrize(
    ("user_environment", "bypasses_all_hosts"),
    [
        ({"NO_PROXY": "hub.test"}, False),
        ({"no_proxy": "hub.test"}, False),
        ({"NO_PROXY": "*"}, True),
    ],
)
def test_flower_environment_adds_loopback_to_proxy_exemptions(
    monkeypatch, user_environment, bypasses_all_hosts
):
    monkeypatch.setattr("os.environ", dict(user_environment))
    monkeypatch.setattr("os.environ", build_flower_environment(Path()))

    assert proxy_bypass_environment("hub.test")
    assert proxy_bypass_environment("127.0.0.1")
    assert proxy_bypass_environment("other.test") == bypasses_all_hosts
