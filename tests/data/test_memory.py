import subprocess
import sys
import types

import psutil
import pytest

from dalcrf._data import memory


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """Stand-ins for the files in which Linux describes a process's control groups."""
    monkeypatch.delenv("DALCRF_MEMORY_LIMIT_GB", raising=False)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    memory._machine_limit.cache_clear()
    yield tmp_path
    memory._machine_limit.cache_clear()


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": "2000000"}),
        ("0::/jobs/7", {"jobs/memory.max": "2000000\n", "jobs/7/memory.max": "max\n"}),
        ("5:cpu,cpuacct:/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": "2000000"}),
    ],
    ids=["container", "job", "version 1"],
)
def test_a_control_group_lowers_the_limit(groups, own, files):
    for name, text in {"own": own, **files}.items():
        (groups / name).parent.mkdir(parents=True, exist_ok=True)
        (groups / name).write_text(text)
    with pytest.raises(MemoryError, match="limit is 0.00 GB"):
        memory.require_memory(3e6, "This", "", on_host=True)
    assert memory.memory_limit(on_host=True) == 2e6


def test_a_system_with_neither_groups_nor_ulimit_has_its_ram(groups, monkeypatch):
    monkeypatch.delattr(psutil, "RLIMIT_AS", raising=False)
    monkeypatch.delattr("os.sysconf")
    assert memory.memory_limit(on_host=True) == psutil.virtual_memory().total


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces this limit.")
def test_ulimit_lowers_the_limit(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # An accelerator has a limit of its own.
    program = """
import resource, psutil, jax, dalcrf
jax.devices()
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9, resource.RLIM_INFINITY))
dalcrf.fit(dalcrf.chain([[1.0]] * 501), [0] * 501, num_labels=1000, entropy=dalcrf.Shannon(), max_epochs=0)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "MemoryError: Learning 1,000 labels" in printed


def test_a_device_that_reports_a_limit_of_zero_has_none(monkeypatch):
    device = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 0})
    monkeypatch.delenv("DALCRF_MEMORY_LIMIT_GB", raising=False)
    monkeypatch.setattr(memory, "current_device", lambda: device)
    assert memory.memory_limit() == float("inf")
