"""Certified fits on real data, with the default solver in float32: OCR, Yeast and CamVid."""

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

import dalcrf
from experiments.common import cli, workloads


def row(name: str, work: workloads.Workload) -> dict[str, object]:
    """Fit, and report the certificate and the test accuracy."""
    result = work.fit()
    return {
        "data": name,
        "λ": work.options["regularization"],
        "epochs": int(result.epochs),
        "dual": f"{result.dual:,.2f}",
        "primal": f"{result.primal:,.2f}",
        "gap": f"{result.gap / result.primal:.1e}",
        "test accuracy": work.score(result.model),
    }


def camvid(folder: Path, images: int, quick: bool) -> dict[str, object]:
    """Choose λ and how to predict, and logistic regression's C, on validation images."""
    limits = {"train": images, "val": 1 if quick else 15, "test": 1 if quick else None}
    grids = (
        workloads.camvid_grids(folder, split, downscale=4, limit=limit) for split, limit in limits.items()
    )
    train, validation, test = (([_with_colour_contrast(g) for g in graphs], masks) for graphs, masks in grids)
    graph, labels = workloads.joined(*train)

    scores, result = {}, None
    for value in (10.0, 1.0):
        result = dalcrf.fit(graph, labels, num_labels=11, regularization=value, tolerance=2e-2, init=result)
        for method in ("map", "marginal"):
            scores[value, method] = workloads.accuracy(
                result.model, *validation, method=method, tolerance=1e-2
            )
    value, method = max(scores, key=scores.__getitem__)

    def score(model: dalcrf.Model) -> float:
        return workloads.accuracy(model, *test, method=method, tolerance=1e-3)

    work = workloads.Workload(graph, labels, {"num_labels": 11, "regularization": value}, score)
    rivals = (
        LogisticRegression(C=value, solver="newton-cholesky").fit(*_pixels(train))
        for value in (0.01, 0.1, 1, 10)
    )
    rival = max(rivals, key=lambda model: model.score(*_pixels(validation)))
    return row(f"CamVid, {images} images, by {method}", work) | {
        "logistic regression": rival.score(*_pixels(test))
    }


def _with_colour_contrast(graph: dalcrf.Graph) -> dalcrf.Graph:
    """Add to each edge the difference of its pixels' colours, with and without its sign."""
    first, second = graph.node_features[:, :3][graph.edges.T]
    return graph.replace(
        edge_features=np.hstack([graph.edge_features, second - first, np.abs(second - first)])
    )


def _pixels(examples: Any) -> tuple[np.ndarray, np.ndarray]:
    graph, labels = workloads.joined(*examples)
    return graph.node_features[labels >= 0].astype(np.float64), labels[labels >= 0]


def main(arguments: list[str] | None = None) -> list[dict[str, object]]:
    options = cli.parser(__doc__).parse_args(arguments)
    limit = 20 if options.quick else None
    rows = [
        row("OCR, fold 1", workloads.ocr(options.data, limit=limit)),
        row("Yeast, complete graph", workloads.yeast(options.data, limit=limit)),
        camvid(options.data, 1 if options.quick else 50, options.quick),
    ]
    cli.print_table(rows)
    return rows


if __name__ == "__main__":
    main()
