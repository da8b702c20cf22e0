"""The distribution that scores on a graph define. Each member is solved by the functions of `_api`."""

import operator
from typing import Any, Self

import jax
import numpy as np

from dalcrf._api.checks import Checks, Options, as_seed
from dalcrf._api.decode import decode
from dalcrf._api.engines import is_forest, plan_sampling
from dalcrf._api.factor_groups import within
from dalcrf._api.infer import Inference, infer_nodes
from dalcrf._api.inference_task import Posed, RawScores, as_scores, hold, pose, unless_failed
from dalcrf._api.pair_arguments import Pairs
from dalcrf._api.sampling import TopK, sample, top_k
from dalcrf._data.arrays import (
    Flag,
    Labels,
    NodeRows,
    Scalar,
    Seed,
    Tensor,
    as_array,
    as_signed,
    cliques_first,
    constant,
    float_type,
    is_traced,
    namespace,
    nan_unless,
    surely,
)
from dalcrf._data.edges import as_edges
from dalcrf._data.environment import usual_settings
from dalcrf._data.factors import Fixed, Table
from dalcrf._data.graph import checked_mask
from dalcrf._data.pytree import public, static
from dalcrf._distributions.batches import Shape, as_arrays, in_batch, kept_concrete, lifted
from dalcrf._distributions.family import Family, Theta
from dalcrf._method.entropies import Bethe, Exact, Gini, TreeReweighted
from dalcrf._method.entropy import Entropy
from dalcrf._planning.task import require_tables
from dalcrf._runtime.engine import HOST, Wanted, backend_for


