"""Whether edge tables are held whole or in slots, and in how many."""

import math

import jax
import numpy as np

from dalcrf._data.environment import memory_limit
from dalcrf._data.shapes import NodeRows
from dalcrf._idal.base import CliqueSolver
from dalcrf._idal.plain import PlainSolver
from dalcrf._idal.slots import SlotIDAL, grown
from dalcrf._idal.solver import BlockIDAL
from dalcrf._method.entropies import Gini
from dalcrf._method.entropy import Entropy
from dalcrf._method.roundoff import forbidden_below
from dalcrf._planning.blocks import Snapshot
from dalcrf._planning.task import Task

_FEWEST_LABELS = 20
_FEWEST_ENTRIES = 1e7  # In all the tables. Below this, slots cost more to compile than they save.
_COPIES = 2  # Growing holds the old state beside the new one.


def given_store(solver: CliqueSolver, entropy: Entropy, slots: int, labels: int) -> CliqueSolver:
    """Return the solver that keeps at most `slots` entries of each edge's table."""
    kept = math.isqrt(slots)
    if kept >= labels:
        return solver
    if not _has_slots(solver, entropy):
        name = type(solver.inner).__name__ if isinstance(solver, PlainSolver) else "IDAL"
        raise ValueError(
            f"slots needs the entropy Gini, whose tables are mostly zeros, and the solver IDAL. Leave slots "
            f"out to use {type(entropy).__name__} with {name}."
        )
    return _in_slots(solver, kept, 0)


def best_store(solver: CliqueSolver, task: Task, copies: int, warm: Snapshot | None = None) -> CliqueSolver:
    """Use slots where they save time or must save memory. They may grow, as far as whole tables.

    Args:
        copies: How many of its state a solve holds.
        warm: The state to start from. Its store is kept where that can be.
    """
    labels = task.num_labels
    edges = task.groups[0]
    if not _has_slots(solver, task.entropy) or labels < _FEWEST_LABELS:
        return solver
    # Forbidden pairs could leave an edge's slots with no allowed one.
    largest = -forbidden_below(task.entropy.strength) / 2
    if any(abs(array).max(initial=0) >= largest for array in jax.tree.leaves(edges.scores)):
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
    growths = 0
    larger: int | None = kept
    while larger and numbers_held(task, max(copies, _COPIES), larger := grown(larger, labels)) <= room:
        growths += 1
    return _in_slots(solver, kept, growths)


def slots_advice(nodes: NodeRows, kept: int) -> str:
    """Say so if some of these nodes give mass to every label that they keep."""
    full = np.count_nonzero(np.count_nonzero(nodes, axis=1) >= kept)
    return f"The {kept**2:,} slots are full at {full:,} nodes, so raise slots. " if full else ""


def _in_slots(solver: CliqueSolver, kept: int, growths: int) -> SlotIDAL:
    assert isinstance(solver, BlockIDAL)
    return SlotIDAL(solver.settings, kept=kept, growths=growths)


def _has_slots(solver: CliqueSolver, entropy: Entropy) -> bool:
    return type(solver) is BlockIDAL and type(entropy) is Gini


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
