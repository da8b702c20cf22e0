"""Few labels on one large graph: the recipe of docs/graphs.md for several λ, beside the features alone."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import dalcrf
from experiments.common import cli, data

REGULARIZATIONS = (0.01, 0.1, 1.0, 10.0)
SYNTHETIC: dict[str, dict[str, Any]] = {
    "defaults": {},
    "`homophily=0.6`": {"homophily": 0.6},
    "`degree=3`": {"degree": 3},
    "`degree=15`": {"degree": 15},
    "`num_features=200, noise=0.4`": {"num_features": 200, "noise": 0.4},
    "`count=5000`": {"count": 5000},
}


def accuracies(graph: data.Citations, regularizations: tuple[float, ...]) -> dict[str, float]:
    """Score on the validation nodes. Logistic regression gets its best C there, and both kinds of rows."""
    rows, labels, known = normalize(graph.features), graph.labels, np.where(graph.train, graph.labels, -1)
    alone = max(
        LogisticRegression(C=C, max_iter=1000)
        .fit(X[graph.train], labels[graph.train])
        .score(X[graph.val], labels[graph.val])
        for X in (graph.features, rows)
        for C in (0.1, 1, 10, 100)
    )

    def score(features: Any, **settings: Any) -> float:
        examples = [dalcrf.Graph(features, graph.edges)]
        with warnings.catch_warnings(action="ignore"):
            crf = dalcrf.CRFClassifier(**settings).fit(examples, [known])
            return (crf.predict(examples, known=[known])[0] == labels)[graph.val].mean()

    recipe = {"pairwise": "potts", "latent": True, "tolerance": 0.01}
    return {"features alone": alone, "default": score(graph.features)} | {
        f"λ = {value:g}": score(rows, regularization=value, **recipe) for value in regularizations
    }


def communities(seed: int, **options: Any) -> data.Citations:
    """Label ten nodes of each class, and validate on all the others."""
    (features, edges), labels = dalcrf.datasets.make_communities(seed=seed, **options)
    train = np.arange(len(labels)) < 50
    return data.Citations(features, edges, labels, train, ~train, np.zeros_like(train))


def rows(folder: Path, quick: bool) -> Iterator[dict[str, Any]]:
    """Yield Cora's row, and for each kind of synthetic graph the mean over three draws."""
    values = (0.1,) if quick else REGULARIZATIONS
    yield {"graph": "Cora"} | accuracies(data.cora(folder), values)
    for name, options in list(SYNTHETIC.items())[: 1 if quick else None]:
        draws = [accuracies(communities(seed, **options), values) for seed in range(1 if quick else 3)]
        yield {"graph": name} | {key: np.mean([draw[key] for draw in draws]) for key in draws[0]}


if __name__ == "__main__":
    arguments = cli.parser(__doc__).parse_args()
    cli.print_table(rows(arguments.data, arguments.quick))
