"""The tuned solver: IDAL on random blocks, with adaptive steps. docs/method.md derives it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dalcrf._data.pytree import static
from dalcrf._maths.assembly import Layout, Sizes
from dalcrf._maths.blocks import scramble
from dalcrf._maths.certificate import Certificate
from dalcrf._maths.consistency import add_at_ends, at_ends, edge_marginals, spread
from dalcrf._maths.problem import Cliques, Problem, State, Weights, node_blocks, node_rows, put, take
from dalcrf._maths.tables import divide, sums, totals
from dalcrf._solvers.blocking import choose_layout
from dalcrf._solvers.solver import BlockSolver

T = dict(
    stiff=2.5,
    sig=0.004,
    sigB=0.04,
    c=0.3,
    ex=1.0,
    lp=0.1,
    lup=1.2,
    rmax=1e4,
    Lf=0.7,
    L0=4.0,
    Lmin=1.0,
    ti=1.0,
    pw=0.25,
    cap=2.0,
    smin=1e-3,
)


class _Memory(NamedTuple):
    """What `IDAL` keeps between epochs. Pairs hold the nodes' value, then the edges'.

    Attributes:
        errors: Ψ(μ - y), as a running sum.
        proximal: σ.
        crowding: κ, the curvature that a block's steps meet through the weights they share.
        marginals: The row and column sums of each edge table.
        stiffness: Each edge's 1/ρ.
        coupling: The ‖A d‖²/‖d‖² that each edge's steps have met.
    """

    errors: Weights
    proximal: tuple[Array, Array]
    crowding: tuple[Array, Array]
    marginals: Array
    stiffness: Array
    coupling: Array


class _Shared(NamedTuple):
    """What the block steps of one sweep share: their weights, and that side's errors and crowding."""

    weights: Array
    errors: Array
    crowding: Array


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
    blocks: int | None = static(None, kw_only=True)
    t: Any = None

    def layout(self, sizes: Sizes) -> Layout:
        return choose_layout(sizes, self.blocks)

    def init(self, problem: Problem, state: State) -> State:
        t = self.t or T

        def proximal(cliques: Cliques, tables: Array) -> Array:
            if self.proximal is not None:
                return self.proximal
            modulus = jax.vmap(lambda degrees: _modulus(problem, tables[0], degrees))(cliques.degrees)
            weighted, weight = problem.add_up(((cliques.weight * modulus).sum(), cliques.weight.sum()))
            return jnp.maximum(t["sig"], t["sigB"] / len(tables)) * divide(weight, weighted, 1)

        sigma = proximal(problem.nodes, state.nodes), proximal(problem.edges, state.edges)
        memory = _Memory(
            errors=jax.tree.map(jnp.zeros_like, state.weights),
            proximal=sigma,
            crowding=tuple(
                (w.size > 0) / (s * len(x))
                for w, s, x in zip(state.weights, sigma, (state.nodes, state.edges), strict=True)
            ),
            marginals=lax.map(edge_marginals, state.edges),
            stiffness=jax.vmap(lambda degrees: self._least_stiffness(problem, state.edges[0], degrees))(
                problem.edges.degrees
            ),
            coupling=jnp.full_like(problem.edges.weight, t["L0"]),
        )
        return state.replace(memory=memory)

    def step(self, problem: Problem, state: State, key: Array) -> State:
        memory, strength, seeds = state.memory, problem.regularization, jax.random.key_data(key)
        # Move the proximal centre to the current weights: w ← w - H (λw + Ψ(μ - y)), H = 1 / (λ + σM).
        metrics = [
            1 / (strength + sigma * gram) for sigma, gram in zip(memory.proximal, problem.gram, strict=True)
        ]
        on_nodes, on_edges = (
            _Shared(weights - metric * (strength * weights + errors), errors, crowding)
            for weights, metric, errors, crowding in zip(
                state.weights, metrics, memory.errors, memory.crowding, strict=True
            )
        )

        rows = node_rows(state.nodes)
        (edges, multipliers, marginals, stiffness, coupling), (on_edges, pull) = _sweep(
            lambda index, block, carry: self._edge_step(problem, index, block, *carry, rows, metrics[1]),
            (state.edges, state.multipliers, memory.marginals, memory.stiffness, memory.coupling),
            (on_edges, jnp.zeros((len(rows), rows.shape[1] + 1), rows.dtype)),
            seeds[0],
        )
        pull = node_blocks(pull, len(state.nodes))
        nodes, on_nodes = _sweep(
            lambda index, block, shared: _node_step(
                problem, index, block, shared, take(pull, index), metrics[0]
            ),
            state.nodes,
            on_nodes,
            ~seeds[1],
        )
        weights, errors, crowding = zip(on_nodes, on_edges, strict=True)
        memory = _Memory(errors, memory.proximal, crowding, marginals, stiffness, coupling)
        return State(nodes, edges, multipliers, weights, memory)

    def review(
        self, problem: Problem, state: State, certificate: Certificate, errors: Weights, steps: Array
    ) -> State:
        t = self.t or T
        strength = problem.regularization
        imbalance = [
            ((strength * w + e) ** 2).sum() / (2 * strength)
            for w, e in zip(state.weights, errors, strict=True)
        ]
        rest = jnp.maximum(certificate.inner_gap - sum(imbalance), 0)
        factors = [
            jnp.where(steps > 0, jnp.clip(divide(t["ti"] * rest, part, 1) ** t["pw"], 1 / t["cap"], 1), 1)
            for part in imbalance
        ]
        proximal = tuple(sigma * factor for sigma, factor in zip(state.memory.proximal, factors, strict=True))
        return state.replace(memory=state.memory._replace(errors=errors, proximal=proximal))

    def _least_stiffness(self, problem: Problem, tables: Array, degrees: Array) -> Array:
        t = self.t or T
        modulus = _modulus(problem, tables, degrees)
        return t["stiff"] * modulus if self.penalty is None else jnp.full_like(modulus, 1 / self.penalty)

    def _edge_step(
        self,
        problem: Problem,
        index: Array,
        block: Any,
        shared: _Shared,
        pull: Array,
        rows: Array,
        metric: Array,
    ) -> Any:
        t = self.t or T
        edges, ends = problem.edges.block(index), take(problem.ends, index)
        tables, multipliers, marginals, stiffness, coupling = block

        # The multiplier step that closes the last epoch happens here, where the nodes are looked up anyway.
        mismatch = marginals - at_ends(rows, ends)
        multipliers += stiffness * mismatch
        scores = edges.scores(shared.weights) - spread(multipliers + stiffness * mismatch)
        move = problem.entropy.step(
            tables, scores, t["Lf"] * coupling * stiffness + shared.crowding, edges.degrees
        )

        # Each sum has two operands, which keeps it on the fast path.
        proposed = tables + move.change
        (row_sums, by_row), (column_sums, by_column) = (
            sums((proposed, move.distance), axis) for axis in (1, 0)
        )
        shift = jnp.stack([row_sums, column_sums]) - marginals
        moved, violation, distance = sums(
            (shift[0] ** 2 + shift[1] ** 2, mismatch[0] ** 2 + mismatch[1] ** 2, (by_row + by_column) / 2), 0
        )
        length, shared = _line_search(problem, edges, move, distance, stiffness * moved, shared, metric)
        marginals += length * shift

        coupling = jnp.clip(
            (coupling + divide(moved, distance, coupling)) / 2, t["Lmin"], len(tables) / t["Lf"]
        )
        least = self._least_stiffness(problem, tables, edges.degrees)
        lag = (violation + 1e-12) / (t["c"] * length**2 * distance * (stiffness / least) ** t["ex"] + 1e-12)
        stiffness = jnp.clip(
            stiffness * jnp.clip(lag ** t["lp"], 1 / t["lup"], t["lup"]), least, t["rmax"] * least
        )

        # The last column tells each node the total stiffness of its edges.
        felt = jnp.concatenate([multipliers + stiffness * marginals, jnp.stack([stiffness] * 2)[:, None]], 1)
        block = tables + length * move.change, multipliers, marginals, stiffness, coupling
        return block, (shared, add_at_ends(pull, ends, felt * edges.weight))


