"""The simulation's resource allocation, on machines with mocked GPUs."""

import subprocess
import sys

import pytest
import torch

from fl_crypt.jobs.compose import compose_config
from fl_crypt.runtimes.deployment.workspace import Workspace
from fl_crypt.runtimes.simulation import Simulation, build_gpu_visibility_environment, count_gpus
from fl_crypt.system.errors import InputError

# The call with which a Ray worker selects its assigned GPU. It starts no Ray instance.
ASSIGN_GPU_PROGRAM = """
import os
from ray._private.accelerators import NvidiaGPUAcceleratorManager
NvidiaGPUAcceleratorManager.set_current_process_visible_accelerator_ids(["5"])
print(os.environ["CUDA_VISIBLE_DEVICES"])
"""


@pytest.fixture(scope="module")
def config():
    return compose_config([])


@pytest.mark.parametrize(
    ("worker_count", "gpu_count", "expected_fraction"), [(3, 1, 0.3333), (3, 2, 0.5), (2, 0, 0)]
)
def test_federation_config_divides_gpus_between_workers(
    config, worker_count, gpu_count, expected_fraction
):
    runtime = Simulation(worker_count, cpus_per_client=None, gpus_per_client=None, port=None)

    federation_config = runtime.build_federation_config(config, 2, gpu_count, model_bytes=10**6)

    assert federation_config["client-resources-num-gpus"] == expected_fraction
    assert federation_config["init-args-num-cpus"] == 2 * worker_count


def test_federation_config_rejects_more_gpus_than_available(config):
    runtime = Simulation(workers=3, cpus_per_client=None, gpus_per_client=0.5, port=None)

    with pytest.raises(InputError, match=r"requests 1\.5 GPUs.* runtime\.gpus_per_client"):
        runtime.build_federation_config(config, 1, gpu_count=1, model_bytes=10**6)


@pytest.mark.parametrize(
    ("device", "selected_device", "expected_count"),
    [("auto", "cuda:0", 4), ("cuda", "cuda:0", 4), ("cuda:1", "cuda:1", 1), ("auto", "cpu", 0)],
)
def test_count_gpus_counts_only_configured_devices(
    monkeypatch, device, selected_device, expected_count
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(
        "fl_crypt.models.device.select_device", lambda _: torch.device(selected_device)
    )

    assert count_gpus(device) == expected_count


@pytest.mark.parametrize(("device", "expected_visible"), [("cuda", "5"), ("cuda:1", "4,5")])
def test_gpu_visibility_environment_keeps_indexed_device_visible(device, expected_visible):
    variables = build_gpu_visibility_environment(device) | {"CUDA_VISIBLE_DEVICES": "4,5"}

    with Workspace(settings=variables) as workspace:
        process = workspace.start_process(
            [sys.executable, "-c", ASSIGN_GPU_PROGRAM], subprocess.PIPE
        )
        with process.stdout as output:
            assert output.read().split() == [expected_visible]
