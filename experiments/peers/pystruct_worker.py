"""Train pystruct, print a line of JSON a pass, and wait for a line to go on. This runs on Python 3.6."""

import collections
import itertools
import json
import sys
import time

import numpy as np
from pystruct.learners import FrankWolfeSSVM
from pystruct.models import EdgeFeatureGraphCRF, MultiLabelClf


class Learner(FrankWolfeSSVM):
    """The caller decides when to stop, so the pass that pystruct would spend on its duality gap is saved."""

    def _calc_dual_gap(self, X: list, Y: list) -> tuple:
        return 0.0, np.inf, np.inf


def read(path: str) -> list:
    """Return the training examples, their labels and the test examples."""
    parts = collections.defaultdict(lambda: collections.defaultdict(list))
    for key, array in np.load(path).items():
        name, number, _ = key.split()
        # pystruct's compiled parts take only float64 and int64.
        parts[name][number].append(array.astype(float if array.dtype.kind == "f" else int))
    return [
        [tuple(own) if len(own) > 1 else own[0] for own in parts[name].values()]
        for name in ("train", "labels", "test")
    ]


def main(path: str, C: str, first: str) -> None:
    train, labels, test = read(path)
    if isinstance(train[0], tuple):
        model = EdgeFeatureGraphCRF(inference_method="ad3")
    else:
        train, labels, test = map(np.array, (train, labels, test))
        edges = np.array(list(itertools.combinations(range(labels.shape[1]), 2)))
        model = MultiLabelClf(edges=edges, inference_method="ad3")

    def clocks() -> np.ndarray:
        return np.array([time.perf_counter(), time.process_time()])

    def report(learner: Learner, index: int) -> None:
        nonlocal start
        if index + 1 >= int(first):
            spent = clocks() - start
            print(json.dumps([*spent, [own.tolist() for own in learner.predict(test)]]), flush=True)
            if not sys.stdin.readline():
                sys.exit()
            start = clocks() - spent

    start = clocks()
    Learner(model, C=float(C), max_iter=sys.maxsize, random_state=0, logger=report).fit(train, labels)


if __name__ == "__main__":
    main(*sys.argv[1:])
