"""`IDAL` on slots, and the choice between slots and whole edge tables.

The solver steps on the labels that each node keeps, and changes those at each certificate. A label is active
if its node gives it mass. The steps do not move the multipliers of labels that are not kept, so each chunk of
steps closes by setting those of all inactive labels afresh.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._data.arrays import AtEnds, Count, Flag, Kept, NodeRows, PerClique, Tables, divide
from dalcrf._data.memory import memory_limit
from dalcrf._data.pytree import static
from dalcrf._idal.base import CliqueSolver, PlainSolver
from dalcrf._idal.solver import BlockIDAL, with_fresh_marginals
from dalcrf._kernels.slots import leading_labels, pick, place, widen
from dalcrf._kernels.sweeps import map_blocks, scan_blocks, scramble
from dalcrf._kernels.tables import at_ends, largest, node_rows, node_tables, rows_by_block, total
from dalcrf._method.certificate import Audit
from dalcrf._method.entropies import Gini
from dalcrf._method.entropy import Entropy
from dalcrf._method.lagrangian import reparametrised_scores
from dalcrf._method.linear_maps import send_to_nodes
from dalcrf._method.problem import Cliques, Problem, State
from dalcrf._method.repair import in_simplex, refilled
from dalcrf._method.restriction import confine, end_labels, least_multiplier, lowest_offset, pair_scores
from dalcrf._method.roundoff import epsilon, forbidden_below
from dalcrf._planning.blocks import Snapshot
from dalcrf._planning.task import Task
from dalcrf._runtime.driver import CHUNK

_GROWTH = 1.5  # The factor by which R grows.
_WORTH_SLOTS = 0.7  # With R above this share of K, whole tables are as fast.
_EXCHANGES = (1, 3, 6, 15)  # The steps after which labels are exchanged, besides each multiple of `CHUNK`.
_RECOVERY = 3  # An exchange raises the gap for about so many steps.

_FEWEST_LABELS = 20  # With fewer labels, tables stay whole unless the user asks for slots.
_FEWEST_ENTRIES = 1e7  # With fewer entries in all tables, slots cost more to compile than they save.
_COPIES = 2  # Growing holds the old state beside the new one.


class SlotIDAL(BlockIDAL):
    """`IDAL` with `Gini`, whose tables are mostly zeros.

    Attributes:
        growths: The values that R may grow to, in turn. None stands for whole tables.
    """

    growths: tuple[int | None, ...] = static(default=())

    def enlarged(self, problem: Problem) -> BlockIDAL | None:
        if not self.growths:
            return None
        kept = self.growths[0]
        return BlockIDAL(self.settings) if kept is None else self.replace(kept=kept, growths=self.growths[1:])

    def chunk(self, problem: Problem, state: State, steps: Callable[[Problem, State], State]) -> State:
        slots, confined = confine(problem, with_fresh_marginals(state))
        return _close(problem, slots, steps(slots, confined), state)

    def pause(self, steps: Count, ahead: Count) -> Count:
        waits = jnp.int32(_EXCHANGES) - steps
        return waits.min(where=waits > 0, initial=jnp.maximum(ahead, _RECOVERY * (steps % CHUNK == 0)))

    def saturated(self, problem: Problem, state: State, audit: Audit, steps: Count) -> Flag:
        """Say whether most of the gap is on nodes that would give mass to a label which they do not keep."""

        def shut_out(
            nodes: Cliques, tables: Tables, kept: Kept, scores: Tables, gaps: PerClique
        ) -> PerClique:
            outside = place(jnp.full(kept.shape, -jnp.inf, scores.dtype), kept, scores)
            return jnp.where(largest(outside) > _level(problem.entropy, nodes, tables, scores), gaps, 0)

        gaps = map_blocks(
            shut_out, problem.nodes, state.nodes, state.kept, audit.found.scores, audit.found.gaps
        )
        due = (steps >= 2 * CHUNK) & (steps % CHUNK == 0)
        return due & (problem.add_up(gaps.sum()) > audit.certificate.gap / 2)

    def review(self, problem: Problem, state: State, audit: Audit, steps: Count) -> State:
        multipliers, scores, _ = audit.found
        kept = map_blocks(partial(_exchange, steps), problem.nodes, state.nodes, state.kept, scores)
        return super().review(problem, state.replace(kept=kept, multipliers=multipliers), audit, steps)


def _level(entropy: Entropy, cliques: Cliques, tables: Tables, scores: Tables) -> PerClique:
    """Return the mean slope of the entries with mass. An entry gains some if its score is above that."""
    return total(tables * (scores + entropy.gradient(tables, cliques.degrees)))


def _exchange(steps: Count, nodes: Cliques, tables: Tables, kept: Kept, scores: Tables) -> Kept:
    """Give the places of inactive labels to the best of all inactive labels. The true label stays."""
    stays = (pick(tables, kept) > 0) | ((jnp.arange(len(kept)) == 0)[:, None] & (nodes.labels >= 0))
    # At w = 0 all scores tie, and the first labels must not be every node's choice.
    noise = scramble(jnp.arange(scores.size) + steps * 7919).reshape(scores.shape).astype(scores.dtype)
    taken = widen(stays.astype(tables.dtype), kept, len(tables)) > 0
    best = leading_labels(jnp.where(taken, -jnp.inf, scores + noise * (1e-4 / 2**32)), len(kept))
    return jnp.where(stays, kept, pick(best, ((~stays).cumsum(0, kept.dtype) - 1).clip(0)))


def _close(problem: Problem, slots: Problem, after: State, before: State) -> State:
    """Bring the steps' result back to all labels, and split inactive labels' slack between nodes and edges.

    Such a label's multiplier may be anywhere between what its edge needs and what its node can bear. One left
    at the node's limit would seem about to gain mass, and one at the edge's would bar its neighbours' labels.
    """
    labels = before.nodes.shape[1]
    entropy = problem.entropy
    # Shortened steps leave traces of mass that would hold their slots for ever.
    nodes = in_simplex(jnp.where(after.nodes > epsilon(after.nodes) ** 0.5, after.nodes, 0))
    rows = node_rows(nodes)

    def clean(received: NodeRows, block: tuple) -> tuple[NodeRows, tuple]:
        """Clear traces and the entries of inactive labels, and send all multipliers to the nodes."""
        edges, tables, multipliers, whole = block
        ends = at_ends(rows, edges.ends)
        # No step can measure a trace whose square underflows, and one on a forbidden pair voids the bounds.
        stays = (ends[0] > 0)[:, None] & (ends[1] > 0) & (tables > epsilon(tables))
        tables = refilled(jnp.where(stays, tables, 0), ends)
        level = _level(entropy, edges, tables, reparametrised_scores(edges, after.weights[1], multipliers))
        whole = place(multipliers, end_labels(edges), whole)
        counted = jnp.hstack([whole, jnp.ones_like(whole[:, :1])])
        return send_to_nodes(edges, counted, received), (tables, whole, level)

    def room(cliques: Cliques, tables: Tables, kept: Kept, received: NodeRows) -> tuple[Tables, Tables]:
        """Find how far each of a node's edges could raise the multiplier of each inactive label."""
        received = node_tables(received)
        tables = widen(tables, kept, labels)
        scores = reparametrised_scores(cliques, after.weights[0], received[:-1])
        spare = jnp.minimum(_level(entropy, cliques, tables, scores) - scores, -problem.forbidden)
        return tables, jnp.where(tables > 0, 0, spare * divide(cliques.weight, received[-1]))

    def share(edges: Cliques, whole: AtEnds, level: PerClique) -> AtEnds:
        """Set first ends halfway. The certificate then sets second ends against them."""
        more = at_ends(spare_rows, edges.ends)
        whole += more
        least = least_multiplier(
            pair_scores(edges, after.weights[1]), whole[1], 0, level, lowest_offset(problem)
        )
        return jnp.stack([jnp.where(more[0] == 0, whole[0], (whole[0] + least) / 2), whole[1]])

    blocks = slots.edges, after.edges, after.multipliers, before.multipliers
    received, (tables, whole, level) = scan_blocks(
        clean, jnp.zeros((len(rows), labels + 1), rows.dtype), blocks
    )
    nodes, spare = map_blocks(room, problem.nodes, nodes, before.kept, rows_by_block(received, len(nodes)))
    spare_rows = node_rows(spare)
    whole = map_blocks(share, problem.edges, whole, level)
    return after.replace(nodes=nodes, edges=tables, multipliers=whole, kept=before.kept)


