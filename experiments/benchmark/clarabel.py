"""The dual as a quadratic programme, solved by Clarabel. It takes one type, no masks and Gini with γ = 1."""

import cvxpy as cp
import numpy as np

from experiments.benchmark.clock import Time, timed
from experiments.common.workloads import Workload


def solve(work: Workload, tolerance: float) -> tuple[float, Time]:
    """Return the optimum, and the time in the solver alone, without cvxpy's work."""
    graph, count = work.graph, work.labels.max() + 1
    first, second = graph.edges.T
    nodes = cp.Variable((graph.num_nodes, count), nonneg=True)
    edges = cp.Variable((graph.num_edges, count**2), nonneg=True)
    node_errors = graph.node_features.T @ (nodes - np.eye(count)[work.labels])
    edge_errors = graph.edge_features.T @ (
        edges - np.eye(count**2)[work.labels[first] * count + work.labels[second]]
    )
    entropy = graph.num_nodes + graph.num_edges - cp.sum_squares(nodes) - cp.sum_squares(edges)
    squares = cp.sum_squares(node_errors) + cp.sum_squares(edge_errors)
    rows, columns = np.kron(np.eye(count), np.ones((count, 1))), np.kron(np.ones((count, 1)), np.eye(count))
    problem = cp.Problem(
        cp.Maximize(entropy - squares / (2 * work.options["regularization"])),
        [cp.sum(nodes, axis=1) == 1, edges @ rows == nodes[first], edges @ columns == nodes[second]],
    )
    settings = {"tol_gap_rel": tolerance, "tol_feas": tolerance}
    # The default backend of cvxpy 1.10 takes memory quadratic in the edges to build this: over 24 GB.
    program, chain, inverse = problem.get_problem_data("CLARABEL", canon_backend="CPP", solver_opts=settings)
    solution, time = timed(lambda: chain.solve_via_data(problem, program, solver_opts=settings))
    problem.unpack_results(solution, chain, inverse)
    return problem.value, time
