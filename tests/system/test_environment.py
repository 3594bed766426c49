from types import SimpleNamespace

import psutil
import pytest

from fl_crypt.system import environment

MB = 1 << 20


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    """Replace the kernel's cgroup files by those that the returned function writes."""
    monkeypatch.setattr(environment, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(environment, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "own")

    def write_files(content_by_name):
        for name, content in content_by_name.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


def test_memory_is_limited_by_ancestor_cgroup(write_cgroup_files):
    write_cgroup_files(
        {
            "own": "0::/job/step",
            "job/memory.max": 100 * MB,
            "job/memory.current": 70 * MB,
            "job/memory.stat": f"anon {40 * MB}\nactive_file {10 * MB}\ninactive_file {20 * MB}",
            "job/step/memory.max": "max",
            "job/step/memory.current": 70 * MB,
            "job/step/memory.stat": "anon 0",
        }
    )
    assert environment.get_total_memory() == 100 * MB
    assert environment.get_available_memory() == 60 * MB


def test_memory_is_limited_by_root_cgroup_in_v1_container(write_cgroup_files):
    write_cgroup_files(
        {
            "own": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/",
            "memory/memory.limit_in_bytes": 200 * MB,
            "memory/memory.usage_in_bytes": 80 * MB,
            "memory/memory.stat": f"inactive_file {MB}\ntotal_inactive_file {30 * MB}",
        }
    )
    assert environment.get_total_memory() == 200 * MB
    assert environment.get_available_memory() == 150 * MB


def test_memory_is_the_machines_without_cgroups(write_cgroup_files, monkeypatch):
    memory = SimpleNamespace(total=800 * MB, available=300 * MB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert environment.get_total_memory() == 800 * MB
    assert environment.get_available_memory() == 300 * MB
