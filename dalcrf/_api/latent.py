"""Learning from partly labelled graphs, by the marginal likelihood."""

import inspect
from typing import Any

import numpy as np
from jax import Array

from dalcrf._api.checked_graph import TrainingSet, training_set
from dalcrf._api.checks import Checks
from dalcrf._api.engines import choose_entropy
from dalcrf._api.fit import Options, fit, learn, reported
from dalcrf._api.inference_task import hold, restrict
from dalcrf._api.learning_task import learning_task
from dalcrf._api.results import FitResult
from dalcrf._data.environment import entry_point
from dalcrf._data.graph import Graph
from dalcrf._data.shapes import Mask, as_array, public
from dalcrf._method.entropy import Entropy
from dalcrf._runtime.engine import TRACE, backend_for


@public()
class LatentResult(FitResult):
    """The result of `fit_latent`. With labels missing, it says nothing about the objective's global minimum.

    `primal` bounds the model's objective from above. `dual` and `gap` are about the convex problem in which
    the missing labels keep their marginals under this model: no step of EM gains more than `gap`.

    Attributes:
        labels: [nodes], each node's most likely label given the known ones, with -1 for masked nodes.
    """

    labels: Array | np.ndarray

    def __repr__(self) -> str:
        return self._describe("primal")


@public()
@entry_point
def fit_latent(
    graph: Graph,
    labels: Any,
    *,
    allowed: Any = None,
    guess: Any = None,
    num_labels: int | None = None,
    entropy: Entropy | None = None,
    sample_weight: Any = None,
    **options: Any,
) -> LatentResult:
    """Learn a CRF from a partly labelled graph, by summing over the labels that are missing.

    With A(θ) the value that `infer` finds, it minimises A(θ) - A(θ, with each node held to its allowed
    labels) + the regulariser, by L-BFGS. Under `Exact` that is the marginal likelihood. It is not convex, so
    see `LatentResult` for what the bounds cover. With every label known it is `fit`. It cannot be traced.

    Args:
        graph: The training examples, joined by `batch`.
        labels: [nodes] integers, of which a negative one is missing. None goes with `allowed`.
        allowed: [nodes, K] booleans, the labels that each node may have had.
        guess: [nodes] labels. Learning starts from a fit to these and the known ones, and not from 0. That
            tells apart labels which the data treats alike, such as the hidden parts of one class.
        entropy: None chooses as the estimators do: the exact CRF on chains, trees and narrow graphs.
        sample_weight: As in `fit`. It also weighs the nodes with no label.
        **options: The others of `fit`. The `margin` is for the nodes whose label is known.

    Example:
        >>> graph = Graph([[1.0], [0.5], [-0.5], [-1.0]], [[0, 1], [2, 3]])
        >>> fit_latent(graph, [0, -1, -1, 1]).labels.tolist()
        [0, 0, 1, 1]
    """
    if backend_for(graph, labels, allowed, guess, entropy, sample_weight, options) is TRACE:
        raise TypeError(
            "fit_latent cannot be used under jit, vmap or grad. There, minimise loss with allowed=."
        )
    if unknown := options.keys() - inspect.signature(fit).parameters.keys():
        raise TypeError(f"fit_latent takes no {min(unknown)}. Its other options are those of fit.")
    if labels is None and allowed is None:
        raise TypeError("fit_latent needs labels, or else allowed.")
    checks = Checks()
    settings = Options(**{n: options.pop(n) for n in Options._fields if n in options})
    if num_labels is None and np.ndim(allowed) == 2:
        num_labels = np.shape(allowed)[1]
    labels = np.full(len(allowed), -1) if labels is None else labels
    data, allowed = _held(
        checks, training_set(checks, graph, labels, num_labels, sample_weight, latent=True), allowed
    )
    latent = bool(((data.labels < 0) & (data.weight > 0)).any())
    if entropy is None:
        entropy = choose_entropy(
            data.graph, data.weight, data.num_labels, latent=latent, slots=settings.slots
        )
    task = learning_task(checks, data, entropy=entropy, **options)
    interrupted = False
    if guess is not None and latent:
        guess = checks.labels(guess, data.weight > 0, data.num_labels, "guess")
        guess = np.where(allowed[np.arange(len(guess)), guess] & (data.labels < 0), guess, data.labels)
        guessed = task.replace(labels=guess).with_weight(task.weight * (guess >= 0))
        start = learn(checks, guessed, settings._replace(checkpoint=None))
        settings = settings._replace(init=start.result.model)
        interrupted = start.interrupted
        if interrupted:  # Its bounds are about the guess, so the model still gets its own.
            settings = settings._replace(max_epochs=0, checkpoint=None)
    learnt = learn(checks, task, settings, allowed if latent else None)
    likeliest = learnt.state.point.held[0].argmax(0) if latent else data.labels
    labels = np.where(data.weight > 0, likeliest, -1).astype(np.int32)
    result = LatentResult._assemble(**vars(learnt.result), labels=labels)
    return reported(result, interrupted or learnt.interrupted, task)


def _held(checks: Checks, data: TrainingSet, allowed: Any) -> tuple[TrainingSet, Mask]:
    """Return the labels that each node may have had. A node that has only one is labelled."""
    graph, labels, weight, count = data
    live = weight > 0
    offsets = graph.node_offsets
    scores = np.zeros((len(live), count)) if offsets is None else as_array(offsets)
    allowed = (hold(restrict(checks, scores, allowed, live), labels) > -np.inf) | ~live[:, None]
    checks.refuse(
        ~allowed.any(1), lambda node: f"labels, allowed and node_offsets together leave node {node} no label."
    )
    if count > 1 and allowed.all():
        raise ValueError("No node has a label, so there is nothing to learn from.")
    labels = np.where(live & (allowed.sum(1) == 1), allowed.argmax(1), -1).astype(np.int32)
    return data._replace(labels=labels), allowed
