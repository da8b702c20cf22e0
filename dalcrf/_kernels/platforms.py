"""How programs run on each platform: the choice of code, and the options of XLA.

A CPU wants blocks that fit its cache, and loops that stop early. An accelerator wants few large kernels, and
makes the host wait at each conditional, and at each turn of a loop of unknown length.
"""

import functools
import threading
from collections.abc import Callable, Sequence

import jax
from jax import Array, lax
from jax.custom_batching import custom_vmap

from dalcrf._data.arrays import Flag, Tree, is_traced
from dalcrf._data.environment import current_device

_CPU = "cpu"  # Tests name another, and so run an accelerator's code.

ACCELERATED_ENTRIES = 1 << 24
"""The most entries of tables that an accelerator forms at a time."""


# XLA leaves AVX-512 unused unless asked. Processors without it keep their own width.
_CPU_OPTIONS: dict[str, object] = {"xla_cpu_prefer_vector_width": 512}
if jax.__version_info__ < (0, 11):
    # XLA's older CPU code generator is still there, and compiles the solver in half the time.
    _CPU_OPTIONS["xla_cpu_use_fusion_emitters"] = False
_BLOCKWISE = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_llvm_disable_expensive_passes": True,
}
_FEWER_PASSES = {"xla_backend_optimization_level": 1}

# A program holds hundreds of memory maps on CPU, and a process that has 65,530 crashes on Linux.
_MOST_PROGRAMS = 100
_traced: list[str] = []
_looking_up = threading.Lock()  # Threads that get the same jitted function wait for one compilation.


def by_platform(on_cpu: Callable[[], Tree], on_accelerator: Callable[[], Tree]) -> Tree:
    """Trace both, and keep the one for the device that the program is compiled for."""
    return lax.platform_dependent(**{_CPU: on_cpu}, default=on_accelerator)


@custom_vmap
def any_member(flag: Array) -> Array:
    """Return the flag, or under `vmap` whether it is true for any member of the batch."""
    return flag


@any_member.def_vmap
def _any_member_batched(size: int, batched: Sequence[bool], flags: Array) -> tuple[Array, bool]:
    return any_member(flags.any()), False


def if_any(flag: Flag, general: Callable[[], Tree], quick: Callable[[], Tree]) -> Tree:
    """Take the `general` branch if the flag is true. It must also be right where the `quick` one is.

    Under `vmap`, `lax.cond` would run both branches. Here all members of the batch take the same one.
    """
    if not is_traced(flag):
        return general() if flag else quick()
    return lax.cond(any_member(flag), general, quick)


def runs_on_accelerator() -> bool:
    """Say where a call from the host runs. For a trace this is only a guess."""
    return current_device().platform != _CPU


def compiled(
    function: Callable[..., Tree],
    *,
    blockwise: bool = False,
    brief: bool = False,
    donate: tuple[int, ...] = (),
) -> Callable[..., Tree]:
    """Like `jax.jit`, for calls from the host: JAX takes options and donated buffers only at the top level.

    A `blockwise` function works on one cache-sized block at a time. XLA would share out each of its kernels
    among the cores, and moving the block between their caches costs more than that gains. LLVM's
    expensive passes gain it nothing either.

    A `brief` function takes far longer to compile than to run. It compiles sooner still, but its sums over
    more than 8 labels would run up to twice as long.
    """
    brief = brief and not jax.config.read("jax_disable_most_optimizations")  # That asks for fewer still.
    options = _CPU_OPTIONS | (_BLOCKWISE if blockwise else {}) | (_FEWER_PASSES if brief else {})
    with _looking_up:
        if len(_traced) >= _MOST_PROGRAMS:
            _jitted.cache_clear()
            _traced.clear()
        return _jitted(function, tuple(options.items()) if current_device().platform == "cpu" else (), donate)


@functools.cache
def _jitted(
    function: Callable[..., Tree], options: tuple[tuple[str, object], ...], donate: tuple[int, ...]
) -> Callable[..., Tree]:
    # JAX keeps a function's programs for as long as the function lives, so this one is ours alone.
    @functools.wraps(function)
    def counted(*arguments: object, **named: object) -> Tree:
        _traced.append(counted.__name__)
        return function(*arguments, **named)

    return jax.jit(counted, compiler_options=dict(options), donate_argnums=donate)
