"""Learn on all 367 CamVid training images at pixel level: in one fit to a gap of 1e-2, or by streaming."""

import argparse
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax

import dalcrf
from experiments.benchmark.clock import peak_bytes, timed
from experiments.common import cli, data, features, records, workloads

Batch = tuple[dalcrf.Graph, np.ndarray]
Weights = tuple[jax.Array, jax.Array]
Row = dict[str, object]

_LABELS = 11
_SAMPLE = 16  # Streaming starts from a fit to this many pictures.
_TOLERANCE = 1e-2  # Of each picture's solve, when streaming.
_STEP_SIZES = 0.003, 0.01, 0.03, 0.1
_TUNING_STEPS = 60
_TUNING_IMAGES = 20


class Pictures(NamedTuple):
    """Images of bytes, and their labels. Features take 20 times the room, so they are built when needed."""

    images: list[np.ndarray]
    masks: list[np.ndarray]

    @property
    def size(self) -> int:
        return len(self.images)

    def batches(self, order: Iterable[int] | None = None) -> Iterator[Batch]:
        """Yield one picture at a time, as a graph and a label for each node."""
        for index in range(self.size) if order is None else order:
            image = self.images[index]
            yield dalcrf.grid(features.pixels(image), contrast=image), self.masks[index].ravel()


def read(options: argparse.Namespace, split: data.Split, limit: int | None = None) -> Pictures:
    if options.quick:
        return Pictures(*data.camvid(options.data, split, downscale=8, limit=2))
    return Pictures(*data.camvid(options.data, split, limit=limit))


def fit(pictures: Pictures, regularization: float) -> dalcrf.FitResult:
    graph, labels = workloads.joined(*zip(*pictures.batches(), strict=True))
    return dalcrf.fit(graph, labels, num_labels=_LABELS, regularization=regularization, tolerance=1e-2)


def fit_sample(options: argparse.Namespace, train: Pictures) -> dalcrf.Model:
    """Fit evenly spaced pictures. The loss is a sum, so they get their share of λ."""
    sample = read(options, "train", _SAMPLE)
    return fit(sample, options.regularization * sample.size / train.size).model


@jax.jit
def batch_loss(weights: Weights, graph: dalcrf.Graph, labels: np.ndarray, tolerance: float) -> jax.Array:
    node_scores, edge_scores = dalcrf.scores(dalcrf.Model(*weights), graph)
    return dalcrf.loss(node_scores, edge_scores, graph.edges, labels, tolerance=tolerance)


@jax.jit
def batch_gradient(weights: Weights, graph: dalcrf.Graph, labels: np.ndarray, penalty: float) -> Weights:
    """Differentiate a batch's share of `fit`'s objective. `penalty` is its share of λ."""
    slopes = jax.grad(batch_loss)(weights, graph, labels, _TOLERANCE)
    return jax.tree.map(lambda slope, weight: slope + penalty * weight, slopes, weights)


def stream(
    start: dalcrf.Model, train: Pictures, regularization: float, *, step_size: float, steps: int
) -> dalcrf.Model:
    """Take a step of Adam for each of the first `steps` shuffled pictures. The step size falls to 0."""
    optimiser = optax.adam(optax.linear_schedule(step_size, 0.0, steps))
    weights = start.node_weights, start.edge_weights
    state = optimiser.init(weights)
    order = np.random.default_rng(0).permutation(train.size)[:steps]
    for graph, labels in train.batches(order):
        slopes = batch_gradient(weights, graph, labels, regularization / train.size)
        updates, state = optimiser.update(slopes, state)
        # Without the wait, Python could run ahead and hold many batches at once.
        weights = jax.block_until_ready(optax.apply_updates(weights, updates))
    return dalcrf.Model(*weights)


def summed_loss(model: dalcrf.Model, pictures: Pictures, tolerance: float = _TOLERANCE) -> float:
    """Return an upper bound on the pictures' loss, which a lower tolerance tightens."""
    weights = model.node_weights, model.edge_weights
    return sum(float(batch_loss(weights, graph, labels, tolerance)) for graph, labels in pictures.batches())


