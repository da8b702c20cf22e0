"""Which engine or learner answers, and which entropy a user gets who names none.

The choices follow from the graph and from the platform. That of a learner also reads the features: whether
all edges have the same, and whether dense ones are large. Only the choice of an entropy changes the answer.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dalcrf._api.checks import as_count
from dalcrf._data.arrays import (
    EdgeList,
    Mask,
    PerClique,
    Scalar,
    Scopes,
    Tensor,
    as_array,
    is_traced,
    namespace,
    possibly,
)
from dalcrf._data.edges import is_chain
from dalcrf._data.factors import Count, Fixed, Table
from dalcrf._data.graph import Graph
from dalcrf._data.segments import links
from dalcrf._data.sparse import SparseRows
from dalcrf._elimination.engine import ExactEngine, is_small
from dalcrf._elimination.pieces import live_edges, spread_over_components, wide_nodes, with_loops
from dalcrf._elimination.plan import EliminationPlan
from dalcrf._forests.engine import ForestEngine
from dalcrf._idal.base import CliqueSolver, UserSolver, plain_solver
from dalcrf._idal.engine import CliqueEngine
from dalcrf._idal.slots import given_store
from dalcrf._idal.solver import IDAL, BlockIDAL
from dalcrf._kernels.platforms import runs_on_accelerator
from dalcrf._learning.learners import LBFGSLearner, SDCALearner
from dalcrf._messages.engine import KINDS, MessageEngine
from dalcrf._method.entropies import Bethe, Exact, Gini, Shannon, Shearer, TreeReweighted, WholeGraphEntropy
from dalcrf._method.entropy import Entropy
from dalcrf._method.partial_sums import LARGEST_ROW, as_partial_sums
from dalcrf._planning.task import Task, are_alike
from dalcrf._runtime.engine import HOST, Backend, Engine, Wanted, backend_for
from dalcrf._runtime.placement import Learner, Placement

# L-BFGS learns on a forest that has few examples, which are long, and not too many weights.
_FEW_EXAMPLES = 32
_LONG_EXAMPLE = 200
_FEW_WEIGHTS = 1e6
_FEW_NUMBERS = 160_000  # On chains with fewer node scores and weights, SDCA's steps are mostly overhead.
_LARGE_FEATURE = 30.0  # A dense feature whose root mean square is above this slows SDCA.

_FEW_TO_COMPILE = 1 << 24  # On chains with fewer entries in all, NumPy ends before any compiling would.

_EVALUATIONS = 50  # About how often a fit needs the marginals.

# A prediction finds the marginals only once, so it can afford a wider graph than a fit.
_ENTRIES_TO_PREDICT = 2**28


def choose_engine(backend: Backend, task: Task, slots: Any) -> Engine:
    """Choose what infers, and refuse the options that the choice cannot take."""
    return _engine(backend, task, _clique_engine(task, IDAL(), slots))


def choose_learner(
    placement: Placement,
    task: Task,
    slots: Any,
    solver: IDAL | UserSolver,
    tolerance: Scalar,
    allowed: Mask | None,
) -> Learner:
    """Choose what learns, and refuse the options that it cannot take.

    If labels are to be summed over, `allowed` is [nodes, K].
    """
    if isinstance(task.entropy, Bethe):
        raise ValueError(
            "Bethe is not concave, so a fit could prove nothing. Learn with dalcrf.TreeReweighted() or "
            "dalcrf.Shearer(), or minimise loss under Bethe with an optimiser of your own."
        )
    cliques = _clique_engine(task, solver, slots)
    whole_graph = isinstance(task.entropy, WholeGraphEntropy)
    if not isinstance(solver, IDAL):
        if whole_graph or task.regulariser.l1 is not None or allowed is not None:
            raise ValueError(
                f"{type(solver).__name__} steps on single cliques, so it cannot take Exact, TreeReweighted, "
                "l1 or missing labels. Use solver=dalcrf.IDAL()."
            )
        return cliques
    on_one_host = placement.backend is HOST and placement.mesh is None
    in_chains = whole_graph and not placement.largest(not _lie_in_chains(task))
    if not in_chains and _needs_elimination(task):
        engine = ExactEngine(evaluations=_EVALUATIONS)
        if on_one_host or allowed is not None:
            return LBFGSLearner(engine, tolerance, allowed)
        return SDCALearner(solver, engine)
    numpy_can_sum = on_one_host and in_chains and are_alike(task.groups[0])
    if allowed is not None or (on_one_host and _suits_lbfgs(task, solver, numpy_can_sum)):
        whole_tables = CliqueEngine(BlockIDAL(solver), may_use_slots=False)
        return LBFGSLearner(None if numpy_can_sum else _engine(HOST, task, whole_tables), tolerance, allowed)
    if not whole_graph:
        return cliques
    in_numpy = numpy_can_sum and (task.num_entries < _FEW_TO_COMPILE or not runs_on_accelerator())
    return SDCALearner(solver, in_chains=in_chains, in_numpy=in_numpy)


def _engine(backend: Backend, task: Task, cliques: CliqueEngine) -> Engine:
    """Choose the engine of a task's entropy, which is `cliques` if no other takes it."""
    # Messages solve all entropies that are made of Shannon's, but a known forest needs only two passes.
    takes_messages = type(task.entropy) in KINDS and task.counts is None
    if takes_messages and (isinstance(task.entropy, Shannon) or not is_forest(task)):
        return MessageEngine()
    if not isinstance(task.entropy, WholeGraphEntropy):
        return cliques
    if _needs_elimination(task) or (backend is HOST and is_small(task)):
        return ExactEngine()
    return ForestEngine()


