"""Implicit derivatives of a solution. They use the optimality conditions, and none of the solver's steps.

With z = θ(w) - Aᵀξ and p = the maximiser of ⟨z, p⟩ + h(p) in each clique, the optimum solves

    λw + Ψ(p - y) = 0        Ap = 0.

A change of the task changes z and the first condition directly. `respond` finds how p and w then move so
that both hold again. The arguments are a `Task` and its solved `State`, with the clique axis first.

Under an entropy with exact zeros, the derivative jumps wherever an entry enters or leaves the support. A gap
of 1e-5 still leaves some entries on the wrong side, and each of them changes the derivative by percents. So
the solve first goes on until it has settled.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.arrays import Count, Scalar, Tables, Tensor, constant
from dalcrf._idal.base import AllTables, multipliers_of, tables_of, with_tables
from dalcrf._idal.response import Vector, reparametrised_tables, respond, violations
from dalcrf._idal.solver import IDAL, BlockIDAL
from dalcrf._kernels.sweeps import scramble, take
from dalcrf._method.lagrangian import dual_terms
from dalcrf._method.linear_maps import moment_errors
from dalcrf._method.problem import Cliques, Problem, State
from dalcrf._method.regulariser import movable
from dalcrf._method.restriction import confine, on_all_labels
from dalcrf._method.roundoff import epsilon
from dalcrf._planning.blocks import Blocks, Layout, in_blocks
from dalcrf._planning.task import Task
from dalcrf._runtime.derivatives import self_adjoint, with_derivative
from dalcrf._runtime.driver import CHUNK

_ROUNDINGS = 8  # Tables are at rest once they move by at most so many roundings.
_STILL = 1e-9  # In float64, a move of this size is rest too.
_PATIENCE = 100  # The epochs in which their unrest must halve, or else it is taken for rounding.


def optimum(task: Task, state: State, spare_epochs: Count) -> Vector:
    """Return the state's tables, the nodes' first, and its weights, with derivatives in the task.

    Those are taken where the solve has settled, which may take the `spare_epochs`.
    """
    return with_derivative(
        Vector(tables_of(state), state.weights), _optimum_tangent, task, state, spare_epochs
    )


def optimal_value(task: Task, state: State, spare_epochs: Count, bound: Array) -> Array:
    """Return `bound`, with the derivative that Danskin's theorem gives the optimal value."""
    return bound + with_derivative(np.zeros((), bound.dtype), _value_tangent, task, state, spare_epochs)


@jax.jit
def _value_tangent(task: Task, tangent: Task, state: State, spare_epochs: Count) -> Array:
    tables, weights = optimum(task, state, spare_epochs)
    state = with_tables(state, tables)

    def lagrangian(task: Task) -> Array:
        problem, solved = _unblocked(*_in_one_block(task, state))

        def terms(cliques: Cliques, tables: Tables, weights: Tensor) -> Scalar:
            unlearned = (cliques.weight * dual_terms(problem.entropy, cliques, tables)).sum()
            return unlearned + (weights * moment_errors(cliques, tables)).sum()

        return problem.regulariser.value(weights) + sum(
            map(terms, problem.cliques, tables_of(solved), weights)
        )

    return jax.jvp(lagrangian, (task,), (tangent,))[1]


