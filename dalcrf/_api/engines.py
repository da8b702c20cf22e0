"""Which engine answers, and which entropy a user gets who names none."""

from typing import Any, NamedTuple

import numpy as np

from dalcrf._api.checks import as_count
from dalcrf._data.arrays import as_array, is_traced, possibly
from dalcrf._data.graph import Graph, links
from dalcrf._data.segments import components
from dalcrf._data.shapes import EdgeList, Mask, PerClique, Scalar
from dalcrf._data.sparse import SparseRows
from dalcrf._elimination.engine import ExactEngine, live_edges
from dalcrf._elimination.width import wide_nodes
from dalcrf._idal.cliques import CliqueSolver
from dalcrf._idal.engine import CliqueEngine
from dalcrf._idal.plain import UserSolver, plain_solver
from dalcrf._idal.solver import IDAL, BlockIDAL
from dalcrf._idal.stores import given_store
from dalcrf._likelihood.engine import LikelihoodEngine
from dalcrf._messages.engine import KINDS, MessageEngine
from dalcrf._method.entropies import Bethe, Exact, Gini, Shannon, Shearer, TreeReweighted, WholeGraphEntropy
from dalcrf._method.entropy import Entropy
from dalcrf._method.task import Task
from dalcrf._runtime.engine import Engine
from dalcrf._trees.engine import TreeEngine

_FEW_EXAMPLES, _LONG, _FEW_WEIGHTS = 32, 200, 1e6
_LARGE = 30.0  # The root mean square of a feature.


class Learning(NamedTuple):
    """What a fit asks of its engine.

    Attributes:
        on_one_host: Whether it runs outside a trace, and on no mesh.
        allowed: [nodes, K], if labels are to be summed over.
    """

    solver: IDAL | UserSolver
    tolerance: Scalar
    on_one_host: bool
    allowed: Mask | None = None


def choose_engine(task: Task, slots: Any, learning: Learning | None = None) -> Engine:
    """Choose for an inference or for a fit, and refuse the options that the choice cannot take."""
    if learning is not None and isinstance(task.entropy, Bethe):
        raise ValueError(
            "Bethe is not concave, so a fit could prove nothing. Learn with dalcrf.TreeReweighted() or "
            "dalcrf.Shearer(), or minimise loss under Bethe with an optimiser of your own."
        )
    solver = IDAL() if learning is None else learning.solver
    steps: CliqueSolver = BlockIDAL(solver) if isinstance(solver, IDAL) else plain_solver(solver)
    if not task.is_pairwise:
        _refuse_pairwise_options(task.entropy, solver, slots)
    if slots is not None:
        steps = given_store(steps, task.entropy, as_count(slots, "slots", 4), task.num_labels)
    engine: Engine = CliqueEngine(steps, may_use_slots=slots is None and task.is_pairwise)
    if learning is not None and not isinstance(solver, IDAL):
        extras = task.regulariser.l1, learning.allowed
        if isinstance(task.entropy, WholeGraphEntropy) or any(extra is not None for extra in extras):
            raise ValueError(
                f"{type(solver).__name__} steps on single cliques, so it cannot take Exact, TreeReweighted, "
                "l1 or missing labels. Use solver=dalcrf.IDAL()."
            )
        return engine
    assert isinstance(solver, IDAL)
    if (learning is None or learning.allowed is not None) and _suits_messages(task):
        engine = MessageEngine()
    elif isinstance(task.entropy, WholeGraphEntropy):
        engine = ExactEngine() if needs_elimination(task) else TreeEngine(solver.proximal, solver.blocks)
    if learning is None:
        return engine
    if learning.allowed is not None and isinstance(engine, CliqueEngine):
        engine = CliqueEngine(BlockIDAL(solver), may_use_slots=False)
    if (
        learning.allowed is not None
        or isinstance(engine, ExactEngine)
        or (learning.on_one_host and _suits_lbfgs(task))
    ):
        return LikelihoodEngine(engine, learning.tolerance, learning.allowed)
    return engine


def _refuse_pairwise_options(entropy: Entropy, solver: IDAL | UserSolver, slots: Any) -> None:
    for refused, cause, advice in (
        (not entropy._any_clique, type(entropy).__name__, "Use Gini, Shearer, Shannon, Bethe or Exact."),
        (not isinstance(solver, IDAL), type(solver).__name__, "Use solver=dalcrf.IDAL()."),
        (slots is not None, "slots", "Leave it out."),
    ):
        if refused:
            raise ValueError(f"{cause} is for nodes and edges, and cannot take other factors. {advice}")


def _suits_messages(task: Task) -> bool:
    """Messages solve all entropies that are made of Shannon's, but a known forest needs only two passes."""
    if type(task.entropy) not in KINDS or task.counts is not None:
        return False
    if isinstance(task.entropy, Shannon) or not task.is_pairwise or is_traced(task.graph.edges):
        return True
    return not is_forest(task.graph.edges, possibly(task.weight > 0))


def _suits_lbfgs(task: Task) -> bool:
    """SDCA needs many examples, and in float32 it needs dense features of a moderate size."""
    graph = task.graph
    live = task.weight > 0
    if not isinstance(task.entropy, WholeGraphEntropy | Shannon):
        return False
    dense = (rows for rows in (graph.node_features, graph.edge_features) if not isinstance(rows, SparseRows))
    if any(np.einsum("nf,nf->f", rows, rows).max(initial=0) > _LARGE**2 * len(rows) for rows in dense):
        return True
    trees = live.sum() - np.count_nonzero(task.edge_weight())
    few = trees < min(_FEW_EXAMPLES, live.sum() / _LONG) and sum(task.sizes().weights) < _FEW_WEIGHTS
    return isinstance(task.entropy, WholeGraphEntropy) and few and is_forest(graph.edges, live)


def needs_elimination(task: Task) -> bool:
    """Say whether the task is to be solved exactly, and may have loops."""
    if not isinstance(task.entropy, Exact):
        return False
    if is_traced(task.graph.scopes):
        raise TypeError(
            "Exact plans from the edges and the factors' nodes, so they cannot be traced. Close over them as "
            "NumPy arrays, or use dalcrf.TreeReweighted(), which is exact on chains and trees."
        )
    return not task.is_pairwise or not is_forest(task.graph.edges, possibly(task.weight > 0))


def choose_entropy(
    graph: Graph, weight: PerClique, num_labels: int, *, latent: bool, slots: int | None = None
) -> Entropy:
    """Choose the default of the estimators and of `fit_latent`, from the shape of the examples.

    Args:
        weight: Each node's, 0 if it is masked.
        latent: Whether a node that is not masked has no single label.
    """
    if slots is not None:
        return Gini()
    groups = [live_edges(as_array(own), weight > 0) for own in graph.scopes]
    pairs = links(*groups)
    first, second = weight[pairs[pairs[:, 0] >= 0]].T
    if (first != second).any():
        return Shearer()
    forest = not graph.factors and is_forest(groups[0], weight > 0)
    if forest or not wide_nodes(groups, len(weight), num_labels).any():
        return Exact()
    return TreeReweighted() if latent and not graph.factors else Shearer()


def is_forest(edges: EdgeList, live: Mask) -> bool:
    """Say whether the concrete edges between live nodes form no loop. A repeated edge is one."""
    first, second = edges.T
    if (first < second).all() and (second[1:] > second[:-1]).all():  # As in chains.
        return True
    kept = live_edges(edges, live)[:, 0] >= 0
    return bool(kept.sum() == len(live) - 1 - components(edges, kept, len(live)).max(initial=-1))
