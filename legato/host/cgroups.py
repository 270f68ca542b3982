"""What Linux's control groups, of version 1 or 2, allow this process. Infinity is no limit."""

import math
from pathlib import Path

ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cpus() -> float:
    quotas = _settings("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min((quota / period for quota, period in quotas), default=math.inf)


def memory() -> float:
    """In bytes."""
    limits = _settings("memory", "memory.max", "memory.limit_in_bytes")
    return min((limit for (limit,) in limits), default=math.inf)


def _settings(controller: str, *files: str) -> list[list[int]]:
    """The numbers in these files, for each group with a limit: the process's, and those above."""
    folders = {ROOT, ROOT / controller}
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            folders |= {ROOT / controllers / each for each in (path, *path.parents)}
    found = (" ".join(_read(folder / name) for name in files).split() for folder in folders)
    return [list(map(int, words)) for words in found if words and words[0].isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