def _node_step(
    problem: Problem, index: Array, tables: Array, shared: _Shared, pull: Array, metric: Array
) -> Any:
    nodes = problem.nodes.block(index)
    pull = pull * divide(1.0, nodes.weight)
    scores, stiffness = nodes.scores(shared.weights) + pull[:-1] - pull[-1] * tables, pull[-1]
    move = problem.entropy.step(tables, scores, stiffness + shared.crowding, nodes.degrees)
    moved, distance = totals(move.change**2, move.distance)
    length, shared = _line_search(problem, nodes, move, distance, stiffness * moved, shared, metric)
    return tables + length * move.change, shared


def _line_search(
    problem: Problem,
    cliques: Cliques,
    move: Any,
    distance: Array,
    bend: Array,
    shared: _Shared,
    metric: Array,
) -> tuple[Array, _Shared]:
    """Shorten each clique's step for its own curvature, then the block's for what they do to the weights."""
    slope = move.curvature * distance
    bend += problem.entropy.curvature(move.change, cliques.degrees)[1] * distance
    length = jnp.minimum(divide(slope, bend + shared.crowding * distance), 1)
    if shared.weights.size == 0:
        return length, shared
    share = cliques.weight * length
    errors, (slope, bend, distance) = problem.add_up(
        (
            cliques.features.scaled(share).moments(move.change),
            sums((share * slope, share * length * bend, share * length * distance), 0),
        )
    )
    crowding = (metric * errors**2).sum()
    scale = jnp.minimum(divide(slope, bend + crowding), 1)
    return scale * length, _Shared(
        shared.weights - scale * metric * errors,
        shared.errors + scale * errors,
        0.7 * shared.crowding + 0.3 * divide(crowding, distance, shared.crowding),
    )


def _sweep(update: Callable[[Array, Any, Any], Any], arrays: Any, carry: Any, seed: Array) -> Any:
    """Update each block of the arrays once, in random order."""
    count = len(jax.tree.leaves(arrays)[0])
    order = jnp.argsort(scramble(jnp.arange(count, dtype=jnp.uint32) + seed))

    def fetch(arrays: Any, turn: Any) -> Any:
        return jax.tree.map(lambda blocks: take(blocks, order[jnp.minimum(turn, count - 1)]), arrays)

    def visit(turn: Array, state: Any) -> Any:
        # Each turn reads the next block after its own write. The other order makes XLA copy all blocks.
        arrays, block, carry = state
        block, carry = update(order[turn], block, carry)
        arrays = jax.tree.map(lambda blocks, new: put(blocks, order[turn], new), arrays, block)
        return arrays, fetch(arrays, turn + 1), carry

    return lax.fori_loop(0, count, visit, (arrays, fetch(arrays, 0), carry))[::2]


def _modulus(problem: Problem, tables: Array, degrees: Array) -> Array:
    return jnp.broadcast_to(problem.entropy.curvature(tables, degrees)[1], tables.shape[-1:])
