"""How often a predicted span of CoNLL-2000's test set is right, by its probability."""

from pathlib import Path
from typing import Any

import numpy as np

import dalcrf
from experiments.common import cli, data, features

_SHOWN = [0, 0.5, 0.7, 0.9, 0.99, 1]


def outcomes(folder: Path, quick: bool) -> tuple[np.ndarray, np.ndarray]:
    """Fit with the defaults. Return each predicted span's probability, and whether it is a true span."""
    (train, tags), (test, truth) = (
        ([*map(features.chunking, sentences[: 200 if quick else None])], labels[: 200 if quick else None])
        for sentences, labels in (data.conll2000(folder, split) for split in ("train", "test"))
    )
    predicted = dalcrf.CRFClassifier().fit(train, tags).predict_spans(test)
    rows = [
        (probability, is_span(labels, start, stop, name))
        for spans, labels in zip(predicted, truth, strict=True)
        for start, stop, name, probability in spans
    ]
    probabilities, right = np.transpose(rows)
    return probabilities, right


def is_span(tags: list[str], start: int, stop: int, name: str) -> bool:
    """Say whether well-formed BIO tags have just this span."""
    inside = f"I-{name}"
    return (
        tags[start:stop] == [f"B-{name}"] + [inside] * (stop - start - 1)
        and inside not in tags[stop : stop + 1]
    )


def reliability(probabilities: np.ndarray, right: np.ndarray) -> list[dict[str, Any]]:
    """Give a row to each range of probabilities, and one to all, with the error over ten equal bins."""

    def row(name: str, chosen: np.ndarray) -> dict[str, Any]:
        means = {"mean probability": probabilities[chosen].mean(), "share right": right[chosen].mean()}
        return {"probability": name, "spans": int(chosen.sum()), **means}

    ranges = np.digitize(probabilities, _SHOWN[1:-1])
    rows = [row(f"{_SHOWN[at]} to {_SHOWN[at + 1]}", ranges == at) for at in np.unique(ranges)]
    bins = np.digitize(probabilities, np.arange(1, 10) / 10)
    error = abs(np.bincount(bins, probabilities - right)).sum() / len(right)
    return [*rows, row("all", ranges >= 0) | {"calibration error": error}]


if __name__ == "__main__":
    arguments = cli.parser(__doc__).parse_args()
    cli.print_table(reliability(*outcomes(arguments.data, arguments.quick)))
