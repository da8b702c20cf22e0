"""One trial of tables over several nodes with hard constraints, or of the marginal likelihood."""

from typing import Any

import numpy as np
from scipy.special import logsumexp, softmax

import dalcrf
from experiments.soak import draws, factor_oracle, oracle
from experiments.soak.draws import LABELS, NODES, Form, Verdict


def trial(rng: np.random.Generator, form: Form, earlier: list[Any]) -> Verdict:
    """Infer under the form's entropy, or decode if it has none."""
    nodes, factors = factor_oracle.random_problem(rng.integers(2**31), constrained=form.storage == "counts")
    scale, well_scaled = (
        draws.scale(rng) if form.entropy in ("", "Exact") else (10 ** rng.uniform(-1, 1), True)
    )

    def scaled(scores: np.ndarray, forbidden: float) -> np.ndarray:
        return np.where(rng.random(scores.shape) < forbidden, -np.inf, scale * scores).astype(form.dtype)

    forbidden = rng.choice([0, 0.2]) * (form.entropy in ("", "Exact"))
    nodes = scaled(nodes, 0)
    factors = [
        own.replace(scores=scaled(own.scores, forbidden)) if hasattr(own, "scores") else own
        for own in factors
    ]
    every, scores = factor_oracle.enumerate_scores(nodes.astype(float), factors)
    rounding, feasible = 200 * np.finfo(form.dtype).eps * (scale + bool(form.entropy)), scores.max() > -np.inf
    if not form.entropy:
        out = dalcrf.decode(nodes, factors=factors)
        found = scores[np.ravel_multi_index(np.asarray(out.labels).clip(0), [LABELS] * len(nodes))]
        claims = {
            "bound": (scores.max() - 1e-9 * scale, float(out.bound)),
            "best": (scores.max() - rounding, found),
        }
    elif form.entropy == "Exact":
        out = dalcrf.infer(nodes, factors=factors, entropy=dalcrf.Exact())
        marginals = np.tensordot(softmax(scores), np.eye(LABELS)[every], 1)
        claims = {
            "log Z": (abs(float(out.value) - logsumexp(scores)), rounding),
            "marginals": (np.abs(out.nodes - marginals).max(), rounding),
        }
    else:
        out = dalcrf.infer(nodes, factors=factors, entropy=getattr(dalcrf, form.entropy)())
        value, marginals, _ = factor_oracle.relaxation(
            nodes, factors, shannon=form.entropy == "Shannon", shearer=form.entropy == "Shearer"
        )
        claims, feasible = {"value": (value - 1e-6 * (1 + abs(value)), float(out.value))}, value > -np.inf
        claims |= (
            {"marginals": (np.abs(out.nodes - marginals).max(), 0.02)} if out.converged and feasible else {}
        )
    if not feasible:
        return Verdict(well_scaled, out.status == "infeasible", ["converged, but infeasible"] * out.converged)
    return Verdict(well_scaled, out.converged, draws.faults(out.converged, **claims))


def latent_trial(rng: np.random.Generator, form: Form, earlier: list[Any]) -> Verdict:
    """Learn from sets of candidates, and enumerate the objective of the weights that come back."""
    (scale, well_scaled), edges = draws.scale(rng), draws.edges(rng)
    graph = dalcrf.Graph((scale * rng.normal(size=(NODES, 2))).astype(form.dtype), edges)
    allowed = np.eye(LABELS, dtype=bool)[rng.integers(LABELS, size=NODES)]
    allowed[1:] |= rng.random((NODES - 1, LABELS)) < 0.4
    result = dalcrf.fit_latent(graph, None, allowed=allowed, entropy=dalcrf.Exact(), progress=False)
    on_nodes, table = (
        np.asarray(own, float) for own in (result.model.node_weights[0], result.model.edge_weights[0, 0])
    )
    nodes, edges = graph.node_features @ on_nodes, edges[edges[:, 0] >= 0]
    free, held = (
        oracle.log_partition(own, table, edges, 1) for own in (nodes, np.where(allowed, nodes, -np.inf))
    )
    objective = free.value - held.value + ((on_nodes**2).sum() + (table**2).sum()) / 2
    slack = 10 * free.accuracy
    # The gap bounds what a step of EM could gain, and so the gradient in the nodes' weights.
    slope = graph.node_features.T @ (free.nodes - held.nodes) + on_nodes
    curvature = 1 + NODES * np.square(graph.node_features, dtype=float).sum()
    claims = {
        "primal": (objective - slack, float(result.primal)),
        "gradient": ((slope**2).sum() / (2 * curvature), float(result.gap) + slack),
    }
    return Verdict(well_scaled, result.converged, draws.faults(result.converged, **claims))
