"""The limits that a process really has, and what happens at them."""

import gc
import resource
import weakref
from pathlib import Path

import pytest

import caffepg
from caffepg import machine
from tests import toys
from tests.helpers import CAFFEPG, shell, written

VERSION_2 = {"job/memory.max": "1000000", "job/step/memory.max": "max", "job/cpu.max": "50 100"}
VERSION_1 = {
    "memory/job/memory.limit_in_bytes": "1000000",
    "cpu,cpuacct/job/step/cpu.cfs_quota_us": "50",
    "cpu,cpuacct/job/step/cpu.cfs_period_us": "100",
    "cpu,cpuacct/cpu.cfs_quota_us": "-1",
    "cpu,cpuacct/cpu.cfs_period_us": "100",
}


@pytest.mark.parametrize(
    "membership, files",
    [("0::/job/step", VERSION_2), ("5:memory:/job/step\n3:cpu,cpuacct:/job/step", VERSION_1)],
)
def test_the_limits_of_cgroups_below_the_root_count(monkeypatch, membership, files):
    for name, text in files.items():
        written(text, f"cgroup/{name}")
    monkeypatch.setattr(machine, "_CGROUPS", Path("cgroup"))
    monkeypatch.setattr(machine, "_MEMBERSHIP", written(membership, "membership"))
    assert (machine.ram_bytes(), machine.cpu_count()) == (1_000_000, 1)


@pytest.mark.parametrize("mebibytes, flags", [(350, []), (1500, ["--batch-size", 200_000])])
def test_too_little_memory_is_one_error(mebibytes, flags):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (mebibytes * 2**20,) * 2)

    command = [*CAFFEPG, "train", "sac", "Pendulum-v1", "--no-preset", "--steps", 102, *flags]
    said = shell(*command, status=2, preexec_fn=cap).stderr
    assert "memory" in said and "Traceback" not in said


def test_an_agent_that_nothing_refers_to_closes_its_envs():
    closed = []
    agent = weakref.ref(caffepg.Agent(lambda: toys.Toy(close=lambda: closed.append(1)), n_envs=2))
    gc.collect()
    assert agent() is None and closed == [1, 1]
