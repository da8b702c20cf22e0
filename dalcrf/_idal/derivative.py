"""Implicit derivatives of a solution. They use the optimality conditions, and none of the solver's steps.

With z = θ(w) - Aᵀξ and p = the maximiser of ⟨z, p⟩ + h(p) in each clique, the optimum solves

    λw + Ψ(p - y) = 0        Ap = 0.

A change of the task changes z and the first condition directly. `response` finds how p and w then move so
that both hold again. The arguments are a `Task` and its solved `State`, with the clique axis first.

Under an entropy with exact zeros, the derivative jumps wherever an entry enters or leaves the support. A gap
of 1e-5 still leaves some entries on the wrong side, and each of them changes the derivative by percents. So
the solve first goes on until it has `settled`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.shapes import Count, Flag, Scalar, Tensor, Weights, constant
from dalcrf._idal.response import Change, Linearisation, Point, one_block, reparametrised_tables, respond
from dalcrf._idal.solver import IDAL, BlockIDAL
from dalcrf._kernels.platforms import scramble, take
from dalcrf._kernels.tables import node_rows
from dalcrf._method.lagrangian import dual_terms
from dalcrf._method.linear_maps import consistency, moment_errors
from dalcrf._method.problem import Problem, State
from dalcrf._method.regulariser import movable
from dalcrf._method.restriction import confine, on_all_labels
from dalcrf._method.roundoff import epsilon
from dalcrf._planning.blocks import Layout, in_blocks
from dalcrf._planning.task import Task
from dalcrf._runtime.derivatives import with_derivative
from dalcrf._runtime.driver import CHUNK

Optimum = tuple[tuple[Tensor, ...], Weights]

_ROUNDINGS, _STILL = 8, 1e-9  # Tables are at rest within so many roundings, or in float64 within the second.
_PATIENCE = 100  # The epochs in which their unrest must halve, or else it is taken for rounding.


def optimum(task: Task, state: State, spare_epochs: Count) -> Optimum:
    """Return the state's tables, the nodes' first, and its weights, with derivatives in the task.

    Those are taken where the solve has `settled`, which may take the `spare_epochs`.
    """
    return with_derivative((_tables(state), state.weights), _optimum_tangent, task, state, spare_epochs)


def optimal_value(task: Task, state: State, spare_epochs: Count, bound: Array) -> Array:
    """Return `bound`, with the derivative that Danskin's theorem gives the optimal value."""
    return bound + with_derivative(np.zeros((), bound.dtype), _value_tangent, task, state, spare_epochs)


@jax.jit
def _value_tangent(task: Task, tangent: Task, state: State, spare_epochs: Count) -> Array:
    (nodes, *groups), weights = optimum(task, state, spare_epochs)
    state = state.replace(nodes=nodes).with_groups(
        (tables, group[1]) for tables, group in zip(groups, state.groups, strict=True)
    )

    def lagrangian(task: Task) -> Array:
        problem, solved = _in_one_block(task, state)
        value = problem.regulariser.value(weights)
        for cliques, tables, part in zip(one_block(problem), take(_tables(solved), 0), weights, strict=True):
            value += (cliques.weight * dual_terms(problem.entropy, cliques, tables)).sum()
            value += (part * moment_errors(cliques, tables)).sum()
        return value

    return jax.jvp(lagrangian, (task,), (tangent,))[1]