@jax.jit
def _optimum_tangent(inputs: Task, tangent: Task, state: State, spare_epochs: Count) -> Vector:
    task = constant(inputs)
    blocked, solved = _in_one_block(task, state)
    if blocked.has_weights:
        solved = _settled(blocked, solved, spare_epochs)
    problem, point, best = _at_maximisers(blocked, solved)

    def conditions(task: Task) -> Vector:
        """Return z + ∇h and λw + Ψ(p - y). The cliques' weights on the first make `solve` symmetric."""
        changed, _ = _unblocked(*_in_one_block(task, state))

        def force(cliques: Cliques, scores: Tables, tables: Tables) -> Tables:
            return constant(cliques.weight) * (scores + changed.entropy.gradient(tables, cliques.degrees))

        forces = map(force, changed.cliques, reparametrised_tables(changed, point), best)
        errors = tuple(map(moment_errors, changed.cliques, best))
        return Vector(tuple(forces), changed.regulariser.imbalance(point.weights, errors))

    def solve(forces: Vector) -> Vector:
        # An inference settles only here, so that it costs nothing where only its value is differentiated.
        at_rest = solved if blocked.has_weights else _settled(blocked, solved, spare_epochs)
        *_, best = _at_maximisers(blocked, at_rest)
        return respond(problem, best, at_rest.counts, forces)

    tables, weights = self_adjoint(solve, jax.jvp(conditions, (task,), (tangent,))[1], inputs)
    layout = Layout.whole(task)
    nodes, *groups = (move[None] for move in tables)
    nodes = on_all_labels(nodes, layout.partition(state).kept, task.num_labels)
    weights = map(movable, weights, (cliques.ties for cliques in task.cliques))
    return Vector(tuple(map(Blocks.collect, layout.cliques, [nodes, *groups])), tuple(weights))


def _in_one_block(task: Task, state: State) -> tuple[Problem, State]:
    """With slots, confine both to the kept labels: a small change gives no mass to the others."""
    return confine(in_blocks(task), Layout.whole(task).partition(state))


def _unblocked(problem: Problem, state: State) -> tuple[Problem, State]:
    """Drop the block axis of a problem of one block, and that of its state."""
    return problem.with_cliques(take(problem.cliques, 0)), state.map_cliques(take, itertools.repeat(0))


def _at_maximisers(problem: Problem, state: State) -> tuple[Problem, Vector, AllTables]:
    """Return the `_unblocked` problem, w and ξ, and each clique's maximiser there.

    The state's own tables would not do, since they keep traces of the entries that are leaving.
    """
    problem, state = _unblocked(problem, state)
    point = Vector(multipliers_of(state), state.weights)
    scores = reparametrised_tables(problem, point)
    degrees = (cliques.degrees for cliques in problem.cliques)
    return problem, point, tuple(map(problem.entropy._maximiser, scores, degrees))


class _Settling(NamedTuple):
    """A solve that stops at `deadline` epochs, unless its unrest falls below the `goal` before then."""

    state: State
    epochs: Count
    goal: Scalar
    deadline: Count


def _settled(problem: Problem, state: State, max_epochs: Count) -> State:
    """Step on a problem of one block until the tables neither move nor disagree."""
    if problem.entropy._entropic:  # Its tables have no zeros, and their derivative is continuous.
        return state
    solver = BlockIDAL(IDAL())

    def step(epoch: Count, state: State) -> State:
        return solver.step(problem, state, scramble(jnp.stack([epoch, ~epoch])))

    def chunk(now: _Settling) -> _Settling:
        state = now.state
        epochs = now.epochs + CHUNK
        if problem.has_weights:
            state = solver.review(problem, state, solver.certify(problem, state), now.epochs)
        state = lax.fori_loop(now.epochs, epochs, step, state)

        # The unrest is the most that a node's marginal has moved, or that a clique disagrees with its nodes.
        moved = jnp.where(problem.nodes.weight[:, None] > 0, state.nodes - now.state.nodes, 0)
        block, reached = _unblocked(problem, state)
        unrest = jnp.stack(
            [abs(array).max() for array in (moved, *violations(block, tables_of(reached)))]
        ).max()
        halved = unrest < now.goal
        deadline = jnp.where(halved, epochs + epochs.clip(_PATIENCE), now.deadline)
        restless = unrest > max(_ROUNDINGS * epsilon(unrest), _STILL)
        return _Settling(state, epochs, jnp.where(halved, unrest / 2, now.goal), deadline * restless)

    start = _Settling(
        solver.init(problem, state), epochs=np.int32(0), goal=np.inf, deadline=np.int32(_PATIENCE)
    )
    return lax.while_loop(lambda now: now.epochs < jnp.minimum(now.deadline, max_epochs), chunk, start).state
