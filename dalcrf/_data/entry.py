"""What a public function does about its caller's devices, mesh and settings of JAX."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax

from dalcrf._data.arrays import is_traced

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@contextlib.contextmanager
def usual_settings() -> Iterator[None]:
    """Set aside the strict promotion and `jax.disable_jit` with which callers check their own code.

    A derivative rule needs this too, since JAX may trace it after the call has returned.
    """
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), jax.disable_jit(False):
        yield


def entry_point(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run with the `usual_settings`, where the arguments lie, and leave the result there.

    Input is prepared in NumPy, which forgets where it came from. So the device is that of the first array
    that the caller put on one.
    """

    @functools.wraps(function)
    @usual_settings()
    def entered(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        leaves = jax.tree.leaves((arguments, options), lambda node: isinstance(node, list))
        if tracers := [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]:
            meshes = [jax.typeof(tracer).sharding.mesh for tracer in tracers]
            explicit = [mesh for mesh in meshes if mesh.explicit_axes]
            return (
                _on_auto_axes(explicit[0], function, arguments, options)
                if explicit
                else function(*arguments, **options)
            )
        homes = [leaf.devices() for leaf in leaves if isinstance(leaf, jax.Array) and leaf.committed]
        if not homes or len(homes[0]) > 1:
            return function(*arguments, **options)
        (device,) = homes[0]
        with jax.default_device(device):
            result = function(*arguments, **options)
        return result if is_traced(result) else jax.device_put(result, device)

    return entered


def _on_auto_axes(mesh: Any, function: Callable[..., Result], arguments: tuple, options: dict) -> Result:
    """Leave the sharding inside a call to XLA. Explicit axes would have to be named at every lookup."""
    leaves, structure = jax.tree.flatten((arguments, options))
    tracers = {place: leaf for place, leaf in enumerate(leaves) if is_traced(leaf)}

    def call(tracers: dict[int, Any]) -> Result:
        given = [tracers.get(place, leaf) for place, leaf in enumerate(leaves)]
        arguments, options = jax.tree.unflatten(structure, given)
        return function(*arguments, **options)

    with jax.sharding.use_abstract_mesh(mesh):
        whole = jax.sharding.PartitionSpec()
        return jax.sharding.auto_axes(call, axes=mesh.explicit_axes, out_sharding=whole)(tracers)
