"""Learn to segment noisy pictures, with and without edges between the pixels, and draw the result."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dalcrf._api.fit import fit
from dalcrf._api.predict import predict
from dalcrf._api.results import FitResult
from dalcrf._data.graph import Graph, batch
from dalcrf._images.graphs import grid
from dalcrf.datasets import make_shapes
from dalcrf.plot import convergence, segmentation

_TRAIN, _TEST, _SHAPE, _NOISE = 3, 3, (48, 64), 0.3
_LABELS = ("background", "disc", "square", "triangle")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the demo from the command line."""
    parser = argparse.ArgumentParser(prog="python -m dalcrf", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("dalcrf-demo.png"), help="the picture to write")
    out = parser.parse_args(arguments).out
    if not out.parent.is_dir() or out.is_dir() or out.suffix.lower() not in (".png", ".pdf", ".svg"):
        parser.error(f"--out must name a .png, .pdf or .svg file in a folder that exists, not {out}")

    images, masks = make_shapes(_TRAIN + _TEST, shape=_SHAPE, noise=_NOISE)
    train = _graph(images[:_TRAIN])
    test = _graph(images[_TRAIN:])
    print(f"Learning from {_TRAIN} noisy pictures: {train.num_nodes:,} pixels, {train.num_edges:,} edges.")
    print("Most of the wait is JAX compiling.\n", flush=True)

    results = {}
    predictions = {}
    for name, change in (("No edges", _without_edges), ("CRF", lambda graph: graph)):
        result = results[name] = fit(change(train), masks[:_TRAIN].ravel())
        labels = np.reshape(
            predict(result.model, change(test), method="marginal", tolerance=1e-3), (-1, *_SHAPE)
        )
        accuracy = np.mean(labels == masks[_TRAIN:])
        predictions[f"{name}: {np.mean(labels[0] == masks[_TRAIN]):.1%}"] = labels[0]
        print(
            f"{name:>8}: test accuracy {accuracy:.1%}, relative duality gap "
            f"{result.gap / result.primal:.1e} after {result.epochs} epochs",
            flush=True,
        )

    crf = results["CRF"]
    print(f"\nThe best possible CRF has an objective between {crf.dual:.1f} and {crf.primal:.1f}.")
    _draw(images[_TRAIN], predictions, masks[_TRAIN], crf).savefig(out, dpi=100)
    print(f"Wrote {out}")


def _graph(images: np.ndarray) -> Graph:
    """Describe each pixel by its colour and a constant, and join it to its four neighbours."""
    features = np.concatenate([images, np.ones_like(images[..., :1])], axis=-1)
    return batch([grid(picture) for picture in features])


def _without_edges(graph: Graph) -> Graph:
    """Turn every edge into padding. The shapes stay, so both models share one compiled program."""
    return graph.replace(edges=np.full_like(graph.edges, -1))


def _draw(image: np.ndarray, predictions: dict[str, Any], truth: np.ndarray, result: FitResult) -> Figure:
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    columns = figure.add_gridspec(1, 2, width_ratios=(3, 2))
    pictures = figure.add_subfigure(columns[0])
    curves = figure.add_subfigure(columns[1])
    segmentation(image, predictions, truth, label_names=_LABELS, axes=list(pictures.subplots(2, 2).flat))
    convergence(result, title="Learning the CRF", ax=curves.subplots())
    return figure
