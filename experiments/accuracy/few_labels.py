"""Few labels on one large graph: the recipe of docs/graphs.md for several λ, beside the features alone."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import dalcrf
from experiments.common import cli, data

REGULARIZATIONS = (0.01, 0.1, 1.0, 10.0)
SEEDS = (1, 2, 3)  # The recipe was chosen on seed 0.
SYNTHETIC: dict[str, dict[str, Any]] = {
    "defaults": {},
    "`homophily=0.6`": {"homophily": 0.6},
    "`degree=3`": {"degree": 3},
    "`degree=15`": {"degree": 15},
    "`num_features=200, noise=0.4`": {"num_features": 200, "noise": 0.4},
    "`count=5000`": {"count": 5000},
}


def averaged(graph: data.Citations) -> Any:
    """Average each node's features with its neighbours', twice, and scale the rows to length 1."""
    count = len(graph.labels)
    links = scipy.sparse.coo_array((np.ones(len(graph.edges)), graph.edges.T), (count, count))
    mean = normalize(links + links.T + scipy.sparse.eye_array(count), "l1")
    return normalize(mean @ (mean @ normalize(graph.features)))


def accuracies(graph: data.Citations, regularizations: tuple[float, ...]) -> dict[str, float]:
    """Score on the validation nodes. The features alone get their best C there, and both kinds of rows."""
    labels, known = graph.labels, np.where(graph.train, graph.labels, -1)

    def score(predicted: np.ndarray) -> float:
        return (predicted == labels)[graph.val].mean()

    def logistic(rows: Any, C: float = 1) -> np.ndarray:
        return (
            LogisticRegression(C=C, max_iter=1000).fit(rows[graph.train], labels[graph.train]).predict(rows)
        )

    def crf(rows: Any, targets: np.ndarray, **settings: Any) -> np.ndarray:
        examples = [dalcrf.Graph(rows, graph.edges)]
        return dalcrf.CRFClassifier(**settings).fit(examples, [targets]).predict(examples, known=[known])[0]

    kinds, rows = (graph.features, normalize(graph.features)), averaged(graph)
    guess = np.where(graph.train, labels, logistic(rows))
    with warnings.catch_warnings(action="ignore"):
        default = crf(graph.features, known)
    return {
        "features alone": max(score(logistic(own, C)) for own in kinds for C in (0.1, 1, 10, 100)),
        "default fit": score(default),
        "the guess": score(guess),
    } | {
        f"λ = {value:g}": score(crf(rows, guess, pairwise="potts", regularization=value, tolerance=0.01))
        for value in regularizations
    }


def communities(seed: int, **options: Any) -> data.Citations:
    """Label ten nodes of each class, and validate on all the others."""
    (features, edges), labels = dalcrf.datasets.make_communities(seed=seed, **options)
    train = np.arange(len(labels)) < 50
    return data.Citations(features, edges, labels, train, ~train, np.zeros_like(train))


def rows(folder: Path, quick: bool) -> Iterator[dict[str, Any]]:
    """Yield Cora's row, and for each kind of synthetic graph the mean over three draws."""
    values = (1.0,) if quick else REGULARIZATIONS
    yield {"graph": "Cora"} | accuracies(data.cora(folder), values)
    for name, options in list(SYNTHETIC.items())[: 1 if quick else None]:
        draws = [accuracies(communities(seed, **options), values) for seed in SEEDS[: 1 if quick else None]]
        yield {"graph": name} | {key: np.mean([draw[key] for draw in draws]) for key in draws[0]}


if __name__ == "__main__":
    arguments = cli.parser(__doc__).parse_args()
    cli.print_table(rows(arguments.data, arguments.quick))
