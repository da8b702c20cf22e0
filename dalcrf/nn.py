"""A CRF as the last layer of a flax network."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from dalcrf._api.checked_factors import within
from dalcrf._api.checks import Checks, as_count
from dalcrf._api.decode import Decoding, decode
from dalcrf._api.infer import Inference, infer, infer_nodes, loss, loss_with_info
from dalcrf._api.inference_task import restrict
from dalcrf._api.pair_arguments import Pairs
from dalcrf._data.environment import entry_point, usual_settings
from dalcrf._data.shapes import as_array, constant, is_traced
from dalcrf._layer import examples
from dalcrf._layer.chains import Closing, weighted_losses, with_boundaries
from dalcrf._layer.kernel import tied, with_learned_scores
from dalcrf._layer.padded import Batch, Structure, as_batch, flat, per_edge, stacked
from dalcrf._method.entropies import Gini, Shearer, TreeReweighted
from dalcrf._method.entropy import Entropy
from dalcrf._method.regulariser import as_ties
from dalcrf._runtime.engine import TRACE, backend_for

__all__ = ["CRF"]

_TRAINING_TOLERANCE = 1e-3


class _Call(NamedTuple):
    """A call of the layer, checked.

    Attributes:
        settings: The options that all examples share.
        shape: That of the logits.
        exact: Whether the default entropy is the exact CRF's.
        entropy: The default.
    """

    batch: Batch
    settings: dict[str, Any]
    shape: tuple[int, ...]
    closing: Closing | None
    exact: bool
    entropy: Entropy

    def solve(self, function: Callable[..., Any], *, apart: bool = False) -> tuple[Any, Any]:
        """Return a function's loss and `Inference`, or None for either: the union's, unless `apart`."""
        count, nodes, labels = self.batch.logits.shape
        large = len(self.shape) > 3 and count > 1 and nodes * labels >= examples.LARGE
        in_turns = large and not apart and backend_for(self.batch) is TRACE
        run = examples.apart if apart or in_turns else examples.together
        settings = {"entropy": self.entropy} | self.settings
        value, out = run(function, self.batch, **settings)
        if in_turns:
            value = jax.tree.map(jnp.sum, value)
            out = out and examples.joined(out)
        if out and self.closing:
            nodes, edges = jax.device_put(self.closing.reopen(out.nodes, vars(out)["edges"]))
            out = out.replace(nodes=nodes, edges=edges)
        return value, out

    def restricted(self) -> "_Call":
        """Forbid the labels that are not `allowed`."""
        per_node = dict(self.batch.per_node)
        logits = self.batch.logits
        if "allowed" in per_node:
            rows = restrict(Checks(), flat(logits), flat(per_node.pop("allowed")), flat(self.batch.mask))
            logits = rows.reshape(logits.shape)
        return self._replace(batch=self.batch._replace(logits=logits, per_node=per_node))


class CRF(nnx.Module):
    """Learned scores for pairs of neighbouring labels, on top of a network's logits.

    `loss` takes the place of cross-entropy, `marginals` of softmax and `decode` of argmax. Logits are
    chains [batch, length, K], grids [batch, height, width, K] or volumes [batch, depth, height, width, K].
    With `edges` they are general graphs [batch, nodes, K]. Logits [nodes, K] are one chain or graph. A
    batch is solved as one disjoint union. In a trace, images of a million logits or more take turns.

    Every method takes these options, and passes any others, such as `tolerance`, `max_epochs` and `key`,
    to the function of `dalcrf` behind it:

        mask           The logits' shape without K. False is padding, and takes the node's edges with it.
        allowed        Booleans in the shape of the logits: the labels that each node may take.
        skip_masked    For chains: join the positions on either side of masked or unlabelled ones, such as
                       the later pieces of a word. The new edge is like the old one into its second node.
        edges          [edges, 2] for all examples, or [batch, edges, 2]. A row of -1 is padding.
        edge_features  [edges, f] or [batch, edges, f], in the order of `grid_edges` or `volume_edges`.
        edge_types     [edges] or [batch, edges]. The default is 0, or a type for each direction.
        edge_scores    One of `dalcrf.pairs`, in place of the kernel's. Its weight is a number, [edges] or
                       [batch, edges], and may come from the network.
        contrast       Images [batch, height, width, channels], for the two edge features of `dalcrf.grid`.
        alpha          As in `dalcrf.grid`: True ignores a second or fourth band of `contrast`.
        factors        Groups of `dalcrf.factors`, which hold in each example and number its nodes from 0.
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
            For chains it may be [K + 1, K + 1]: the last row has the labels that may come first, and the last
            column those that may come last.
        boundaries: Whether to learn `start_scores` and `end_scores`, which are added to the first and the
            last position of each chain that is not padding. They start at 0.
        entropy: h, with its strength γ. It is a setting, not a parameter. The default on chains is the exact
            CRF, `TreeReweighted()`. On other input it is `Shearer()`, and with `slots` `Gini(1.0)`.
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
    _defaults_to_gini = True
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
        entropy: Entropy | None = None,
        tolerance: float | None = None,
        max_epochs: int | None = None,
        slots: int | None = None,
        kernel_init: nnx.Initializer = nnx.initializers.zeros,
        param_dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_labels = as_count(num_labels, "num_labels", 1)
        if self.num_labels == 1:
            raise ValueError(
                "With num_labels=1 every marginal would be 1. If the logit z is a sigmoid's, pass "
                "num_labels=2 and the logits jnp.concatenate([0 * z, z], axis=-1). If there is only one "
                "class, the layer has nothing to learn: leave it out, or call dalcrf.infer."
            )
        self.num_edge_features = as_count(num_edge_features, "num_edge_features", 1)
        self.num_edge_types = as_count(num_edge_types, "num_edge_types", 1)
        self.pairwise = as_ties(pairwise, self.num_edge_features)
        self.connectivity = connectivity
        self.tolerance = tolerance
        self.max_epochs = max_epochs
        self.slots = None if slots is None else as_count(slots, "slots", 4)
        if is_traced(entropy):
            raise TypeError("A layer's own entropy cannot be traced. Pass entropy= to its method instead.")
        # Plain numbers stay out of the optimiser's reach, and let equal layers share programs.
        settings, kind = jax.tree.flatten(
            None if entropy is None else Checks().entropy(entropy, np.float64, num_labels)
        )
        self._entropy = nnx.static((kind, tuple(map(float, settings))))
        self._defaults_to_gini = False
        if constraints is not None:
            self._allowed = nnx.static(_as_allowed(constraints, self.num_labels))

        shape = self.num_edge_types, self.num_edge_features, self.num_labels, self.num_labels
        if param_dtype is not None and not jnp.issubdtype(param_dtype, jnp.floating):
            raise TypeError(f"param_dtype must be a float type, not {param_dtype!r}.")
        dtype = () if param_dtype is None else (param_dtype,)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, *dtype))  # It may come with a sharding.
        kernel = jnp.asarray(self.kernel.get_value(), *dtype)
        self.kernel.set_value(kernel)
        self.boundaries = bool(boundaries)
        if boundaries:
            self.start_scores = nnx.Param(jnp.zeros(self.num_labels, kernel.dtype))
            self.end_scores = nnx.Param(jnp.zeros(self.num_labels, kernel.dtype))

    @property
    def entropy(self) -> Entropy | None:
        """The entropy of `loss` and `marginals`, or None if the input chooses it."""
        return jax.tree.unflatten(*self._entropy)

    @property
    def constraints(self) -> np.ndarray | None:
        """The allowed pairs of labels, or None if all are."""
        return None if self._allowed is None else np.array(self._allowed)

    @property
    @usual_settings()
    def edge_weights(self) -> Array:
        """The kernel projected onto its ties: [types, f, K, K], as in `dalcrf.Model`."""
        return jnp.asarray(tied(self.kernel[...], self.pairwise))

    @entry_point
    def loss(
        self, logits: Any, labels: Any, *, reduction: str = "sum", ignore_label: Any = None, **options: Any
    ) -> Array:
        """Return `dalcrf.loss` of the batch.

        The option `sample_weight` has the shape of the labels, and a weight of 0 masks its node. With the
        default entropy on chains, a token's weight multiplies −log p(its label | the labels before it).

        Args:
            labels: The logits' shape without K. A label that is negative, None or NaN masks its node.
                With None in place of all labels, the loss sums over the labellings that are `allowed`.
            reduction: "sum"; "none", for one loss per example; or "mean", the sum over the number of
                nodes that are not masked.
            ignore_label: A label, or a list of labels, that masks its node too, such as 255.
        """
        options |= {"labels": labels, "ignore_label": ignore_label}
        return self._loss(_loss_alone, logits, reduction, options)[0]

    def marginals(self, logits: Any, **options: Any) -> Array:
        """Return differentiable marginals in the shape of the logits, with zeros for masked nodes."""
        return self._marginals(infer_nodes, logits, options)[0]

    def decode(self, logits: Any, **options: Any) -> Array:
        """Return the best labelling found, with -1 for masked nodes. On chains and trees it is exact."""
        return self._decode(logits, options)[0]

    __call__ = marginals

    @entry_point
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
        """Return `loss` and the union's `Inference`, with `converged`, `gap` and `epochs`, for `has_aux`.

        With the reduction "none", every field of the `Inference` has a first axis for the examples.
        """
        options |= {"labels": labels, "ignore_label": ignore_label, "sample_weight": sample_weight}
        return self._loss(loss_with_info, logits, reduction, options)

    def marginals_with_info(self, logits: Any, **options: Any) -> tuple[Array, Inference]:
        """Return `marginals` and the union's `Inference`."""
        return self._marginals(infer, logits, options)

    def decode_with_info(self, logits: Any, **options: Any) -> tuple[Array, Decoding]:
        """Return `decode`'s labels and the union's `Decoding`, with its `score` and `bound`."""
        return self._decode(logits, options)

    # `nnx.tabulate` prints the results of the public methods that a call reaches, and cannot print these.
    @entry_point
    def _marginals(
        self, function: Callable[..., Inference], logits: Any, options: dict[str, Any]
    ) -> tuple[Array, Inference]:
        call = self._call(logits, {"entropy": self.entropy, "slots": self.slots}, options).restricted()
        out = call.solve(lambda *arguments, **options: (None, function(*arguments, **options)))[1]
        return jax.device_put(as_array(out.nodes).reshape(call.shape)), out

    @entry_point
    def _decode(self, logits: Any, options: dict[str, Any]) -> tuple[Array, Decoding]:
        call = self._call(logits, {}, options, "known", "init").restricted()
        best = examples.together(decode, call.batch, **call.settings)
        if call.closing:
            best = best.replace(labels=jax.device_put(call.closing.reopen(best.labels)[0]))
        return jax.device_put(as_array(best.labels).reshape(call.shape[:-1])), best

    def _loss(
        self, function: Callable[..., Any], logits: Any, reduction: str, options: dict[str, Any]
    ) -> tuple[Array, Any]:
        if reduction not in ("sum", "mean", "none"):
            raise ValueError(f"reduction must be 'sum', 'mean' or 'none', not {reduction!r}.")
        defaults = {"entropy": self.entropy, "slots": self.slots, "tolerance": _TRAINING_TOLERANCE}
        call = self._call(logits, defaults, options, "labels", "sample_weight")
        if "labels" not in call.batch.per_node:
            call.settings["labels"] = None
        weight = call.batch.per_node.pop("sample_weight", None) if call.exact else None
        total, out = call.solve(function, apart=reduction == "none")
        if weight is not None:
            weighted = weighted_losses(call.batch, weight)
            # The plain loss has checked the input, and is +inf or NaN where this one must be.
            total = constant(total)
            weighted = weighted if reduction == "none" else weighted.sum()
            total = weighted * jnp.where(total == total, 1, total) + jnp.where(total == np.inf, total, 0)
        if reduction == "mean":
            total = total / jnp.maximum(call.batch.mask.sum(), 1).astype(total.dtype)
        return total, out

    def _call(self, logits: Any, defaults: dict[str, Any], options: dict[str, Any], *per_node: str) -> _Call:
        """Check a call. `per_node` names the method's own options that have an entry for each node."""
        logits = stacked(logits, "logits")
        if logits.shape[-1:] != (self.num_labels,):
            raise ValueError(
                f"logits has shape {list(logits.shape)}, but its last axis must be the layer's "
                f"{self.num_labels} labels."
            )
        own = {"tolerance": self.tolerance, "max_epochs": self.max_epochs, "connectivity": self.connectivity}
        settings = {k: v for given in (defaults, own, options) for k, v in given.items() if v is not None}

        def taken(*names: str) -> dict[str, Any]:
            return {name: settings.pop(name) for name in names if name in settings}

        structure = Structure(**taken(*Structure._fields))
        pairs = settings.pop("edge_scores", None)
        types = self.num_edge_types if pairs is None else 1
        void = settings.pop("ignore_label", None)
        batch = as_batch(logits, taken("mask", "allowed", *per_node), structure, types, void)
        if pairs is not None:
            batch = self._with_given_scores(batch, pairs)

        chains = logits.ndim <= 3 and structure.edges is None
        skip = settings.pop("skip_masked", False)
        constraints = self.constraints
        rules_ends = constraints is not None and len(constraints) > self.num_labels
        if (skip or self.boundaries or rules_ends) and not chains:
            raise ValueError(
                "skip_masked and boundaries are for chains [batch, length, K], without edges, and so are "
                "constraints on the first and last labels."
            )
        if "factors" in settings:
            if skip:
                raise ValueError("skip_masked moves the positions, so it cannot go with factors.")
            settings["factors"] = within(settings["factors"], batch.mask.shape[1])
        if closing := Closing.of(batch.mask) if skip else None:
            batch = closing.close(batch)
        if self.boundaries:
            ends = as_array(self.start_scores[...]), as_array(self.end_scores[...])
            batch = batch._replace(logits=with_boundaries(batch.logits, batch.mask, *ends))
        if constraints is not None and rules_ends:
            barred = np.where(constraints, 0, -np.inf).astype(batch.logits.dtype)
            batch = batch._replace(
                logits=with_boundaries(batch.logits, batch.mask, barred[-1, :-1], barred[:-1, -1])
            )
            constraints = constraints[:-1, :-1]
        if pairs is None:
            weights = tied(self.kernel[...], self.pairwise)
            batch = with_learned_scores(batch, weights, constraints, potts=self.pairwise == ("potts",))
        exact = chains and not settings.keys() & {"entropy", "slots"}
        relaxed = Gini(1.0) if self._defaults_to_gini or "slots" in settings else Shearer()
        return _Call(
            batch=batch,
            settings=settings,
            shape=logits.shape,
            closing=closing,
            exact=exact,
            entropy=TreeReweighted() if exact else relaxed,
        )

    def _with_given_scores(self, batch: Batch, pairs: Any) -> Batch:
        if not isinstance(pairs, Pairs):
            raise TypeError(f"edge_scores must be one of dalcrf.pairs, not {type(pairs).__name__}.")
        if self._allowed is not None or batch.per_edge:
            raise ValueError(
                "edge_scores takes the place of the kernel, so it cannot go with constraints, edge_features, "
                "edge_types or contrast. To forbid pairs, put -inf in the table of Scaled."
            )
        if not as_array(pairs.weight).ndim:
            return batch._replace(shared=pairs)
        weight = per_edge(pairs.weight, "The weight of edge_scores", (len(batch.mask), batch.edges.shape[1]))
        return batch._replace(per_edge={"scores": weight}, shared=pairs)


def _loss_alone(*arguments: Any, **options: Any) -> tuple[Array, None]:
    return loss(*arguments, **options), None


def _as_allowed(constraints: Any, labels: int) -> tuple[tuple[bool, ...], ...]:
    allowed = np.asarray(constraints)
    if (
        allowed.shape not in ((labels, labels), (labels + 1, labels + 1))
        or allowed.dtype.kind not in "biuf"
        or not np.isin(allowed, (0, 1)).all()
    ):
        raise ValueError(
            f"constraints must be [{labels}, {labels}] booleans, True for each allowed pair, or have one "
            f"more row and column for a chain's ends, but has shape {list(allowed.shape)} "
            f"and dtype {allowed.dtype}."
        )
    if not allowed[:labels, :labels].any():
        raise ValueError("constraints allows no pair of labels. True marks the pairs that are allowed.")
    return tuple(map(tuple, allowed.astype(bool).tolist()))
