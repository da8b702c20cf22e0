"""One trial of `fit`."""

from typing import Any

import jax
import numpy as np
import scipy.sparse

import dalcrf
from experiments.soak import draws, oracle
from experiments.soak.draws import EDGES, LABELS, NODES, Form, Verdict

_TIES = {"full": "full", "mixed": ("full", "symmetric", "antisymmetric", "potts")}
_SOLVERS = {"scalar": dalcrf.ScalarIDAL(), "blocks": dalcrf.IDAL(blocks=3)}
_FEW = 3  # Structures for each form, where each costs a compiled program.
_STRETCHED = ("features", "mean", "offsets", "constant", "weights", "strength", "regularization")


def trial(rng: np.random.Generator, form: Form, earlier: list[Any]) -> Verdict:
    """Fit a random problem, perhaps from one of the `earlier` results. A well-scaled one joins them."""
    (scale, well_scaled), stretched = draws.scale(rng), rng.choice(_STRETCHED)
    graph, labels, options = _problem(rng, form, dict.fromkeys(_STRETCHED, 1.0) | {stretched: scale})
    init, place = None, rng.random()
    if rng.random() < 0.3 and earlier and form.runner != "jit":
        init = earlier[int(place * len(earlier))]
        init = init.model if place < 0.2 else init
    # One in ten is cut short, since the bounds must hold at any iterate.
    short = {"max_epochs": int(rng.integers(4))} if rng.random() < 0.1 and form.runner != "jit" else {}
    if form.runner == "jit":
        result = _fit_under_jit(graph, labels, slots=form.slots, **options)
    else:
        mesh = jax.make_mesh((jax.device_count(),), ("examples",)) if form.runner == "mesh" else None
        solver = _SOLVERS.get(form.runner, dalcrf.IDAL())
        settings = {"solver": solver, "mesh": mesh, "init": init, "slots": form.slots, "progress": False}
        result = dalcrf.fit(graph, labels, **settings, **options, **short)
    if well_scaled:
        earlier.append(result)
    best, _ = oracle.learn(graph, labels, **options)
    faults = _faults(result, best, graph, labels, options)
    if faults and form.runner != "jit":  # An earlier iterate's weights may show that cvxpy's optimum is none.
        epochs = int(result.history["epoch"][np.argmin(result.history["primal"])])
        _faults(
            dalcrf.fit(graph, labels, **settings, **options, max_epochs=epochs), best, graph, labels, options
        )
    return Verdict(well_scaled and not short and form.holds(best.nodes), result.converged, faults)


_fit_under_jit = jax.jit(dalcrf.fit, static_argnames=("pairwise", "slots"))


def _faults(
    result: Any, best: oracle.Solution, graph: dalcrf.Graph, labels: np.ndarray, options: dict[str, Any]
) -> list[str]:
    if result.status == "non-finite":
        return []
    own, _ = oracle.learn(graph, labels, at=(result.model.node_weights, result.model.edge_weights), **options)
    valid, excess = np.asarray(result.history["valid"]), own.value - own.accuracy - best.value - best.accuracy
    if own.value + own.accuracy < best.value - best.accuracy:
        raise oracle.Unsolved  # By cvxpy's own account, our weights beat its optimum.
    return draws.faults(
        result.converged,
        dual=(np.asarray(result.history["dual"], float)[valid].max(), best.value + best.accuracy),
        primal=(best.value - best.accuracy, np.asarray(result.history["primal"], float)[valid].min()),
        returned_weights=(own.value - own.accuracy, float(result.primal)),
        gap=(excess, float(result.gap)),
        converged=(excess * result.converged, 1e-3 * (own.value + own.accuracy)),
    )


def _structure(rng: np.random.Generator, form: Form) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw the edges, the nodes that have a label, and those that are not masked."""
    edges = draws.edges(rng)
    forest = (edges[:, 0] >= 0).sum() + oracle.components(edges, NODES).max() < NODES
    # Outside `jit`, TreeReweighted compiles for each size of component, but for forests on one device.
    if form.entropy == "TreeReweighted" and form.runner != "jit" and (form.runner == "mesh" or not forest):
        rng = np.random.default_rng([rng.integers(_FEW), *"".join(form).encode()])
        edges = draws.edges(rng)
    return edges, draws.mask(rng), draws.mask(rng)


def _problem(
    rng: np.random.Generator, form: Form, scales: dict[str, float]
) -> tuple[dalcrf.Graph, np.ndarray, dict[str, Any]]:
    def exact(values: Any) -> np.ndarray:
        return np.asarray(values, form.dtype)

    def features(rows: int, width: int) -> Any:
        values = rng.normal(size=(rows, width)) * scales["features"] ** rng.integers(2, size=width)
        values += (scales["mean"] - 1) * rng.integers(2, size=width)
        values[:, 0] = 1
        values[1:] *= rng.random((rows - 1, width)) < (0.6 if form.storage == "sparse" else 1)
        return scipy.sparse.csr_array(exact(values)) if form.storage == "sparse" else exact(values)

    edges, labelled, present = _structure(rng, form)
    labels = np.where(labelled, rng.integers(LABELS, size=NODES), -1)
    unit = scales["strength"]
    offsets = (
        unit
        * rng.normal(size=(NODES, LABELS))
        * (scales["offsets"] if scales["offsets"] != 1 else rng.integers(2))
    )
    offsets += (scales["constant"] - 1) * rng.normal(size=(NODES, 1))
    offsets[
        (rng.random(offsets.shape) < rng.choice([0, 0.2])) & (np.arange(LABELS) != labels[:, None])
    ] = -np.inf
    graph = dalcrf.Graph(
        features(NODES, 3),
        edges,
        features(EDGES, 4),
        node_types=rng.integers(rng.integers(1, 3), size=NODES),
        edge_types=rng.integers(rng.integers(1, 3), size=EDGES),
        num_node_types=2,
        num_edge_types=2,
        node_offsets=exact(offsets),
        node_mask=present,
    )
    options = {
        "regularization": exact(10 ** rng.uniform(-0.5, 1) * scales["regularization"] / unit),
        "entropy": draws.entropy(rng, form, unit),
        "pairwise": _TIES[form.ties],
        "sample_weight": exact(draws.weights(rng, form, graph.edges) * scales["weights"]),
        "margin": exact(unit * rng.integers(2) * rng.random((LABELS, LABELS)) * (1 - np.eye(LABELS))),
    }
    return graph, labels, options
