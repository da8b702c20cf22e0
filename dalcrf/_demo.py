"""Learn to segment noisy pictures, with and without edges between the pixels, and draw the result."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from dalcrf import batch, fit, grid, predict
from dalcrf.datasets import make_shapes
from dalcrf.plot import convergence, segmentation

_TRAIN = 3  # The number of pictures to learn from. As many others, with the same edges, are the test.
_LABELS = ("background", "disc", "square", "triangle")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the demo from the command line."""
    parser = argparse.ArgumentParser(prog="python -m dalcrf", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("dalcrf-demo.png"), help="the picture to write")
    out = parser.parse_args(arguments).out
    if not out.parent.is_dir() or out.is_dir() or out.suffix.lower() not in (".png", ".pdf", ".svg"):
        parser.error(f"--out must name a .png, .pdf or .svg file in a folder that exists, not {out}")

    images, masks = make_shapes(2 * _TRAIN, noise=0.3)
    truth = masks[_TRAIN:]
    # Each pixel is described by its colour and a constant, and is joined to its four neighbours.
    grids = [*map(grid, np.insert(images, 3, 1, axis=-1))]
    train = batch(grids[:_TRAIN])
    test = batch(grids[_TRAIN:])
    print(f"Learning from {_TRAIN} noisy pictures: {train.num_nodes:,} pixels, {train.num_edges:,} edges.")
    print("Most of the wait is JAX compiling.\n", flush=True)

    predictions = {}
    # Edges of -1 are padding. The shapes stay, so both models share one compiled program.
    for name, edges in (("No edges", np.full_like(train.edges, -1)), ("CRF", train.edges)):
        result = fit(train.replace(edges=edges), masks[:_TRAIN].ravel())
        predicted = predict(result.model, test.replace(edges=edges), method="marginal", tolerance=1e-3)
        labels = np.reshape(predicted, truth.shape)
        right = truth == labels
        predictions[f"{name}: {right[0].mean():.1%}"] = labels[0]
        print(
            f"{name:>8}: test accuracy {right.mean():.1%}, relative duality gap "
            f"{result.gap / result.primal:.1e} after {result.epochs} epochs",
            flush=True,
        )
    print(f"\nThe best possible CRF has an objective between {result.dual:.1f} and {result.primal:.1f}.")

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    pictures, curves = figure.subfigures(1, 2, width_ratios=(3, 2), squeeze=False)[0]
    axes = pictures.subplots(2, 2).ravel()
    segmentation(images[_TRAIN], predictions, truth[0], label_names=_LABELS, axes=axes)
    convergence(result, title="Learning the CRF", ax=curves.subplots())
    figure.savefig(out, dpi=100)
    print(f"Wrote {out}")
