"""The options with which XLA compiles the kernels for CPU."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax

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


@functools.cache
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
    on_cpu = jax.default_backend() == "cpu"
    return jax.jit(function, compiler_options=options if on_cpu else None, donate_argnums=donate)
