"""Checks on what users pass in.

Shapes are always checked. Concrete values raise an error that names the cause; traced ones cannot raise, so
they add up to a flag, from which the solve gets the status `invalid`.
"""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from dalcrf._data.arrays import as_array, as_concrete, as_floats, namespace, refuse, surely
from dalcrf._data.graph import Graph, at_nodes, bad_edges, check_rows, edge_weight
from dalcrf._data.missing import as_codes
from dalcrf._data.shapes import Count, EdgeList, Flag, Labels, Mask, PerClique, Scalar, Seed, Tensor
from dalcrf._data.sparse import Rows, SparseRows
from dalcrf._idal.plain import UserSolver
from dalcrf._idal.scalar import ScalarIDAL
from dalcrf._idal.solver import IDAL
from dalcrf._method.entropies import QuadraticTRW, TreeReweighted
from dalcrf._method.entropy import Entropy
from dalcrf._runtime.status import RUNNING, Status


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
        return (
            namespace(self.valid, otherwise)
            .where(self.valid, otherwise, int(Status.INVALID))
            .astype(np.int32)
        )

    def number(self, value: Any, name: str, dtype: DTypeLike, *, zero: bool = False) -> Scalar:
        """Return a finite, positive scalar of the given type."""
        number = as_floats(value, name).astype(dtype)
        if number.shape != ():
            raise ValueError(f"{name} must be one number, but has shape {list(number.shape)}.")
        good = ((number >= 0) if zero else (number > 0)) & (number < np.inf)
        wanted = "0 or more" if zero else "positive"
        self.refuse(~good, lambda _: f"{name} must be finite and {wanted}, not {value}.")
        return number

    def entropy(self, entropy: Any, dtype: DTypeLike) -> Entropy:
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
        return entropy

    def solver(self, solver: Any, dtype: DTypeLike) -> IDAL | UserSolver:
        """Return the solver, with the settings of ours in the given type."""
        steps = all(callable(getattr(solver, name, None)) for name in ("init", "step"))
        if isinstance(solver, type) or not (steps or isinstance(solver, IDAL)):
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
        return self.codes(labels, mask, num_labels, name)

    def codes(self, labels: Labels, mask: Mask, num_labels: int, name: str = "labels") -> Labels:
        """Do the same for labels that have been converted."""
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

    def even_weights(self, entropy: Entropy, weight: PerClique, edges: EdgeList) -> None:
        """Under `TreeReweighted`, refuse weights that differ within a connected component."""
        if not isinstance(entropy, TreeReweighted):
            return
        first, second = at_nodes(weight, edges.clip(0)).T
        self.refuse(
            (first != second) & (first > 0) & (second > 0),
            lambda edge: (
                f"TreeReweighted takes one weight for each connected example, but edge {edge} joins "
                f"weights of {first[edge]:g} and {second[edge]:g}, and the loss would not be convex. To "
                "weigh nodes or classes (class_weight), use dalcrf.Gini, or a margin."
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
        bad = bad_edges(edges, nodes)
        self.refuse(bad)
        return edges if surely(~bad.any()) else namespace(edges).where(bad[:, None], -1, edges)

    def graph(self, graph: Graph, live: Mask, dtype: DTypeLike) -> Graph:
        """Return a plain graph of the given float type, with zeros in all that is not live."""
        graph = Graph._assemble(**{name: getattr(graph, name) for name in Graph.__dataclass_fields__})
        graph = jax.tree.map(as_array, graph)
        edges = self.edges(graph.edges, graph.num_nodes)
        changes = {"edges": edges}
        for kind, alive in (("node", live), ("edge", edge_weight(edges, live.astype(dtype)) > 0)):
            changes[f"{kind}_features"] = self._features(
                getattr(graph, f"{kind}_features"), alive, kind, dtype
            )
            types, count = getattr(graph, f"{kind}_types"), getattr(graph, f"num_{kind}_types")
            if not surely(((types >= 0) & (types < count)).all()):
                self.refuse(
                    alive & ((types < 0) | (types >= count)), lambda row: f"Row {row} has an unknown type."
                )
                changes[f"{kind}_types"] = types.clip(0, count - 1)
        if graph.node_offsets is not None:
            changes["node_offsets"] = self.scores(
                graph.node_offsets.astype(dtype), live, "node_offsets", "node"
            )
        return graph.replace(**changes)

    def _features(self, features: Rows, live: Mask, kind: str, dtype: DTypeLike) -> Rows:
        def checked(values: Tensor, live: Mask, owner: Callable[[int], object] = int) -> Tensor:
            values = values.astype(dtype, copy=False)
            if not surely(namespace(values).isfinite(values).all()):
                values = zero_unless(live, values)
                self.refuse(
                    ~namespace(values).isfinite(values),
                    lambda row: (
                        f"{kind}_features must be finite, but {kind} {owner(row)} has NaN or an infinity."
                    ),
                )
            return values

        if not isinstance(features, SparseRows):
            return checked(features, live)
        if (more := features.overflow) is not None:
            values = checked(more.values, at_nodes(live, more.owners), more.owners.__getitem__)
            features = features.replace(overflow=more.replace(values=values))
        return features.replace(values=checked(features.values, live))


def check_graph(graph: Any) -> None:
    """Raise unless this is one Graph."""
    if not isinstance(graph, Graph):
        hint = " Join a list of graphs with dalcrf.batch." if isinstance(graph, list | tuple) else ""
        raise TypeError(f"graph must be a dalcrf.Graph, not a {type(graph).__name__}.{hint}")


def check_offsets(graph: Graph, num_labels: int) -> None:
    """Raise unless the graph's offsets, if any, have a column per label."""
    if graph.node_offsets is not None and graph.node_offsets.shape[1] != num_labels:
        raise ValueError(
            f"node_offsets has {graph.node_offsets.shape[1]} columns, but there are {num_labels} labels."
        )


def as_count(value: Any, name: str, least: int) -> int:
    """Return a Python integer of at least `least`."""
    as_concrete(
        value,
        TypeError(f"{name} sets the size of arrays, so it cannot be traced. Make it a static argument."),
    )
    value = value.item() if np.shape(value) == () and hasattr(value, "item") else value
    if not isinstance(value, numbers.Real) or not least <= float(value) < 2**31 or value != int(float(value)):
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(float(value))


def as_seed(key: Any) -> Seed:
    """Return the two 32-bit words of a JAX key, new or old style. None gives those of `jax.random.key(0)`."""
    if key is None:
        return np.zeros(2, np.uint32)
    if not hasattr(key, "dtype") or not (
        key.dtype == np.uint32 or jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    ):
        raise TypeError(f"key must be a JAX key, such as jax.random.key(0), not {key!r}.")
    return as_array(jax.random.key_data(key))[-2:]


def zero_unless(live: Mask, rows: Tensor) -> Tensor:
    """Put zeros in the rows that are not live, whatever they held."""
    return namespace(live, rows).where(live.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)
