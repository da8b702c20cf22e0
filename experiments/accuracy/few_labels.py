"""Few labels on one large graph: `CRFClassifier` at its defaults and other λ, beside the features alone."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

import dalcrf
from experiments.common import cli, data

REGULARIZATIONS = (1.0, 0.1, 10.0)
HOMOPHILIES = (0.8, 0.6, 0.2, 0.02)
SEEDS = (1, 2, 3)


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


if __name__ == "__main__":
    arguments = cli.parser(__doc__).parse_args()
    cli.print_table(rows(arguments.data, arguments.quick))
