"""A CRF as the last layer of a flax network."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from dalcrf._api.checks import Checks, as_count
from dalcrf._api.decode import Decoding, decode
from dalcrf._api.factor_groups import within
from dalcrf._api.infer import Inference, infer, infer_nodes, loss, loss_with_info
from dalcrf._api.inference_task import restrict
from dalcrf._data.arrays import as_array, as_floats, is_traced, namespace
from dalcrf._data.environment import entry_point, usual_settings
from dalcrf._distributions.graphs import Distribution
from dalcrf._layer.padded import Batch, flat, permuted, stacked
from dalcrf._layer.solving import as_distribution, solve, together, weighted_losses
from dalcrf._method.entropies import Gini, Shearer, TreeReweighted
from dalcrf._method.entropy import Entropy
from dalcrf._method.regulariser import as_ties, tie

__all__ = ["CRF"]

_TRAINING_TOLERANCE = 1e-3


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
        edge_scores    In place of the kernel's, perhaps from the network: tables [K, K], [edges, K, K] or
                       [batch, edges, K, K], or one of `dalcrf.pairs`, whose weight is a number, [edges] or
                       [batch, edges].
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

    # These are the values of a layer whose pickle is older than the attribute.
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
        if entropy is not None:
            entropy = Checks().entropy(entropy, np.float64, num_labels)
        # Plain numbers stay out of the optimiser's reach, and let equal layers share programs.
        settings, kind = jax.tree.flatten(entropy)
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
        return jnp.asarray(_tied(self.kernel[...], self.pairwise))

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
        return self._loss(
            _loss_alone, logits, reduction, labels=labels, ignore_label=ignore_label, **options
        )[0]

    def marginals(self, logits: Any, **options: Any) -> Array:
        """Return differentiable marginals in the shape of the logits, with zeros for masked nodes."""
        return self._marginals(infer_nodes, logits, options)[0]

    def decode(self, logits: Any, **options: Any) -> Array:
        """Return the best labelling found, with -1 for masked nodes. On chains and trees it is exact."""
        return self._decode(logits, options)[0]

    __call__ = marginals

    @usual_settings()
    def distribution(self, logits: Any, **options: Any) -> Distribution:
        """Return the batch as a `dalcrf.Distribution`, which takes and gives arrays in the logits' shape.

        It takes the options of `marginals`, but for `init`. By default it is exact on chains. Any other
        entropy is its `approximation`, so pass `entropy=dalcrf.Exact()` for trees and narrow graphs.
        """
        batch = _restricted(self._batch(logits, options))
        self._choose_entropy(batch)
        return as_distribution(batch)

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
        return self._loss(loss_with_info, logits, reduction, **options)

    def marginals_with_info(self, logits: Any, **options: Any) -> tuple[Array, Inference]:
        """Return `marginals` and the union's `Inference`."""
        return self._marginals(infer, logits, options)

    def decode_with_info(self, logits: Any, **options: Any) -> tuple[Array, Decoding]:
        """Return `decode`'s labels and the union's `Decoding`, with its `score` and `bound`."""
        return self._decode(logits, options)

    # These methods are private because `nnx.tabulate` prints the results of the public methods that a call
    # reaches, and cannot print an `Inference` or a `Decoding`.
    @entry_point
    def _marginals(self, function: Callable, logits: Any, options: dict) -> tuple[Array, Inference]:
        batch = _restricted(self._batch(logits, options))
        self._choose_entropy(batch)
        _, result = solve(lambda **arguments: (None, function(**arguments)), batch)
        return jax.device_put(as_array(result.nodes).reshape(*batch.shape, self.num_labels)), result

    @entry_point
    def _decode(self, logits: Any, options: dict) -> tuple[Array, Decoding]:
        batch = _restricted(self._batch(logits, options, "known", "init"))
        best = together(decode, batch)
        if batch.source is not None:
            best = best.replace(labels=jax.device_put(permuted(best.labels, batch.source.argsort(axis=1))))
        return jax.device_put(as_array(best.labels).reshape(batch.shape)), best

    @entry_point
    def _loss(self, function: Callable, logits: Any, reduction: str, **options: Any) -> tuple[Array, Any]:
        if reduction not in ("sum", "mean", "none"):
            raise ValueError(f"reduction must be 'sum', 'mean' or 'none', not {reduction!r}.")
        batch = self._batch(logits, options, "labels", "sample_weight")
        batch.options.setdefault("tolerance", _TRAINING_TOLERANCE)
        exact = self._choose_entropy(batch)
        weight = batch.arrays.pop("sample_weight", None) if exact else None
        total, result = solve(function, batch, by_example=reduction == "none")
        if weight is not None:
            weighted = weighted_losses(batch, weight)
            weighted = weighted if reduction == "none" else weighted.sum()
            # The plain loss has checked the input, and is NaN or +inf where this one must be.
            total = weighted * jnp.where(total == total, 1, np.nan) + jnp.where(total == np.inf, np.inf, 0)
        if reduction == "mean":
            total = total / jnp.maximum(batch.live.sum(), 1).astype(total.dtype)
        return total, result

    def _choose_entropy(self, batch: Batch) -> bool:
        """Put the entropy and the slots among the options. Say whether the default is the exact CRF."""
        batch.options = options = _given(entropy=self.entropy, slots=self.slots) | batch.options
        exact = batch.is_chains and not options.keys() & {"entropy", "slots"}
        relaxed = Gini(1.0) if self._defaults_to_gini or "slots" in options else Shearer()
        options.setdefault("entropy", TreeReweighted() if exact else relaxed)
        return exact

    def _batch(self, logits: Any, options: dict, *names: str) -> Batch:
        """Check a call, and score its batch. `names` are the method's options with an entry for each node."""
        logits = stacked(logits, "logits")
        if logits.shape[-1:] != (self.num_labels,):
            raise ValueError(
                f"logits has shape {list(logits.shape)}, but its last axis must be the layer's "
                f"{self.num_labels} labels."
            )
        defaults = _given(
            tolerance=self.tolerance, max_epochs=self.max_epochs, connectivity=self.connectivity
        )
        options = defaults | _given(**options)
        batch = Batch(logits, options, *names)
        allowed = self.constraints
        if allowed is not None and len(allowed) > self.num_labels:
            barred = np.where(allowed, 0, -np.inf).astype(batch.arrays["node_scores"].dtype)
            batch.score_ends(barred[-1, :-1], barred[:-1, -1])
            allowed = allowed[:-1, :-1]
        if self.boundaries:
            batch.score_ends(as_array(self.start_scores[...]), as_array(self.end_scores[...]))
        if "factors" in options:
            if batch.source is not None:
                raise ValueError("skip_masked moves the positions, so it cannot go with factors.")
            options["factors"] = within(options["factors"], batch.live.shape[1])

        pairs = options.pop("edge_scores", None)
        batch.connect(self.num_edge_types if pairs is None else 1, **options)
        if pairs is None:
            potts = self.pairwise == ("potts",) and allowed is None
            batch.score_edges(_tied(self.kernel[...], self.pairwise), allowed, potts=potts)
        else:
            batch.take_edge_scores(pairs, allowed)
        return batch


