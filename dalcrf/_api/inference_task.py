"""From raw scores to a checked `Task`."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from dalcrf._api.checked_factors import as_fixed, checked_group
from dalcrf._api.checks import Checks
from dalcrf._api.factor_groups import as_counts, as_tables, is_edges, onto_edges, onto_nodes
from dalcrf._api.pair_arguments import as_pair_scores
from dalcrf._data.edges import as_edges
from dalcrf._data.environment import require_memory
from dalcrf._data.factors import Fixed, Table
from dalcrf._data.graph import checked_mask
from dalcrf._data.segments import edge_weight, sum_by
from dalcrf._data.shapes import (
    FORBIDDEN,
    Count,
    EdgeList,
    Labels,
    Mask,
    NodeRows,
    PerClique,
    Scalar,
    Tensor,
    as_array,
    as_signed,
    cliques_last,
    constant,
    float_type,
    is_traced,
    max_normalise,
    namespace,
    nan_unless,
    refuse,
    surely,
)
from dalcrf._method.entropies import Bethe, Exact
from dalcrf._method.entropy import Entropy
from dalcrf._method.pair_scores import PairScores, Tabled
from dalcrf._method.roundoff import accurate_sum
from dalcrf._planning.task import Task, inference_task
from dalcrf._runtime.driver import RUNNING, Status


class RawScores(NamedTuple):
    """The arguments that `infer`, `loss` and `decode` share. Only their shapes are checked yet."""

    nodes: NodeRows
    pairs: PairScores
    edges: EdgeList
    mask: Mask
    factors: tuple[Fixed, ...]


_LARGEST_SCORE = 1e12  # Sums and products of scores up to this stay far above what stands for -inf.
_SCORE_COPIES = 3  # That checking and normalising the scores holds at once.


class Posed(NamedTuple):
    """An inference problem, ready to solve.

    Attributes:
        task: Each table's best score is 0, since float32 could not hold the differences otherwise.
        shift: What that took from the objective.
        rounding: The most that adding it back can cost.
        verdict: `RUNNING`, or `INVALID` for bad traced input.
        dead: A node of each clique that allows nothing, whose table is now 0, and of each such constraint.
        factors: The groups as they were given, checked.
        largest: The size of the largest finite score, over γ if that is below 1.
    """

    task: Task
    shift: Scalar
    rounding: Scalar
    verdict: Count
    dead: Mask
    factors: tuple[Fixed, ...]
    largest: Scalar

    def under(self, entropy: Entropy) -> "Posed":
        """Return the same problem under another entropy."""
        checked = Checks().entropy(entropy, self.task.dtype, self.task.num_labels)
        return self._replace(task=self.task.replace(entropy=checked))

    def infeasible(self, components: Labels, found: Mask) -> Mask:
        """Mark the whole of each component that has a `dead` node, or one that a solve `found` so."""
        marked = (self.dead | found) & (self.task.weight > 0)
        if surely(~marked.any()):
            return marked
        return _marked(components, marked, len(marked))[components]

    def status(self, solved: Count, infeasible: Mask) -> Count:
        """Return a solve's status, unless the input was invalid or a node is `infeasible`."""
        xp = namespace(self.verdict, solved, infeasible, self.largest)
        overflowed = infeasible.any() & (self.largest > _LARGEST_SCORE)
        refuse(
            overflowed,
            lambda _: (
                "The scores are out of range. Every labelling is forbidden or scores too low to tell, and "
                f"finite scores reach a size of {self.largest:.3g}, in units of the entropy's strength if "
                f"that is below 1. Keep them between -{_LARGEST_SCORE:g} and {_LARGEST_SCORE:g}, and forbid "
                "with -inf."
            ),
        )
        status = xp.where(infeasible.any(), np.int32(Status.INFEASIBLE), solved)
        status = xp.where(overflowed, np.int32(Status.INVALID), status)
        return xp.where(self.verdict == RUNNING, status, self.verdict)


def as_scores(
    node_scores: Any, edge_scores: Any, edges: Any, node_mask: Any, factors: Any = None
) -> RawScores:
    """Convert the scores, and check their shapes."""
    nodes = as_signed(node_scores, "node_scores")
    factors = as_fixed(factors)
    if nodes.ndim != 2 or nodes.shape[1] == 0:
        raise ValueError(f"node_scores must have shape [nodes, labels], but has shape {list(nodes.shape)}.")
    if (edges is None) != (edge_scores is None):
        raise TypeError("Pass both edge_scores and edges, or neither.")
    edges, edge_scores = ([], []) if edges is None else (edges, edge_scores)
    edges = as_edges(edges, len(nodes))
    labels = nodes.shape[1]
    tables = [group.scores for group in factors if isinstance(group, Table)]
    pairs, dtype = as_pair_scores(edge_scores, len(edges), labels, float_type(nodes, *tables))
    require_memory(
        _SCORE_COPIES * dtype.itemsize * sum(array.size for array in jax.tree.leaves((nodes, pairs, tables))),
        f"Preparing the scores of {len(nodes):,} nodes and {len(edges):,} edges with {labels:,} labels",
        "Pass fewer examples at a time, use fewer labels, or pass one of dalcrf.pairs in place of tables.",
        on_host=not is_traced(nodes, pairs, tables),
    )
    nodes, (mask, valid) = nodes.astype(dtype, copy=False), checked_mask(node_mask, len(nodes))
    return RawScores(nan_unless(valid, nodes), pairs, edges, mask, factors)


