"""A start for `Shearer` on graphs with hubs, by Sinkhorn's ε-scaling.

An edge at a node of degree d has a temperature of about 1/d, and a sweep moves its multipliers by about that
much. So sweeps alone would take a number of epochs in proportion to d. Warmer problems bring them near first.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from dalcrf._data.arrays import Count, Flag, Scalar, Tables, as_array, divide
from dalcrf._kernels.tables import lanes
from dalcrf._messages.sweep import DEAD, Network, Potentials
from dalcrf._messages.timetable import Timetable
from dalcrf._runtime.driver import Run
from dalcrf._runtime.engine import Backend, Request

_WIDEST_LOGITS = 32  # In the first stage, no table's scores span more temperatures than this.
_COOLING = 4  # Each stage is so many times colder than the last,
_STAGE_EPOCHS = 30  # takes at most so many epochs,
_STAGE_TOLERANCE = 1e-2  # and has this tolerance, times its temperature.


class Stage(NamedTuple):
    """The `messages` to start from when no clique is colder than `floor`, and the `epochs` spent on them."""

    floor: Scalar
    messages: Tables
    epochs: Count


def anneal(
    backend: Backend,
    solve: Callable[[Potentials, Request, Tables], Run],
    potentials: Potentials,
    timetable: Timetable,
    request: Request,
    messages: Tables,
) -> Stage:
    """Solve ever colder problems roughly. Return the first stage that is the true problem."""
    xp = backend.xp
    first_floor, coldest = map(as_array, backend.call(_temperature_range, potentials))

    def is_warm(stage: Stage) -> Flag:
        return stage.floor > coldest

    def cool(stage: Stage) -> Stage:
        rough = request.replace(
            tolerance=xp.maximum(request.tolerance, _STAGE_TOLERANCE * stage.floor),
            max_epochs=xp.minimum(_STAGE_EPOCHS, (request.max_epochs - stage.epochs) // 4),
        )
        run = solve(backend.call(_warmed, potentials, stage.floor), rough, stage.messages)
        cooled = backend.call(_cooled, potentials, timetable, run.state.search.messages, stage.floor)
        colder = Stage(
            floor=stage.floor / _COOLING, messages=as_array(cooled), epochs=stage.epochs + run.steps
        )
        return backend.freeze(~is_warm(stage), stage, colder)

    return backend.repeat(is_warm, cool, Stage(floor=first_floor, messages=messages, epochs=np.int32(0)))


def _temperature_range(potentials: Potentials) -> tuple[Scalar, Scalar]:
    """Return the floor of the first stage, and the lowest true temperature."""
    spans = [-group.scores.worst().min() for group in potentials.groups]
    temperatures = [group.temperature.min() for group in potentials.groups]
    return jnp.minimum(jnp.stack(spans).max() / _WIDEST_LOGITS, 1), jnp.stack(temperatures).min()


def _warmed(potentials: Potentials, floor: Scalar) -> Potentials:
    groups = (group.replace(temperature=jnp.maximum(group.temperature, floor)) for group in potentials.groups)
    return potentials.replace(groups=tuple(groups))


def _cooled(potentials: Potentials, timetable: Timetable, messages: Tables, floor: Scalar) -> Tables:
    """Return the next stage's messages with the same multipliers, which are temperatures times cavities."""
    warm = Network.of(_warmed(potentials, floor), timetable)
    cold = Network.of(_warmed(potentials, floor / _COOLING), timetable)
    beliefs = lanes(warm.marginals(messages).logs, timetable.receivers)
    cavities = (beliefs - messages) * divide(warm.heat, cold.heat, 1.0)
    return jnp.where(beliefs > DEAD, beliefs - cavities, messages)
