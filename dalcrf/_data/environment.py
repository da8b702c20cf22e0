"""What a call takes from its caller: the device, JAX's settings, and where a warning should point."""

import contextlib
import contextvars
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec

import jax

from dalcrf._data.arrays import Tree, is_traced

Arguments = ParamSpec("Arguments")

_LIBRARIES = "dalcrf", "jax", "contextlib"
_caller = contextvars.ContextVar("caller", default="")
_held: contextvars.ContextVar[list | None] = contextvars.ContextVar("held_warnings", default=None)


def current_device() -> jax.Device:  # type: ignore[valid-type]
    """Return the device that new arrays go to."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


@contextlib.contextmanager
def usual_settings() -> Iterator[None]:
    """Set aside the strict promotion and `jax.disable_jit` with which callers check their own code.

    A derivative rule needs this too, since JAX may trace it after the call has returned.
    """
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), jax.disable_jit(False):
        yield


def with_callers_settings(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """Let other threads run a function with this one's precision, device and context variables."""
    context = contextvars.copy_context()
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    device = jax.config.jax_default_device  # type: ignore[attr-defined]

    def in_thread(*arguments: object) -> Tree:
        with jax.enable_x64(x64), jax.default_device(device), usual_settings():
            return context.copy().run(function, *arguments)

    return in_thread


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


@contextlib.contextmanager
def held_warnings() -> Iterator[list]:
    """Give a list that takes the arguments of each `warn`. Python's own filters are shared by all threads."""
    held: list = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the caller's own line, however deep in the package or in JAX the cause was found."""
    held = _held.get()
    if held is not None:
        held.append((message, category))
        return
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)
