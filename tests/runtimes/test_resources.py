import pytest
from helpers import build_tiny_overrides

from fl_crypt.jobs.compose import compose_config
from fl_crypt.runtimes.resources import (
    Workload,
    get_max_client_count,
    select_thread_count,
    select_worker_count,
)
from fl_crypt.system import environment

VIT_TINY_PARAMETERS = 5_500_000
VIT_BASE_PARAMETERS = 86_000_000
MIB = 1 << 20
GIB = 1 << 30


@pytest.mark.parametrize(
    ("example_counts", "parameter_count", "core_count", "memory_gib", "expected"),
    [
        ([150] * 6, VIT_TINY_PARAMETERS, 2, 24, (1, 2)),
        ([500] * 10, VIT_TINY_PARAMETERS, 64, 256, (6, 10)),
        ([50] * 200, VIT_TINY_PARAMETERS, 64, 256, (1, 64)),
        pytest.param([5000, 100, 100, 100], VIT_TINY_PARAMETERS, 8, 32, (8, 1), id="skewed"),
        pytest.param([500] * 10, VIT_BASE_PARAMETERS, 16, 16, (8, 2), id="memory-bound"),
        pytest.param([4] * 2, VIT_TINY_PARAMETERS, 64, 256, (64, 1), id="small"),
    ],
)
def test_thread_and_worker_counts_fit_machine(
    monkeypatch, example_counts, parameter_count, core_count, memory_gib, expected
):
    monkeypatch.setattr(environment, "get_total_memory", lambda: memory_gib * GIB)
    monkeypatch.setattr(environment, "get_available_memory", lambda: memory_gib * GIB)
    client_count = len(example_counts)
    config = compose_config(build_tiny_overrides(f"federation.clients={client_count}"))
    workload = Workload(config, example_counts, parameter_count, image_size=224)

    thread_count = select_thread_count(workload, core_count, client_count)
    worker_count = select_worker_count(workload, core_count, thread_count, client_count)

    assert (thread_count, worker_count) == expected


def test_max_client_count_reserves_memory_for_server(monkeypatch):
    monkeypatch.setattr(environment, "get_available_memory", lambda: 3100 * MIB)

    # Each process needs 800 MiB + 8 * 25 MiB, so three fit, one of which is the server.
    assert get_max_client_count(model_bytes=25 * MIB) == 2