def _clique_engine(task: Task, solver: IDAL | UserSolver, slots: Any) -> CliqueEngine:
    steps: CliqueSolver = BlockIDAL(solver) if isinstance(solver, IDAL) else plain_solver(solver)
    if not task.is_pairwise:
        for refused, cause, advice in (
            (
                not task.entropy._any_clique,
                type(task.entropy).__name__,
                "Use Gini, Shearer, Shannon, Bethe or Exact.",
            ),
            (not isinstance(solver, IDAL), type(solver).__name__, "Use solver=dalcrf.IDAL()."),
            (slots is not None, "slots", "Leave it out."),
        ):
            if refused:
                raise ValueError(f"{cause} is for nodes and edges, and cannot take other factors. {advice}")
    if slots is not None:
        steps = given_store(steps, task.entropy, as_count(slots, "slots", 4), task.num_labels)
    return CliqueEngine(steps, may_use_slots=slots is None and task.is_pairwise)


def _suits_lbfgs(task: Task, solver: IDAL, on_chains: bool) -> bool:
    """SDCA needs many examples, compiling unless they are chains, and dense features of a moderate size."""
    numbers = task.num_nodes * task.num_labels + task.num_weights
    if on_chains and solver.blocks is None and numbers <= _FEW_NUMBERS:
        return True
    if not isinstance(task.entropy, WholeGraphEntropy | Shannon):
        return False
    dense = (group.features for group in task.cliques if not isinstance(group.features, SparseRows))
    if any(
        np.einsum("nf,nf->f", rows, rows).max(initial=0) > _LARGE_FEATURE**2 * len(rows) for rows in dense
    ):
        return True
    nodes, edges = (np.count_nonzero(group.weight) for group in task.cliques[:2])
    has_few_examples = nodes - edges < min(_FEW_EXAMPLES, nodes / _LONG_EXAMPLE)
    return (
        isinstance(task.entropy, WholeGraphEntropy)
        and (has_few_examples or (is_small(task) and not on_chains))
        and task.num_weights < _FEW_WEIGHTS
        and is_forest(task)
    )


def _needs_elimination(task: Task) -> bool:
    """Say whether the task is to be solved exactly, and may have loops."""
    if not isinstance(task.entropy, Exact):
        return False
    if is_traced(task.scopes):
        raise TypeError(
            "Exact plans from the edges and the factors' nodes, so they cannot be traced. Close over them as "
            "NumPy arrays, or use dalcrf.TreeReweighted(), which is exact on chains and trees."
        )
    return not is_forest(task)


def plan_sampling(task: Task) -> EliminationPlan | None:
    """Plan to draw by elimination, or return None for a forest, which traced edges alone are taken to be."""
    if (task.is_pairwise and is_traced(task.edges)) or not _needs_elimination(task):
        return None
    # Draws read the same conditionals as the logarithms of the marginals do.
    return ExactEngine().plan_inference(backend_for(task), task, Wanted.LOGARITHMS).plan


