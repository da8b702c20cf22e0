"""The tuned solver: IDAL on random blocks, with adaptive steps. docs/method.md lists the changes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dalcrf._data.public import public
from dalcrf._data.pytree import static
from dalcrf._kernels.fusion import alone, stored
from dalcrf._kernels.tables import divide, sums, total, totals
from dalcrf._method.certificate import Certificate
from dalcrf._method.consistency import add_at_ends, at_ends, edge_marginals, spread
from dalcrf._method.entropy import Move
from dalcrf._method.problem import Cliques, Problem, State, Weights, node_rows, take
from dalcrf._method.task import Layout, Sizes
from dalcrf._solvers.blocking import choose_layout, sweep
from dalcrf._solvers.driver import CHUNK
from dalcrf._solvers.solver import BlockSolver

# These were tuned for the fewest epochs on Potts grids, OCR, CamVid, Snakes, CoNLL-2000, Cora and inference
# problems of many scales. They change the speed, and never the optimum.
_STIFFNESS = 1.2  # The least 1/ρ, in units of the entropy's curvature.
_STIFFNESS_RANGE = 1e4  # How far an edge may raise its 1/ρ above that. An entropy may allow less at first.
_BALANCE = 0.6  # An edge holds its 1/ρ when its violation is this share of its squared move.
_PACE, _SETTLING = 0.2, 100  # 1/ρ changes by this share an epoch at first, and half of it after so many.
_PROXIMAL, _PROXIMAL_OVER_BLOCKS = 0.006, 0.075  # The first σ is the larger, over the entropy's curvature.
_OPTIMISM = 0.5  # The share of its last coupling that an edge's step allows for; the line search guards it.


class _EdgeMemory(NamedTuple):
    """What each edge keeps between epochs.

    Attributes:
        marginals: The row and column sums of its table.
        stiffness: Its 1/ρ.
        coupling: The ‖A d‖²/‖d‖² that its steps have met.
    """

    marginals: Array
    stiffness: Array
    coupling: Array


class _Memory(NamedTuple):
    """What `IDAL` keeps between epochs. Pairs hold the nodes' value, then the edges'.

    Attributes:
        errors: Ψ(μ - y), as a running sum.
        proximal: σ.
        crowding: κ, the curvature that a block's steps meet through the weights they share.
        age: The epochs since this solve began.
    """

    errors: Weights
    proximal: tuple[Array, ...]
    crowding: tuple[Array, ...]
    age: Array
    edges: _EdgeMemory


class _Shared(NamedTuple):
    """What the block steps of one sweep share. `metric` is H = 1 / (λ + σM)."""

    weights: Array
    errors: Array
    crowding: Array
    metric: Array


@public()
class IDAL(BlockSolver):
    """The default solver. Its settings adapt as it runs, so they rarely need a value.

    An epoch takes an SDCA step on each block of edges in random order, then on each block of nodes.

    Attributes:
        penalty: The largest ρ. Each edge lowers its own while it is slow to agree with its nodes.
        proximal: The first σ, the weight of the proximal term on w.
        blocks: How many blocks to cut the nodes, and the edges, into.
    """

    penalty: Any = None
    proximal: Any = dataclasses.field(default=None, kw_only=True)
    blocks: int | None = static(default=None, kw_only=True)

    def _layout(self, sizes: Sizes) -> Layout:
        return choose_layout(sizes, self.blocks)

    def init(self, problem: Problem, state: State) -> State:
        """Give a starting state its memory."""

        def first_proximal(cliques: Cliques, tables: Array) -> Array:
            modulus = jax.vmap(functools.partial(_modulus, problem, tables[0]))(cliques.degrees)
            weighted, weight = problem.add_up(((cliques.weight * modulus).sum(), cliques.weight.sum()))
            default = max(_PROXIMAL, _PROXIMAL_OVER_BLOCKS / len(tables)) * divide(weight, weighted, 1)
            return default if self.proximal is None else self.proximal

        proximal = first_proximal(problem.nodes, state.nodes), first_proximal(problem.edges, state.edges)
        sides = zip(state.weights, proximal, (state.nodes, state.edges), strict=True)
        least = functools.partial(self._least_stiffness, problem, state.edges[0])
        memory = _Memory(
            errors=jax.tree.map(jnp.zeros_like, state.weights),
            proximal=proximal,
            crowding=tuple((weights.size > 0) / (sigma * len(tables)) for weights, sigma, tables in sides),
            age=jnp.zeros((), state.nodes.dtype),
            edges=_EdgeMemory(
                marginals=lax.map(edge_marginals, state.edges),
                stiffness=jax.vmap(least)(problem.edges.degrees),
                coupling=jnp.full_like(problem.edges.weight, 3),
            ),
        )
        return state.replace(memory=memory)

    def step(self, problem: Problem, state: State, key: Array) -> State:
        """Take a multiplier step and one epoch of block steps."""
        memory, strength, seeds = state.memory, problem.regularization, jax.random.key_data(key)

        def recentre(weights: Array, errors: Array, crowding: Array, sigma: Array, gram: Array) -> _Shared:
            metric = 1 / (strength + sigma * gram)
            return _Shared(weights - metric * (strength * weights + errors), errors, crowding, metric)

        on_nodes, on_edges = map(
            recentre, state.weights, memory.errors, memory.crowding, memory.proximal, problem.gram
        )
        rows = node_rows(state.nodes)
        # A penalty that never settled could keep the multipliers circling.
        settled = 1 + (memory.age / _SETTLING) ** 2
        pace, ceiling = (
            1 + _PACE / settled,
            jnp.minimum(problem.entropy._stiffening * settled, _STIFFNESS_RANGE),
        )
        (edges, multipliers, edge_memory), (on_edges, pull) = sweep(
            functools.partial(self._edge_step, problem, rows, pace, ceiling),
            (state.edges, state.multipliers, memory.edges),
            (on_edges, jnp.zeros((len(rows), rows.shape[1] + 1), rows.dtype)),
            seeds[0],
        )
        node_step = functools.partial(_node_step, problem, pull.reshape(len(state.nodes), -1, pull.shape[1]))
        nodes, on_nodes = sweep(node_step, state.nodes, on_nodes, ~seeds[1])

        weights, errors, crowding, _ = zip(on_nodes, on_edges, strict=True)
        memory = _Memory(errors, memory.proximal, crowding, memory.age + 1, edge_memory)
        return State(nodes, edges, multipliers, weights, memory)

    def _review(
        self, problem: Problem, state: State, certificate: Certificate, errors: Weights, steps: Array
    ) -> State:
        strength, memory = problem.regularization, state.memory
        squares = [(strength * w + e) ** 2 / 2 for w, e in zip(state.weights, errors, strict=True)]
        rest = certificate.inner_gap - sum(part.sum() for part in squares) / strength
        rest = jnp.maximum(rest, 0) + 1e-5 * jnp.abs(certificate.primal)
        due = (steps > 0) & (steps % CHUNK == 0)  # So that the path does not depend on the tolerance.

        def factor(squares: Array, sigma: Array, gram: Array) -> Array:
            """Lower σ while the weights lag the tables by over a tenth of the rest of the inner gap."""
            # Along a huge feature that lag is the noise of single steps, which a lower σ would not cure.
            lag = (squares / (strength + 1e-4 * sigma * gram)).sum()
            return jnp.where(due, jnp.clip(divide(rest / 10, lag, 1) ** 0.25, 0.5, 1), 1)

        factors = map(factor, squares, memory.proximal, problem.gram)
        proximal = tuple(map(jnp.multiply, memory.proximal, factors))
        return state.replace(
            memory=memory._replace(errors=errors, proximal=proximal, age=memory.age * (steps > 0))
        )

    def _least_stiffness(self, problem: Problem, tables: Array, degrees: Array) -> Array:
        modulus = _modulus(problem, tables, degrees)
        return _STIFFNESS * modulus if self.penalty is None else jnp.full_like(modulus, 1 / self.penalty)

    def _edge_step(
        self, problem: Problem, rows: Array, pace: Array, ceiling: Array, index: Array, block: Any, carry: Any
    ) -> Any:
        """Step on one block of edges, and add what they now ask of their nodes to `pull`."""
        edges, ends, mirror = problem.edges.block(index), take(problem.ends, index), problem.entropy._mirror
        (tables, multipliers, (marginals, stiffness, coupling)), (shared, pull) = block, carry

        # The multiplier step that closes the last epoch happens here, where the nodes are looked up anyway.
        wanted = at_ends(rows, ends)
        mismatch = mirror(marginals) - mirror(wanted)
        multipliers += stiffness * mismatch
        scores = edges.scores(shared.weights) - spread(multipliers + stiffness * mismatch)
        move = problem.entropy._step(
            tables, scores, _OPTIMISM * coupling * stiffness + shared.crowding, edges.degrees
        )

        proposed = tables + move.change
        (row_sums, by_row), (column_sums, by_column) = (
            sums((proposed, move.distance), axis) for axis in (1, 0)
        )
        reached = jnp.stack([row_sums, column_sums])
        shift = (reached - marginals) * (mirror(reached) - mirror(marginals))
        moved, violation = totals(shift, (marginals - wanted) * mismatch)
        distance = jnp.add(*sums((by_row, by_column), 0)) / 2
        length, shared = _line_search(problem, edges, move, distance, stiffness * moved, shared)
        marginals += length * (reached - marginals)

        coupling = jnp.clip((coupling + divide(moved, distance, coupling)) / 2, 1, len(tables) / _OPTIMISM)
        least = self._least_stiffness(problem, tables, edges.degrees)
        lag = (violation + 1e-12) / (_BALANCE * length**2 * distance * jnp.sqrt(stiffness / least) + 1e-12)
        eighth_root = jnp.sqrt(jnp.sqrt(jnp.sqrt(lag)))
        stiffness = jnp.clip(stiffness * jnp.clip(eighth_root, 1 / pace, pace), least, ceiling * least)

        # The last column tells each node the total stiffness of its edges.
        prices = multipliers + stiffness * (mirror(marginals) - mirror(wanted))
        asked = jnp.concatenate([prices, jnp.stack([stiffness] * 2)[:, None]], 1)
        block = tables + length * move.change, multipliers, _EdgeMemory(marginals, stiffness, coupling)
        return block, (shared, add_at_ends(pull, ends, asked * edges.weight))


def _node_step(
    problem: Problem, pull: Array, index: Array, tables: Array, shared: _Shared
) -> tuple[Array, _Shared]:
    nodes = problem.nodes.block(index)
    pull = alone(take(pull, index).T) * divide(1.0, nodes.weight)
    scores, stiffness = nodes.scores(shared.weights) + pull[:-1], pull[-1]
    move = problem.entropy._step(tables, scores, stiffness + shared.crowding, nodes.degrees)
    distance = total(move.distance)
    length, shared = _line_search(problem, nodes, move, distance, stiffness * distance, shared)
    return tables + length * move.change, shared


def _line_search(
    problem: Problem, cliques: Cliques, move: Move, distance: Array, bend: Array, shared: _Shared
) -> tuple[Array, _Shared]:
    """Shorten each clique's move for its own curvature, then the block's for what it does to the weights."""
    slope = move.curvature * distance
    bend += problem.entropy.curvature(move.change, cliques.degrees)[1] * distance
    length = jnp.minimum(divide(slope, bend + shared.crowding * distance), 1)
    if shared.weights.size == 0:
        return stored(length), shared
    share = cliques.weight * length
    along = sums((share * slope, share * length * bend, share * length * distance), 0)
    errors, (slope, bend, distance) = problem.add_up(
        (cliques.features.weighted_moments(share, move.change), along)
    )
    crowding = (shared.metric * errors**2).sum()
    scale = jnp.minimum(divide(slope, bend + crowding), 1)
    return stored(scale * length), shared._replace(
        weights=shared.weights - scale * shared.metric * errors,
        errors=shared.errors + scale * errors,
        crowding=0.7 * shared.crowding + 0.3 * divide(crowding, distance, shared.crowding),
    )


def _modulus(problem: Problem, tables: Array, degrees: Array) -> Array:
    return jnp.broadcast_to(problem.entropy.curvature(tables, degrees)[0], tables.shape[-1:])
