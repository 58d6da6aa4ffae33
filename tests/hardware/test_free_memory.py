"""How much memory a process may take: by the system, by its control groups, and by a device's own report."""

import resource
import types

import psutil
import pytest

import maxtrn
from maxtrn.config.schema import MeshConfig
from maxtrn.hardware import cgroups, host, processes
from maxtrn.parallel.room import free_room

MIB = 2**20


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """Writes this process's line of /proc/self/cgroup, and files under /sys/fs/cgroup."""
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path / "root")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=4096 * MIB, available=999 * MIB))

    def write(membership, files):
        cgroups.MEMBERSHIP.write_text(membership)
        for name, text in files.items():
            (cgroups.ROOT / name).parent.mkdir(parents=True, exist_ok=True)
            (cgroups.ROOT / name).write_text(f"{text}\n")

    return write


def test_with_no_limit_it_is_what_the_system_has_free(groups):
    assert (host.memory_bytes(), host.available_bytes()) == (4096 * MIB, 999 * MIB)
    groups("0::/\n", {"memory.max": "max", "memory.current": 3000 * MIB})
    assert (host.memory_bytes(), host.available_bytes()) == (4096 * MIB, 999 * MIB)


def test_a_parent_groups_limit_holds_and_cached_files_do_not_count(groups):
    stat = f"anon {100 * MIB}\nshmem {10 * MIB}\nactive_file {40 * MIB}\ninactive_file {50 * MIB}"
    job = {"job/memory.max": 500 * MIB, "job/memory.current": 200 * MIB, "job/memory.stat": stat}
    groups("0::/job/step\n", {**job, "job/step/memory.max": "max"})
    assert (host.memory_bytes(), host.available_bytes()) == (500 * MIB, 390 * MIB)


def test_a_container_of_the_first_version_sees_its_group_at_the_root(groups):
    files = {"limit_in_bytes": 300 * MIB, "usage_in_bytes": 120 * MIB, "stat": f"total_inactive_file {20 * MIB}"}
    groups("5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n", {f"memory/memory.{name}": files[name] for name in files})
    assert (host.memory_bytes(), host.available_bytes()) == (300 * MIB, 200 * MIB)


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux enforces it.")
def test_ulimit_counts(groups, monkeypatch):
    allowed = psutil.Process().memory_info().vms + 500 * MIB
    limits = {resource.RLIMIT_AS: allowed}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, resource.RLIM_INFINITY),) * 2)
    assert host.available_bytes() == pytest.approx(500 * MIB, 0.2)


def test_the_processes_of_a_host_share_its_memory(monkeypatch):
    monkeypatch.setattr(host, "available_bytes", lambda: 60 * 2**30)
    monkeypatch.setattr(processes, "hosts", lambda: [0, 0, 0, 3])
    room = free_room(maxtrn.Layout.create(cpu_devices=2))
    assert (room.size, room.devices) == (pytest.approx(18 * 2**30), 2)


def test_gpus_have_what_the_fullest_reports():
    reports = [{"bytes_limit": 70 * 2**30, "bytes_in_use": used * 2**30} for used in (1, 5)]
    devices = [types.SimpleNamespace(platform="gpu", memory_stats=report.copy) for report in reports]
    layout = types.SimpleNamespace(
        options=MeshConfig(), device=devices[0], mesh=types.SimpleNamespace(local_devices=devices)
    )
    assert free_room(layout)[:2] == (65 * 2**30, 1)
