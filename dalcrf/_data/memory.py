"""The memory limit, checked before anything large is allocated."""

import os

import jax

_VARIABLE = "DALCRF_MEMORY_LIMIT_GB"


def memory_limit() -> float:
    """Return the bytes one device may use: the user's limit, else the accelerator's memory, else the RAM."""
    if _VARIABLE in os.environ:
        try:
            return float(os.environ[_VARIABLE]) * 1e9
        except ValueError:
            raise ValueError(f"{_VARIABLE} must be a number, not {os.environ[_VARIABLE]!r}.") from None
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics.get("bytes_limit", float("inf"))
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return float("inf")


def require_memory(size: float, purpose: str, advice: str) -> None:
    """Raise `MemoryError` if `purpose` needs more bytes than the limit."""
    limit = memory_limit()
    if size > limit:
        raise MemoryError(
            f"{purpose} needs about {size / 1e9:,.2f} GB, and the limit is {limit / 1e9:,.2f} GB. "
            f"{advice} To change the limit, set the environment variable {_VARIABLE}."
        )
