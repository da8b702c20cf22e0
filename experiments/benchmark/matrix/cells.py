"""What a cell is: a piece of work, on an input of one size, through one door."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from experiments.benchmark.clock import Job

SMALL = "small"
LARGE = "large"
BOTH = (SMALL, LARGE)
VARIANT = (LARGE,)
MEMBERS = 8  # Of a batch under `vmap`.

EAGER = ("eager",)
TRACED = ("eager", "jit", "vmap")
EVERY = ("eager", "jit", "vmap", "grad")
BATCHED = ("eager", "jit", "grad")  # For a call that takes a batch, and so has no use for `vmap`.

COSTS = {"eager": 1, "jit": 1, "vmap": MEMBERS, "grad": 3}
"""How many plain calls each door may fairly take as long as."""


class Work(NamedTuple):
    """A call to time.

    Attributes:
        name: For dalcrf's own, the public name and then the input and the settings.
        inputs: Makes the call's argument for a size, untimed. Traced doors need a named tuple. They trace its
            first two fields, and `vmap` maps over the first.
        against: The names of the works to put beside it.
        sizes: Those of its eager calls. A small input shows the checks, which a variant need not repeat.
    """

    name: str
    inputs: Callable[[str], Any]
    call: Callable[[Any], Any]
    against: tuple[str, ...] = ()
    doors: tuple[str, ...] = EAGER
    sizes: tuple[str, ...] = BOTH


class Cell(NamedTuple):
    work: Work
    door: str
    size: str

    @property
    def name(self) -> str:
        return f"{self.work.name}, {self.door}, {self.size}"

    def job(self) -> Job:
        """Make the input, and wrap the call in the door."""
        given = self.work.inputs(self.size)
        if self.door == "eager":
            return partial(self.work.call, given)

        def call(first: Any, second: Any) -> Any:
            return self.work.call(given._make([first, second, *given[2:]]))

        first, second = given[:2]
        if self.door == "vmap":
            call = jax.vmap(call, (0, None))
            first = np.stack([np.roll(first, member, -1) for member in range(MEMBERS)])
        if self.door == "grad":
            call = jax.grad(partial(_sum_of_squares, call), (0, 1))
        return partial(jax.jit(call), *jax.device_put((first, second)))


def _sum_of_squares(call: Callable[..., Any], *arguments: Any) -> jax.Array:
    return sum((part**2).sum() for part in jax.tree.leaves(call(*arguments)))
