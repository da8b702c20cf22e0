"""The best labelling by integer programming, and the value of its linear relaxation, both from SciPy.

Both take node scores [nodes, K], edge scores [edges, K, K] or [K, K], and edges [edges, 2] without padding.
A score of −inf forbids a label or a pair.
"""

import numpy as np
import scipy.optimize
from scipy import sparse


def best_labelling(
    node_scores: np.ndarray, edge_scores: np.ndarray, edges: np.ndarray, *, seconds: float = np.inf
) -> tuple[np.ndarray, float]:
    """Return a labelling that is proved best, and its score. Raise if the proof takes more than `seconds`."""
    costs, matrix, totals, upper = _local_polytope(node_scores, edge_scores, edges)
    entries = np.size(node_scores)
    result = scipy.optimize.milp(
        costs,
        integrality=np.arange(len(costs)) < entries,  # One-hot nodes make their edges one-hot.
        bounds=(0, upper),
        constraints=(matrix, totals, totals),
        options={"mip_rel_gap": 0, "time_limit": seconds},
    )
    score = _maximum(result)
    return result.x[:entries].reshape(np.shape(node_scores)).argmax(axis=1), score


def relaxation_value(node_scores: np.ndarray, edge_scores: np.ndarray, edges: np.ndarray) -> float:
    """Return the maximum of ⟨θ, μ⟩ over the local polytope, which no labelling exceeds."""
    costs, matrix, totals, upper = _local_polytope(node_scores, edge_scores, edges)
    bounds = np.column_stack([np.zeros_like(upper), upper])
    return _maximum(scipy.optimize.linprog(costs, A_eq=matrix, b_eq=totals, bounds=bounds))


def _local_polytope(
    node_scores: np.ndarray, edge_scores: np.ndarray, edges: np.ndarray
) -> tuple[np.ndarray, sparse.csr_array, np.ndarray, np.ndarray]:
    """Return the costs, equations and upper bounds of the node tables followed by the edge tables."""
    (nodes, labels), edges = np.shape(node_scores), np.asarray(edges, int).reshape(-1, 2)
    edge_scores = np.broadcast_to(edge_scores, (len(edges), labels, labels))
    scores = np.concatenate([np.ravel(node_scores), edge_scores.ravel()], dtype=float)

    each_node, same, total = sparse.eye_array(nodes, format="csr"), np.eye(labels), np.ones((1, labels))
    margins = np.concatenate([np.kron(same, total), np.kron(total, same)])
    matrix = sparse.block_array(
        [
            [sparse.kron(each_node, total), None],
            [
                -sparse.kron(each_node[edges.ravel()], same),
                sparse.kron(sparse.eye_array(len(edges)), margins),
            ],
        ],
        format="csr",
    )
    allowed = ~np.isneginf(scores)
    return -np.where(allowed, scores, 0), matrix, 1.0 * (np.arange(matrix.shape[0]) < nodes), 1.0 * allowed


def _maximum(result: scipy.optimize.OptimizeResult) -> float:
    if not result.success:
        raise RuntimeError(f"HiGHS proved no optimum: {result.message}")
    return -float(result.fun)
