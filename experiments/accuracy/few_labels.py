"""Few labels on one large graph: `CRFClassifier` beside the features alone, and beside label spreading."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.linear_model import LogisticRegression
from sklearn.semi_supervised import LabelSpreading

import dalcrf
from experiments.common import cli, data

REGULARIZATIONS = (1.0, 0.1, 10.0)
HOMOPHILIES = (0.8, 0.6, 0.2, 0.02)
SEEDS = (1, 2, 3)
SPREADS = (0.5, 0.9, 0.99)
TUNING_DRAW = 0
TEST_DRAWS = (1, 2, 3, 4, 5)

Method = Callable[[np.ndarray, float], np.ndarray]
"""From the known labels, with -1 for the others, and one setting to a label for each node."""


def accuracies(graph: data.Citations, regularizations: tuple[float, ...]) -> dict[str, float]:
    """Score on the test nodes. Both models take the raw features, and logistic regression its default C."""
    labels, known, train = graph.labels, np.where(graph.train, graph.labels, -1), graph.train
    alone = (
        LogisticRegression(max_iter=1000).fit(graph.features[train], labels[train]).predict(graph.features)
    )
    row, examples = {"features alone": (alone == labels)[graph.test].mean()}, [dalcrf.Graph(*graph[:2])]
    for value in regularizations:
        began = time.perf_counter()
        crf = dalcrf.CRFClassifier(regularization=value, method="marginal").fit(examples, [known])
        row[f"λ = {value:g}"] = (crf.predict(examples, known=[known])[0] == labels)[graph.test].mean()
        if value == 1:
            row["s"] = time.perf_counter() - began
            row["best labelling"] = (
                crf.set_params(method="map").predict(examples, known=[known])[0] == labels
            )[graph.test].mean()
    return row


def communities(seed: int, **options: Any) -> data.Citations:
    """Label ten nodes of each class, and test on all the others."""
    (features, edges), labels = dalcrf.datasets.make_communities(seed=seed, **options)
    train = np.arange(len(labels)) < 50
    return data.Citations(features, edges, labels, train, np.zeros_like(train), ~train)


def rows(folder: Path, quick: bool) -> Iterator[dict[str, Any]]:
    """Yield Cora's row, and for each kind of synthetic graph the mean over three draws."""
    values = REGULARIZATIONS[: 1 if quick else None]
    yield {"graph": "Cora"} | accuracies(data.cora(folder), values)
    for homophily in HOMOPHILIES[: 1 if quick else None]:
        graphs = (communities(seed, homophily=homophily) for seed in SEEDS[: 1 if quick else None])
        draws = [accuracies(graph, values) for graph in graphs]
        yield {"graph": f"`homophily={homophily}`"} | {
            key: np.mean([draw[key] for draw in draws]) for key in draws[0]
        }


def draw_labels(graph: data.Citations, seed: int, per_class: int = 5) -> np.ndarray:
    """Reveal some labels of each class, from nodes that are for neither validation nor test."""
    rng = np.random.default_rng(seed)
    known = np.full_like(graph.labels, -1)
    for label in np.unique(graph.labels):
        candidates = np.flatnonzero((graph.labels == label) & ~graph.val & ~graph.test)
        known[rng.choice(candidates, per_class, replace=False)] = label
    return known


def methods(graph: data.Citations) -> dict[str, tuple[Method, tuple[float, ...]]]:
    """Return each method, with the values that its setting may take."""
    count = len(graph.labels)
    links = scipy.sparse.csr_matrix((np.ones(len(graph.edges), np.float32), graph.edges.T), (count, count))
    links = links + links.T
    around = scipy.sparse.csr_array(links) + scipy.sparse.eye_array(count, dtype=np.float32)
    mean = around / around.sum(1)[:, None]
    averaged = mean @ (mean @ graph.features)

    def spreading(known: np.ndarray, alpha: float) -> np.ndarray:
        spreader = LabelSpreading(kernel=lambda *_: links, alpha=alpha, max_iter=2000)
        return spreader.fit(graph.features, known).transduction_

    def logistic(features: Any, known: np.ndarray, regularization: float) -> np.ndarray:
        classifier = LogisticRegression(C=1 / regularization, max_iter=1000)
        return classifier.fit(features[known >= 0], known[known >= 0]).predict(features)

    def crf(features: Any, pairwise: str, known: np.ndarray, regularization: float) -> np.ndarray:
        examples = [dalcrf.Graph(features, graph.edges)]
        estimator = dalcrf.CRFClassifier(regularization=regularization, pairwise=pairwise, method="marginal")
        return estimator.fit(examples, [known]).predict(examples, known=[known])[0]

    return {
        "logistic regression": (partial(logistic, graph.features), REGULARIZATIONS),
        "label spreading": (spreading, SPREADS),
        "CRF, untuned": (partial(crf, graph.features, "full"), (1.0,)),
        "CRF": (partial(crf, graph.features, "full"), REGULARIZATIONS),
        "CRF, Potts": (partial(crf, graph.features, "potts"), REGULARIZATIONS),
        "logistic regression, averaged features": (partial(logistic, averaged), REGULARIZATIONS),
        "CRF, Potts, averaged features": (partial(crf, averaged, "potts"), REGULARIZATIONS),
    }


def five_a_class(graph: data.Citations, quick: bool) -> Iterator[dict[str, Any]]:
    """Choose each method's setting on one draw and the validation nodes. Test it on other draws."""

    def accuracy(method: Method, seed: int, nodes: np.ndarray, setting: float) -> float:
        return float((method(draw_labels(graph, seed), setting) == graph.labels)[nodes].mean())

    for name, (method, settings) in methods(graph).items():
        chosen = settings[0]
        if len(settings) > 1 and not quick:
            chosen = max(settings, key=partial(accuracy, method, TUNING_DRAW, graph.val))
        draws = {
            f"draw {seed}": accuracy(method, seed, graph.test, chosen)
            for seed in TEST_DRAWS[: 1 if quick else None]
        }
        yield {"method": name, "setting": chosen, "mean": np.mean([*draws.values()]), **draws}


if __name__ == "__main__":
    parser = cli.parser(__doc__)
    parser.add_argument("--five", action="store_true", help="Cora from five labels a class")
    arguments = parser.parse_args()
    if arguments.five:
        cli.print_table(five_a_class(data.cora(arguments.data), arguments.quick))
    else:
        cli.print_table(rows(arguments.data, arguments.quick))