@public()
class Distribution(Family):
    """The CRF as a distribution over labellings: p(y) is proportional to the exponential of y's score.

    It is exact on chains, forests and narrow graphs with factors. Leading axes of the scores are a batch, and
    every method answers for each member. It is a pytree, and works under `jit`, `vmap` and `grad`. Edges that
    are concrete stay so when it passes through `jit`, so each graph compiles once.

    Args:
        node_scores: [..., nodes, K]. A score of -inf forbids a label.
        edge_scores: One [K, K] for all edges, [..., edges, K, K], or one of `dalcrf.pairs` with a weight that
            is a number or [..., edges]. One table for each member of a batch is [..., 1, K, K].
        edges: [edges, 2], or with an `approximation` [..., edges, 2]. A row of -1 is padding.
        factors: Groups of `dalcrf.factors`, which hold in each member.
        node_mask: [..., nodes]. False is padding, and takes the node's edges with it.
        approximation: An entropy h for a graph that is too wide, such as `Bethe()` or `Shearer()`. Then
            `log_partition` is the maximum of ⟨θ, μ⟩ + h(μ) over the local polytope, and the marginals are
            its maximiser. `entropy` is h(μ), and `log_prob`, `cross_entropy` and `kl_divergence` follow from
            those as they do when exact. `argmax` is what `decode` finds. `sample` and `top_k` are refused.
        tolerance: For an approximation, as in `infer`. So are `max_epochs`, `key` and `slots`. Outside a
            trace, a solve that stops short warns.

    Example:
        >>> p = Distribution(np.zeros((3, 2)), [[0.0, -np.inf], [0.0, 0.0]], [[0, 1], [1, 2]])
        >>> round(float(np.exp(p.entropy())), 3)  # Four labellings are allowed, and are equally likely.
        4.0
    """

    _pairs: Any  # [*batch, edges or 1, K, K], or `Pairs`.
    _edges: Any
    _factors: tuple[Fixed, ...]
    _approximation: Entropy | None
    _settings: dict[str, Any]
    _is_forest: bool = static()  # Whether every member is known to be solved exactly, and to have no loop.

    @usual_settings()
    def __init__(
        self,
        node_scores: Any,
        edge_scores: Any = None,
        edges: Any = None,
        *,
        factors: Any = None,
        node_mask: Any = None,
        approximation: Entropy | None = None,
        tolerance: Any = 1e-5,
        max_epochs: int = 1000,
        key: Any = None,
        slots: int | None = None,
    ) -> None:
        nodes = as_signed(node_scores, "node_scores")
        if nodes.ndim < 2 or nodes.shape[-1] == 0:
            raise ValueError(f"node_scores must have shape [..., nodes, labels], not {list(nodes.shape)}.")
        if (edges is None) != (edge_scores is None):
            raise TypeError("Pass both edge_scores and edges, or neither.")
        if not isinstance(approximation, Entropy | None):
            raise TypeError(
                f"approximation must be an entropy such as dalcrf.Bethe(), not {approximation!r}."
            )
        batch = nodes.shape[:-2]
        count, labels = nodes.shape[-2:]
        if edges is None:
            edges = []
            edge_scores = np.zeros((labels, labels), nodes.dtype)
        mask = None
        if node_mask is not None:
            given = in_batch(as_array(node_mask), batch, 1, "node_mask")
            mask, valid = checked_mask(given.ravel(), given.size)
            mask = mask.reshape(given.shape)
            nodes = nan_unless(valid, nodes)
        settings = {"tolerance": tolerance, "max_epochs": max_epochs, "key": as_seed(key), "slots": slots}
        pairs = _as_pairs(edge_scores, batch, labels)
        groups = tuple(map(_with_concrete_structure, within(factors, count)))
        vars(self).update(
            _nodes=nodes.astype(float_type(nodes, *jax.tree.leaves((pairs, groups))), copy=False),
            _mask=mask,
            _source=None,
            _shape=(count,),
            _pairs=pairs,
            _edges=_as_edges(edges, batch, count),
            _factors=lifted(groups, len(batch)),
            _approximation=lifted(kept_concrete(approximation), len(batch)),
            _settings=lifted(kept_concrete(settings), len(batch)),
            _is_forest=False,
        )
        if 0 not in batch:
            self._examine(approximation)

    def _examine(self, approximation: Entropy | None) -> None:
        """Refuse bad input and a graph that is too wide, and note whether the answers are exact."""
        batch = self.batch_shape
        first = self._member((0,) * len(batch))
        try:
            task = first._posed(approximation or Exact()).task
            if approximation is None:
                plan_sampling(task)
        except MemoryError as error:
            advice = " A Distribution takes that entropy as an option: approximation=dalcrf.Bethe()."
            raise MemoryError(f"{error}{advice * (approximation is None)}") from None
        for index in np.argwhere(self._suspects()):
            try:
                self._member(tuple(index))._posed(Gini())
            except ValueError as error:
                raise ValueError(f"In member {index.tolist()} of the batch: {error}") from None

        share_edges = not jax.tree.leaves(self._edges) and not self._factors
        forest = share_edges and is_forest(task.with_weight(np.ones(task.num_nodes, task.dtype)))
        exact_kinds = (Exact, TreeReweighted) if forest else (Exact,)
        if approximation is None or (
            type(approximation) in exact_kinds and surely(approximation.strength == 1)
        ):
            vars(self).update(_approximation=None, _settings={}, _is_forest=forest)

    def _suspects(self) -> np.ndarray:
        """Mark the members that are known to hold NaN or +inf, which is an error unless it is in padding."""
        axes = len(self.batch_shape)
        marks = np.zeros(self.batch_shape, bool)
        for scores in () if is_traced(self) else jax.tree.leaves((self._nodes, self._pairs)):
            marks |= ~(scores < np.inf).all(tuple(range(axes, scores.ndim)))
        return marks

    def _member(self, index: Shape) -> Self:
        return jax.tree.map(lambda array: array[*map(operator.mod, index, array.shape)], constant(self))

    def _is_compiled(self, batch: Shape) -> bool:
        # A lone graph may need no compiling, loops can take minutes of it, and only the host can warn.
        return self._is_forest and bool(batch)

    def _not_negative(self, value: Tensor) -> Tensor:
        # Bethe's entropy is not concave, so what follows from it may truly be negative.
        return value if isinstance(self._approximation, Bethe) else super()._not_negative(value)

    def _graph(self) -> dict[str, Any]:
        groups = as_arrays(self._factors)
        structure = [(group.nodes, group.shape) if isinstance(group, Table) else group for group in groups]
        return super()._graph() | {
            "edges": self._edges,
            "factors": structure,
            "approximation": self._approximation,
        }

    def _arguments(self) -> dict[str, Any]:
        """Return the member as the functions on raw scores take it."""
        is_shared = not isinstance(self._pairs, Pairs) and len(self._pairs) == 1
        return {
            "node_scores": self._nodes,
            "edge_scores": self._pairs[0] if is_shared else self._pairs,
            "edges": as_arrays(self._edges),
            "factors": as_arrays(self._factors),
            "node_mask": self._mask,
        }

    def _raw_scores(self) -> RawScores:
        return as_scores(Options(**self._arguments()))

    def _posed(self, entropy: Entropy) -> Posed:
        return pose(Checks(), self._raw_scores(), entropy)

    def _infer(self, wanted: Wanted) -> Inference:
        entropy = Exact() if self._approximation is None else as_arrays(self._approximation)
        return infer_nodes(**self._arguments(), **as_arrays(self._settings), entropy=entropy, wanted=wanted)

    def _theta(self) -> Theta:
        tables = self._pairs
        if isinstance(tables, Pairs):
            require_tables(tables.weight.size, self._nodes.shape[1], self._nodes.dtype)
            tables = cliques_first(self._raw_scores().pairs.tables())
        theta = self._nodes, tables, *(group.scores for group in self._factors if isinstance(group, Table))
        return tuple(map(as_array, theta))

    def _with_theta(self, theta: Theta) -> Self:
        nodes, pairs, *tables = theta
        groups = [
            group.replace(scores=tables.pop(0)) if isinstance(group, Table) else group
            for group in self._factors
        ]
        return self.replace(_nodes=nodes, _pairs=pairs, _factors=tuple(groups))

    def _holding(self, labelling: Labels) -> Self:
        return self.replace(_nodes=hold(as_array(self._nodes), as_array(labelling)))

    def _score(self, labelling: Labels) -> Scalar:
        posed = self._posed(Gini()).judged()
        score = posed.task.score(as_array(labelling).clip(0)) + posed.shift
        return unless_failed(posed.verdict, score, -np.inf)

    def _log_partition(self) -> Scalar:
        return self._infer(Wanted.VALUE).value

    def _moments(self) -> tuple[Scalar, Theta]:
        if backend_for(self) is not HOST:
            return super()._moments()
        result = self._infer(Wanted.TABLES)  # A gradient would have to compile.
        groups = zip(self._factors, result.factors, strict=True)
        moments = result.nodes, result.edges, *(table for group, table in groups if isinstance(group, Table))
        return as_array(result.value), tuple(map(as_array, moments))

    def _reaches(self, marks: Theta, moments: Theta) -> Flag:
        if self._approximation is None:
            return super()._reaches(marks, moments)
        return sum((mass * marked).sum() for mass, marked in zip(constant(moments), marks, strict=True)) > 0

    def _marginals(self) -> NodeRows:
        return self._infer(Wanted.NODES).nodes

    def _log_marginals(self) -> NodeRows:
        is_exact = self._approximation is None
        rows = as_array(self._infer(Wanted.LOGARITHMS if is_exact else Wanted.NODES).nodes)
        xp = namespace(rows)
        if is_exact:
            return xp.where(self._live()[:, None], rows, -np.inf)
        empty = rows <= 0
        return xp.where(empty, -np.inf, xp.log(rows + empty))

    def _edge_marginals(self) -> Tensor:
        return self._infer(Wanted.TABLES).edges

    def _argmax(self) -> Labels:
        if self._approximation is None and not self._is_forest:
            return as_array(self._top_k(1).labels)[0]
        return decode(**self._arguments()).labels

    def _top_k(self, count: int) -> TopK:
        self._require_exact("top_k", "argmax finds one good labelling.")
        return top_k(**self._arguments(), k=count)

    def _sample(self, seed: Seed, count: int) -> Labels:
        self._require_exact("sample", "Use relaxed_sample, or for Gibbs sampling dalcrf.sample with sweeps=.")
        return sample(**self._arguments(), key=seed, num_samples=count)

    def _require_exact(self, method: str, advice: str) -> None:
        if self._approximation is not None:
            raise ValueError(
                f"An approximation has marginals but no distribution, and so no {method}. {advice}"
            )


