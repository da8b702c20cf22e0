"""Four public tasks, each with its settings chosen on held-out training data. See docs/reports/results.md."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.model_selection import GridSearchCV, KFold, ShuffleSplit
from sklearn.pipeline import Pipeline

import dalcrf
from dalcrf.metrics import span_f1_scorer
from experiments.common import cli, data, features

Row = dict[str, Any]
GINI = dalcrf.Gini()


def conll(folder: Path, quick: bool) -> Row:
    """Chunk sentences, from the feature dicts that CRFsuite takes."""
    (train, tags), (test, truth) = (_cut(data.conll2000(folder, split), quick) for split in ("train", "test"))
    train, test = ([features.chunking(sentence) for sentence in split] for split in (train, test))
    crf = dalcrf.CRFClassifier(entropy=GINI, constraints="BIO", fit_intercept=False, tolerance=0.03)
    grid = {"regularization": [0.3, 1], "margin": [0, 2]}
    search = _search(crf, grid, quick, cv=_split(0.3, 0.3), scoring=span_f1_scorer).fit(train, tags)
    return _choice(search) | {"span F1": search.score(test, truth)}


def ocr(folder: Path, quick: bool) -> Row:
    """Read handwritten words: train on nine folds, and test on fold 1."""
    (train, letters), (test, truth) = (_cut(split, quick) for split in data.ocr_split(folder, "large"))
    train, test = ([dalcrf.chain(word) for word in split] for split in (train, test))
    grid = {"regularization": [0.3, 1, 3]}
    search = _search(
        dalcrf.CRFClassifier(entropy=GINI, tolerance=0.01), grid, quick, cv=_split(0.7, 0.3)
    ).fit(train, letters)
    return _choice(search) | {"accuracy": search.score(test, truth)}


def snakes(folder: Path, quick: bool) -> Row:
    """Number the pixels of a snake from head to tail, which only the edges can tell."""
    (train, masks), (test, truth) = (_cut(data.snakes(folder, split), quick) for split in ("train", "test"))
    train, test = ([dalcrf.Graph(*features.snake_graph(image)) for image in split] for split in (train, test))
    masks, truth = ([mask.ravel() for mask in split] for split in (masks, truth))
    grid = {"regularization": [0.3, 0.1, 0.03]}
    search = _search(
        dalcrf.CRFClassifier(entropy=GINI, tolerance=0.1), grid, quick, cv=_split(0.75, 0.25)
    ).fit(train, masks)
    return _choice(search) | {"accuracy": search.score(test, truth)}


def yeast(folder: Path, quick: bool) -> Row:
    """Predict a gene's 14 functions jointly, from its features as given."""
    margins = [0, [[0, 0], [1, 0]], [[0, 0], [3, 0]]]  # The cost of missing a function that the gene has.
    grid = {"structure": ["complete", "tree"], "regularization": [0.1, 0.3, 1], "margin": margins}
    return _yeast(folder, quick, dalcrf.MultiLabelCRF(entropy=GINI, tolerance=0.01), grid)


def yeast_rbf(folder: Path, quick: bool) -> Row:
    """Do the same on features that approximate a Gaussian kernel. Yeast's rows have length 1."""
    kernel = Nystroem(gamma=1.0, n_components=10 if quick else 500, random_state=0)
    pipeline = Pipeline(
        [("kernel", kernel), ("crf", dalcrf.MultiLabelCRF(entropy=GINI, structure="tree", tolerance=0.01))]
    )
    grid = {"crf__regularization": [0.1, 0.3, 1], "crf__margin": [0, [[0, 0], [1, 0]]]}
    return _yeast(folder, quick, pipeline, grid)


def _yeast(folder: Path, quick: bool, estimator: Any, grid: dict[str, list[Any]]) -> Row:
    """Choose by the mean of label accuracy and exact match."""
    train, test = (_cut(data.yeast(folder, split), quick) for split in ("train", "test"))

    def measures(fitted: Any, X: np.ndarray, Y: np.ndarray) -> Row:
        right = fitted.predict(X) == Y
        return {"accuracy": right.mean(), "exact match": right.all(axis=1).mean()}

    search = _search(
        estimator, grid, quick, cv=KFold(3), scoring=lambda *fold: np.mean([*measures(*fold).values()])
    )
    return _choice(search.fit(*train)) | measures(search, *test)


TASKS = {task.__name__: task for task in (conll, ocr, snakes, yeast, yeast_rbf)}


def main(arguments: list[str] | None = None) -> None:
    """Print a row for each task. Each setting's held-out score goes to standard error."""
    parser = cli.parser(__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(TASKS)}; the default is all")
    options = parser.parse_intermixed_args(arguments)
    if unknown := set(options.tasks) - TASKS.keys():
        parser.error(f"there is no task {unknown.pop()!r}; choose from {', '.join(TASKS)}")
    cli.print_table(
        {"task": name} | TASKS[name](options.data, options.quick) for name in options.tasks or TASKS
    )


def _cut(split: tuple[Any, Any], quick: bool) -> tuple[Any, Any]:
    """Keep some 30 evenly spaced examples and their labels in a quick run."""
    step = len(split[0]) // 30 if quick else 1
    return split[0][::step], split[1][::step]


def _split(train: float, held_out: float) -> ShuffleSplit:
    return ShuffleSplit(1, train_size=train, test_size=held_out, random_state=0)


def _search(estimator: Any, grid: dict[str, list[Any]], quick: bool, **options: Any) -> GridSearchCV:
    """Try the grid, or only its first point in a quick run, and then refit on all the training data."""
    grid = {name: values[:1] for name, values in grid.items()} if quick else grid
    return GridSearchCV(estimator, grid, error_score="raise", **options)


def _choice(search: GridSearchCV) -> Row:
    for trial in zip(search.cv_results_["params"], search.cv_results_["mean_test_score"], strict=True):
        print(*trial, file=sys.stderr)
    return {"settings": search.best_params_, "held out": search.best_score_}


if __name__ == "__main__":
    main()
