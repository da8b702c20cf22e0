"""Segment MSRC-21 and CamVid over superpixels, with edges and without."""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import dalcrf
from experiments import cli, records, region_features
from experiments.region_features import Regions

OPTIONS = {"pairwise": ("symmetric", "symmetric", "antisymmetric"), "tolerance": 1e-2}


def segment(train: Regions, val: Regions, test: Regions, grid: Sequence[float]) -> dict[str, Any]:
    """Choose λ on the validation images, and label the test images."""
    models = [dalcrf.CRFClassifier(regularization=strength, **OPTIONS).fit(*train) for strength in grid]
    scores = [model.score(*val) for model in models]
    best = models[np.argmax(scores)]
    predicted = best.predict(test.graphs)
    return {
        "λ": best.regularization,
        "converged": bool(best.certificate_.converged),
        "validation": max(scores),
        "test": dalcrf.metrics.token_accuracy(test.masks, predicted),
        "test mean IoU": dalcrf.metrics.mean_iou(test.masks, predicted),
    }


def without_edges(regions: Regions) -> Regions:
    """Keep the nodes alone."""
    fields = "edges", "edge_features", "edge_types"
    graphs = [
        graph.replace(**{name: getattr(graph, name)[:0] for name in fields}) for graph in regions.graphs
    ]
    return regions._replace(graphs=graphs)


def compare(arguments: argparse.Namespace, name: str, stages: int) -> list[dict[str, Any]]:
    """Return a row without edges and a row with them. Fits without edges are cheap, so they try more λ."""
    limit, wide, narrow = (4, (3,), (3,)) if arguments.quick else (None, (3, 30, 100, 300, 1000), (30, 300))
    splits = "train", "val", "test"
    sets = region_features.load(arguments.data, name, splits, stages=stages, out=arguments.out, limit=limit)
    title = {"data": name, "features": region_features.WIDTHS[stages]}
    return [
        title | {"edges": "no"} | segment(*map(without_edges, sets), wide),
        title | {"edges": "yes"} | segment(*sets, narrow),
    ]


def main(argv: list[str] | None = None) -> None:
    arguments = records.parser(__doc__).parse_args(argv)
    settings = [("camvid", 0)] if arguments.quick else [("msrc21", 2), ("camvid", 0), ("camvid", 2)]
    cli.print_table(
        row
        for name, stages in settings
        for row in records.measured(
            arguments, f"superpixels-{name}-{stages}", functools.partial(compare, arguments, name, stages)
        )
    )


if __name__ == "__main__":
    main()