def restrict(checks: Checks, nodes: NodeRows, allowed: Any, mask: Mask) -> NodeRows:
    """Forbid the labels that are not `allowed`, if that is given."""
    if allowed is None:
        return nodes
    allowed = as_array(allowed)
    if allowed.dtype != bool:
        raise TypeError(
            f"allowed must hold True or False for each node and label, but has dtype {allowed.dtype}."
        )
    if allowed.shape != nodes.shape:
        raise ValueError(
            f"allowed has shape {list(allowed.shape)}, but the nodes and labels need {list(nodes.shape)}."
        )
    checks.refuse(mask & ~allowed.any(1), lambda node: f"allowed leaves node {node} no label.")
    # NaN stays, so that bad scores are still refused.
    return namespace(nodes, allowed).where(allowed | ~(nodes < np.inf), nodes, -np.inf)


def hold(node_scores: NodeRows, known: Labels) -> NodeRows:
    """Forbid all labels but the known one, at each node whose entry is not negative."""
    allowed = (known[:, None] < 0) | (known[:, None] == np.arange(node_scores.shape[1]))
    return namespace(node_scores, known).where(allowed | ~(node_scores < np.inf), node_scores, -np.inf)


def pose(checks: Checks, scores: RawScores, weight: PerClique, entropy: Any) -> Posed:
    """Check the values of converted scores, and make the task. Call it after all other checks."""
    count, labels = scores.nodes.shape
    dtype = scores.nodes.dtype
    nodes = checks.scores(scores.nodes, weight > 0, "node_scores", "node")
    edges = checks.edges(scores.edges, count)
    pairs = scores.pairs.only(edge_weight(edges, weight) > 0)
    checks.refuse(
        pairs.invalid(),
        lambda row: (
            f"edge_scores holds NaN or +inf at edge {row}. Only -inf, which forbids, is allowed, and not as "
            "the weight of Linear or Scaled."
        ),
    )
    named = {f"factors[{place}]": group for place, group in enumerate(scores.factors)}
    named = {name: checked_group(checks, group, name, weight, labels) for name, group in named.items()}
    tables = [group for group in named.values() if isinstance(group, Table)]
    constraints = {name: own for name, own in named.items() if not isinstance(own, Table) and len(own.nodes)}
    while constraints and isinstance(entropy, Exact | Bethe):
        name, group = constraints.popitem()
        tables += as_tables(group, name, labels, dtype)
    for table in tables:
        nodes = onto_nodes(nodes, table, weight)
    groups = [onto_edges(edges, pairs, [own for own in tables if is_edges(own, labels)], labels)] + [
        (own.nodes, Tabled(cliques_last(own.scores)))
        for own in tables
        if len(own.shape) > 1 and not is_edges(own, labels)
    ]
    checks.even_weights(entropy, weight, *(scopes for scopes, _ in groups))

    largest = _largest_finite((nodes, [scores for _, scores in groups]))
    nodes, best = max_normalise(nodes.T)
    dead = best <= FORBIDDEN
    shifts = [(weight, best)]
    counts = None
    for place, (scopes, own) in enumerate(groups):
        own, best = own.max_normalised()
        own_weight = edge_weight(scopes, weight)
        dead = dead | _marked(scopes[:, 0], (best <= FORBIDDEN) & (own_weight > 0), count)
        shifts.append((own_weight.sum(keepdims=True) if len(best) == 1 else own_weight, best))
        groups[place] = scopes, own
    if constraints and count:
        counts, unmet = as_counts(list(constraints.values()), labels, dtype)
        dead = dead | _marked(counts.owners, unmet, count)
    xp = namespace(shifts)
    shift = accurate_sum(xp.concatenate([w * xp.where(best > FORBIDDEN, best, 0) for w, best in shifts]))
    task = inference_task(nodes.T, groups, weight, checks.entropy(entropy, dtype, labels), counts)
    with np.errstate(over="ignore"):
        largest = largest / as_array(constant(task.entropy.strength)).clip(max=1)
    return Posed(task, *shift, checks.verdict(), dead, tuple(named.values()), largest)


def _largest_finite(scores: Any) -> Scalar:
    xp = namespace(scores)
    arrays = jax.tree.leaves(constant(scores))
    sizes = [abs(array).max(where=array > -np.inf, initial=0) for array in arrays]
    return functools.reduce(xp.maximum, sizes)


def _marked(nodes: Labels, marks: Mask, count: int) -> Mask:
    return sum_by(nodes.clip(0), marks.astype(np.int32), count) > 0


def unless_failed(status: Count, value: Tensor, if_infeasible: float) -> Tensor:
    """Return `value`, but NaN for invalid input and `if_infeasible` where nothing is allowed."""
    xp = namespace(status, value)
    value = xp.where(status == int(Status.INFEASIBLE), if_infeasible, value)
    return nan_unless(status != int(Status.INVALID), value)
