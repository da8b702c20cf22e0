"""`IDAL` on slots: it steps on the labels that each node keeps, and changes those at each certificate.

A label is active if its node gives it mass. The steps do not move the multipliers of labels that are not
kept, so each chunk of steps closes by setting those of all inactive labels afresh.
"""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp

from dalcrf._data.shapes import (
    AtEnds,
    Count,
    EdgeTables,
    Flag,
    Kept,
    NodeRows,
    PerClique,
    Tables,
    divide,
    static,
)
from dalcrf._idal.solver import BlockIDAL
from dalcrf._kernels.platforms import map_blocks, scan_blocks, scramble
from dalcrf._kernels.slots import leading_labels, pick, place, widen
from dalcrf._kernels.tables import at_ends, largest, node_rows, node_tables, rows_by_block, total
from dalcrf._method.certificate import Audit
from dalcrf._method.entropy import Entropy
from dalcrf._method.lagrangian import reparametrised_scores
from dalcrf._method.linear_maps import send_to_nodes
from dalcrf._method.problem import Cliques, Problem, State
from dalcrf._method.repair import in_simplex, refilled
from dalcrf._method.restriction import confine, end_labels, least_multiplier, lowest_offset, pair_scores
from dalcrf._method.roundoff import epsilon
from dalcrf._runtime.driver import CHUNK

_GROWTH = 1.5  # The factor by which R grows.
_WORTH_SLOTS = 0.7  # With R above this share of K, whole tables are as fast.
_EXCHANGES = (1, 3, 6, 15)  # The steps after which labels are exchanged, besides each multiple of `CHUNK`.
_RECOVERY = 3  # An exchange raises the gap for about so many steps.


class SlotIDAL(BlockIDAL):
    """`IDAL` with `Gini`, whose tables are mostly zeros.

    Attributes:
        kept: R, the number of labels that each node keeps.
        growths: How many more times R may grow.
    """

    kept: int = static(default=2, kw_only=True)
    growths: int = static(default=0, kw_only=True)

    @property
    def active(self) -> int:
        return self.kept

    def enlarged(self, problem: Problem) -> BlockIDAL | None:
        if not self.growths:
            return None
        if (kept := grown(self.kept, problem.nodes.features.shape[-1])) is None:
            return BlockIDAL(self.settings)
        return self.replace(kept=kept, growths=self.growths - 1)

    def chunk(self, problem: Problem, state: State, steps: Callable[[Problem, State], State]) -> State:
        slots, held = confine(problem, self.resume(state))
        return _close(problem, slots, steps(slots, held), state)

    def pause(self, steps: Count, ahead: Count) -> Count:
        ahead = jnp.maximum(ahead, jnp.where(steps % CHUNK == 0, _RECOVERY, 0).astype(jnp.int32))
        waits = jnp.array(_EXCHANGES, jnp.int32) - steps
        return jnp.minimum(jnp.where(waits > 0, waits, CHUNK).min(), ahead)

    def saturated(self, problem: Problem, state: State, audit: Audit, steps: Count) -> Flag:
        """Say whether most of the gap is on nodes that would give mass to a label which they do not keep."""
        assert audit.found is not None

        def shut_out(
            nodes: Cliques, tables: Tables, kept: Kept, scores: Tables, gaps: PerClique
        ) -> PerClique:
            outside = place(jnp.full(kept.shape, -jnp.inf, scores.dtype), kept, scores)
            return jnp.where(largest(outside) > _level(problem.entropy, nodes, tables, scores), gaps, 0)

        gaps = map_blocks(shut_out, problem.nodes, state.nodes, state.kept, *audit.found[1:])
        return (
            (steps >= 2 * CHUNK)
            & (steps % CHUNK == 0)
            & (problem.add_up(gaps.sum()) > audit.certificate.gap / 2)
        )

    def review(self, problem: Problem, state: State, audit: Audit, steps: Count) -> State:
        assert audit.found is not None
        multipliers, scores, _ = audit.found
        kept = map_blocks(partial(_exchange, steps), problem.nodes, state.nodes, state.kept, scores)
        return super().review(problem, state.replace(kept=kept, multipliers=multipliers), audit, steps)


def grown(kept: int, labels: int) -> int | None:
    """Return the next R, or None for whole tables."""
    kept = math.ceil(_GROWTH * kept)
    return kept if kept <= _WORTH_SLOTS * labels else None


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
    return jnp.where(stays, kept, pick(best, jnp.maximum(jnp.cumsum(~stays, 0, dtype=kept.dtype) - 1, 0)))


def _close(problem: Problem, slots: Problem, held: State, before: State) -> State:
    """Bring the steps' result back to all labels, and split inactive labels' slack between nodes and edges.

    Such a label's multiplier may be anywhere between what its edge needs and what its node can bear. One left
    at the node's limit would seem about to gain mass, and one at the edge's would bar its neighbours' labels.
    """
    labels = before.nodes.shape[1]
    entropy = problem.entropy
    # Shortened steps leave traces of mass that would hold their slots for ever.
    nodes = in_simplex(jnp.where(held.nodes > epsilon(held.nodes) ** 0.5, held.nodes, 0))
    rows = node_rows(nodes)

    def clean(
        received: NodeRows, block: tuple[Cliques, EdgeTables, AtEnds, AtEnds]
    ) -> tuple[NodeRows, tuple]:
        edges, tables, multipliers, whole = block
        ends = at_ends(rows, edges.ends)
        tables = refilled(jnp.where((ends[0] > 0)[:, None] & (ends[1] > 0), tables, 0), ends)
        level = _level(entropy, edges, tables, reparametrised_scores(edges, held.weights[1], multipliers))
        whole = place(multipliers, end_labels(edges), whole)
        counted = jnp.concatenate([whole, jnp.ones_like(whole[:, :1])], 1)
        return send_to_nodes(edges, counted, received), (tables, whole, level)

    def room(cliques: Cliques, tables: Tables, kept: Kept, received: NodeRows) -> tuple[Tables, Tables]:
        """Find how far each of a node's edges could raise the multiplier of each inactive label."""
        received = node_tables(received)
        tables = widen(tables, kept, labels)
        scores = reparametrised_scores(cliques, held.weights[0], received[:-1])
        spare = jnp.minimum(_level(entropy, cliques, tables, scores) - scores, -problem.forbidden)
        return tables, jnp.where(tables > 0, 0, spare * divide(cliques.weight, received[-1]))

    def share(edges: Cliques, whole: AtEnds, level: PerClique) -> AtEnds:
        """Set first ends halfway. The certificate then sets second ends against them."""
        more = at_ends(spare_rows, edges.ends)
        whole = whole + more
        least = least_multiplier(
            pair_scores(edges, held.weights[1]), whole[1], 0, level, lowest_offset(problem)
        )
        return jnp.stack([jnp.where(more[0] == 0, whole[0], (whole[0] + least) / 2), whole[1]])

    blocks = slots.edges, held.edges, held.multipliers, before.multipliers
    received, (tables, whole, level) = scan_blocks(
        clean, jnp.zeros((len(rows), labels + 1), rows.dtype), blocks
    )
    nodes, spare = map_blocks(room, problem.nodes, nodes, before.kept, rows_by_block(received, len(nodes)))
    spare_rows = node_rows(spare)
    whole = map_blocks(share, problem.edges, whole, level)
    return held.replace(nodes=nodes, edges=tables, multipliers=whole, kept=before.kept)
