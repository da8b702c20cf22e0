"""The device that a call from the host runs on."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

from dalcrf._data.arrays import is_traced

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def current_device() -> jax.Device:  # type: ignore[valid-type]
    """Return the device that new arrays go to."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def on_inputs_device(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run where the first array that the caller put on one device lies, and leave the result there.

    Input is prepared in NumPy, which forgets where it came from.
    """

    @functools.wraps(function)
    def placed(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        leaves = jax.tree.leaves((arguments, options), lambda node: isinstance(node, list))
        arrays = () if is_traced([x for x in leaves if not isinstance(x, list)]) else leaves
        homes = [x.devices() for x in arrays if isinstance(x, jax.Array) and x.committed]
        if not homes or len(homes[0]) > 1:
            return function(*arguments, **options)
        (device,) = homes[0]
        with jax.default_device(device):
            result = function(*arguments, **options)
        return result if is_traced(result) else jax.device_put(result, device)

    return placed
