"""The memory limit, which is checked before anything large is made."""

import functools
import math
import os
from pathlib import Path

import psutil

from dalcrf._data.environment import current_device

_VARIABLE = "DALCRF_MEMORY_LIMIT_GB"
_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def memory_limit(*, on_host: bool = False) -> float:
    """Return the bytes one device may use: the user's limit, else the accelerator's, else the host's.

    Work that stays `on_host` does not ask for a device, which would start JAX's backend.
    """
    if _VARIABLE in os.environ:
        try:
            return float(os.environ[_VARIABLE]) * 1e9
        except ValueError:
            raise ValueError(f"{_VARIABLE} must be a number, not {os.environ[_VARIABLE]!r}.") from None
    if not on_host and (statistics := current_device().memory_stats()):
        return statistics.get("bytes_limit") or math.inf  # An allocator that reserves nothing says 0.
    return min(_machine_limit(), _process_limit())


def require_memory(size: float, purpose: str, advice: str, *, on_host: bool = False) -> None:
    """Raise `MemoryError` if `purpose` needs more bytes than the limit."""
    limit = memory_limit(on_host=on_host)
    if size > limit:
        raise MemoryError(
            f"{purpose} needs about {min(size, 1e30) / 1e9:,.2f} GB, and the limit is {limit / 1e9:,.2f} GB. "
            f"{advice} To change the limit, set the environment variable {_VARIABLE}."
        )


@functools.cache
def _machine_limit() -> float:
    """Return the RAM, or the lower limit of a Linux control group around this process, as in a container."""
    limits = [psutil.virtual_memory().total]
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # Version 2 and version 1.
            innermost = Path(group.lstrip("/"))
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            files = [_GROUPS / controllers / folder / name for folder in (innermost, *innermost.parents)]
            texts = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
            limits += [int(text) for text in texts if text.isdecimal()]
    return min(limits)


def _process_limit() -> float:
    """Return what `ulimit` still allows. It counts address space, of which JAX has reserved much."""
    if not hasattr(psutil, "RLIMIT_AS"):  # Other systems do not enforce these.
        return math.inf
    import resource

    left = [
        limit - getattr(psutil.Process().memory_info(), used)
        for kind, used in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"))
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    return min(left, default=math.inf)
