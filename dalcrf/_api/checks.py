"""Checks on what users pass in.

Shapes are always checked. Concrete values raise an error that names the cause; traced ones cannot raise, so
they add up to a flag, from which the solve gets the status `invalid`.
"""

import inspect
import numbers
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from dalcrf._data.arrays import (
    Count,
    EdgeList,
    Flag,
    Labels,
    Mask,
    PerClique,
    Scalar,
    Scopes,
    Seed,
    Tensor,
    as_array,
    as_concrete,
    as_floats,
    namespace,
    refuse,
    surely,
)
from dalcrf._data.edges import bad_edges, bad_scopes
from dalcrf._data.graph import check_rows
from dalcrf._data.missing import as_codes
from dalcrf._data.segments import at_nodes, sum_by
from dalcrf._idal.base import UserSolver
from dalcrf._idal.scalar import ScalarIDAL
from dalcrf._idal.solver import IDAL
from dalcrf._method.entropies import QuadraticTRW, WholeGraphEntropy
from dalcrf._method.entropy import Entropy, curvature_faults
from dalcrf._runtime.driver import RUNNING, Status
from dalcrf._runtime.engine import Request


class Options(SimpleNamespace):
    """The arguments of one public call, by name and as the user gave them.

    A public function makes this from its `locals()`, so its signature is the one place of its defaults. The
    arguments below belong to some functions only, and are None for the others.
    """

    factors: Any = None
    labels: Any = None
    allowed: Any = None
    sample_weight: Any = None


def with_defaults(function: Callable[..., object], *arguments: Any, **keywords: Any) -> Options:
    """Return the options that a public function would have, if it were called with these arguments."""
    bound = inspect.signature(function).bind(*arguments, **keywords)
    bound.apply_defaults()
    return Options(**bound.arguments)