@jax.jit
def _optimum_tangent(inputs: Task, tangent: Task, state: State, spare_epochs: Count) -> Optimum:
    task = constant(inputs)
    layout = Layout.whole(task)
    problem, solved = _in_one_block(task, state)
    if problem.has_weights:
        solved = settled(problem, solved, spare_epochs)
    block = one_block(problem)
    point, best = _maximisers(problem, solved)

    def conditions(task: Task) -> Change:
        problem = _in_one_block(task, state)[0]
        block = one_block(problem)
        slopes = map(problem.entropy.gradient, best, (cliques.degrees for cliques in block))
        errors = map(moment_errors, block, best)
        return Change(
            tuple(map(jnp.add, reparametrised_tables(problem, point), slopes)),
            problem.regulariser.imbalance(tuple(point.weights), tuple(errors)),
        )

    def linearise() -> Linearisation:
        # An inference settles only now, so that it costs nothing where only its value is differentiated.
        at_rest = solved if problem.has_weights else settled(problem, solved, spare_epochs)
        return Linearisation.at(problem, _maximisers(problem, at_rest)[1], at_rest.counts)

    direct = jax.jvp(conditions, (task,), (tangent,))[1]
    (nodes, *groups), weights = respond(problem, linearise, direct, inputs)
    weights = tuple(movable(own, cliques.ties) for own, cliques in zip(weights, block, strict=True))
    nodes = layout.nodes.collect(on_all_labels(nodes[None], layout.partition(state).kept, task.num_labels))
    sides = zip(layout.cliques[1:], groups, strict=True)
    return (nodes, *(blocks.collect(own[None]) for blocks, own in sides)), weights


def _maximisers(problem: Problem, state: State) -> tuple[Point, tuple[Tensor, ...]]:
    """Return w and ξ, and each clique's maximiser there. Iterates keep traces of leaving entries."""
    point = Point(state.weights, tuple(multipliers[0] for _, multipliers in state.groups), state.counts)
    degrees = (cliques.degrees for cliques in one_block(problem))
    return point, tuple(map(problem.entropy._maximiser, reparametrised_tables(problem, point), degrees))


def _in_one_block(task: Task, state: State) -> tuple[Problem, State]:
    """With slots, confine both to the kept labels: a small change gives no mass to the others."""
    return confine(in_blocks(task), Layout.whole(task).partition(state))


def _tables(state: State) -> tuple[Tensor, ...]:
    return state.nodes, *(tables for tables, _ in state.groups)


class _Progress(NamedTuple):
    """A solve that is settling. `least_unrest` is its unrest when that last halved, at `halved_at` epochs."""

    state: State
    epochs: Count
    unrest: Scalar
    least_unrest: Scalar
    halved_at: Count


def settled(problem: Problem, state: State, max_epochs: Count) -> State:
    """Step on a problem of one block until the tables neither move nor disagree."""
    if problem.entropy._entropic:  # Its tables have no zeros, and their derivative is continuous.
        return state
    solver = BlockIDAL(IDAL())
    at_rest = max(_ROUNDINGS * epsilon(state.nodes), _STILL)

    def step(epoch: Count, state: State) -> State:
        return solver.step(problem, state, scramble(jnp.stack([epoch, ~epoch])))

    def chunk(now: _Progress) -> _Progress:
        state = now.state
        epochs = now.epochs + CHUNK
        if problem.has_weights:
            state = solver.review(problem, state, solver.certify(problem, state), now.epochs)
        state = lax.fori_loop(now.epochs, epochs, step, state)
        unrest = _unrest(problem, now.state, state)
        halved = unrest < now.least_unrest / 2
        return _Progress(
            state=state,
            epochs=epochs,
            unrest=unrest,
            least_unrest=jnp.where(halved, unrest, now.least_unrest),
            halved_at=jnp.where(halved, epochs, now.halved_at),
        )

    def going(now: _Progress) -> Flag:
        patient = now.epochs - now.halved_at < jnp.maximum(_PATIENCE, now.halved_at)
        return (now.unrest > at_rest) & patient & (now.epochs < max_epochs)

    unknown = jnp.full((), jnp.inf, state.nodes.dtype)
    zero = np.int32(0)
    start = _Progress(solver.init(problem, state), zero, unknown, unknown, zero)
    return lax.while_loop(going, chunk, start).state.replace(memory=None)


def _unrest(problem: Problem, before: State, after: State) -> Scalar:
    """Return the most that a node's marginal has moved, or that a clique disagrees with its nodes."""
    rows = node_rows(after.nodes)
    sides = take((problem.groups, after.groups), 0)
    violations = [consistency(group, rows, tables) for group, (tables, _) in zip(*sides, strict=True)]
    moved = jnp.where(problem.nodes.weight[:, None] > 0, after.nodes - before.nodes, 0)
    return jnp.stack(jax.tree.map(lambda part: jnp.abs(part).max(), [moved, *violations])).max()
