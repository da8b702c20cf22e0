"""The problems as cvxpy programs, and enumeration. They share no code with the package, and use float64."""

import warnings
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
import scipy.linalg
import scipy.sparse.csgraph
import scipy.special

import dalcrf

_TOLERANCES = 1e-10, 1e-8, 1e-7  # Half of the programs with Shannon's entropy cannot reach the first.


class Unsolved(Exception):
    """Clarabel did not reach its accuracy."""


def shearers_shares(count: int, cliques: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the share of each node's entropy, and of each clique's."""
    degrees = [sum(node in clique for clique in cliques) for node in range(count)]
    shares = np.array([1 / (1 + max(degrees[node] for node in clique)) for clique in cliques])
    left = [
        1 - sum(a for a, clique in zip(shares, cliques, strict=True) if node in clique)
        for node in range(count)
    ]
    return np.array(left), shares


class Solution(NamedTuple):
    """A maximum, how far Clarabel may have missed it, and the node and edge tables."""

    value: float
    accuracy: float
    nodes: np.ndarray
    edges: np.ndarray


class Polytope:
    """The local polytope of the live cliques, with a row per table, and their weighted entropy."""

    def __init__(self, count: int, edges: np.ndarray, weight: np.ndarray, entropy: Any) -> None:
        edges, self.count = np.reshape(edges, (-1, 2)).astype(int), count
        self.live = weight > 0, (edges >= 0).all(1) & (weight[edges] > 0).all(1)
        self.ends = np.cumsum(self.live[0])[edges[self.live[1]]] - 1
        self.weights = weight[self.live[0]], weight[edges[self.live[1]]].mean(1)
        self.tables = [
            cp.Variable((len(a), size), nonneg=True)
            for a, size in zip(self.weights, (count, count**2), strict=True)
            if len(a)
        ]
        self.sums = np.kron(np.eye(count), np.ones((count, 1))), np.kron(np.ones((count, 1)), np.eye(count))
        self.constraints = [cp.sum(self.tables[0], axis=1) == 1]
        for table in self.tables[1:]:
            # The last column sum follows from the others, and Clarabel is more exact without it.
            first, second = (self.tables[0][own] for own in self.ends.T)
            self.constraints += [
                table @ self.sums[0] == first,
                table @ self.sums[1][:, :-1] == second[:, :-1],
            ]
        self.entropy = 0 if entropy is None else float(entropy.strength) * self._entropy(entropy)

    def linear(self, scores: Any) -> tuple[Any, float]:
        """Return ⟨scores, μ⟩ less a constant, and that constant. Scores below -1e15 forbid their entry."""
        objective, constant = 0, 0.0
        for table, own, live, weight in zip(self.tables, scores, self.live, self.weights, strict=False):
            own = np.asarray(own, float)[live].reshape(table.shape)
            forbidden, best = own < -1e15, own.max(1)
            if forbidden.any():
                self.constraints.append(table[forbidden] == 0)
            objective += cp.sum(
                cp.multiply(weight[:, None] * np.where(forbidden, 0, own - best[:, None]), table)
            )
            constant += weight @ best
        return objective, constant

    def maximise(self, objective: Any, constant: float = 0.0, unit: float = 1.0) -> Solution:
        """Maximise an objective whose terms are about as large as `unit`."""
        problem = cp.Problem(cp.Maximize(objective / unit), self.constraints)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for tolerance in _TOLERANCES:
                settings = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), tolerance)
                try:
                    problem.solve(solver="CLARABEL", warm_start=False, **settings)
                except cp.SolverError:
                    continue
                if problem.status == "infeasible":
                    return Solution(-np.inf, 0.0, np.zeros(0), np.zeros(0))
                if problem.status == "optimal":
                    nodes, *edges = (table.value for table in self.tables)
                    edges = np.reshape(edges, (-1, self.count, self.count))
                    # `problem.value` is found anew at the tables, and is -inf if one rounds to below 0.
                    value = problem.solution.opt_val
                    error = 20 * tolerance * unit * (abs(value) + len(nodes) + len(edges))
                    return Solution(unit * value + constant, error + 1e-14 * abs(constant), nodes, edges)
        raise Unsolved

    def _entropy(self, entropy: Any) -> Any:
        sides = list(zip(self.tables, self.weights, strict=False))
        if isinstance(entropy, dalcrf.Shearer):
            on_nodes, on_edges = shearers_shares(len(self.weights[0]), list(self.ends))
            sides = [
                (table, weight * share)
                for (table, weight), share in zip(sides, (on_nodes, on_edges), strict=False)
            ]
        if isinstance(entropy, dalcrf.Shannon):
            return sum(weight @ cp.sum(cp.entr(table), axis=1) for table, weight in sides)
        if isinstance(entropy, dalcrf.Gini):
            return sum(_impurity(table, weight) for table, weight in sides)
        if isinstance(entropy, dalcrf.TreeReweighted):
            return self._conditional_entropies()
        count, epsilon = self.count, float(entropy.epsilon)
        chance = 1 / (1 + np.bincount(self.ends.ravel(), minlength=len(self.weights[0])))
        total = _impurity(self.tables[0], self.weights[0] * count * chance)
        for table, weight in sides[1:]:
            # The edges' quadratic form is a sum of one for each end, both positive definite.
            for sums, given in zip(self.sums, chance[self.ends].T[::-1], strict=True):
                root = np.linalg.cholesky(count**2 * np.eye(count**2) - epsilon * count * sums @ sums.T)
                scaled = cp.multiply(np.sqrt(weight * given)[:, None], table @ root)
                total += (count**2 - epsilon * count) * (weight @ given) - cp.sum_squares(scaled)
        return total

    def _conditional_entropies(self) -> Any:
        """Add each root's entropy to each other node's mean entropy given one earlier neighbour."""
        nodes, weight, (first, second) = self.tables[0], self.weights[0], self.ends.T
        distances = scipy.sparse.csgraph.shortest_path(_adjacency(self.ends, len(weight)), directed=False)
        depth = distances[np.isfinite(distances).argmax(1), np.arange(len(weight))]
        forward = (depth[first] < depth[second]) | ((depth[first] == depth[second]) & (first < second))
        total = weight[depth == 0] @ cp.sum(cp.entr(nodes[depth == 0]), axis=1)
        later = np.where(forward, second, first)
        shares = weight[later] / np.bincount(later)[later]
        for own, earlier, sums in zip((forward, ~forward), (first, second), self.sums, strict=True):
            if own.any():
                given = nodes[earlier[own]] @ sums.T
                total -= shares[own] @ cp.sum(cp.rel_entr(self.tables[1][own], given), axis=1)
        return total


def infer(
    node_scores: Any, edge_scores: Any, edges: Any, entropy: Any = None, weight: Any = None
) -> Solution:
    """Maximise ⟨θ, μ⟩ + h(μ). With no entropy, this is the linear relaxation."""
    nodes, count = np.shape(node_scores)
    polytope = Polytope(
        count, edges, np.ones(nodes) if weight is None else np.asarray(weight, float), entropy
    )
    scores = node_scores, np.broadcast_to(edge_scores, (len(edges), count, count))
    objective, constant = polytope.linear(scores)
    return polytope.maximise(objective + polytope.entropy, constant, _unit(polytope, scores, entropy))


def learn(
    graph: dalcrf.Graph,
    labels: np.ndarray,
    *,
    regularization: float = 1.0,
    entropy: Any = dalcrf.Gini(1.0),
    pairwise: Any = "full",
    sample_weight: Any = None,
    margin: Any = 0,
    at: Any = None,
) -> tuple[Solution, list[np.ndarray]]:
    """Return the optimum and its weights, or with `at` the objective of those weights."""
    count = labels.max() + 1 if graph.node_offsets is None else graph.node_offsets.shape[1]
    weight = (
        (labels >= 0) * graph.node_mask * np.asarray(1 if sample_weight is None else sample_weight, float)
    )
    polytope = Polytope(count, graph.edges, weight, entropy)
    eye = np.eye(count)
    regularization = float(regularization)
    first, second = labels[graph.edges].T
    truths = eye[labels], np.eye(count**2)[first * count + second]
    offsets = (margin if np.ndim(margin) else margin * (1 - eye))[labels].astype(float)
    offsets = offsets + (0 if graph.node_offsets is None else graph.node_offsets)
    features = [_by_type(graph, kind) for kind in ("node", "edge")]

    def against_truth(scores: list[np.ndarray]) -> list[np.ndarray]:
        return [s - np.where(y > 0, s, 0).sum(1, keepdims=True) for s, y in zip(scores, truths, strict=False)]

    if at is not None:
        at = [np.asarray(w, float) for w in at]
        scores = [x @ w.reshape(x.shape[1], -1) for x, w in zip(features, at, strict=True)]
        scores = against_truth([scores[0] + against_truth([offsets])[0], scores[1]])
        objective, constant = polytope.linear(scores)
        constant += regularization / 2 * sum((w**2).sum() for w in at)
        return polytope.maximise(objective + polytope.entropy, constant, _unit(polytope, scores, entropy)), at

    objective, constant = polytope.linear(against_truth([offsets]))
    unit = _unit(polytope, [offsets], entropy)
    ties = [np.full(features[0].shape[1], "full"), np.resize(pairwise, features[1].shape[1])]
    weights, found = [np.zeros((x.shape[1], y.shape[1])) for x, y in zip(features, truths, strict=True)], []
    for side, table in enumerate(polytope.tables):
        live = polytope.live[side]
        for name in np.unique(ties[side]):
            # Through the features' singular vectors, the program is well scaled whatever their size.
            columns, subspace = ties[side] == name, _subspace(name, count, table.shape[1])
            rows = polytope.weights[side][:, None] * features[side][live][:, columns]
            left, sizes, right = np.linalg.svd(rows / np.sqrt(regularization * unit), full_matrices=False)
            part, shrink = cp.Variable((len(sizes), subspace.shape[1])), 1 / np.maximum(sizes, 1)
            errors = ((sizes * shrink)[:, None] * left.T) @ (table - truths[side][live]) @ subspace
            polytope.constraints.append(cp.multiply(shrink[:, None], part) == errors)
            objective -= unit * cp.sum_squares(part) / 2
            found.append((side, columns, right, part, subspace))
    solution = polytope.maximise(objective + polytope.entropy, constant, unit)
    for side, columns, right, part, subspace in found:
        weights[side][columns] = -np.sqrt(unit / regularization) * right.T @ part.value @ subspace.T
    shapes = (graph.num_node_types, -1, count), (graph.num_edge_types, -1, count, count)
    return solution, [w.reshape(shape) for w, shape in zip(weights, shapes, strict=True)]


def scores_of(node_scores: Any, edge_scores: Any, edges: Any, labellings: Any) -> np.ndarray:
    """Score each row of `labellings`."""
    nodes = np.asarray(node_scores, float)
    edges = np.reshape(edges, (-1, 2)).astype(int)
    labellings = np.asarray(labellings)
    tables = np.broadcast_to(np.asarray(edge_scores, float), (len(edges), *nodes.shape[1:] * 2))
    on_edges = tables[np.arange(len(edges)), labellings[..., edges[:, 0]], labellings[..., edges[:, 1]]]
    return nodes[np.arange(len(nodes)), labellings].sum(-1) + on_edges.sum(-1)


def best_score(node_scores: Any, edge_scores: Any, edges: Any) -> float:
    """Try every labelling."""
    return float(scores_of(node_scores, edge_scores, edges, labellings(*np.shape(node_scores))).max())


def log_partition(node_scores: Any, edge_scores: Any, edges: Any, temperature: float) -> Solution:
    """Sum over every labelling. The edges' tables are left out."""
    every, count = labellings(*np.shape(node_scores)), np.shape(node_scores)[1]
    scores = scores_of(node_scores, edge_scores, edges, every) / temperature
    value, chances = temperature * scipy.special.logsumexp(scores), scipy.special.softmax(scores)
    nodes = np.tensordot(chances, np.eye(count)[every], 1)
    return Solution(value, 1e-14 * (abs(value) + temperature) if value > -np.inf else 0, nodes, np.zeros(0))


def labellings(nodes: int, count: int) -> np.ndarray:
    """List them all, one to a row."""
    return np.indices((count,) * nodes).reshape(nodes, -1).T


def components(edges: np.ndarray, nodes: int) -> np.ndarray:
    """Number each node's connected component. A row of -1 is padding."""
    return scipy.sparse.csgraph.connected_components(_adjacency(edges, nodes), directed=False)[1]


def _adjacency(edges: np.ndarray, nodes: int) -> np.ndarray:
    joined = np.zeros((nodes, nodes))
    joined[tuple(edges[edges[:, 0] >= 0].T)] = 1
    return joined


def _impurity(table: Any, weight: np.ndarray) -> Any:
    return weight.sum() - cp.sum_squares(cp.multiply(np.sqrt(weight)[:, None], table))


def _unit(polytope: Polytope, scores: Any, entropy: Any) -> float:
    """Return the size of the larger of the entropy and the differences of scores, weighted."""
    spreads = [0.0 if entropy is None else float(entropy.strength)]
    for own, live in zip(scores, polytope.live, strict=False):
        own = np.asarray(own, float).reshape(len(live), -1 if len(live) else 1)[live]
        spreads.append(np.max(own.max(1, keepdims=True) - own, where=own > -1e15, initial=0) / 10)
    return max(spreads) * polytope.weights[0].mean() or 1.0


def _by_type(graph: dalcrf.Graph, kind: str) -> np.ndarray:
    """Give each type of clique its own columns of features."""
    rows, types = getattr(graph, f"{kind}_features"), getattr(graph, f"{kind}_types")
    rows = np.asarray(rows.tocsr().toarray() if hasattr(rows, "tocsr") else rows, float)
    count = getattr(graph, f"num_{kind}_types")
    return (np.eye(count)[types][:, :, None] * rows[:, None]).reshape(len(rows), count * rows.shape[1])


def _subspace(name: str, count: int, size: int) -> np.ndarray:
    """Return an orthonormal basis of the flattened tables that a tie allows."""
    if name == "full":
        return np.eye(size)
    swap = np.eye(size).reshape(count, count, size).swapaxes(0, 1).reshape(size, size)
    spans = {"symmetric": np.eye(size) + swap, "antisymmetric": np.eye(size) - swap}
    return scipy.linalg.orth(spans.get(name, np.eye(count).reshape(size, 1)))
