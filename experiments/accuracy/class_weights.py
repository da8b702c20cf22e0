"""What `class_weight` does for rare entities and rare pixels, with all other settings at their defaults."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dalcrf
from dalcrf import metrics
from experiments.common import cli, data, features, workloads


def entities(folder: Path, quick: bool) -> Iterator[dict[str, Any]]:
    """Tag WNUT-17."""
    (train, tags), (test, truth) = (
        [side[: 300 if quick else None] for side in data.wnut17(folder, split)] for split in ("train", "test")
    )
    train, test = ([*map(features.entities, sentences)] for sentences in (train, test))
    for class_weight in (None, {"O": 0.1}, "balanced"):
        began = time.perf_counter()
        crf = dalcrf.CRFClassifier(class_weight=class_weight).fit(train, tags)
        report = metrics.span_report(truth, crf.predict(test))["micro"]
        seconds = time.perf_counter() - began
        yield {
            "class_weight": str(class_weight),
            "span F1": report["f1"],
            "recall": report["recall"],
            "s": seconds,
        }


def pixels(folder: Path, quick: bool) -> Iterator[dict[str, Any]]:
    """Label CamVid at 80×60, from 30 pictures. Void pixels are dropped."""
    train, (test, truth) = (
        workloads.camvid_grids(folder, split, downscale=8 if quick else 2, limit=2 if quick else 30)
        for split in ("train", "test")
    )
    for class_weight in (None, "balanced"):
        began = time.perf_counter()
        crf = dalcrf.CRFClassifier(class_weight=class_weight, ignore_label=-1).fit(*train)
        seconds, predicted = time.perf_counter() - began, crf.predict(test)
        yield {
            "class_weight": str(class_weight),
            "mean IoU": metrics.mean_iou(truth, predicted),
            "accuracy": metrics.token_accuracy(truth, predicted),
            "s to fit": seconds,
        }


if __name__ == "__main__":
    arguments = cli.parser(__doc__).parse_args()
    for task in (entities, pixels):
        cli.print_table(task(arguments.data, arguments.quick))
