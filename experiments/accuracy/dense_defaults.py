"""Choose `refine_dense`'s defaults on validation images of several sizes and classifiers, then test them."""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.ndimage
import scipy.special
from sklearn.ensemble import RandomForestClassifier

import dalcrf
from experiments.accuracy.pixel_network import SETS, Network
from experiments.accuracy.pixels import Pictures, Settings, climb, refined
from experiments.common import cli, energies
from experiments.peers import pydensecrf

_START = {"strength": 3.0, "reach": 0.15, "colour": 0.2, "smoothness": 2.0}


def cases(options: argparse.Namespace, split: str, limit: int) -> dict[str, Pictures]:
    """Return each classifier's output for each set. The full-size picture gets the weak ones alone."""
    found = {}

    def add(title: str, classifier: Callable[[np.ndarray], np.ndarray], images: list, masks: list) -> None:
        found[title] = Pictures([*map(classifier, images)], images, masks)

    for name, read in SETS.items():
        examples = read(options.data, split, limit=limit)
        add(f"{name}, network", Network(options.data, name, options.out), *examples)
        forest = RandomForestClassifier(20, min_samples_leaf=3, random_state=0)
        for kind, estimator in (("logistic", None), ("forest", forest)):
            weak = energies.pixel_classifier(options.data, read, estimator)
            add(f"{name}, {kind}", weak, *examples)
            if name == "camvid":
                add(f"camvid at 480×360, {kind}", weak, *zip(energies.picture(options.data, split)))
    image, mask = energies.picture(options.data, split)
    add("camvid at 480×360, blotches", lambda _: blotched(mask), [image], [mask])
    return found


def blotched(mask: np.ndarray) -> np.ndarray:
    """Stand in for a classifier whose errors have nothing to do with colour: the truth, and smooth noise."""
    truth = np.eye(11, dtype=np.float32)[mask]
    noise = scipy.ndimage.gaussian_filter(np.random.default_rng(0).normal(size=truth.shape), (4, 4, 0))
    return scipy.special.softmax(2 * truth + 14 * noise.astype(np.float32), axis=-1)


def accuracy(pictures: Pictures, function: Callable[..., np.ndarray], settings: Settings) -> float:
    return pictures.scores(pictures.labelled(refined(function, settings)))[0]


def usual_pydensecrf(probabilities: np.ndarray, image: np.ndarray) -> np.ndarray:
    """The settings of its README, with distances scaled from a width of 480."""
    return pydensecrf.refine(probabilities, image, strength=10, reach=1 / 6, colour=13, smoothness=3)


def main() -> None:
    options = cli.parser(__doc__).parse_args()
    validation = cases(options, "val", 1 if options.quick else 16)

    def score(settings: Settings) -> float:
        own = [accuracy(pictures, dalcrf.image.refine_dense, settings) for pictures in validation.values()]
        print(settings, np.round(own, 4), np.mean(own), file=sys.stderr)
        return float(np.mean(own))

    chosen = _START if options.quick else climb(score, _START)
    methods = {
        "unrefined": lambda probabilities, _: probabilities,
        "pydensecrf": usual_pydensecrf,
        f"refine_dense at {chosen}": partial(dalcrf.image.refine_dense, **chosen),
    }
    cli.print_table(
        {"test images": title} | {name: accuracy(pictures, method, {}) for name, method in methods.items()}
        for title, pictures in cases(options, "test", 1 if options.quick else 100).items()
    )


if __name__ == "__main__":
    main()