def given_store(solver: CliqueSolver, entropy: Entropy, slots: int, labels: int) -> CliqueSolver:
    """Return the solver that keeps at most `slots` entries of each edge's table."""
    kept = math.isqrt(slots)
    if kept >= labels:
        return solver
    if not isinstance(solver, BlockIDAL) or type(entropy) is not Gini:
        name = type(solver.inner).__name__ if isinstance(solver, PlainSolver) else "IDAL"
        raise ValueError(
            f"slots needs the entropy Gini, whose tables are mostly zeros, and the solver IDAL. Leave slots "
            f"out to use {type(entropy).__name__} with {name}."
        )
    return SlotIDAL(solver.settings, kept=kept)


def best_store(solver: CliqueSolver, task: Task, copies: int, warm: Snapshot | None) -> CliqueSolver:
    """Use slots where they save time or must save memory. They may grow, as far as whole tables.

    Args:
        copies: How many of its state a solve holds.
        warm: The state to start from. Its store is kept where that can be.
    """
    labels = task.num_labels
    edges = task.groups[0]
    if type(solver) is not BlockIDAL or type(task.entropy) is not Gini or labels < _FEWEST_LABELS:
        return solver
    # Forbidden pairs could leave an edge's slots with no allowed one.
    too_large = -forbidden_below(task.entropy.strength) / 2
    if any(abs(array).max(initial=0) >= too_large for array in jax.tree.leaves(edges.scores)):
        return solver
    room = memory_limit() / task.dtype.itemsize
    kept = math.ceil(min(2 * math.sqrt(labels), 0.3 * labels))
    # The labels that training never sees are alike, so a node gives mass to all of them or to none.
    seen = len(np.unique(task.labels[task.labels >= 0])) or labels
    quicker = len(edges) * labels**2 >= _FEWEST_ENTRIES and edges.width * kept**2 <= labels**2 and seen > kept
    if warm is not None and warm.state.kept is not None:
        kept = max(kept, warm.state.kept.shape[1])
    elif warm is not None and warm.state.nodes is not None:
        quicker = False
    if not quicker and numbers_held(task, copies) <= room:
        return solver
    growths = itertools.takewhile(
        lambda larger: numbers_held(task, max(copies, _COPIES), larger) <= room, _growths(kept, labels)
    )
    return SlotIDAL(solver.settings, tuple(growths), kept=kept)


