"""Certified fits on real data, with the default solver in float32: OCR, Yeast and CamVid."""

from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from experiments import cli, workloads


def row(name: str, work: workloads.Workload) -> dict[str, object]:
    result = work.fit()
    bounds = {
        "dual": f"{result.dual:,.2f}",
        "primal": f"{result.primal:,.2f}",
        "gap": f"{result.gap / result.primal:.1e}",
    }
    return {
        "data": name,
        "λ": work.options["regularization"],
        "epochs": int(result.epochs),
        **bounds,
        "test accuracy": work.score(result.model),
    }


def camvid(folder: Path, images: int, test_images: int | None) -> dict[str, object]:
    """Choose λ, and logistic regression's C, on the validation images."""
    validation = workloads.camvid(folder, images, split="val", test_images=min(25, test_images or 25))
    best = max(
        (1.0, 10.0, 100.0),
        key=lambda value: validation.score(validation.fit(regularization=value, tolerance=1e-2).model),
    )
    work = workloads.camvid(folder, images, test_images=test_images)

    def pixels(split: str, limit: int | None) -> tuple[np.ndarray, np.ndarray]:
        graph, labels = workloads.joined(*workloads.camvid_grids(folder, split, downscale=4, limit=limit))
        return graph.node_features[labels >= 0], labels[labels >= 0]

    train, held_out = pixels("train", images), pixels("val", test_images)
    rivals = [
        LogisticRegression(C=value, solver="newton-cholesky").fit(*train) for value in (0.01, 0.1, 1.0, 10.0)
    ]
    rival = max(rivals, key=lambda model: model.score(*held_out))
    found = row(
        f"CamVid, {images} images at 40×30", work._replace(options=work.options | {"regularization": best})
    )
    return found | {"logistic regression": rival.score(*pixels("test", test_images))}


def main(arguments: list[str] | None = None) -> list[dict[str, object]]:
    options = cli.parser(__doc__).parse_args(arguments)
    limit = 20 if options.quick else None
    rows = [
        row("OCR, fold 1", workloads.ocr(options.data, limit=limit)),
        row("Yeast, complete graph", workloads.yeast(options.data, limit=limit)),
        camvid(options.data, *((1, 1) if options.quick else (50, None))),
    ]
    cli.print_table(rows)
    return rows


if __name__ == "__main__":
    main()
