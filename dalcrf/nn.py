"""A CRF as the last layer of a flax network."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from dalcrf._api.checks import Checks, as_count
from dalcrf._api.decode import Decoding, decode
from dalcrf._api.infer import Inference, infer, loss, loss_with_info
from dalcrf._api.pair_arguments import Pairs
from dalcrf._data.arrays import as_array
from dalcrf._data.missing import as_codes
from dalcrf._data.notices import warn
from dalcrf._data.shapes import EdgeList, Labels, Mask, NodeRows, Tensor
from dalcrf._layer import examples
from dalcrf._layer.chains import Closing, with_boundaries
from dalcrf._layer.kernel import learned_scores, tied
from dalcrf._layer.padded import Structure, as_batch, examples_and_nodes, per_node, union
from dalcrf._method.entropies import Gini
from dalcrf._method.entropy import Entropy
from dalcrf._method.ties import as_ties
from dalcrf._runtime.backends import TRACE, backend_for

__all__ = ["CRF"]

_REDUCTIONS = ("sum", "mean", "none")
_TRAINING_TOLERANCE = 1e-3


class _Posed(NamedTuple):
    """A batch as the arguments of `infer`, `loss` and `decode`, and what it takes to shape their results."""

    scores: tuple[NodeRows, Any, EdgeList]
    mask: Mask
    labels: Labels
    settings: dict[str, Any]
    shape: tuple[int, ...]
    closing: Closing | None

    def solved(self, function: Callable[..., Any], *, apart: bool = False, **options: Any) -> Any:
        """Call `infer` or a loss on the union, or `apart` on each example."""
        options |= self.settings | {"node_mask": self.mask}
        if apart:
            return examples.each(function, self.scores, examples_and_nodes(self.shape)[0], **options)
        return function(*self.scores, **options)

    def in_turns(self) -> bool:
        """Say whether this is a traced batch of images or volumes that are best solved one at a time."""
        large = len(self.shape) > 3 and self.shape[0] > 1 and math.prod(self.shape[1:]) >= examples.LARGE
        return large and backend_for(self.scores) is TRACE

    def restored(self, rows: Tensor) -> Tensor:
        """Return a row per node in the order of the logits."""
        return rows if self.closing is None else jnp.asarray(self.closing.undo(rows))


class CRF(nnx.Module):
    """Learned scores for pairs of neighbouring labels, on top of a network's logits.

    `loss` takes the place of cross-entropy, `marginals` of softmax and `decode` of argmax. Logits are
    chains [batch, length, K], grids [batch, height, width, K] or volumes [batch, depth, height, width, K].
    With `edges` they are general graphs [batch, nodes, K]. Logits [nodes, K] are one chain or graph. A
    batch is solved as one disjoint union. In a trace, images of a million logits or more take turns.

    Every method takes these options, and passes any others, such as `tolerance`, `max_epochs` and `key`,
    to the function of `dalcrf` behind it:

        mask           The logits' shape without K. False is padding, and takes the node's edges with it.
        skip_masked    For chains: join the positions on either side of masked or unlabelled ones, such as
                       the later pieces of a word. The new edge is like the old one into its second node.
        edges          [edges, 2] for all examples, or [batch, edges, 2]. A row of -1 is padding.
        edge_features  [edges, f] or [batch, edges, f], in the order of `grid_edges` or `volume_edges`.
        edge_types     [edges] or [batch, edges]. The default is 0, or a type for each direction.
        edge_scores    One of `dalcrf.pairs`, in place of the kernel's. Its weight is a number, [edges] or
                       [batch, edges], and may come from the network.
        contrast       Images [batch, height, width, channels], for the two edge features of `dalcrf.grid`.
        alpha          As in `dalcrf.grid`: True ignores a second or fourth band of `contrast`.
        connectivity   In place of the layer's own.

    Under `jit` nothing can warn, so each method has a twin that also returns how the solve ended.

    Args:
        num_labels: K.
        pairwise: "full", "symmetric", "antisymmetric" or "potts", or one of these for each edge feature.
            Potts scores without `constraints` form no table for each edge.
        num_edge_features: f. It is 2 for `contrast`.
        num_edge_types: With half the `connectivity`, each direction has tables of its own.
        connectivity: 4 or 8 neighbours for grids, and 6 or 26 for volumes. The default is the fewer.
        constraints: [K, K] booleans: the labels that an edge's first and second node may have together.
        boundaries: Whether to learn `start_scores` and `end_scores`, which are added to the first and the
            last position of each chain that the mask keeps. They start at 0, and -inf forbids.
        entropy: h, with its strength γ. It is a setting, not a parameter.
        tolerance: For every solve. The default is 1e-3 for `loss`, which is an upper bound at any iterate
            and whose gradient is off by about √gap; the other methods keep their functions' defaults.
        max_epochs: For every solve. The default is each function's own.
        slots: As in `dalcrf.infer`, for `loss` and `marginals`.
        kernel_init: Makes the [types, f, K, K] parameter `kernel`. The default is zeros. Stock initialisers
            take both fans to be types · f · K. An entry of -inf forbids its pair where its feature is not 0.
        param_dtype: The type in which parameters are stored. The default is that of `kernel_init`. Solves
            are in float32 at least.
        rngs: Gives `kernel_init` its key.

    Example:
        >>> layer = CRF(2, pairwise="potts", kernel_init=nnx.initializers.constant(3.0), rngs=nnx.Rngs(0))
        >>> logits = [[[2.0, 0.0], [0.0, 1.0], [0.0, 9.0]]]
        >>> layer.decode(logits, mask=[[True, True, False]]).tolist()
        [[0, 0, -1]]
    """

    # A layer that was pickled before these options existed has none of its own.
    connectivity: int | None = None
    slots: int | None = None
    boundaries = False
    _allowed: tuple[tuple[bool, ...], ...] | None = None

    def __init__(
        self,
        num_labels: int,
        *,
        pairwise: str | Sequence[str] = "full",
        num_edge_features: int = 1,
        num_edge_types: int = 1,
        connectivity: int | None = None,
        constraints: Any = None,
        boundaries: bool = False,
        entropy: Entropy = Gini(1.0),
        tolerance: float | None = None,
        max_epochs: int | None = None,
        slots: int | None = None,
        kernel_init: nnx.Initializer = nnx.initializers.zeros,
        param_dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_labels = as_count(num_labels, "num_labels", 1)
        if self.num_labels == 1:
            warn(
                "With num_labels=1 every marginal is 1. For a sigmoid's logit z, use 2 labels and the logits "
                "jnp.concatenate([0 * z, z], axis=-1)."
            )
        self.num_edge_features = as_count(num_edge_features, "num_edge_features", 1)
        self.num_edge_types = as_count(num_edge_types, "num_edge_types", 1)
        self.pairwise = as_ties(pairwise, self.num_edge_features)
        self.connectivity, self.tolerance, self.max_epochs = connectivity, tolerance, max_epochs
        self.slots = None if slots is None else as_count(slots, "slots", 4)
        # Plain numbers stay out of the optimiser's reach, and let equal layers share programs.
        settings, kind = jax.tree.flatten(Checks().entropy(entropy, np.float64))
        self._entropy = nnx.static((kind, tuple(map(float, settings))))
        if constraints is not None:
            self._allowed = nnx.static(_as_allowed(constraints, self.num_labels))

        shape = self.num_edge_types, self.num_edge_features, self.num_labels, self.num_labels
        if param_dtype is not None and not jnp.issubdtype(param_dtype, jnp.floating):
            raise TypeError(f"param_dtype must be a float type, not {param_dtype!r}.")
        dtype = () if param_dtype is None else (param_dtype,)
        kernel = jnp.asarray(kernel_init(rngs.params(), shape, *dtype), *dtype)
        self.kernel = nnx.Param(kernel)
        self.boundaries = bool(boundaries)
        if boundaries:
            self.start_scores = nnx.Param(jnp.zeros(self.num_labels, kernel.dtype))
            self.end_scores = nnx.Param(jnp.zeros(self.num_labels, kernel.dtype))

    @property
    def entropy(self) -> Entropy:
        """The entropy of `loss` and `marginals`."""
        return jax.tree.unflatten(*self._entropy)

    @property
    def constraints(self) -> np.ndarray | None:
        """The allowed pairs of labels, or None if all are."""
        return None if self._allowed is None else np.array(self._allowed)

    @property
    def edge_weights(self) -> Array:
        """The kernel projected onto its ties: [types, f, K, K], as in `dalcrf.Model`."""
        return tied(self.kernel[...], self.pairwise)

    def loss(
        self, logits: Any, labels: Any, *, reduction: str = "sum", ignore_label: Any = None, **options: Any
    ) -> Array:
        """Return `dalcrf.loss` of the batch.

        Args:
            labels: The logits' shape without K, as is the option `sample_weight`. A label that is negative,
                None or NaN masks its node.
            reduction: "sum"; "none", for one loss per example; or "mean", the sum over the number of
                labelled nodes.
            ignore_label: A label, or a list of labels, that masks its node too, such as 255.
        """
        return self._loss(logits, labels, reduction, ignore_label, options, with_info=False)[0]

    def marginals(self, logits: Any, **options: Any) -> Array:
        """Return differentiable marginals in the shape of the logits, with zeros for masked nodes."""
        return self.marginals_with_info(logits, **options)[0]

    def decode(self, logits: Any, **options: Any) -> Array:
        """Return the best labelling found, with -1 for masked nodes. On chains and trees it is exact."""
        return self.decode_with_info(logits, **options)[0]

    __call__ = marginals

    def loss_with_info(
        self,
        logits: Any,
        labels: Any,
        *,
        sample_weight: Any = None,
        reduction: str = "sum",
        ignore_label: Any = None,
        **options: Any,
    ) -> tuple[Array, Inference]:
        """Return `loss` and the union's `Inference`, with `converged`, `gap` and `epochs`, for `has_aux`."""
        options["sample_weight"] = sample_weight
        return self._loss(logits, labels, reduction, ignore_label, options, with_info=True)

    def marginals_with_info(self, logits: Any, **options: Any) -> tuple[Array, Inference]:
        """Return `marginals` and the union's `Inference`."""
        posed = self._pose(logits, {"entropy": self.entropy, "slots": self.slots}, options)
        out = examples.joined(posed.solved(infer, apart=True)) if posed.in_turns() else posed.solved(infer)
        out = out.replace(nodes=posed.restored(out.nodes))
        return out.nodes.reshape(posed.shape), out

    def decode_with_info(self, logits: Any, **options: Any) -> tuple[Array, Decoding]:
        """Return `decode`'s labels and the union's `Decoding`, with its `score` and `bound`."""
        posed = self._pose(logits, {}, options)
        best = decode(*posed.scores, node_mask=posed.mask, **posed.settings)
        best = best.replace(labels=posed.restored(best.labels))
        return best.labels.reshape(posed.shape[:-1]), best

    def _loss(
        self, logits: Any, labels: Any, reduction: str, void: Any, options: dict[str, Any], *, with_info: bool
    ) -> tuple[Array, Any]:
        if reduction not in _REDUCTIONS:
            raise ValueError(f"reduction must be 'sum', 'mean' or 'none', not {reduction!r}.")
        logits = as_batch(logits, "logits")
        labels = as_codes(per_node(labels, logits.shape, "labels"), "labels", void)
        posed = self._pose(
            logits,
            {"entropy": self.entropy, "slots": self.slots, "tolerance": _TRAINING_TOLERANCE},
            options,
            labels,
        )
        function: Callable[..., Any] = loss_with_info if with_info else lambda *a, **k: (loss(*a, **k), None)
        in_turns = posed.in_turns()
        total, out = posed.solved(function, apart=in_turns or reduction == "none", labels=posed.labels)
        if reduction == "none":
            return total, out
        if in_turns:
            total, out = total.sum(), out and examples.joined(out)
        if reduction == "mean":
            total = total / jnp.maximum((posed.mask & (posed.labels >= 0)).sum(), 1).astype(total.dtype)
        return total, out and out.replace(nodes=posed.restored(out.nodes))

    def _pose(
        self, logits: Any, defaults: dict[str, Any], options: dict[str, Any], labels: Labels = None
    ) -> _Posed:
        logits = as_batch(logits, "logits")
        shape = logits.shape
        if shape[-1:] != (self.num_labels,):
            raise ValueError(
                f"logits has shape {list(shape)}, but its last axis must be the layer's "
                f"{self.num_labels} labels."
            )
        own: dict[str, Any] = {
            "tolerance": self.tolerance,
            "max_epochs": self.max_epochs,
            "connectivity": self.connectivity,
        }
        settings = defaults | {name: value for name, value in (own | options).items() if value is not None}
        structure = Structure(**{name: settings.pop(name) for name in Structure._fields if name in settings})
        if (given_scores := settings.pop("edge_scores", None)) is not None:
            structure = self._with_weights(structure, given_scores)
        graph = union(logits, self.num_edge_types if given_scores is None else 1, structure)
        if (width := graph.edge_features.shape[1]) != self.num_edge_features and given_scores is None:
            raise ValueError(
                f"The layer has num_edge_features={self.num_edge_features}, but the edges have {width}. "
                "contrast gives 2, and the default is 1."
            )
        if (structure.skip_masked or self.boundaries) and (len(shape) > 3 or structure.edges is not None):
            raise ValueError("skip_masked and boundaries are for chains [batch, length, K], without edges.")

        closing, rows = None, examples_and_nodes(shape)
        if structure.skip_masked:
            kept = graph.node_mask if labels is None else graph.node_mask & (labels >= 0)
            closing = Closing.of(kept.reshape(rows))
            graph, labels = closing.graph(graph.replace(node_mask=kept)), closing.nodes(labels)
        for name in settings.keys() & _PER_NODE:
            given = per_node(settings[name], shape, name)
            settings[name] = given if closing is None else closing.nodes(given)

        nodes = graph.node_offsets
        if self.boundaries:
            ends = as_array(self.start_scores[...]), as_array(self.end_scores[...])
            nodes = with_boundaries(nodes, graph.node_mask.reshape(rows), *ends)
        alike = structure.describes_no_edge()
        if given_scores is None:
            alike, potts = alike and self.num_edge_types == 1, self.pairwise == ("potts",)
            pairs = learned_scores(self.edge_weights, graph, self.constraints, potts=potts, alike=alike)
        else:
            weight = given_scores.weight if alike else as_array(graph.edge_features)[:, 0]
            pairs = given_scores.replace(weight=weight)
        return _Posed((nodes, pairs, graph.edges), graph.node_mask, labels, settings, shape, closing)

    def _with_weights(self, structure: Structure, scores: Any) -> Structure:
        """Make the weights of `edge_scores` a feature, which follows its edge into the union."""
        if not isinstance(scores, Pairs):
            raise TypeError(f"edge_scores must be one of dalcrf.pairs, not {type(scores).__name__}.")
        if self._allowed is not None or not structure.describes_no_edge():
            raise ValueError(
                "edge_scores takes the place of the kernel, so it cannot go with constraints, edge_features, "
                "edge_types or contrast. To forbid pairs, put -inf in the table of Scaled."
            )
        weight = as_array(scores.weight)
        return structure._replace(edge_features=weight[..., None]) if weight.ndim else structure


_PER_NODE = {"sample_weight"}


def _as_allowed(constraints: Any, labels: int) -> tuple[tuple[bool, ...], ...]:
    allowed = np.asarray(constraints)
    if (
        allowed.shape != (labels, labels)
        or allowed.dtype.kind not in "biuf"
        or not np.isin(allowed, (0, 1)).all()
    ):
        raise ValueError(
            f"constraints must be [{labels}, {labels}] booleans, True for each allowed pair, but has shape "
            f"{list(allowed.shape)} and dtype {allowed.dtype}."
        )
    if not allowed.any():
        raise ValueError("constraints allows no pair of labels. True marks the pairs that are allowed.")
    return tuple(map(tuple, allowed.astype(bool).tolist()))