def _growths(kept: int, labels: int) -> list[int | None]:
    """List the values of R that come after `kept`. The last is None, for whole tables."""
    kept = math.ceil(_GROWTH * kept)
    return [kept, *_growths(kept, labels)] if kept <= _WORTH_SLOTS * labels else [None]


def slots_advice(nodes: NodeRows, kept: int) -> str:
    """Say so if some of these nodes give mass to every label that they keep."""
    full = np.count_nonzero(np.count_nonzero(nodes, axis=1) >= kept)
    return f"The {kept**2:,} slots are full at {full:,} nodes, so raise slots. " if full else ""


def numbers_held(task: Task, copies: int, kept: int | None = None) -> int:
    """Estimate the peak of a solve with this many copies of its state. With slots, `kept` is R."""
    labels = task.num_labels
    nodes, edges, *factors = task.cliques
    per_edge = labels**2 + 4 * labels if kept is None else kept**2 + 8 * kept + 12 * labels
    state = len(edges) * (per_edge + 2) + (5 if kept is None else 8) * len(nodes) * labels
    state += sum(2 * len(group) * (group.entries + 2 * len(group.table) * labels) for group in factors)
    return (
        copies * state
        + sum(3 * len(group) * (group.width + 8) for group in task.cliques)
        + 12 * task.num_weights
    )