class Checks:
    """Checks the arguments of one call. `valid` says whether the traced ones passed."""

    def __init__(self) -> None:
        self.valid: Flag = np.True_

    def refuse(self, bad: Tensor, message: Callable[[int], str] = str) -> None:
        """Refuse the input if any entry of `bad` is true. `message` gets the first one's row."""
        refuse(bad, message)
        self.valid = self.valid & ~namespace(bad).any(bad)

    def verdict(self, otherwise: Count = RUNNING) -> Count:
        """Return the status `INVALID` if a traced check failed."""
        return namespace(self.valid, otherwise).where(self.valid, otherwise, np.int32(Status.INVALID))

    def number(self, value: Any, name: str, dtype: DTypeLike, *, zero: bool = False) -> Scalar:
        """Return a finite, positive scalar of the given type."""
        number = as_floats(value, name).astype(dtype)
        if number.shape != ():
            raise ValueError(f"{name} must be one number, but has shape {list(number.shape)}.")
        good = ((number >= 0) if zero else (number > 0)) & (number < np.inf)
        wanted = "0 or more" if zero else "positive"
        self.refuse(~good, lambda _: f"{name} must be finite and {wanted}, not {value}.")
        return number

    def request(self, options: Options, dtype: DTypeLike, *, zero: bool = True) -> Request:
        """Check `tolerance`, `max_epochs` and `key`. `zero` says whether the tolerance may be 0."""
        return Request(
            tolerance=self.number(options.tolerance, "tolerance", dtype, zero=zero),
            max_epochs=np.int32(as_count(options.max_epochs, "max_epochs", 0)),
            seed=as_seed(options.key),
        )

    def entropy(self, entropy: Any, dtype: DTypeLike, num_labels: int) -> Entropy:
        """Return the entropy with all its settings in the given type, so that any values compile once."""
        if not isinstance(entropy, Entropy):
            raise TypeError(f"entropy must be an instance such as dalcrf.Gini(1.0), not {entropy!r}.")
        self.number(entropy.strength, "The entropy's strength", dtype)
        entropy = jax.tree.map(lambda leaf: as_array(leaf).astype(dtype), entropy)
        if isinstance(entropy, QuadraticTRW):
            epsilon = entropy.epsilon
            self.refuse(
                ~((epsilon >= 0) & (epsilon < 1)), lambda _: f"epsilon must be in [0, 1), not {epsilon}."
            )
        for failed, message in curvature_faults(entropy, num_labels, dtype):
            self.refuse(failed, message)
        return entropy

    def solver(self, solver: Any, dtype: DTypeLike) -> IDAL | UserSolver:
        """Return the solver. The settings of `IDAL` and `ScalarIDAL` are checked, and get the given type."""
        has_steps = all(callable(getattr(solver, name, None)) for name in ("init", "step"))
        if isinstance(solver, type) or not (has_steps or isinstance(solver, IDAL)):
            raise TypeError(f"solver must be an object with init and step, or dalcrf.IDAL(), not {solver!r}.")
        if not isinstance(solver, IDAL | ScalarIDAL):
            return solver
        if isinstance(solver, ScalarIDAL):
            self.number(solver.passes, "passes", dtype)
        elif solver.blocks is not None:
            solver = solver.replace(blocks=as_count(solver.blocks, "blocks", 1))
        return jax.tree.map_with_path(lambda path, value: self.number(value, path[0].name, dtype), solver)

    def labels(self, labels: Any, mask: Mask, num_labels: int, name: str = "labels") -> Labels:
        """Return int32 labels, with -1 for those that are negative, missing or masked."""
        labels = as_codes(labels, name)
        check_rows(labels, len(mask), name, "nodes")
        labels = namespace(labels, mask).where(mask & (labels >= 0), labels, -1)
        self.refuse(
            labels >= num_labels,
            lambda node: (
                f"Node {node} has {labels[node]} in {name}, but there are {num_labels} labels, "
                f"0 to {num_labels - 1}. Mark void nodes with a negative label."
            ),
        )
        return labels

    def weight(self, sample_weight: Any, mask: Mask, dtype: DTypeLike) -> PerClique:
        """Return each node's weight, which is 0 where it is masked."""
        if sample_weight is None:
            return mask.astype(dtype)
        weight = as_floats(sample_weight, "sample_weight").astype(dtype)
        check_rows(weight, len(mask), "sample_weight", "nodes")
        weight = namespace(weight, mask).where(mask, weight, 0)
        self.refuse(
            ~((weight >= 0) & (weight < np.inf)),
            lambda node: f"sample_weight must be finite and 0 or more, but node {node} has {weight[node]}.",
        )
        return weight

    def even_weights(self, entropy: Entropy, weight: PerClique, *groups: Scopes) -> None:
        """Under `Exact` and `TreeReweighted`, refuse weights that differ within a connected component."""
        for place, scopes in enumerate(groups if isinstance(entropy, WholeGraphEntropy) else ()):
            ends = at_nodes(weight, scopes.clip(0).T)
            self.refuse(
                (ends != ends[0]).any(0) & (ends > 0).all(0),
                lambda row: (
                    f"{type(entropy).__name__} takes one weight for each component, but "
                    f"{'factor' if place else 'edge'} {row} joins weights of {ends[:, row].min():g} and "  # noqa: B023
                    f"{ends[:, row].max():g}, and the loss would not be convex. To weigh single nodes, use "  # noqa: B023
                    "dalcrf.Shearer(), or a margin."
                ),
            )

    def scores(self, scores: Tensor, live: Mask, name: str, kind: str) -> Tensor:
        """Return scores with zeros for the cliques that are not live. Only -inf may be non-finite."""
        scores = zero_unless(live, scores)
        self.refuse(
            ~(scores < np.inf),
            lambda row: f"{name} holds NaN or +inf at {kind} {row}. Only -inf, which forbids, is allowed.",
        )
        return scores

    def edges(self, edges: EdgeList, nodes: int) -> EdgeList:
        """Return traced edges with the bad ones turned into padding. `as_edges` checks concrete ones."""
        return self._as_padding(edges, bad_edges(edges, nodes))

    def scopes(self, scopes: Scopes, nodes: int, name: str, *, ragged: bool = False) -> Scopes:
        """Check the nodes of a group of factors. Bad traced rows become padding."""
        return self._as_padding(scopes, bad_scopes(scopes, nodes, name, ragged=ragged))

    def _as_padding(self, scopes: Scopes, bad: Mask) -> Scopes:
        self.refuse(bad)
        return scopes if surely(~bad.any()) else namespace(scopes).where(bad[:, None], -1, scopes)


def as_count(value: Any, name: str, least: int, limit: int = 2**31) -> int:
    """Return a Python integer from `least` up to but without `limit`."""
    as_concrete(
        value,
        TypeError(f"{name} sets the size of arrays, so it cannot be traced. Make it a static argument."),
    )
    value = value.item() if np.shape(value) == () and hasattr(value, "item") else value
    if not isinstance(value, numbers.Real) or not least <= value < limit or value % 1:  # type: ignore[operator]
        raise ValueError(
            f"{name} must be an integer of at least {least}, and below {limit:,}, not {value!r}."
        )
    return int(float(value))


def as_seed(key: Any) -> Seed:
    """Return two 32-bit words of a JAX key of any kind. None gives those of `jax.random.key(0)`."""
    if key is None:
        return np.zeros(2, np.uint32)
    dtype = getattr(key, "dtype", object)
    if dtype != np.uint32 and not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(f"key must be a JAX key, such as jax.random.key(0), not {key!r}.")
    words = as_array(key if dtype == np.uint32 else jax.random.key_data(key))
    if words.ndim != 1:
        raise ValueError(f"key must be one JAX key, but has shape {list(key.shape)}.")
    return words[np.array([-min(len(words), 2), -1])]


def zero_unless(live: Mask, rows: Tensor) -> Tensor:
    """Put zeros in the rows that are not live, whatever they held."""
    return namespace(live, rows).where(live.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)


def marked(nodes: Labels, marks: Mask, count: int) -> Mask:
    """Say of each of `count` nodes whether any of its entries in `nodes` has a mark."""
    return sum_by(nodes.clip(0), marks.astype(np.int32), count) > 0
