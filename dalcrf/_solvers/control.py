"""Control flow that runs on the host when it can, and inside the compiled program when it must."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

Carry = TypeVar("Carry")

# XLA leaves AVX-512 unused unless asked. Processors without it keep their own width.
_CPU_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
if jax.__version_info__ < (0, 11):
    # XLA's older CPU code generator is still there, and compiles the solver in half the time.
    _CPU_OPTIONS["xla_cpu_use_fusion_emitters"] = False
_ONE_THREAD_PER_KERNEL = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def in_trace() -> bool:
    """Say whether operations are being staged into a compiled program, even those on concrete arrays."""
    return isinstance(jax.device_put(0), jax.core.Tracer)


def staged(*trees: Any) -> bool:
    """Say whether the results of an operation on these arguments would be tracers."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees)) or in_trace()


def compiled(function: Callable[..., Any], *, blockwise: bool = False, **settings: Any) -> Callable[..., Any]:
    """Like `jax.jit`. JAX takes compiler options and donated buffers only at the top level.

    A `blockwise` function works on one cache-sized block at a time. XLA would share out each of its kernels
    among the cores, and moving the block between their caches costs more than that gains.
    """
    inner = jax.jit(function, **{name: value for name, value in settings.items() if "donate" not in name})

    @functools.cache
    def outer() -> Callable[..., Any]:
        options = _CPU_OPTIONS | (_ONE_THREAD_PER_KERNEL if blockwise else {})
        return jax.jit(
            function, compiler_options=options if jax.default_backend() == "cpu" else None, **settings
        )

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (inner if staged(args, kwargs) else outer())(*args, **kwargs)

    return call


def repeat(
    going: Callable[[Carry], Any], body: Callable[[Carry], Carry], carry: Carry, *, traced: bool
) -> Carry:
    """Apply `body` while `going`.

    Under `vmap`, `lax.while_loop` would batch every counter, and so turn each block lookup into a gather.
    Here the loop runs until all members of the batch are done, and counters stay shared. The body must use
    `freeze` on whatever a finished member should keep.
    """
    if traced:
        return lax.while_loop(lambda carry: _any_member(going(carry)), body, carry)
    while going(carry):
        carry = body(carry)
    return carry


@jax.custom_batching.custom_vmap
def _any_member(flag: Array) -> Array:
    return flag


@_any_member.def_vmap
def _any_member_batched(size: int, batched: Any, flags: Array) -> tuple[Array, bool]:
    return _any_member(flags.any()), False


@jax.custom_batching.custom_vmap
def unless_batched(own: Array, shared: Array) -> Array:
    """Return `own`, or under `vmap` the value that all members of the batch share."""
    return own


@unless_batched.def_vmap
def _unless_batched_batched(size: int, batched: Any, own: Array, shared: Array) -> tuple[Array, bool]:
    return shared, batched[1]


def freeze(done: Any, old: Carry, new: Carry) -> Carry:
    """Inside `repeat`, keep `old` for the members of a batch that are done. Unbatched, this is `new`."""
    return jax.tree.map(lambda old, new: _freeze(done, old, new), old, new)


@jax.custom_batching.custom_vmap
def _freeze(done: Array, old: Array, new: Array) -> Array:
    return new


@_freeze.def_vmap
def _freeze_batched(size: int, batched: Any, done: Array, old: Array, new: Array) -> tuple[Array, bool]:
    axes = [0 if flag else None for flag in batched]
    return jax.vmap(jnp.where, axes)(done, old, new), True
