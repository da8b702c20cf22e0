"""What a call takes from its surroundings: the device, its memory limit, JAX's settings, and the caller.

The memory limit is checked before anything large is made. Warnings point at the user's own line.
"""

import contextlib
import contextvars
import functools
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ParamSpec

import jax
import psutil

from dalcrf._data.arrays import Tree, is_traced

_VARIABLE = "DALCRF_MEMORY_LIMIT_GB"
_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")

Arguments = ParamSpec("Arguments")

_LIBRARIES = "dalcrf", "jax", "contextlib"
_caller = contextvars.ContextVar("caller", default="")


def current_device() -> jax.Device:  # type: ignore[valid-type]
    """Return the device that new arrays go to."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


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


@contextlib.contextmanager
def usual_settings() -> Iterator[None]:
    """Set aside the strict promotion and `jax.disable_jit` with which callers check their own code.

    A derivative rule needs this too, since JAX may trace it after the call has returned.
    """
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), jax.disable_jit(False):
        yield


def entry_point(function: Callable[Arguments, Tree]) -> Callable[Arguments, Tree]:
    """Run with the `usual_settings`, where the arguments lie, and leave the result there.

    Input is prepared in NumPy, which forgets where it came from. So the device is that of the first array
    that the caller put on one.
    """

    @functools.wraps(function)
    @usual_settings()
    def entered(*arguments: Arguments.args, **options: Arguments.kwargs) -> Tree:
        leaves = jax.tree.leaves((arguments, options), lambda node: isinstance(node, list))
        tracers = [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]
        for tracer in tracers:
            mesh = jax.typeof(tracer).sharding.mesh
            if mesh.explicit_axes:
                return _on_auto_axes(mesh, function, arguments, options)
        homes = (leaf.devices() for leaf in leaves if isinstance(leaf, jax.Array) and leaf.committed)
        devices = () if tracers else next(homes, ())
        if len(devices) != 1:
            return function(*arguments, **options)
        (device,) = devices
        with jax.default_device(device):
            result = function(*arguments, **options)
        return result if is_traced(result) else jax.device_put(result, device)

    return entered


def _on_auto_axes(mesh: Any, function: Callable[..., Tree], arguments: tuple, options: dict) -> Tree:
    """Leave the sharding inside a call to XLA. Explicit axes would have to be named at every lookup."""
    leaves, structure = jax.tree.flatten((arguments, options))
    tracers = {place: leaf for place, leaf in enumerate(leaves) if is_traced(leaf)}

    def call(tracers: dict[int, Any]) -> Tree:
        given = [tracers.get(place, leaf) for place, leaf in enumerate(leaves)]
        arguments, options = jax.tree.unflatten(structure, given)
        return function(*arguments, **options)

    with jax.sharding.use_abstract_mesh(mesh):
        whole = jax.sharding.PartitionSpec()
        return jax.sharding.auto_axes(call, axes=mesh.explicit_axes, out_sharding=whole)(tracers)


@contextlib.contextmanager
def called_by(caller: str) -> Iterator[None]:
    """Note which wrapper the user called, since it lacks some options of the functions behind it."""
    token = _caller.set(_caller.get() or caller)
    try:
        yield
    finally:
        _caller.reset(token)


def for_caller(advice: str, **by_caller: str) -> str:
    """Return the advice, or that for the wrapper which the user called."""
    return by_caller.get(_caller.get(), advice)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the caller's own line, however deep in the package or in JAX the cause was found."""
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)
