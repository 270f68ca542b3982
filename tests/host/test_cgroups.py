"""A container's limits are those of the process's own group, or of a tighter one above it."""

import math

import pytest

from legato.host import cgroups, memory
from legato.runtime.execute.threads import default_threads


@pytest.fixture
def join(tmp_path, monkeypatch):
    def write(membership, files):
        for name, text in {**files, "membership": membership}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    return write


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1.5),
        ("3:cpu:/a", {"cpu/a/cpu.cfs_quota_us": 300, "cpu/a/cpu.cfs_period_us": 100}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, math.inf),
    ],
)
def test_the_quota_of_cpus(join, membership, files, expected):
    join(membership, files)
    assert cgroups.cpus() == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/memory.max": 900, "a/b/memory.max": 500, "c/memory.max": 1}, 500),
        ("0::/a/b", {"a/memory.max": 900, "a/b/memory.max": "max"}, 900),
        ("4:memory:/a\n3:cpu:/b", {"memory/a/memory.limit_in_bytes": 700}, 700),
        ("4:memory:/not/mounted", {"memory/memory.limit_in_bytes": 600}, 600),
        ("0::/", {}, math.inf),
    ],
)
def test_the_limit_of_memory(join, membership, files, expected):
    join(membership, files)
    assert cgroups.memory() == expected


def test_the_runtime_keeps_within_both(join):
    join("0::/job", {"job/cpu.max": "50 100", "job/memory.max": 4096})
    assert default_threads() == 1
    assert memory.memory_limit.__wrapped__() == 4096