def _given(**options: Any) -> dict:
    """Leave out the options that are None."""
    return {name: value for name, value in options.items() if value is not None}


def _restricted(batch: Batch) -> Batch:
    """Forbid the labels that are not `allowed`, for the functions that have no such option."""
    if "allowed" in batch.arrays:
        logits = batch.arrays["node_scores"]
        rows = restrict(Checks(), flat(logits), flat(batch.arrays.pop("allowed")), batch.live.ravel())
        batch.arrays["node_scores"] = rows.reshape(logits.shape)
    return batch


def _loss_alone(**arguments: Any) -> tuple[Array, None]:
    return loss(**arguments), None


def _tied(kernel: Array, ties: tuple[str, ...]) -> Any:
    """Project a kernel onto its ties. An entry of -inf forbids the entries that it is tied to be equal to."""
    kernel = as_floats(kernel, "kernel")
    xp = namespace(kernel)
    forbidden = kernel == -np.inf
    equalities = tuple("full" if name == "antisymmetric" else name for name in ties)
    spread = tie(forbidden.astype(kernel.dtype), equalities) > 0
    return xp.where(spread, -np.inf, tie(xp.where(forbidden, 0, kernel), ties))


def _as_allowed(constraints: Any, labels: int) -> tuple[tuple[bool, ...], ...]:
    """Check `constraints`, and return them as tuples, which flax can hash."""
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