def objective(model: dalcrf.Model, train: Pictures, regularization: float) -> float:
    """Return an upper bound on `fit`'s objective."""
    squared_norm = np.square(model.node_weights).sum() + np.square(model.edge_weights).sum()
    return summed_loss(model, train, tolerance=1e-3) + regularization / 2 * float(squared_norm)


def accuracy(model: dalcrf.Model, pictures: Pictures) -> float:
    labels = [np.asarray(dalcrf.predict(model, graph, tolerance=0.05)) for graph, _ in pictures.batches()]
    return dalcrf.metrics.token_accuracy([mask.ravel() for mask in pictures.masks], labels)


def compare_step_sizes(options: argparse.Namespace, train: Pictures) -> Iterator[Row]:
    """Make a short run at each step size, and give its loss for each labelled validation pixel."""
    start = fit_sample(options, train)
    validation = read(options, "val", _TUNING_IMAGES)
    pixels = sum(np.count_nonzero(mask >= 0) for mask in validation.masks)
    steps = min(_TUNING_STEPS, train.size)
    yield {"step size": 0, "validation loss": summed_loss(start, validation) / pixels}
    for step_size in _STEP_SIZES:
        model = stream(start, train, options.regularization, step_size=step_size, steps=steps)
        yield {"step size": step_size, "validation loss": summed_loss(model, validation) / pixels}


def learn_whole(options: argparse.Namespace, train: Pictures) -> list[tuple[Row, dalcrf.Model]]:
    result, time = timed(lambda: fit(train, options.regularization))
    row = {
        "method": "the whole fit",
        "seconds": time.wall,
        "peak GB": peak_bytes() / 1e9,
        "objective": float(result.primal),
        "lower bound": float(result.dual),
        "epochs": int(result.epochs),
    }
    return [(row, jax.device_get(result.model))]


def learn_by_streaming(
    options: argparse.Namespace, train: Pictures, step_size: float
) -> list[tuple[Row, dalcrf.Model]]:
    """Return the fit to a sample, and what one pass makes of it. The second's seconds include the first's."""
    start, fitting = timed(lambda: fit_sample(options, train))
    first = {"method": "a fit to a sample", "seconds": fitting.wall, "peak GB": peak_bytes() / 1e9}
    model, streaming = timed(
        lambda: stream(start, train, options.regularization, step_size=step_size, steps=train.size)
    )
    second = {
        "method": "one pass more",
        "seconds": fitting.wall + streaming.wall,
        "peak GB": peak_bytes() / 1e9,
    }
    return [(first, jax.device_get(start)), (second, jax.device_get(model))]


def main(arguments: list[str] | None = None) -> list[Row]:
    parser = records.parser(__doc__)
    parser.add_argument("--regularization", type=float, default=1000.0)
    parser.add_argument("--test-images", type=int, help="score this many, evenly spaced; the default is all")
    parser.add_argument("--stream", type=float, metavar="STEP_SIZE", help="stream, in place of the whole fit")
    parser.add_argument("--tune", action="store_true", help="only compare step sizes, on validation pictures")
    options = parser.parse_args(arguments)
    train = read(options, "train")
    if options.tune:
        rows = list(compare_step_sizes(options, train))
        cli.print_table(rows)
        return rows

    if options.stream is None:
        learn = functools.partial(learn_whole, options, train)
    else:
        learn = functools.partial(learn_by_streaming, options, train, options.stream)
    runs = records.measured(options, f"camvid_pixels-{options.stream or 'whole'}", learn)
    last_row, last_model = runs[-1]
    if options.stream is not None:
        last_row["objective"] = objective(last_model, train, options.regularization)
    test = read(options, "test", options.test_images)
    rows = [row | {"test accuracy": accuracy(model, test)} for row, model in runs]
    cli.print_table(rows)
    dalcrf.save(last_model, options.out / "camvid_pixels.npz")
    return rows


if __name__ == "__main__":
    main()
