"""One trial of budgets whose limits lie just beside a reachable sum, against enumeration in integers."""

import itertools
from typing import Any

import jax
import numpy as np
from scipy.special import softmax

import dalcrf
from dalcrf.factors import Count
from experiments.soak import draws
from experiments.soak.draws import NODES, Form, Verdict

_LABELS = 2
_EVERY = np.array(list(itertools.product(range(_LABELS), repeat=NODES)))
_EDGES = dalcrf.chain_edges(NODES)


def draw_budgets(rng: np.random.Generator) -> tuple[Count, np.ndarray]:
    """Draw two rows of whole weights up to 1e9. Also mark the labellings that meet them."""
    sizes = 10 ** rng.choice([0, 1, 3, 6, 7, 9], (2, rng.choice([1, NODES])))
    spread = np.where(rng.random((2, 1)) < 0.5, sizes, np.minimum(sizes, 3))  # Weights may be nearly equal.
    weights = (sizes - rng.integers(spread, size=(2, NODES))) * rng.choice([1, 1, 1, -1], (2, NODES))
    sums = _EVERY @ weights.T
    upper = sums[rng.integers(len(sums))] + rng.integers(-1, 2, 2)
    lower = upper - rng.choice([0, 1, 10**6, 10**11, 10**11], 2)
    met = ((lower <= sums) & (sums <= upper)).all(1)
    return Count([np.arange(NODES)] * 2, 1, lower, upper, weights), met


def trial(rng: np.random.Generator, form: Form, earlier: list[Any]) -> Verdict:
    """Decode, or under `Exact` infer and sample. Label 1 may cost far more than the other scores."""
    budgets, met = draw_budgets(rng)
    cost = rng.choice([0, 10 ** rng.uniform(2, 12)]) * (not form.entropy)
    nodes = (rng.normal(size=(NODES, _LABELS)) - [0, cost]).astype(form.dtype)
    pairs = rng.normal(size=(len(_EDGES), _LABELS, _LABELS)).astype(form.dtype)
    scores = nodes[np.arange(NODES), _EVERY].sum(1, dtype=float)
    scores += pairs[np.arange(len(_EDGES)), *_EVERY[:, _EDGES].transpose(2, 0, 1)].sum(1, dtype=float)
    scores[~met] = -np.inf

    def score_of(labels: Any) -> float:
        return scores[np.ravel_multi_index(np.asarray(labels).clip(0), [_LABELS] * NODES)]

    if form.entropy:
        out = dalcrf.infer(nodes, pairs, _EDGES, factors=[budgets], entropy=dalcrf.Exact())
        if not met.any():
            return Verdict(True, out.status == "infeasible", ["converged, but infeasible"] * out.converged)
        (drawn,) = dalcrf.sample(nodes, pairs, _EDGES, factors=[budgets], key=jax.random.key(0))
        claims = {
            "marginals": (np.abs(out.nodes[:, 1] - softmax(scores) @ _EVERY).max(), 1e-5),
            "sample": (scores[met].min(), score_of(drawn)),
        }
        return Verdict(True, out.converged, draws.faults(True, **claims))

    time_limit = rng.choice([5, 5, 5, 1e-3, 1e-2])
    out = (_decode if form.runner == "host" else _compiled_decode)(nodes, pairs, budgets, time_limit)
    well_scaled, best = bool(cost == 0 and time_limit == 5), scores.max()
    if not met.any():
        return Verdict(
            well_scaled, out.status == "infeasible", ["a finite score"] * bool(out.score > -np.inf)
        )
    rounding = 200 * np.finfo(form.dtype).eps * (abs(best) + NODES) + 1e-7
    claims = {"bound": (best - 1e-15 * abs(best), float(out.bound))}
    if out.score > -np.inf:
        claims["score"] = abs(float(out.score) - score_of(out.labels)), rounding
    if out.optimal or out.converged:
        claims["best"] = best - rounding, score_of(out.labels)
    return Verdict(well_scaled, out.converged, draws.faults(True, **claims))


def _decode(nodes: Any, pairs: Any, budgets: Count, time_limit: float) -> dalcrf.Decoding:
    return dalcrf.decode(nodes, pairs, _EDGES, factors=[budgets], time_limit=time_limit)


_compiled_decode = jax.jit(_decode)
