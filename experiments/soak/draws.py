"""The random parts of a problem. All are padded to one shape, so that few programs are compiled."""

from typing import Any, NamedTuple

import numpy as np

import dalcrf
from experiments.soak.oracle import components

NODES, EDGES, LABELS = 8, 14, 3


class Form(NamedTuple):
    """The options that each need a compiled program of their own. An empty one is not used.

    Attributes:
        call: The name of a kind of trial, such as "fit".
        dtype: "float32" or "float64".
        entropy: The name of its class.
        runner: "host" or "jit", and for a fit also "blocks", "scalar" or "mesh".
        storage: "dense" or "sparse" features; "tables", "shared", or a class of `dalcrf.pairs`; "counts"
            for factors with constraints; the name of a large family.
        ties: "full", or "mixed" for one feature of each kind.
        store: "slots" to keep two of each node's three labels.
    """

    call: str
    dtype: str
    entropy: str
    runner: str
    storage: str
    ties: str = ""
    store: str = ""

    @property
    def slots(self) -> int | None:
        return 4 if self.store else None

    def holds(self, marginals: np.ndarray) -> bool:
        """Say whether the store has room for an optimum with these marginals."""
        return not self.store or bool(marginals.size and (marginals.min(1) < 1e-7).all())


class Verdict(NamedTuple):
    """How a trial went. `faults` describes each claim that was false."""

    well_scaled: bool
    converged: bool
    faults: list[str]


def edges(rng: np.random.Generator) -> np.ndarray:
    """Draw chains, a forest, or a graph with loops and repeated edges, on one or two groups of nodes."""
    order, cut = rng.permutation(NODES), rng.choice([NODES, rng.integers(2, NODES - 1)])
    if rng.random() < 0.2:  # Chains in order have kernels of their own.
        rows = [[node - 1, node] for node in range(1, NODES) if node != cut]
        return np.array(rows + [[-1, -1]] * (EDGES - len(rows)))
    pairs = []
    for group in filter(len, (order[:cut], order[cut:])):
        pairs += [rng.permutation([node, rng.choice(group[:i])]) for i, node in enumerate(group) if i]
        pairs += [
            rng.choice(group, 2, replace=False)
            for _ in range(rng.integers(len(group)) * (rng.random() < 0.7))
        ]
    return rng.permutation(np.array(pairs + [[-1, -1]] * (EDGES - len(pairs))))


def mask(rng: np.random.Generator) -> np.ndarray:
    """Mask a few nodes, or none, but never the first."""
    return (rng.random(NODES) < rng.choice([1, 0.8])) | (np.arange(NODES) == 0)


def weights(rng: np.random.Generator, form: Form, edges: np.ndarray) -> np.ndarray:
    """Draw ones or a weight per node, which some entropies need to be the same within a component."""
    drawn = rng.uniform(0.3, 3, NODES) if rng.random() < 0.5 else np.ones(NODES)
    return drawn[components(edges, NODES)] if form.entropy in ("TreeReweighted", "Exact") else drawn


def scale(rng: np.random.Generator) -> tuple[float, bool]:
    """Draw from 0.1 to 10, which is well scaled, or from 1e-6 to 1e7."""
    value = 10 ** (rng.uniform(-1, 1) if rng.random() < 0.5 else rng.uniform(-6, 7))
    return value, 0.1 <= value <= 10


def entropy(rng: np.random.Generator, form: Form, unit: float = 1.0) -> Any:
    """Draw an entropy's settings, exact in the form's float type."""
    number = np.dtype(form.dtype).type
    settings = {"epsilon": number(rng.uniform(0, 0.9))} if form.entropy == "QuadraticTRW" else {}
    return getattr(dalcrf, form.entropy)(number(unit * 10 ** rng.uniform(-0.5, 0.3)), **settings)


def faults(converged: bool, /, **claims: tuple[float, float]) -> list[str]:
    """Describe each claim (lower, upper) that does not hold. Only a solve that failed may answer NaN."""
    return [
        f"{name}: {low:.12g} > {high:.12g}"
        for name, (low, high) in claims.items()
        if (not low <= high if converged else low > high)
    ]
