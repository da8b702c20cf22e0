"""`fit`, and `fit_latent`, which sums over the labels that are missing."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from dalcrf._api.checks import Checks, Options, with_defaults
from dalcrf._api.engines import choose_entropy
from dalcrf._api.inference_task import hold, restrict
from dalcrf._api.learning import learn
from dalcrf._api.learning_task import learning_task, training_set
from dalcrf._api.results import FitResult, Interrupted, LatentResult, warn_unless_converged
from dalcrf._data.arrays import Mask, as_array, surely
from dalcrf._data.environment import entry_point, for_caller
from dalcrf._data.graph import Graph
from dalcrf._data.pytree import public
from dalcrf._data.segments import edge_weight
from dalcrf._idal.slots import slots_advice
from dalcrf._idal.solver import IDAL
from dalcrf._method.entropies import Gini
from dalcrf._method.entropy import Entropy
from dalcrf._method.model import Model
from dalcrf._planning.task import Task
from dalcrf._runtime.driver import Status
from dalcrf._runtime.engine import TRACE, backend_for


@public()
@entry_point
def fit(
    graph: Graph,
    labels: Any,
    *,
    num_labels: int | None = None,
    regularization: Any = 1.0,
    l1: Any = 0.0,
    entropy: Entropy = Gini(1.0),
    pairwise: str | Sequence[str] = "full",
    sample_weight: Any = None,
    margin: Any = 0.0,
    solver: Any = IDAL(),
    slots: int | None = None,
    tolerance: Any = 1e-3,
    max_epochs: int = 1000,
    key: Any = None,
    init: FitResult | Model | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float = 60.0,
    mesh: jax.sharding.Mesh | None = None,
) -> FitResult:
    """Learn a CRF, and certify how close the result is to the best one.

    It minimises λ/2 ‖w‖² + λ₁ ‖w‖₁ + the maximum over the local polytope of ⟨θ(w), μ - y⟩ + Σ h(μ). The loss
    is summed, and features are used as given, with no intercept and no scaling. It works under `jit`, `vmap`
    and `grad`: the model, `primal` and `dual` have the derivatives of the exact optimum.

    The default entropy, `Gini`, is the quickest, and its marginals have exact zeros.
    `Exact()` learns the CRF itself, by maximum likelihood, as does `TreeReweighted()` on chains and trees.
    `Exact` plans from the edges and the factors' nodes, so in a trace those must be concrete.

    Args:
        graph: The training examples, joined by `batch`.
        labels: [nodes] integers. A negative label masks the node and its edges. If that would take nine in
            ten of the edges, it is refused: `fit_latent` keeps such nodes.
        num_labels: K. The default is the width of the offsets, or else the largest label + 1. Required
            when the labels are traced.
        regularization: λ, above 0.
        l1: λ₁, which is CRFsuite's c1. It makes weights exactly 0.
        entropy: h, with its strength γ. Without offsets or a margin, only λγ changes predictions.
        pairwise: "full", "symmetric", "antisymmetric" or "potts" (a multiple of the identity), or one of
            these for each edge feature.
        sample_weight: [nodes]. An edge takes the mean of its ends' weights, or 0 if either is 0.
        margin: The cost of a wrong label in training: a number, or [K, K] indexed by (true, predicted).
        solver: `IDAL`, `ScalarIDAL`, or any object with `init` and `step`.
        slots: The most entries to keep of each edge's table, for `IDAL` with `Gini`. Each node then keeps
            √slots labels at a time, and the certificate still covers all K² entries. The default uses slots
            where they are quicker, and adds more when they fill. In a trace, or with several processes, it
            keeps whole tables.
        tolerance: Stop when gap ≤ tolerance · primal.
        max_epochs: The most passes over the cliques.
        key: A JAX key for the order of the steps. The default is `jax.random.key(0)`.
        init: An earlier result on the same graph, to resume it or to walk a path of λ. Any other
            argument may differ too. It stays usable. Or a `Model` with weights of the same shapes, even
            one from other examples.
        progress: Whether to show a bar. The default is to show one on a terminal or in a notebook.
        checkpoint: A file to keep the solver's state in. If it exists, the fit resumes from it.
        checkpoint_every: The seconds between two checkpoints. One is also written at the end. One that
            cannot be written warns, and the fit goes on.
        mesh: Devices to spread the examples over. With several processes, each passes its own examples.
            More than one device needs `IDAL`.

    Returns:
        The model with its certificate. Outside a trace, a fit that does not converge also warns.

    Raises:
        Interrupted: On Ctrl-C. It carries the result so far.

    Example:
        >>> graph = Graph([[1.0], [0.2], [-0.1], [-1.0]], [[0, 1], [1, 2], [2, 3], [3, 0]])
        >>> result = fit(graph, [0, 0, 1, 1])
        >>> result.converged, bool(result.gap <= 1e-3 * result.primal)
        (True, True)
    """
    options = Options(**locals())
    checks = Checks()
    task = learning_task(checks, training_set(checks, options), options)
    edges, kept = (
        (edge_weight(task.edges, nodes.astype(np.float32)) > 0).sum()
        for nodes in (as_array(graph.node_mask), task.labels >= 0)
    )
    if surely((edges >= 20) & (kept < edges / 10)):
        raise ValueError(
            f"fit drops the unlabelled nodes, which leaves {kept:,} of {edges:,} edges to learn from. Use "
            "dalcrf.fit_latent, which sums over their labels. To drop them all the same, leave them out by "
            "the graph's node_mask."
        )
    result, _, interrupted = learn(checks, task, options)
    _report(result, interrupted, task)
    return result


def _report(result: FitResult, interrupted: bool, task: Task) -> None:
    """Raise if a fit was interrupted, and warn if it has not converged."""
    if interrupted:
        raise Interrupted(result)
    first_advice = ""
    if result._readable() and not result.converged and (kept := result._state.kept) is not None:
        nodes = result._layout.nodes.collect(np.asarray(result._state.nodes))
        first_advice = slots_advice(nodes[task.weight > 0], kept.shape[1])
    resume = for_caller("Resume with init=result", estimator="Fit again with warm_start=True")
    advice = {
        Status.OUT_OF_EPOCHS: f"The bounds still hold. {resume}, raise max_epochs, tolerance or "
        "regularization, or centre and standardise the features.",
        Status.STALLED: "The bounds still hold. Raise regularization or tolerance, centre and standardise "
        "the features, or use float64 (jax_enable_x64).",
    }
    warn_unless_converged(result, "fit", advice, first_advice)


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
    if unknown := options.keys() - inspect.signature(fit).parameters:
        raise TypeError(f"fit_latent takes no {min(unknown)}. Its other options are those of fit.")
    if labels is None:
        if allowed is None:
            raise TypeError("fit_latent needs labels, or else allowed.")
        labels = np.full(len(allowed), -1)
    if num_labels is None and np.ndim(allowed) == 2:
        num_labels = np.shape(allowed)[1]
    settings = with_defaults(
        fit, graph, labels, num_labels=num_labels, entropy=entropy, sample_weight=sample_weight, **options
    )
    checks = Checks()
    task, allowed = _with_allowed(checks, training_set(checks, settings, latent=True), allowed)
    live = task.weight > 0
    latent = (live & (task.labels < 0)).any()
    if entropy is None:
        settings.entropy = choose_entropy(
            graph, task.weight, task.num_labels, latent=latent, slots=settings.slots
        )
    task = learning_task(checks, task, settings)
    interrupted = False
    if guess is not None and latent:
        guess = checks.labels(guess, live, task.num_labels, "guess")
        guess = np.where(allowed[np.arange(len(guess)), guess] & (task.labels < 0), guess, task.labels)
        guessed = task.replace(labels=guess).with_weight(task.weight * (guess >= 0))
        start, _, interrupted = learn(checks, guessed, Options(**vars(settings) | {"checkpoint": None}))
        settings.init = start.model
        if interrupted:  # Those bounds are about the guess, so the model still gets a certificate of its own.
            settings.max_epochs = 0
            settings.checkpoint = None
    result, state, stopped = learn(checks, task, settings, allowed if latent else None)
    likeliest = state.point.held[0].argmax(0) if latent else task.labels
    result = LatentResult._assemble(**vars(result), labels=np.where(live, likeliest, -1).astype(np.int32))
    _report(result, interrupted or stopped, task)
    return result


def _with_allowed(checks: Checks, task: Task, allowed: Any) -> tuple[Task, Mask]:
    """Label each node that may have had only one label, and return the labels that each may have had."""
    live = task.weight > 0
    scores = np.zeros((task.num_nodes, task.num_labels)) if task.node_scores is None else task.node_scores
    allowed = (hold(restrict(checks, scores, allowed, live), task.labels) > -np.inf) | ~live[:, None]
    checks.refuse(
        ~allowed.any(1), lambda node: f"labels, allowed and node_offsets together leave node {node} no label."
    )
    if task.num_labels > 1 and allowed.all():
        raise ValueError("No node has a label, so there is nothing to learn from.")
    labels = np.where(live & (allowed.sum(1) == 1), allowed.argmax(1), -1).astype(np.int32)
    return task.replace(labels=labels), allowed
