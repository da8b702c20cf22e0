"""The two engines behind `infer`, each with its derivatives attached."""

from typing import NamedTuple

import numpy as np

from dalcrf._api.inference_task import Posed
from dalcrf._data.arrays import constant, pad_rows
from dalcrf._data.graph import at_nodes
from dalcrf._data.shapes import Count, EdgeRows, EndRows, NodeRows, Scalar
from dalcrf._kernels.slots import SlotTables
from dalcrf._kernels.tables import cliques_first
from dalcrf._messages.reweighted import Field, edge_tables
from dalcrf._messages.rounding import Scores
from dalcrf._messages.schedule import Schedule
from dalcrf._runtime.backends import Host, Trace
from dalcrf._solvers import inference
from dalcrf._solvers.inference import Request
from dalcrf._solvers.solver import BlockSolver
from dalcrf._solvers.trees import inference as tree_inference


class Maximum(NamedTuple):
    """The solution of a lowered task. `rounding` is what its value needs to stay a bound after the shift."""

    nodes: NodeRows
    edges: EdgeRows | SlotTables
    multipliers: EndRows
    value: Scalar
    rounding: Scalar
    gap: Scalar
    residual: Scalar
    unrepaired: Scalar
    epochs: Count
    status: Count


def over_cliques(
    backend: Host | Trace, posed: Posed, solver: BlockSolver, request: Request, with_tables: bool
) -> Maximum:
    """Solve by IDAL, for an entropy that is a sum over cliques."""
    task = posed.task.by_component()
    run, solved = inference.maximise(backend, *constant((task, solver, request)), posed.verdict)
    value, found = backend.optimal_value(task, solved, run.certificate.primal), run.certificate
    nodes, edges, _ = backend.optimum(task, solved) if with_tables else (None, None, None)
    if with_tables and solved.kept is not None:
        edges = SlotTables(edges, at_nodes(solved.kept, task.graph.edges.clip(0)), task.num_labels)
    gap = found.primal - found.dual + 2 * posed.rounding
    report = gap, found.residual, found.unrepaired, run.steps, run.status
    return Maximum(nodes, edges, solved.multipliers, value, posed.rounding, *report)


def over_trees(
    backend: Host | Trace, posed: Posed, plan: Schedule, request: Request, with_tables: bool
) -> Maximum:
    """Solve by messages, under `TreeReweighted`."""
    task, xp, strength = posed.task, backend.xp, posed.task.entropy.strength
    size, count, labels = task.graph.num_nodes, task.graph.num_edges, task.num_labels
    scores, weight = (
        Scores.of(task).padded(len(plan.root), len(plan.slot)),
        pad_rows(task.weight, len(plan.root)),
    )
    field = Field.of(plan, scores.nodes, scores.pairs, strength)
    solved = tree_inference.maximise(backend, *constant((task, field, request)), posed.verdict)
    solution = solved.beliefs, solved.messages

    nodes = edges = None
    if with_tables:
        tables = edge_tables(constant(field), solved.beliefs) if solved.tables is None else solved.tables
        nodes, edges = backend.marginals(field, solution, tables)
        nodes, edges = nodes[:size], cliques_first(plan.collect(edges))[:count]
    multipliers = xp.zeros((count * with_tables, 2, labels), weight.dtype)
    if with_tables and solved.messages is not None:
        multipliers += plan.collect(solved.messages).T[:count, None] * np.array([[1], [0]], weight.dtype)

    allowance, gap = (constant(strength * (weight * part).sum()) for part in (solved.rounding, solved.gaps))
    value = strength * backend.bound(field, weight, solution) + allowance
    rounding = posed.rounding * (allowance > 0)
    report = (
        gap + 2 * (allowance + rounding),
        solved.residual,
        solved.unrepaired,
        solved.epochs,
        solved.status,
    )
    return Maximum(nodes, edges, multipliers, value, rounding, *report)
