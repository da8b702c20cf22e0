"""Programs that are called from the host: the options that XLA compiles them with, and how many are kept."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax

from dalcrf._data.devices import current_device

Result = TypeVar("Result")

# XLA leaves AVX-512 unused unless asked. Processors without it keep their own width.
_CPU: dict[str, object] = {"xla_cpu_prefer_vector_width": 512}
if jax.__version_info__ < (0, 11):
    # XLA's older CPU code generator is still there, and compiles the solver in half the time.
    _CPU["xla_cpu_use_fusion_emitters"] = False
_BLOCKWISE = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_llvm_disable_expensive_passes": True,
}
_FEWER_PASSES = {"xla_backend_optimization_level": 1}

# A program holds hundreds of memory maps on CPU, and a process that has 65,530 crashes on Linux.
_MOST_PROGRAMS = 100
_traced: list[str] = []


def compiled(
    function: Callable[..., Result],
    *,
    blockwise: bool = False,
    brief: bool = False,
    donate: tuple[int, ...] = (),
) -> Callable[..., Result]:
    """Like `jax.jit`, for calls from the host: JAX takes options and donated buffers only at the top level.

    A `blockwise` function works on one cache-sized block at a time. XLA would share out each of its kernels
    among the cores, and moving the block between their caches costs more than that gains. LLVM's
    expensive passes gain it nothing either.

    A `brief` function takes far longer to compile than to run. It compiles sooner still, but its sums over
    more than 8 labels would run up to twice as long.
    """
    brief = brief and not jax.config.read("jax_disable_most_optimizations")  # That asks for fewer still.
    options = _CPU | (_BLOCKWISE if blockwise else {}) | (_FEWER_PASSES if brief else {})
    if len(_traced) >= _MOST_PROGRAMS:
        _jitted.cache_clear()
        _traced.clear()
    return _jitted(function, tuple(options.items()) if current_device().platform == "cpu" else (), donate)


@functools.cache
def _jitted(
    function: Callable[..., Result], options: tuple[tuple[str, object], ...], donate: tuple[int, ...]
) -> Callable[..., Result]:
    # JAX keeps a function's programs for as long as the function lives, so this one is ours alone.
    @functools.wraps(function)
    def counted(*arguments: object, **named: object) -> Result:
        _traced.append(counted.__name__)
        return function(*arguments, **named)

    return jax.jit(counted, compiler_options=dict(options), donate_argnums=donate)
