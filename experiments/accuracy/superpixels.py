"""Segment MSRC-21 and CamVid over superpixels, with edges and without."""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import dalcrf
from experiments.accuracy import region_features
from experiments.accuracy.region_features import Regions
from experiments.common import cli, records, workloads

OPTIONS = {
    "entropy": dalcrf.Gini(),
    "latent": False,
    "pairwise": ("symmetric", "symmetric", "antisymmetric"),
    "tolerance": 1e-2,
}


def segment(
    train: Regions, val: Regions, test: Regions, grid: Sequence[float], **options: Any
) -> dict[str, Any]:
    """Choose λ on the validation images, and label the test images."""
    models = [
        dalcrf.CRFClassifier(regularization=strength, **(OPTIONS | options)).fit(*train) for strength in grid
    ]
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
    return regions._replace(graphs=[*map(workloads.without_edges, regions.graphs)])


def with_ends(regions: Regions) -> Regions:
    """Give each edge the colour and position of both its regions too."""

    def extend(graph: dalcrf.Graph) -> dalcrf.Graph:
        ends = graph.node_features[:, : region_features.WIDTHS[0]][graph.edges.T]
        return graph.replace(edge_features=np.hstack([graph.edge_features, *ends]))

    return regions._replace(graphs=[extend(graph) for graph in regions.graphs])


def informed(arguments: argparse.Namespace, name: str, stages: int) -> list[dict[str, Any]]:
    """Return a row whose edges see their ends, with no ties."""
    sets = region_features.load(
        arguments.data, name, ("train", "val", "test"), stages=stages, out=arguments.out, limit=None
    )
    title = {"data": name, "features": region_features.WIDTHS[stages], "edges": "with their ends"}
    return [title | segment(*map(with_ends, sets), (30, 300), pairwise="full")]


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
    runs = [(compare, "msrc21", 2)] + [
        (run, "camvid", stages) for stages in (0, 2) for run in (compare, informed)
    ]
    rows = []
    for run, name, stages in runs[1:2] if arguments.quick else runs:
        record = f"superpixels-{name}-{stages}{'-ends' * (run is informed)}"
        rows += records.measured(arguments, record, functools.partial(run, arguments, name, stages))
    cli.print_table(rows)


if __name__ == "__main__":
    main()
