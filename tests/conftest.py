import functools
import os

import pytest
from helpers import TinyRunner, build_tiny_overrides
from hypothesis import settings

import fl_crypt  # noqa: F401  (disables telemetry before any test imports Flower)
from fl_crypt.jobs.compose import compose_config
from fl_crypt.models.device import select_hardware

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolated_user_directories(tmp_path_factory):
    """Redirect the cache and the default keystore to a temporary directory, and go offline."""
    home = tmp_path_factory.mktemp("user")
    os.environ.update(
        FL_CRYPT_CACHE=str(home / "cache"), XDG_DATA_HOME=str(home / "data"), HF_HUB_OFFLINE="1"
    )


@pytest.fixture
def runner(tmp_path):
    return TinyRunner(tmp_path)


@pytest.fixture
def cpu_hardware():
    return select_hardware("cpu", _compose_tiny_config().train)


@functools.cache
def _compose_tiny_config():
    return compose_config(build_tiny_overrides())
