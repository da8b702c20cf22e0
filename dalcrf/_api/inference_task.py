"""From raw scores to a checked `Task`."""

from typing import Any, NamedTuple

import jax
import numpy as np

from dalcrf._api.checks import Checks, Options, marked
from dalcrf._api.factor_groups import (
    as_counts,
    as_tables,
    checked_group,
    is_edges,
    onto_edges,
    onto_nodes,
    within,
)
from dalcrf._api.pair_arguments import as_pair_scores
from dalcrf._data.arrays import (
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
from dalcrf._data.edges import as_edges
from dalcrf._data.factors import AllDifferent, Fixed, Table
from dalcrf._data.graph import checked_mask
from dalcrf._data.memory import require_memory
from dalcrf._data.segments import edge_weight
from dalcrf._method.entropies import Bethe, Exact
from dalcrf._method.entropy import Entropy
from dalcrf._method.pair_scores import PairScores, Tabled
from dalcrf._method.partial_sums import as_partial_sums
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
_SCORE_COPIES = 3  # Checking and normalising the scores holds so many copies of them at once.


class Posed(NamedTuple):
    """An inference problem, ready to solve.

    Attributes:
        task: In it each table's best score is 0, since float32 could not hold the differences otherwise.
        shift: The sum of the best scores that were taken out, which the objective has to get back.
        rounding: The most that rounding can have changed the `shift`.
        verdict: `RUNNING`, or `INVALID` for bad traced input.
        dead: Marks a node of each table or constraint that allows nothing. Such a table has become all 0.
        factors: The groups as they were given, checked.
        largest: The size of the largest finite score, divided by γ if that is below 1.
    """

    task: Task
    shift: Scalar
    rounding: Scalar
    verdict: Count
    dead: Mask
    factors: tuple[Fixed, ...]
    largest: Scalar

    def under(self, entropy: Entropy) -> "Posed":
        """Return the same problem under another entropy. Constraints keep the form that they have."""
        checked = Checks().entropy(entropy, self.task.dtype, self.task.num_labels)
        return self._replace(task=self.task.replace(entropy=checked))

    def judged(self) -> "Posed":
        """Return the problem with the verdict `INFEASIBLE` if it has a `dead` node."""
        return self._replace(verdict=self.status(self.verdict, self.dead))

    def infeasible(self, components: Labels, proved: Mask) -> Mask:
        """Mark the whole of each component that has a `dead` node, or one that a solve `proved` so."""
        marks = (self.dead | proved) & (self.task.weight > 0)
        return marks if surely(~marks.any()) else marked(components, marks, len(marks))[components]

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


def as_scores(options: Options) -> RawScores:
    """Convert the scores, and check their shapes."""
    nodes = as_signed(options.node_scores, "node_scores")
    if nodes.ndim != 2 or nodes.shape[1] == 0:
        raise ValueError(f"node_scores must have shape [nodes, labels], but has shape {list(nodes.shape)}.")
    edges, edge_scores = options.edges, options.edge_scores
    if (edges is None) != (edge_scores is None):
        raise TypeError("Pass both edge_scores and edges, or neither.")
    if edges is None:
        edges = edge_scores = []
    count, labels = nodes.shape
    edges = as_edges(edges, count)
    factors = within(options.factors, count)
    tables = [group.scores for group in factors if isinstance(group, Table)]
    pairs, dtype = as_pair_scores(edge_scores, len(edges), labels, float_type(nodes, *tables))
    arrays = jax.tree.leaves((nodes, pairs, tables))
    require_memory(
        _SCORE_COPIES * dtype.itemsize * sum(array.size for array in arrays),
        f"Preparing the scores of {len(nodes):,} nodes and {len(edges):,} edges with {labels:,} labels",
        "Pass fewer examples at a time, use fewer labels, or pass one of dalcrf.pairs in place of tables.",
        on_host=not is_traced(arrays),
    )
    mask, valid = checked_mask(options.node_mask, count)
    return RawScores(
        nodes=nan_unless(valid, nodes.astype(dtype, copy=False)),
        pairs=pairs,
        edges=edges,
        mask=mask,
        factors=factors,
    )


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
    return _forbid_unless(allowed, nodes)


def hold(nodes: NodeRows, known: Labels) -> NodeRows:
    """Forbid all labels but the known one, at each node whose entry is not negative."""
    known = known[:, None]
    return _forbid_unless((known < 0) | (known == np.arange(nodes.shape[1])), nodes)


def _forbid_unless(allowed: Mask, nodes: NodeRows) -> NodeRows:
    """Give -inf to the labels that are not allowed. NaN and +inf stay, so that they are still refused."""
    return namespace(nodes, allowed).where(~allowed & (nodes < np.inf), -np.inf, nodes)


def pose(checks: Checks, scores: RawScores, entropy: Any, weight: PerClique = None) -> Posed:
    """Check the values of converted scores, and make the task. Call it after all other checks.

    The nodes' `weight` is by default 1, or 0 for those that are masked.
    """
    count, labels = scores.nodes.shape
    dtype = scores.nodes.dtype
    weight = scores.mask.astype(dtype) if weight is None else weight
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

    # Each factor adds to the nodes, or joins the edges, or forms a group, or stays a constraint.
    given = {f"factors[{place}]": group for place, group in enumerate(scores.factors)}
    factors = {name: checked_group(checks, group, name, weight, labels) for name, group in given.items()}
    tables = [group for group in factors.values() if isinstance(group, Table)]
    constraints = {
        name: group for name, group in factors.items() if not isinstance(group, Table) and len(group.nodes)
    }
    chains = []
    for name in [*constraints] if isinstance(entropy, Exact | Bethe) else ():
        sums = (
            as_partial_sums(given[name], scores.factors, weight > 0, labels)
            if isinstance(entropy, Exact)
            else None
        )
        if sums is None:
            checked = constraints.pop(name)
            # A masked node takes its edges with it, so AllDifferent needs no mask, which may be traced.
            group = given[name]
            tables += as_tables(group if isinstance(group, AllDifferent) else checked, name, labels, dtype)
        else:
            chains.append(sums)
    for table in tables:
        nodes = onto_nodes(nodes, table, weight)
    groups = [onto_edges(edges, pairs, [table for table in tables if is_edges(table, labels)], labels)]
    groups += [
        (table.nodes, Tabled(cliques_last(table.scores)))
        for table in tables
        if len(table.shape) > 1 and not is_edges(table, labels)
    ]
    all_scopes, all_scores = zip(*groups, strict=True)
    if not surely((weight == weight[:1]).all()):
        checks.even_weights(entropy, weight, *all_scopes, *(sums.nodes for sums in chains))

    arrays = jax.tree.leaves(constant((nodes, all_scores)))
    sizes = [abs(array).max(where=array > -np.inf, initial=0) for array in arrays]
    largest = namespace(sizes).stack(sizes).max()

    # Take each table's best score out, and note the tables and the constraints that allow nothing.
    nodes, best = max_normalise(nodes.T)
    dead = best <= FORBIDDEN
    shifts = [weighted_best(weight, best)]
    for place, (scopes, pairs) in enumerate(groups):
        pairs, best = pairs.max_normalised()
        groups[place] = scopes, pairs
        weights = edge_weight(scopes, weight)
        dead = dead | marked(scopes[:, 0], (best <= FORBIDDEN) & (weights > 0), count)
        shifts.append(weighted_best(weights.sum(keepdims=True) if len(best) == 1 else weights, best))
    counts = None
    if constraints and count:
        counts, unmet = as_counts([*constraints.values()], labels, dtype)
        dead = dead | marked(counts.owners, unmet, count)
    shift, rounding = accurate_sum(namespace(shifts).concatenate(shifts))
    task = inference_task(nodes.T, groups, weight, checks.entropy(entropy, dtype, labels), counts)
    with np.errstate(over="ignore"):
        largest = largest / as_array(constant(task.entropy.strength)).clip(max=1)
    return Posed(
        task=task.replace(partial_sums=tuple(chains)),
        shift=shift,
        rounding=rounding,
        verdict=checks.verdict(),
        dead=dead,
        factors=tuple(factors.values()),
        largest=largest,
    )


def weighted_best(weight: PerClique, best: PerClique) -> PerClique:
    """Return what max-normalising took from each clique, which is 0 if it allows nothing."""
    return weight * namespace(best).where(best > FORBIDDEN, best, 0)


def unless_failed(status: Count, value: Tensor, if_infeasible: float) -> Tensor:
    """Return `value`, but NaN for invalid input and `if_infeasible` where nothing is allowed."""
    xp = namespace(status, value)
    value = xp.where(status == int(Status.INFEASIBLE), if_infeasible, value)
    return nan_unless(status != int(Status.INVALID), value)
