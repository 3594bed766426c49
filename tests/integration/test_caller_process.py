"""The public functions leave the calling process in its original state."""

import gc
import os
import weakref
from unittest import mock

import pytest
import torch
from helpers import TinyRunner, build_tiny_overrides, write_class_directories
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

import fl_crypt
from clients.plain import PlainClient
from fl_crypt.jobs.compose import compose_config
from fl_crypt.models import device
from fl_crypt.models.optimized_vit import OptimizedViT
from fl_crypt.system import environment, process_state
from fl_crypt.system.errors import RunError
from fl_crypt.system.process_state import INDUCTOR_CACHE_VARIABLE

CALLER_THREAD_COUNT = 3
FAILING_HOOK = "+hooks.failing._target_=plugins.FailingHook"


@pytest.fixture
def glibc(monkeypatch):
    """Set the caller's state to known values, and return a mock of glibc."""
    mock_glibc = mock.Mock()
    monkeypatch.setattr(device, "_load_glibc", lambda: mock_glibc)
    monkeypatch.setattr(process_state, "_is_claimed", False)
    monkeypatch.delenv(INDUCTOR_CACHE_VARIABLE, raising=False)
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(CALLER_THREAD_COUNT)
    yield mock_glibc
    torch.set_num_threads(original_thread_count)


@pytest.fixture
def training_calls(monkeypatch):
    """Record the thread count of each client update, and weak references to its model and data."""
    calls = []
    original_train = PlainClient.train

    def train(self, local_round):
        references = [weakref.ref(local_round.model), weakref.ref(local_round.data)]
        calls.append((torch.get_num_threads(), references))
        return original_train(self, local_round)

    monkeypatch.setattr(PlainClient, "train", train)
    return calls


@pytest.fixture(scope="module")
def finished_runner(tmp_path_factory):
    runner = TinyRunner(tmp_path_factory.mktemp("finished"))
    runner.run("federation.rounds=1")
    write_class_directories(runner.directory / "images", {"0": 2})
    return runner


def assert_state_unchanged(glibc):
    assert torch.get_num_threads() == CALLER_THREAD_COUNT
    assert INDUCTOR_CACHE_VARIABLE not in os.environ
    glibc.mallopt.assert_not_called()


def assert_trained_and_released(training_calls):
    gc.collect()
    assert {thread_count for thread_count, _ in training_calls} == {1}
    assert all(reference() is None for _, references in training_calls for reference in references)


def test_run_restores_state_and_releases_models(runner, glibc, training_calls):
    runner.run("federation.rounds=1", "train.compile=true")

    assert_state_unchanged(glibc)
    assert_trained_and_released(training_calls)


def test_failed_run_restores_state_and_releases_models(runner, glibc, training_calls):
    with pytest.raises(RunError):
        runner.run("federation.rounds=1", "train.compile=true", FAILING_HOOK)

    assert_state_unchanged(glibc)
    assert_trained_and_released(training_calls)


@pytest.mark.parametrize(
    "call",
    [
        lambda runner: fl_crypt.resume(runner.last_directory, ["federation.rounds=2"]),
        lambda runner: fl_crypt.classify(runner.last_directory, runner.directory / "images"),
        lambda runner: fl_crypt.evaluate(runner.last_directory),
        lambda runner: fl_crypt.rotate(runner.last_directory),
    ],
    ids=["resume", "classify", "evaluate", "rotate"],
)
def test_public_function_restores_state(finished_runner, glibc, call):
    call(finished_runner)

    assert_state_unchanged(glibc)


def test_hardware_selection_has_no_side_effects(glibc):
    process_state.claim_process()

    device.select_hardware("cpu", compose_config(build_tiny_overrides()).train)

    assert_state_unchanged(glibc)


def test_configure_process_tunes_allocator_in_claimed_process(glibc):
    process_state.claim_process()

    device.configure_process(
        device.select_hardware("cpu", compose_config(build_tiny_overrides()).train)
    )

    assert torch.get_num_threads() == 1
    assert glibc.mallopt.call_count == 2


@pytest.mark.parametrize("is_user_defined", [True, False])
def test_compile_cache_defers_to_user_setting(monkeypatch, tmp_path, is_user_defined):
    initial = str(tmp_path) if is_user_defined else default_cache_dir()
    expected = initial if is_user_defined else str(environment.get_cache_directory() / "compiled")
    monkeypatch.setenv(INDUCTOR_CACHE_VARIABLE, initial)
    train_config = compose_config(build_tiny_overrides("train.compile=true")).train

    with process_state.restore_process_state():
        OptimizedViT(torch.nn.Identity(), device.select_hardware("cpu", train_config))
        assert os.environ[INDUCTOR_CACHE_VARIABLE] == expected

    assert os.environ[INDUCTOR_CACHE_VARIABLE] == initial
