"""Every command, strategy and client mode, on the fake accelerator of support/fake_device.py."""

import json
import os
import subprocess
import sys

import pytest
import torch
import yaml
from helpers import (
    REPOSITORY_ROOT,
    SEDA_OVERRIDES,
    SUPPORT_DIRECTORY,
    load_saved_model,
    requires_cuda,
    write_class_directories,
)

from fl_crypt.cli.main import build_parser

pytestmark = pytest.mark.slow

SMALL_OVERRIDES = ["device=auto", "data.train_size=48", "data.test_size=12", "federation.rounds=1"]
# One round of the narrowest model, wherever a client mode has such a key.
MINIMAL_VALUES = {"rounds": 1, "epochs": 1, "m": 2, "width": 8, "examples": 4, "pgd_steps": 1}
ATTACK_FLAGS = [
    "--examples=4",
    "--pgd-steps=2",
    "--apgd-steps=2",
    "--square-queries=2",
    "--epsilons=0.03",
]
COMMANDS_WITHOUT_DEVICE = {"data", "report", "server", "site"}  # `run` covers a site's training


class DeviceProcess:
    """A process that executes fl-crypt commands on the device."""

    def __init__(self, process):
        self._process = process

    def try_command(self, *arguments):
        """Return the command's `code`, its `output`, and its number of device `operations`."""
        request = json.dumps([str(argument) for argument in arguments])
        print(request, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def run_command(self, *arguments, uses_device=True):
        """Assert that the command succeeds, and return its output."""
        result = self.try_command(*arguments)
        assert result["code"] == 0, result["output"]
        if uses_device:
            assert result["operations"] > 0
        return result["output"]

    def run_training(self, runner, *overrides):
        """Assert that a run succeeds on the device, and return its results."""
        self.run_command("run", *runner.build_overrides(*SMALL_OVERRIDES, *overrides))
        results = runner.read_results()
        assert results["faults"] == []  # a run succeeds even if a client fails
        assert results["machines"][0].startswith(("fakegpu", "cuda"))
        return results


def list_group_overrides(group):
    paths = sorted(REPOSITORY_ROOT.glob(f"conf/{group}/*.yaml"))
    return [f"{group}={path.stem}" for path in paths]


def build_minimal_overrides(config, prefix=""):
    overrides = []
    for key, value in config.items():
        if isinstance(value, dict):
            overrides += build_minimal_overrides(value, f"{prefix}{key}.")
        elif key in MINIMAL_VALUES:
            overrides.append(f"{prefix}{key}={MINIMAL_VALUES[key]}")
    return overrides


@pytest.fixture(scope="module", params=["cuda", "mps", pytest.param("real", marks=requires_cuda)])
def backend(request):
    """The backend that the fake device imitates, or "real" for the machine's GPU."""
    return request.param


@pytest.fixture(scope="module")
def device(backend, tmp_path_factory):
    with subprocess.Popen(
        [sys.executable, SUPPORT_DIRECTORY / "fake_device.py", backend],
        cwd=tmp_path_factory.mktemp("fake_device"),
        env=os.environ | {"FL_CRYPT_TRACEBACK": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield DeviceProcess(process)


@pytest.mark.parametrize("train_mode", ["full", "lora", "head"])
def test_train_mode_on_device_matches_cpu(device, backend, runner, train_mode):
    is_real = backend == "real"  # a GPU draws other random numbers, and convolves in TF32
    overrides = [f"train.mode={train_mode}", "train.optimizer=sgd", f"train.augment={not is_real}"]

    results = device.run_training(runner, *overrides)
    actual = load_saved_model(runner.last_directory).state_dict()
    runner.run(*SMALL_OVERRIDES, *overrides, "device=cpu")
    expected = load_saved_model(runner.last_directory).state_dict()

    assert results["final"]["max_logit_difference"] < 1e-4
    torch.testing.assert_close(actual, expected, atol=1e-3 if is_real else 1e-5, rtol=0)


@pytest.mark.parametrize(
    "override", [*list_group_overrides("strategy"), *list_group_overrides("privacy")]
)
def test_strategy_and_privacy_run_on_device(device, runner, override):
    """The second round uses the state that the first one stored."""
    federation_overrides = ["federation.clients=3", "federation.rounds=2"]
    train_overrides = ["train.optimizer=adamw", "train.lr=0.001"]
    device.run_training(
        runner, override, *federation_overrides, *train_overrides, "encryption=none"
    )


@pytest.mark.parametrize(
    "override", [*list_group_overrides("client"), *list_group_overrides("encryption")]
)
def test_client_mode_and_encryption_run_on_device(device, runner, override):
    config = yaml.safe_load(device.run_command("run", "--cfg=job", override, uses_device=False))
    device.run_training(runner, override, *build_minimal_overrides(config))


def test_every_command_runs_on_device(device, runner):
    tested_commands = set()

    def run_command(name, *arguments, uses_device=True):
        tested_commands.add(name)
        return device.run_command(name, *arguments, uses_device=uses_device)

    run_command("run", *runner.build_overrides(*SMALL_OVERRIDES, *SEDA_OVERRIDES))
    run_directory = runner.last_directory
    run_command("resume", run_directory, "client.student.rounds=3")
    run_command("robustness", run_directory, *ATTACK_FLAGS, "--extraction-queries=8")
    run_command("audit", run_directory, "--examples=8", "--per-key=4")
    run_command("rotate", run_directory, uses_device=False)
    assert runner.read_results()["faults"] == []

    keystore_flag = f"--keystore={runner.keystore}"
    provider_key = run_command("identity", keystore_flag, uses_device=False).strip()
    sealing_flags = [keystore_flag, f"--to={provider_key}"]
    images = write_class_directories(runner.directory / "images", {"a": 3})
    expected_line_count = 1 + 3  # the header, and a row per image
    for model in ("vit", "ensemble", "student"):
        directory = runner.directory / model
        queries = directory / "queries"
        export_flags = ["--client=0", f"--model={model}", "-o", directory, *sealing_flags]
        run_command("export", run_directory, *export_flags, uses_device=False)
        encrypt_flags = [f"--key={directory}/key.sealed", "-o", queries, *sealing_flags]
        run_command("encrypt", images, *encrypt_flags, uses_device=False)
        predictions = run_command("predict", directory / "model.sealed", queries, keystore_flag)
        assert len(predictions.splitlines()) == expected_line_count
        (directory / "predictions.csv").write_text(predictions)
        run_command("decrypt", directory / "predictions.csv", keystore_flag, uses_device=False)
        classifications = run_command("classify", run_directory, images, f"--model={model}")
        assert len(classifications.splitlines()) == expected_line_count
    run_command("evaluate", run_directory, "--model=ensemble", "-o", runner.directory / "scores")

    all_commands = set(build_parser()._subparsers._group_actions[0].choices)
    assert tested_commands | COMMANDS_WITHOUT_DEVICE >= all_commands


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("two_devices", "two devices"),
        ("generator", "generator of the CPU"),
        ("numpy", "numpy"),
        ("float64", "no float64"),
    ],
)
def test_fake_device_detects_injected_fault(device, backend, runner, fault, cause):
    if backend == "real":
        pytest.skip("this tests the fake device itself")
    fault_overrides = ["client._target_=faulty_modes.DeviceFaultMode", f"+client.fault={fault}"]
    overrides = runner.build_overrides(*SMALL_OVERRIDES, *fault_overrides, "encryption=none")

    result = device.try_command("run", *overrides)

    if (fault, backend) == ("float64", "cuda"):
        assert result["code"] == 0
    else:
        assert result["code"] == 1
        assert cause in (runner.last_directory / "private/clients/0/errors.log").read_text()
