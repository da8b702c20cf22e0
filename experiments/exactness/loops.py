"""Compare the estimators' default entropy with the others, and with no edges. See docs/reports/loops.md."""

import functools
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.feature_extraction import DictVectorizer
from sklearn.preprocessing import normalize

import dalcrf
from experiments.benchmark.clock import timed
from experiments.common import cli, data, features, records, tuning, workloads
from experiments.exactness.relaxation import Predictions

Row = dict[str, Any]


class Split(NamedTuple):
    """A graph, the labels to learn or to score, and any that are given when predicting."""

    graph: dalcrf.Graph
    labels: np.ndarray
    known: np.ndarray | None = None

    def predictions(self, model: dalcrf.Model, *, decode: bool) -> Predictions:
        marginals = np.asarray(dalcrf.marginals(model, self.graph, known=self.known, tolerance=1e-4))
        best = dalcrf.predict(model, self.graph, known=self.known) if decode else marginals.argmax(1)
        return Predictions(*(np.asarray(part)[self.labels >= 0] for part in (marginals, best, self.labels)))


Task = tuple[list[Split], dict[str, Any]]
"""The training, validation and test splits, and the options of `fit`."""


def yeast(folder: Path, quick: bool) -> Task:
    """A complete graph on 14 labels. A fifth of the training genes are held out."""
    (graphs, labels), test = workloads.yeast_graphs(folder, limit=20 if quick else None)
    cut = len(graphs) * 4 // 5
    parts = (graphs[:cut], labels[:cut]), (graphs[cut:], labels[cut:]), test
    return [Split(*workloads.joined(*part)) for part in parts], {}


def cora(folder: Path, quick: bool) -> Task:
    """Learn from the papers outside the validation and test sets, and hold their labels when predicting."""
    papers = data.cora(folder)
    graph = dalcrf.Graph(normalize(papers.features[:, : 50 if quick else None]), papers.edges)
    given, val, test = (
        np.where(own, papers.labels, -1) for own in (~(papers.val | papers.test), papers.val, papers.test)
    )
    return [Split(graph, given), Split(graph, val, given), Split(graph, test, given)], {"pairwise": "potts"}


def camvid(folder: Path, quick: bool) -> Task:
    """Grids of 20×15 pixels, with colour and position, and contrast on the edges."""
    parts = (
        workloads.camvid_grids(folder, split, downscale=8, limit=1 if quick else 20)
        for split in ("train", "val", "test")
    )
    return [Split(*workloads.joined(*part)) for part in parts], {"num_labels": 11}


def conll(folder: Path, quick: bool) -> Task:
    """Chains: CoNLL-2000's first 2,000 training sentences, the next 500, and the test set."""
    train, test = (data.conll2000(folder, split) for split in ("train", "test"))
    parts = [[side[part] for side in train] for part in (slice(2000), slice(2000, 2500))] + [test]
    vectorizer, splits = DictVectorizer(dtype=np.float32), []
    classes = np.unique(np.concatenate([*train[1], *test[1]]))
    for sentences, tags in parts:
        sentences, tags = sentences[: 20 if quick else None], tags[: 20 if quick else None]
        tokens = [token for sentence in sentences for token in features.chunking(sentence)]
        rows = vectorizer.transform(tokens) if splits else vectorizer.fit_transform(tokens)
        edges = dalcrf.batch(dalcrf.chain(np.zeros((len(own), 0))) for own in tags).edges
        splits.append(Split(dalcrf.Graph(rows, edges), classes.searchsorted(np.concatenate(tags))))
    return splits, {"num_labels": len(classes)}


TASKS = {task.__name__: task for task in (yeast, cora, camvid, conll)}


def evaluate(splits: list[Split], options: dict[str, Any], quick: bool) -> Row:
    """Choose λ by the Brier score on validation. Every fit starts afresh, and none is timed compiling."""
    (graph, labels, _), val, test = splits
    # With no label missing this is `fit`, but it also chooses the entropy as the estimators do.
    fit = functools.partial(dalcrf.fit_latent, graph.replace(node_mask=labels >= 0), labels, **options)
    fit = functools.partial(fit, tolerance=0.01, progress=False)
    compiling, fits = timed(functools.partial(fit, max_epochs=0))[1], {}

    def scores(strength: float) -> list[float]:
        result, seconds = fits[strength] = timed(functools.partial(fit, regularization=strength))
        brier = val.predictions(result.model, decode=False).brier()
        print(strength, result.status, result.epochs, seconds.cpu, brier, file=sys.stderr)
        return [0 if quick else -brier]

    strength = tuning.search(scores).strength
    result, seconds = fits[strength]
    return (
        {"entropy": type(result.model.entropy).__name__, "λ": strength}
        | test.predictions(result.model, decode=True).row()
        | {
            "converged": bool(result.converged),
            "epochs": int(result.epochs),
            "CPU s to fit": seconds.cpu,
            "CPU s at λ = 1": fits[1][1].cpu,
            "CPU s to set up and compile": compiling.cpu,
        }
    )


def compare(folder: Path, name: str, quick: bool) -> list[Row]:
    """Return a row for each entropy, and one for logistic regression on the same features."""
    splits, options = TASKS[name](folder, quick)
    on_loops = {name: (splits, getattr(dalcrf, name)()) for name in ("Shannon", "TreeReweighted", "Gini")}
    models = {
        "default": (splits, None),
        **({} if name == "conll" else on_loops),
        "no edges": ([split._replace(graph=workloads.without_edges(split.graph)) for split in splits], None),
    }
    return [
        {"task": name, "model": model} | evaluate(own, options | {"entropy": entropy}, quick)
        for model, (own, entropy) in models.items()
    ]


def main(arguments: list[str] | None = None) -> None:
    """Print the table. Each λ's epochs, seconds and validation score go to standard error."""
    parser = records.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=TASKS, help="the tasks to run; the default is all")
    options, rows = parser.parse_args(arguments), []
    for name in options.only or TASKS:
        measure = functools.partial(compare, options.data, name, options.quick)
        rows += records.measured(options, f"loops-{name}", measure)
    cli.print_table(rows)


if __name__ == "__main__":
    main()
