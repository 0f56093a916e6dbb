"""How much memory and how many cores this process may use, and its share of them among ranks."""

import math
import os
import re
import resource
import warnings
from collections.abc import Iterator
from pathlib import Path

from tabload.launchers import bound_cores, ranks_on_node

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_NO_LIMIT = 1 << 62  # cgroup v1 writes a larger number where v2 writes "max"


def available_bytes() -> int:
    """Memory that can still be allocated, counting page cache that the kernel would give up.

    Other ranks draw on it too. It is the measure for what they share, such as a mapped cache.
    """
    return max(min(free for _, free, _ in _memory_limits()), 0)


def rank_bytes() -> int:
    """The part of `available_bytes` that this rank can take if every rank takes as much."""
    held = _fields(_PROC / "self/status").get("RssAnon:", 0) * 1024
    # Dividing only what is free would count twice the ranks that already have their share.
    shares = (
        min(free, max(free // ranks, total // ranks - held))
        for total, free, ranks in _memory_limits()
    )
    return max(min(shares), 0)


def warn_beyond_share(needed: float, purpose: str, remedy: str) -> None:
    """Warn if one rank has room for `needed` bytes, but not all. Perhaps only this one asks."""
    if (ranks := ranks_on_node()) > 1 and (share := rank_bytes()) < needed <= available_bytes():
        warnings.warn(
            f"{purpose} needs about {format_bytes(needed)} in each rank that does it, and the "
            f"{ranks} ranks on this node have {format_bytes(share)} each. {remedy}",
            stacklevel=3,
        )


def usable_cores() -> int:
    """The cores that affinity and CPU quota leave to this process, when no other rank is busy."""
    return max(min([_affinity(0), *(math.ceil(quota) for quota, _ in _cpu_quotas())]), 1)


def rank_cores() -> int:
    """The part of `usable_cores` that falls to this rank, when every rank is busy."""
    own = _affinity(0)
    # A rank that was pinned to its own cores has fewer than the launcher divided among the ranks.
    pool = max(own, bound_cores() or _affinity(os.getppid()))
    quotas = (math.ceil(quota) // ranks for quota, ranks in _cpu_quotas())
    return max(min(own, pool // ranks_on_node(), *quotas), 1)


def descriptor_share() -> int:
    """How many files or sockets one part of tabload may keep open: a quarter of the limit."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(min(limit if limit > 0 else 1024, 1024) // 4, 1)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:  # from here on, three digits round up to 1000
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} PB" if count < 999.5 else f"{count:,.0f} PB"


def _affinity(pid: int) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    try:
        return len(os.sched_getaffinity(pid))
    except OSError:  # the process has ended
        return 1


def _memory_limits() -> Iterator[tuple[int, int, int]]:
    """For the machine and each cgroup: its bytes, those free, and the ranks that share them."""
    info = _fields(_PROC / "meminfo")
    free = info.get("MemAvailable:", _physical_bytes() // 1024) * 1024
    yield info.get("MemTotal:", 0) * 1024, free, ranks_on_node()
    for folder in _cgroup_folders("memory"):
        limit = _number(folder / "memory.max") or _number(folder / "memory.limit_in_bytes")
        if 0 < limit < _NO_LIMIT:
            used = _number(folder / "memory.current") or _number(folder / "memory.usage_in_bytes")
            stat = _fields(folder / "memory.stat")
            cached = sum(
                stat.get(f"total_{kind}", stat.get(kind, 0))
                for kind in ("active_file", "inactive_file")
            )
            yield limit, limit - max(used - cached, 0), _ranks_in(folder)


def _cpu_quotas() -> Iterator[tuple[float, int]]:
    """For each cgroup with a quota: its cores, and the ranks that share them."""
    for folder in _cgroup_folders("cpu"):
        words = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdigit():
            yield int(words[0]) / int(words[1]), _ranks_in(folder)


def _ranks_in(cgroup: Path) -> int:
    """All of the node's, unless the cgroup is one SLURM task's or has too few processes."""
    ranks = ranks_on_node()
    if ranks == 1 or (re.fullmatch(r"task_\d+", cgroup.name) and bound_cores()):
        return 1
    members = _words(cgroup / "cgroup.procs")
    return 1 if str(os.getpid()) in members and len(members) < ranks else ranks


def _physical_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors (v1 and v2): the tightest limit binds."""
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            own = Path(path.lstrip("/"))
            yield from (root / part for part in (own, *own.parents))


def _text(path: Path) -> str:
    try:
        with open(path, "rb", buffering=0) as file:  # every epoch reads a dozen of these
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _number(path: Path) -> int:
    text = _text(path).strip()
    return int(text) if text.isdigit() else 0


def _fields(path: Path) -> dict[str, int]:
    """The numbers in a file of lines such as `MemTotal: 16000 kB`."""
    return {name: int(n) for name, n in re.findall(r"^(\S+)[ \t]+(\d+)", _text(path), re.MULTILINE)}
