"""Small flax networks for OCR and CamVid, and their training under cross-entropy or through a CRF."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from dalcrf import Gini
from dalcrf.nn import CRF
from experiments.common import data

Split = tuple[np.ndarray, np.ndarray]
"""Padded inputs, and their labels with -1 for padding and void."""

LAYER_RATE = 0.05  # Adam moves a weight by about this much a step, and pair scores must reach several γ.


class Task(NamedTuple):
    """A data set, with the network and the batch size to use on it."""

    train: Split
    validation: Split
    test: Split
    network: Callable[[nnx.Rngs], nnx.Module]
    layer: Callable[[nnx.Rngs], CRF]
    batch: int


class Settings(NamedTuple):
    """AdamW's steps, its first learning rate, which falls along a cosine, and its weight decay."""

    steps: int
    rate: float
    decay: float


def ocr(folder: Path, *, limit: int | None = None) -> Task:
    """Train on fold 1, validate on fold 0 and test on the other eight. A perceptron reads each letter."""
    words, labels, folds = data.ocr(folder)
    length = max(map(len, words))
    inputs = np.stack([np.pad(word, [(0, length - len(word)), (0, 0)]) for word in words]).astype(np.float32)
    targets = np.stack([np.pad(row, (0, length - len(row)), constant_values=-1) for row in labels])

    def network(rngs: nnx.Rngs) -> nnx.Module:
        return nnx.Sequential(nnx.Linear(128, 256, rngs=rngs), nnx.relu, nnx.Linear(256, 26, rngs=rngs))

    splits = [
        (inputs[chosen][:limit], targets[chosen][:limit]) for chosen in (folds == 1, folds == 0, folds > 1)
    ]
    return Task(*splits, network, lambda rngs: CRF(26, entropy=Gini(), rngs=rngs), batch=16)


def camvid(folder: Path, *, limit: int | None = None) -> Task:
    """Use the standard split. Four convolutions turn 30×40 pixels and their positions into 15×20 labels."""

    def split(name: data.Split) -> Split:
        images = np.stack(data.camvid(folder, name, downscale=4, limit=limit)[0]) / 64 - 1.6
        places = np.stack(np.meshgrid(np.linspace(-1, 1, 40), np.linspace(-1, 1, 30)), axis=-1)
        inputs = np.concatenate(
            [images, np.broadcast_to(places, (*images.shape[:3], 2))], -1, dtype=np.float32
        )
        return inputs, np.stack(data.camvid(folder, name, downscale=8, limit=limit)[1])

    def network(rngs: nnx.Rngs) -> nnx.Module:
        return nnx.Sequential(
            *(nnx.Conv(5, 16, (3, 3), rngs=rngs), nnx.relu),
            *(nnx.Conv(16, 32, (3, 3), strides=2, rngs=rngs), nnx.relu),
            *(nnx.Conv(32, 32, (3, 3), rngs=rngs), nnx.relu),
            nnx.Conv(32, 11, (1, 1), rngs=rngs),
        )

    splits = [split(name) for name in ("train", "val", "test")]
    return Task(*splits, network, lambda rngs: CRF(11, num_edge_types=2, rngs=rngs), batch=2)


class Labeller(nnx.Module):
    """A task's network, with or without its CRF layer. One seed gives both the same first weights."""

    def __init__(self, task: Task, *, crf: bool, seed: int, network: nnx.Module | None = None) -> None:
        rngs = nnx.Rngs(seed)
        self.network = task.network(rngs) if network is None else network
        self.layer = task.layer(rngs) if crf else None

    def loss(self, inputs: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the loss per labelled node, and whether the solve, if there is one, converged."""
        logits, labelled = self.network(inputs), labels >= 0
        if self.layer is None:
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0))
            return losses.mean(where=labelled), jnp.array(True)
        loss, out = self.layer.loss_with_info(logits, labels)
        return loss / labelled.sum(), out.converged

    def predict(self, inputs: jax.Array) -> jax.Array:
        """Label words by their best labelling, and pixels by their marginals."""
        logits = self.network(inputs)
        if self.layer is None:
            return logits.argmax(-1)
        if logits.ndim == 3:
            return self.layer.decode(logits, mask=inputs.any(-1))
        return self.layer.marginals(logits, tolerance=1e-3).argmax(-1)


_ADAM = optax.scale_by_adam()


def start(model: Labeller) -> tuple[nnx.GraphDef, tuple]:
    """Return the model's structure, and the state that `step` carries."""
    structure, weights = nnx.split(model)
    return structure, (weights, _ADAM.init(weights))


@jax.jit(static_argnums=0)
def step(structure: nnx.GraphDef, state: tuple, batch: Split, settings: Settings, count: int) -> tuple:
    """Take one step of AdamW. The settings are traced, so that a search over them compiles once."""
    weights, moments = state
    slope, converged = jax.grad(lambda w: nnx.merge(structure, w).loss(*batch), has_aux=True)(weights)
    direction, moments = _ADAM.update(slope, moments)
    share = (1 + jnp.cos(jnp.pi * count / settings.steps)) / 2

    def move(path: tuple, weight: jax.Array, direction: jax.Array) -> jax.Array:
        if path[0].key == "layer":
            return weight - share * LAYER_RATE * direction
        return weight - share * settings.rate * (direction + settings.decay * weight)

    return (jax.tree.map_with_path(move, weights, direction), moments), converged


def train(model: Labeller, task: Task, settings: Settings, *, seed: int) -> tuple[Labeller, float]:
    """Return a trained copy of the model, and the share of the steps whose solve converged."""
    structure, state = start(model)
    (inputs, labels), rng, solved = task.train, np.random.default_rng(seed), []
    passes = settings.steps * task.batch // len(inputs) + 1
    order = np.concatenate([rng.permutation(len(inputs)) for _ in range(passes)])
    for count, rows in enumerate(order[: settings.steps * task.batch].reshape(-1, task.batch)):
        state, converged = step(structure, state, (inputs[rows], labels[rows]), settings, count)
        solved.append(bool(converged))
    return nnx.merge(structure, state[0]), float(np.mean(solved or True))


def accuracy(model: Labeller, split: Split, *, batch: int) -> float:
    """Return the share of the labelled nodes that the model gets right."""
    (inputs, labels), (structure, weights) = split, nnx.split(model)
    # The last batch wraps around, so that all have one shape.
    batches = np.arange(-(-len(inputs) // batch) * batch).reshape(-1, batch) % len(inputs)
    predicted = np.concatenate([_predict(structure, weights, inputs[rows]) for rows in batches])
    return float((predicted[: len(labels)] == labels)[labels >= 0].mean())


@jax.jit(static_argnums=0)
def _predict(structure: nnx.GraphDef, weights: nnx.State, inputs: jax.Array) -> jax.Array:
    return nnx.merge(structure, weights).predict(inputs)