def _as_pairs(edge_scores: Any, batch: Shape, labels: int) -> Any:
    """Give pair scores the batch's axes. Each member checks their other axes."""
    if isinstance(edge_scores, Pairs):
        weight = as_array(edge_scores.weight)
        weight = in_batch(weight, batch, min(weight.ndim, 1), "The weight of edge_scores")
        return lifted(jax.tree.map(as_array, edge_scores), len(batch)).replace(weight=weight)
    tables = as_signed(edge_scores, "edge_scores")
    return in_batch(tables if tables.size else tables.reshape(0, labels, labels), batch, 3, "edge_scores")


def _as_edges(edges: Any, batch: Shape, nodes: int) -> Any:
    """Check edges that all members share and keep them concrete, or give others the batch's axes."""
    if np.ndim(as_array(edges)) <= 2:
        return lifted(kept_concrete(as_edges(edges, nodes)), len(batch))
    edges = in_batch(as_array(edges), batch, 2, "edges")
    return as_edges(edges.reshape(-1, edges.shape[-1]), nodes).reshape(edges.shape)


def _with_concrete_structure(group: Fixed) -> Fixed:
    """Keep all of a group concrete but its scores."""
    return (
        group.replace(nodes=kept_concrete(group.nodes)) if isinstance(group, Table) else kept_concrete(group)
    )
