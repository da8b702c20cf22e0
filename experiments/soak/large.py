"""One trial on a forest that is large in one way, against a plain recursion in float64."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy.special import logsumexp, softmax

import dalcrf
from experiments.soak import draws
from experiments.soak.draws import Form, Verdict

_SIZE = 6000
# Each node's parent, which is an earlier node or -1, and the number of labels.
FAMILIES = {
    "hub": (np.minimum(np.arange(_SIZE), 1) - 1, 4),
    "chain": (np.arange(_SIZE) - 1, 4),
    "labels": (np.arange(12) - 1, 150),
    "components": (np.where(np.arange(_SIZE) % 4, np.arange(_SIZE) // 4 * 4, -1), 4),
}


def trial(rng: np.random.Generator, form: Form, earlier: list[Any]) -> Verdict:
    """Decode, or infer. `Gini` has no recursion, so its bounds must meet those of its own run in float64."""
    parents, labels = FAMILIES[form.storage]
    # Few different rows make the rounding errors of a long sum add up, where many would cancel.
    nodes = rng.normal(size=(rng.choice([2, len(parents)]), labels)).astype(np.float32)
    nodes = nodes[rng.integers(len(nodes), size=len(parents))]
    table = rng.normal(size=(labels, labels)).astype(np.float32)
    if form.entropy == "Gini":
        out = _solver(form)(nodes, table)
        with jax.enable_x64(True):
            true = _solver(form._replace(runner="host"))(nodes.astype(float), table.astype(float))
        (value, gap), (other, its_gap) = ((float(own.value), float(own.gap)) for own in (out, true))
        return Verdict(
            False, out.converged, draws.faults(True, value=(other - its_gap, value), gap=(value - gap, other))
        )

    reduce = logsumexp if form.entropy else np.max
    beliefs = _beliefs(parents, nodes, table, reduce)
    if form.storage == "hub":  # Its labels tie, so that any error in the sum of its messages shows.
        nodes[0] -= beliefs[0] - beliefs[0].mean()
        beliefs = _beliefs(parents, nodes, table, reduce)
    out, total = _solver(form)(nodes, table), reduce(beliefs[parents < 0], axis=1).sum()
    rounding = 8 * np.finfo(np.float32).eps * (np.abs(nodes).max(1).sum() + len(nodes) * np.abs(table).max())
    if form.entropy:
        claims = {
            "log Z": (abs(float(out.value) - total), rounding),
            "marginals": (np.abs(out.nodes - softmax(beliefs, axis=1)).max(), 2e-3),
        }
    else:
        claims = {
            "score": (abs(float(out.score) - total), rounding),
            "bound": (total - rounding, float(out.bound)),
        }
    return Verdict(True, out.converged, draws.faults(True, **claims))


@functools.cache
def _solver(form: Form) -> Callable[..., Any]:
    parents = FAMILIES[form.storage][0]
    edges = np.column_stack([parents, np.arange(len(parents))])[parents >= 0]
    options = {"entropy": getattr(dalcrf, form.entropy)(), "max_epochs": 100} if form.entropy else {}
    solve = functools.partial(dalcrf.infer if form.entropy else dalcrf.decode, edges=edges, **options)
    return jax.jit(solve) if form.runner == "jit" else solve


def _beliefs(parents: np.ndarray, nodes: np.ndarray, table: np.ndarray, reduce: Any) -> np.ndarray:
    """Return each label's total over the labellings of its tree."""
    along = np.logaddexp.reduce if reduce is logsumexp else np.maximum.reduce
    beliefs, sent, children = nodes.astype(float), np.zeros(nodes.shape), np.flatnonzero(parents >= 0)
    for child in children[::-1]:
        sent[child] = along(table + beliefs[child], 1)
        beliefs[parents[child]] += sent[child]
    for child in children:
        beliefs[child] += along(table + (beliefs[parents[child]] - sent[child])[:, None], 0)
    return beliefs
