"""The choice between code for a CPU and code for an accelerator.

A CPU wants blocks that fit its cache, and loops that stop early. An accelerator wants few large kernels, and
makes the host wait at each conditional, and at each turn of a loop of unknown length.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from jax import lax

from dalcrf._data.devices import current_device

Tree = TypeVar("Tree")
Plan = TypeVar("Plan")

_CPU = "cpu"  # Tests name another, and so run an accelerator's code.
_MANY_CLIQUES = 1 << 18

ACCELERATED_ENTRIES = 1 << 24
"""The most entries of tables that an accelerator forms at a time."""


def by_platform(on_cpu: Callable[[], Tree], on_accelerator: Callable[[], Tree]) -> Tree:
    """Trace both, and keep the one for the device that the program is compiled for."""
    return lax.platform_dependent(**{_CPU: on_cpu}, default=on_accelerator)


def runs_on_accelerator() -> bool:
    """Say where a call from the host runs. For a trace this is only a guess."""
    return current_device().platform != _CPU


def platforms_to_plan_for(traced_cliques: int) -> tuple[bool, ...]:
    """Say of each plan whether it is for an accelerator. Only a large solve is worth tracing twice."""
    return (False, True) if traced_cliques > _MANY_CLIQUES else (runs_on_accelerator(),)


def on_its_platform(function: Callable[[Plan], Tree], plans: Sequence[Plan]) -> Tree:
    """Apply a function to the right one of the plans that were made for `platforms_to_plan_for`."""
    return function(plans[0]) if len(plans) == 1 else by_platform(*(partial(function, own) for own in plans))
