"""What this process's control group (version 1 or 2) and those above it allow."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _limits(controller: str, files: list[list[str]], groups: Path, membership: Path) -> Iterator[list[int]]:
    """The numbers in each list of `files`, from every folder that has them and sets a limit."""
    folders = {groups, groups / controller}
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(name.lstrip("/"))
                folders.update(groups / controllers / path for path in (own, *own.parents))
    for folder in folders:
        for names in files:
            with contextlib.suppress(OSError):
                words = " ".join((folder / name).read_text() for name in names).split()
                if words and all(word.isdecimal() for word in words):
                    yield list(map(int, words))


def cpu_quota(groups: Path = _GROUPS, membership: Path = _MEMBERSHIP) -> float:
    """The CPUs, rounded up; infinite if there is no limit."""
    limits = _limits("cpu", [["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]], groups, membership)
    return min((math.ceil(allowed / period) for allowed, period in limits), default=math.inf)


@functools.cache
def memory_quota(groups: Path = _GROUPS, membership: Path = _MEMBERSHIP) -> float:
    """The bytes; infinite if there is no limit."""
    limits = _limits("memory", [["memory.max"], ["memory.limit_in_bytes"]], groups, membership)
    return min((allowed for (allowed,) in limits), default=math.inf)