def is_short_chain(task: Task, count: int) -> bool:
    """Say whether a task is one chain, of which NumPy lists so many labellings before XLA would compile."""
    is_quick = is_small(task) and count * task.num_entries <= _FEW_TO_COMPILE
    return is_quick and is_chain(task.edges, task.num_nodes)


def choose_entropy(
    graph: Graph, weight: PerClique, num_labels: int, *, latent: bool, slots: int | None = None
) -> Entropy:
    """Choose the default of the estimators and of `fit_latent`, from the shape of the examples.

    Args:
        weight: Each node's weight, which is 0 if it is masked.
        latent: Whether a node that is not masked has no single label.
    """
    if slots is not None:
        return Gini()
    groups = [live_edges(as_array(scopes), weight > 0) for scopes in graph.scopes]
    pairs = links(*groups)
    first, second = weight[pairs[pairs[:, 0] >= 0]].T
    if (first != second).any():
        return Shearer()
    if not wide_nodes(groups, len(weight), num_labels).any():
        return Exact()
    return TreeReweighted() if latent and not graph.factors else Shearer()


def is_forest(task: Task) -> bool:
    """Say whether the task is known to have only nodes and edges, with no loop. A repeated edge is a loop."""
    if not task.is_pairwise or is_traced(task.edges):
        return False
    return (
        _lie_in_chains(task)
        or not with_loops([live_edges(task.edges, possibly(task.weight > 0))], task.num_nodes).any()
    )


def _lie_in_chains(task: Task) -> bool:
    """Say whether the task is known to have only nodes and edges, and each edge joins a node to the next."""
    if not task.is_pairwise or is_traced(task.edges):
        return False
    first, second = task.edges[task.rows_within(possibly(task.weight > 0))[1]].T
    return bool(len(first) and (second == first + 1).all() and np.bincount(first).max() == 1)


def scopes_of(edges: EdgeList, factors: Sequence[Fixed], mask: Mask) -> list[Scopes] | None:
    """Return the nodes of the edges and of the factors that may be live, or None if they are traced."""
    groups = [edges, *(scopes for group in factors for scopes in _scopes_by_length(group, mask))]
    if is_traced(groups):
        return None
    return [live_edges(as_array(scopes), possibly(as_array(mask))) for scopes in groups]


def too_wide(edges: EdgeList, factors: Sequence[Fixed], mask: Mask, labels: int) -> Mask:
    """Mark the nodes of the components that `Exact` should not be asked for."""
    sizes = np.full(len(mask), labels)
    chains = []
    tabled = []
    for group in factors:
        sums = as_partial_sums(group, factors, mask, labels, LARGEST_ROW)
        if sums is None:
            tabled.append(group)
        else:
            chains.append(sums.scopes(len(sizes)))
            sizes = np.append(sizes, sums.sizes)
    groups = scopes_of(edges, tabled, mask)
    if groups is None:
        return np.ones(len(mask), bool)
    groups += chains
    wide = wide_nodes(groups, len(sizes), sizes, entries_in_all=_ENTRIES_TO_PREDICT)
    counts = [group for group in tabled if isinstance(group, Count)]
    for nodes in itertools.chain(*(_scopes_by_length(group, mask) for group in counts)):
        if labels ** nodes.shape[1] > LARGEST_ROW:
            wide |= spread_over_components(np.isin(np.arange(len(sizes)), nodes), groups)
    # A traced mask could not hide the wide components from the plan for the others.
    return wide[: len(mask)] | (is_traced(mask) and wide.any())


def _scopes_by_length(group: Fixed, mask: Mask) -> list[Tensor]:
    """List a group's rows by their length, without what pads a constraint or is masked in one."""
    if isinstance(group, Table) or is_traced(group.nodes, mask):
        return [namespace(group.nodes, mask).asarray(group.nodes)]
    nodes = np.sort(
        np.where(np.append(mask, False)[group.nodes.clip(-1, len(mask))], group.nodes, -1), axis=1
    )
    lengths = (nodes >= 0).sum(1)
    return [nodes[lengths == length, -length:] for length in np.unique(lengths[lengths > 0])]
