"""Choose `refine`'s default entropy on validation images, from a weak classifier's probabilities."""

import argparse
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

import dalcrf
from experiments.accuracy.pixels import Pictures
from experiments.common import cli, data, energies

ENTROPIES = {
    "Gini(0.5)": dalcrf.Gini(0.5),
    "Shannon(0.2)": dalcrf.Shannon(0.2),
    "Shearer()": dalcrf.Shearer(),
    "TreeReweighted()": dalcrf.TreeReweighted(),
    "Bethe()": dalcrf.Bethe(),
}


def scored(pictures: Pictures, entropy: Any) -> dict[str, float]:
    """Return the accuracy, the log loss with a floor of 10⁻⁶, and the median seconds."""
    truths, seconds, hits = [], [], []
    for probabilities, image, mask in zip(*pictures, strict=True):
        began = time.perf_counter()
        if entropy is not None:
            probabilities = np.asarray(dalcrf.image.refine(probabilities, image, entropy=entropy))
        seconds.append(time.perf_counter() - began)
        truths.append(np.take_along_axis(probabilities, mask.clip(0)[..., None], 2)[mask >= 0, 0])
        hits.append((probabilities.argmax(2) == mask)[mask >= 0])
    return {
        "accuracy": np.concatenate(hits).mean(),
        "log loss": -np.log(np.concatenate(truths).clip(1e-6)).mean(),
        "s": np.median(seconds),
    }


def rows(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for name, read in {"CamVid": data.camvid, "MSRC-21": data.msrc21}.items():
        images, masks = read(
            options.data, "val", downscale=8 if options.quick else 2, limit=1 if options.quick else 16
        )
        classifier = energies.pixel_classifier(options.data, read)
        pictures = Pictures([*map(classifier, images)], images, masks)
        for title, entropy in ({"unrefined": None} | ENTROPIES).items():
            yield {"data": name, "entropy": title} | scored(pictures, entropy)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore", category=dalcrf.ConvergenceWarning):
        cli.print_table(rows(cli.parser(__doc__).parse_args()))
