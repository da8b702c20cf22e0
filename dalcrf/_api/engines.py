"""Which engine answers, and which entropy a user gets who names none."""

from typing import Any

import numpy as np

from dalcrf._api.checks import as_count
from dalcrf._data.graph import Graph
from dalcrf._data.segments import components, links
from dalcrf._data.shapes import EdgeList, Mask, PerClique, Scalar, as_array, is_traced, possibly
from dalcrf._data.sparse import SparseRows
from dalcrf._elimination.engine import ExactEngine, is_small
from dalcrf._elimination.pieces import live_edges, wide_nodes
from dalcrf._forests.engine import ForestEngine
from dalcrf._idal.base import CliqueSolver, UserSolver, plain_solver
from dalcrf._idal.engine import CliqueEngine
from dalcrf._idal.slots import given_store
from dalcrf._idal.solver import IDAL, BlockIDAL
from dalcrf._kernels.platforms import runs_on_accelerator
from dalcrf._learning.learners import LBFGSLearner, SDCALearner
from dalcrf._learning.oracles import EVALUATIONS
from dalcrf._learning.packing import lie_in_chains
from dalcrf._messages.engine import KINDS, MessageEngine
from dalcrf._method.entropies import Bethe, Exact, Gini, Shannon, Shearer, TreeReweighted, WholeGraphEntropy
from dalcrf._method.entropy import Entropy
from dalcrf._planning.task import Task, are_alike
from dalcrf._runtime.engine import HOST, Backend, Engine
from dalcrf._runtime.placement import Learner, Placement

_FEW_EXAMPLES, _LONG, _FEW_WEIGHTS = 32, 200, 1e6
_LARGE = 30.0  # The root mean square of a feature.


_FEW_FOR_A_DEVICE = 1 << 24  # On chains with fewer entries in all, NumPy beats an accelerator's compiling.


def choose_engine(
    backend: Backend, task: Task, slots: Any = None, solver: IDAL | UserSolver = IDAL()
) -> Engine:
    """Choose what infers, and refuse the options that the choice cannot take."""
    cliques = _clique_engine(task, solver, slots)
    if _suits_messages(task):
        return MessageEngine()
    if not isinstance(task.entropy, WholeGraphEntropy):
        return cliques
    if needs_elimination(task) or (backend is HOST and is_small(task)):
        return ExactEngine()
    return ForestEngine()


def choose_learner(
    placement: Placement,
    task: Task,
    slots: Any,
    solver: IDAL | UserSolver,
    tolerance: Scalar,
    allowed: Mask | None,
) -> Learner:
    """Choose what learns, likewise. If labels are to be summed over, `allowed` is [nodes, K]."""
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
    eliminates = needs_elimination(task)
    on_chains = (
        on_one_host and whole_graph and not eliminates and lie_in_chains(task) and are_alike(task.groups[0])
    )
    if allowed is not None or (on_one_host and (eliminates or _suits_lbfgs(task, on_chains))):
        engine = choose_engine(HOST, task, solver=solver)
        if isinstance(engine, ExactEngine):
            engine = ExactEngine(evaluations=EVALUATIONS)
        elif isinstance(engine, CliqueEngine):
            engine = engine.replace(may_use_slots=False)
        return LBFGSLearner(engine, tolerance, allowed)
    if not whole_graph:
        return cliques
    in_numpy = on_chains and (task.num_entries < _FEW_FOR_A_DEVICE or not runs_on_accelerator())
    return SDCALearner(
        proximal=solver.proximal, blocks=solver.blocks, eliminates=eliminates, in_numpy=in_numpy
    )


def _clique_engine(task: Task, solver: IDAL | UserSolver, slots: Any) -> CliqueEngine:
    steps: CliqueSolver = BlockIDAL(solver) if isinstance(solver, IDAL) else plain_solver(solver)
    if not task.is_pairwise:
        _refuse_pairwise_options(task.entropy, solver, slots)
    if slots is not None:
        steps = given_store(steps, task.entropy, as_count(slots, "slots", 4), task.num_labels)
    return CliqueEngine(steps, may_use_slots=slots is None and task.is_pairwise)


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
    if isinstance(task.entropy, Shannon) or not task.is_pairwise or is_traced(task.edges):
        return True
    return not is_forest(task.edges, possibly(task.weight > 0))


def _suits_lbfgs(task: Task, on_chains: bool) -> bool:
    """SDCA needs many examples, compiling unless they are chains, and dense features of a moderate size."""
    if not isinstance(task.entropy, WholeGraphEntropy | Shannon):
        return False
    dense = (group.features for group in task.cliques if not isinstance(group.features, SparseRows))
    if any(np.einsum("nf,nf->f", rows, rows).max(initial=0) > _LARGE**2 * len(rows) for rows in dense):
        return True
    live = task.weight > 0
    trees = live.sum() - np.count_nonzero(task.groups[0].weight)
    few = trees < min(_FEW_EXAMPLES, live.sum() / _LONG) or (is_small(task) and not on_chains)
    few = few and task.num_weights < _FEW_WEIGHTS
    return isinstance(task.entropy, WholeGraphEntropy) and few and is_forest(task.edges, live)


def needs_elimination(task: Task) -> bool:
    """Say whether the task is to be solved exactly, and may have loops."""
    if not isinstance(task.entropy, Exact):
        return False
    if is_traced(task.scopes):
        raise TypeError(
            "Exact plans from the edges and the factors' nodes, so they cannot be traced. Close over them as "
            "NumPy arrays, or use dalcrf.TreeReweighted(), which is exact on chains and trees."
        )
    return not task.is_pairwise or not is_forest(task.edges, possibly(task.weight > 0))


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
