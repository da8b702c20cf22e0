"""The oracles that both learners ask. Each finds A(θ), the maximum of ⟨θ, μ⟩ + h(μ), and its gradient.

Scores are in units of γ, with the clique axis last: the nodes', and then each group's. That axis has length 1
if a group's cliques share one table. Each clique counts with its weight.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.arrays import (
    Ends,
    PerClique,
    Scalar,
    Tables,
    as_array,
    cliques_last,
    constant,
    divide,
    is_traced,
    max_normalise,
    nan_unless,
)
from dalcrf._data.pytree import Pytree, static
from dalcrf._elimination.engine import ExactEngine
from dalcrf._forests.engine import ForestEngine
from dalcrf._forests.host_chains import FORGOTTEN, forward_backward
from dalcrf._forests.schedule import Schedule
from dalcrf._forests.sum_product import (
    Forest,
    disagreement_cost,
    forest_gradient,
    forest_value,
    sum_product,
    value_rounding,
)
from dalcrf._kernels.platforms import runs_on_accelerator
from dalcrf._messages.certificate import examine
from dalcrf._messages.derivative import clique_tables, fixed_point, fixed_point_value
from dalcrf._messages.solver import Kind, Search, accelerated_sweep
from dalcrf._messages.sweep import Network, Potentials, Sweeper, TemperedCliques, passed_up
from dalcrf._messages.timetable import Timetable
from dalcrf._method.entropies import Exact
from dalcrf._method.pair_scores import Tabled
from dalcrf._method.roundoff import accurate_sum, epsilon
from dalcrf._planning.task import Task, inference_task
from dalcrf._runtime.driver import Status
from dalcrf._runtime.engine import HOST, TRACE, Backend, Engine, Request, Wanted

CliqueScores = Sequence[Tables]
CliqueWeights = Sequence[PerClique]

_SWEEPS = 3  # In each visit to a block with loops.
_MOST_EPOCHS = np.int32(200)  # Of one inference by an engine. The next goes on from it.
_SPREAD_OF_PRODUCTS = 30.0  # A wider table may need logarithms, and its messages may be as large as it is.
_SEED = np.zeros(2, np.uint32)


class Expectation(NamedTuple):
    """What an oracle finds. In a trace, the value and the gradient have derivatives.

    Attributes:
        value: An upper bound on A, but for `rounding`.
        gradient: The marginals times their weights, in the shapes of the scores.
        gap: How far below the value those marginals are worth.
        residual: max |Aμ| before they were repaired.
        multipliers: An engine's multipliers, which the next call may take as its memory.
    """

    value: Scalar
    gradient: CliqueScores
    rounding: Scalar
    gap: Scalar | float = 0.0
    residual: Scalar | float = 0.0
    multipliers: Any = None


class Oracle(Pytree):
    """The structure of some examples. An exact oracle keeps no memory.

    Attributes:
        tolerance: The gap that an engine may leave for each clique.
    """

    tolerance: float = static(default=0.0, kw_only=True)

    def first_memory(self, labels: int) -> Any:
        """Return the memory to start from."""

    def refine(self, scores: CliqueScores, weights: CliqueWeights, memory: Any) -> Any:
        """Bring the memory closer to what these scores ask for."""
        return memory

    def expect(self, scores: CliqueScores, weights: CliqueWeights, memory: Any) -> Expectation:
        """Evaluate A and its gradient."""
        raise NotImplementedError


class ChainOracle(Oracle):
    """Chains with one table, end to end, in NumPy. Each node has the edge from the one before.

    Attributes:
        relative_error: The allowance for the terms of log Z, and for the edges' expected score.
    """

    relative_error: float = static(default=FORGOTTEN)

    def expect(self, scores: CliqueScores, weights: CliqueWeights, memory: Any) -> Expectation:
        nodes, table = scores
        weight, incoming = weights
        sums = forward_backward(nodes.T, table[..., 0], incoming)
        if sums is None:  # The table's scores are too far apart, for float32 too.
            edges = np.where(incoming[:, None] > 0, np.arange(len(weight))[:, None] + [-1, 0], -1)
            task = inference_task(nodes.T, [(edges.astype(np.int32), Tabled(table))], weight, Exact())
            engine = ExactEngine() if runs_on_accelerator() else ForestEngine()
            return EngineOracle.of(engine, HOST, task).expect([nodes.astype(float), table], weights, None)
        size = weight @ abs(sums.bounds) + abs(np.vdot(sums.pairs, table))
        return Expectation(
            value=weight @ sums.bounds,
            gradient=(sums.nodes.T * weight, sums.pairs[..., None]),
            rounding=FORGOTTEN * (len(table) > 1) * weight.sum() + self.relative_error * size,
        )


class ForestOracle(Oracle):
    """Any forest, whose edges are in the slots of a schedule."""

    schedule: Schedule

    def expect(self, scores: CliqueScores, weights: CliqueWeights, memory: Any) -> Expectation:
        weight, edge_weight = weights
        forest = Forest(self.schedule.replace(live=edge_weight > 0), scores[0].T, Tabled(scores[1]))
        beliefs = sum_product(constant(forest))
        gradient = forest_gradient(forest, weight, beliefs)
        nodes, pairs, _ = gradient
        lost = value_rounding(forest, beliefs)
        return Expectation(
            value=forest_value(forest, weight, gradient),
            gradient=(nodes.T, pairs.tables()),
            rounding=(weight * lost).sum(),
            gap=(edge_weight * disagreement_cost(forest, beliefs, lost)).sum(),
        )


class LaneOracle(Oracle):
    """Chains with one table, in the lanes of a schedule. Matrix products sum them, and keep no messages."""

    schedule: Schedule

    def expect(self, scores: CliqueScores, weights: CliqueWeights, memory: Any) -> Expectation:
        weight, edge_weight = weights
        nodes, peaks = max_normalise(scores[0])
        forest = Forest(self.schedule.replace(live=edge_weight > 0), nodes.T, Tabled(scores[1]))
        gradient = forest_gradient(forest, weight)
        # These are `value_rounding` and `disagreement_cost`, with the size of the scores for the messages'.
        size = divide(abs(gradient.nodes * forest.nodes).sum(1), weight) + abs(gradient.values)
        far = (-scores[1].min() - _SPREAD_OF_PRODUCTS).clip(0)
        lost = epsilon(size) * (2 + len(nodes) ** 0.5 + 4 * size + far)
        return Expectation(
            value=forest_value(forest, weight, gradient) + accurate_sum(weight * peaks)[0],
            gradient=(gradient.nodes.T, gradient.pairs.tables()),
            rounding=(weight * (lost + 2 * epsilon(size) * abs(peaks))).sum(),
            gap=(weight * size * lost).sum(),
        )


class LoopOracle(Oracle):
    """`TreeReweighted`'s bound, by sweeps of messages. Its memory is those, and their relaxation.

    Attributes:
        ends: The nodes of each edge, [2, edges], with valid nodes in padding too.
        appearances: The probability ρ that each edge is in a spanning tree.
    """

    timetable: Timetable
    ends: Ends
    appearances: PerClique

    def first_memory(self, labels: int) -> tuple[Tables, PerClique]:
        messages = jnp.zeros_like(self.appearances, shape=(labels, len(self.timetable.receivers)))
        return messages, jnp.ones_like(self.appearances, shape=len(self.timetable.root))

    @jax.jit  # So that it is traced once.
    def refine(self, scores: CliqueScores, weights: CliqueWeights, memory: Any) -> Any:
        """Take a few sweeps, and end where the value is a bound."""
        sweeper = Sweeper.of(Network.of(self._potentials(scores, weights), self.timetable))
        search = lax.fori_loop(
            0,
            _SWEEPS,
            lambda _, search: accelerated_sweep(sweeper, Kind.REWEIGHTED, search),
            Search.at(*memory),
        )
        return passed_up(sweeper, search.messages), search.relaxation

    @jax.jit
    def expect(self, scores: CliqueScores, weights: CliqueWeights, memory: Any) -> Expectation:
        potentials = self._potentials(scores, weights)
        timetable = self.timetable
        messages = memory[0]
        findings = examine(Network.of(constant(potentials), timetable), messages)
        point = fixed_point(potentials, timetable, messages)
        value, rounding = accurate_sum(findings.values)
        return Expectation(
            value=fixed_point_value(potentials, timetable, messages, value),
            gradient=_weighted([point.nodes, *clique_tables(potentials, timetable, point)], weights, scores),
            rounding=rounding + findings.rounding.sum(),
            gap=findings.gaps.sum(),
            residual=findings.residuals.max(),
        )

    def _potentials(self, scores: CliqueScores, weights: CliqueWeights) -> Potentials:
        """Learning forbids no pair, so every table can be repaired."""
        edges = TemperedCliques(
            nodes=self.ends, scores=Tabled(scores[1]), weight=weights[1], temperature=self.appearances
        )
        return Potentials(scores=scores[0], weight=weights[0], temperature=None, groups=(edges,))


class EngineOracle(Oracle):
    """Whatever an engine can infer. Its memory is the multipliers to start from, if any.

    Attributes:
        task: The inference that the engine has planned for, whose scores each call replaces.
    """

    engine: Engine
    task: Task

    @classmethod
    def of(cls, engine: Engine, backend: Backend, task: Task) -> "EngineOracle":
        """Plan for a task's cliques, and the labels that its nodes' scores allow.

        The host works in float64, unless an accelerator would have to: that is slow, if it can at all.
        """
        in_float64 = backend is HOST and (isinstance(engine, ExactEngine) or not runs_on_accelerator())
        dtype = np.dtype(np.float64) if in_float64 else jax.dtypes.canonicalize_dtype(task.dtype)
        nodes = np.zeros((task.num_nodes, task.num_labels)) if task.node_scores is None else task.node_scores
        groups = [(group.nodes, Tabled(np.zeros((*group.table, 1), dtype))) for group in task.groups]
        entropy = jax.tree.map(lambda leaf: np.array(leaf, dtype), task.entropy.replace(strength=1))
        task = inference_task(nodes.astype(dtype), groups, task.weight.astype(dtype), entropy)
        with _precision_of(task):
            return cls(engine.plan_inference(backend, task, Wanted.TABLES), task)

    def expect(self, scores: CliqueScores, weights: CliqueWeights, memory: Any) -> Expectation:
        dtype = self.task.dtype
        backend = TRACE if is_traced(scores, weights) else HOST  # `backend_for` is too slow for tiny fits.
        xp = backend.xp
        # A traced mask leaves its nodes in their planned components, to whose values they must add nothing.
        nodes = xp.where(weights[0] > 0, scores[0], 0)
        # A copy has the clique axis last in memory too, which NumPy's maxima need to be quick.
        lowered, peaks = zip(*(max_normalise(tables.copy()) for tables in (nodes, *scores[1:])), strict=True)
        task = self.task.with_cliques(scores=(Tabled(tables.astype(dtype, copy=False)) for tables in lowered))
        task = task.with_cliques(weight=(weight.astype(dtype) for weight in weights))
        request = Request(np.array(self.tolerance, dtype), _MOST_EPOCHS, _SEED, multipliers=memory)
        with _precision_of(task):
            solution = jax.tree.map(as_array, self.engine.maximum(backend, task, request))
        shift, rounding = accurate_sum(xp.concatenate([*map(operator.mul, weights, peaks)]))
        return Expectation(
            # Such a mask may also cut a component into parts of different weights, which has no answer.
            value=nan_unless(solution.status != Status.INVALID, solution.value + shift),
            gradient=_weighted(map(cliques_last, solution.tables), weights, scores),
            rounding=rounding + 8 * epsilon(task.weight) * (abs(solution.value) + weights[0].sum()),
            gap=xp.where(solution.unrepaired <= request.tolerance, solution.gap, np.inf),
            multipliers=solution.multipliers,
        )


def _precision_of(task: Task) -> Any:
    return jax.enable_x64(jax.config.read("jax_enable_x64") or task.dtype == np.float64)


def _weighted(marginals: Iterable[Tables], weights: CliqueWeights, scores: CliqueScores) -> list[Tables]:
    """Multiply marginals by their weights, and add up those of the cliques that share their scores."""
    products = map(operator.mul, marginals, weights)
    return [
        tables if tables.shape == like.shape else tables.sum(-1, keepdims=True)
        for tables, like in zip(products, scores, strict=True)
    ]
