"""What cleaning up a network's pixel probabilities gains, and what a CRF learned on top of them gains.

Every setting is chosen on the validation images.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

import dalcrf
from experiments.accuracy.pixel_network import SETS, Network
from experiments.common import cli, records, tuning, workloads
from experiments.peers import pydensecrf

Method = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From an image's probabilities and its colours to its labels."""

Settings = dict[str, float]

_START = {"strength": 3.0, "reach": 0.15, "smoothness": 2.0}
REFINERS = {
    "refine_dense": (dalcrf.image.refine_dense, _START | {"colour": 0.2}),
    "pydensecrf": (pydensecrf.refine, _START | {"colour": 13.0}),
}
"""Each with the settings that its search starts from."""

_TUNING_IMAGES = 25
_STRIP = 8  # Learning sees a strip this wide of every training image.
_BALANCES = 0.0, 0.25, 0.5  # A pixel weighs its class's share of all pixels to minus this power.


class Pictures(NamedTuple):
    """A split's probabilities, images and labels."""

    probabilities: Sequence[np.ndarray]
    images: Sequence[np.ndarray]
    masks: Sequence[np.ndarray]

    def labelled(self, method: Method) -> list[np.ndarray]:
        return [np.asarray(labels, np.int8) for labels in map(method, self.probabilities, self.images)]

    def scores(self, labels: Sequence[np.ndarray]) -> tuple[float, float]:
        """Return the pixel accuracy and the mean IoU."""
        return dalcrf.metrics.token_accuracy(self.masks, labels), dalcrf.metrics.mean_iou(self.masks, labels)

    def lead(self, ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> str:
        """Bound the difference of two accuracies, by resampling the images."""
        hits = ([*map(np.count_nonzero, map(np.equal, own, self.masks))] for own in (ours, theirs))
        return "{:+.4f} to {:+.4f}".format(*tuning.lead(*hits, [(mask >= 0).sum() for mask in self.masks]))


def refined(function: Callable[..., np.ndarray], settings: Settings) -> Method:
    return lambda probabilities, image: np.asarray(function(probabilities, image, **settings)).argmax(-1)


def climb(score: Callable[[Settings], float], start: Settings) -> Settings:
    """Double or halve one setting at a time, for as long as any such move gains 0.0002."""
    trial = functools.cache(lambda values: score(dict(zip(start, values, strict=True))))
    best, before = tuple(start.values()), None
    while best != before:
        before = best
        for index, factor in itertools.product(range(len(best)), (2, 0.5)):
            while True:
                moved = *best[:index], best[index] * factor, *best[index + 1 :]
                if trial(moved) < trial(best) + 2e-4:
                    break
                best = moved
    return dict(zip(start, best, strict=True))


def pixel_grid(probabilities: np.ndarray, image: np.ndarray, dense: Settings) -> dalcrf.Graph:
    """Describe a pixel by its log-probabilities, its probabilities after `refine_dense`, and a bias."""
    cleaned = dalcrf.image.refine_dense(probabilities, image, **dense)
    logs = np.log(np.maximum(probabilities, 1e-6)) / 4
    return dalcrf.grid(np.dstack([logs, cleaned, np.ones_like(logs[..., :1])]), contrast=image)


def strips(train: Pictures, dense: Settings) -> tuple[dalcrf.Graph, np.ndarray]:
    """Cut an upright strip from each image's grid, and join them. Contrast stays that of the whole image."""
    rng, graphs, masks = np.random.default_rng(0), [], []
    for probabilities, image, mask in zip(*train, strict=True):
        whole, first = pixel_grid(probabilities, image, dense), rng.integers(mask.shape[1] - _STRIP + 1)
        inside = np.isin(np.indices(mask.shape)[1].ravel(), range(first, first + _STRIP))
        kept = inside[whole.edges].all(1)
        features, edges = whole.node_features[inside], (inside.cumsum() - 1)[whole.edges[kept]]
        likeness, directions = whole.edge_features[kept], whole.edge_types[kept]
        graphs.append(dalcrf.Graph(features, edges, likeness, edge_types=directions))
        masks.append(mask.ravel()[inside])
    return workloads.joined(graphs, masks)


def learn(graph: dalcrf.Graph, labels: np.ndarray, balance: float) -> dalcrf.Model:
    """Fit a linear map of the features and, for each direction, pair scores that depend on contrast."""
    weight = ((np.bincount(labels[labels >= 0]) / len(labels) + 1e-4) ** -balance)[labels]
    options = {"regularization": 10.0, "tolerance": 1e-2, "progress": False}
    return dalcrf.fit(graph, labels, sample_weight=weight / weight[labels >= 0].mean(), **options).model


def learned(model: dalcrf.Model, dense: Settings, edges: bool) -> Method:
    def method(probabilities: np.ndarray, image: np.ndarray) -> np.ndarray:
        graph = pixel_grid(probabilities, image, dense)
        if edges:
            return graph.to_image(dalcrf.predict(model, graph))
        return graph.to_image((graph.node_features @ np.asarray(model.node_weights)[0]).argmax(1))

    return method


def compare(options: argparse.Namespace, name: str) -> list[dict[str, object]]:
    """Tune each method on one data set, and score it on the test images."""
    network = Network(options.data, name, options.out)

    @functools.cache
    def pictures(split: str, limit: int | None = None) -> Pictures:
        images, masks = SETS[name](options.data, split, limit=2 if options.quick else limit)
        return Pictures([*map(network, images)], images, masks)

    def kept(title: str, measure: Callable[[], object]) -> object:
        return records.measured(options, f"pixels-{name}-{title.replace(' ', '_')}", measure)

    def validated(method: Method) -> tuple[float, float]:
        validation = pictures("val", _TUNING_IMAGES)
        return validation.scores(validation.labelled(method))

    def tuned(function: Callable[..., np.ndarray], start: Settings) -> Settings:
        return climb(lambda settings: validated(refined(function, settings))[0], start)

    training = functools.cache(lambda: strips(pictures("train"), dense))

    def fitted(edges: bool, balance: float) -> tuple[tuple[float, float], float, dalcrf.Model]:
        graph, labels = training()
        model = learn(graph if edges else dalcrf.Graph(graph.node_features, []), labels, balance)
        return validated(learned(model, dense, edges)), balance, model

    methods = {"the network": ({}, lambda probabilities, _: probabilities.argmax(-1))}
    for title, (function, start) in REFINERS.items():
        settings = kept(f"{title} settings", functools.partial(tuned, function, start))
        methods[title] = settings, refined(function, settings)
    dense = methods["refine_dense"][0]
    for title, edges in (("learned with no edges", False), ("learned CRF", True)) if name == "camvid" else ():
        tried = [kept(f"{title} {own}", functools.partial(fitted, edges, own)) for own in _BALANCES]
        _, balance, model = max(tried, key=lambda trial: sum(trial[0]))
        methods[title] = {"balance": balance}, learned(model, dense, edges)

    rows, test = [], pictures("test")
    labels = {
        title: kept(title, functools.partial(test.labelled, own)) for title, (_, own) in methods.items()
    }
    for title, (settings, _) in methods.items():
        row = dict(zip(("accuracy", "mean IoU"), test.scores(labels[title]), strict=True))
        row["lead over pydensecrf"] = test.lead(labels[title], labels["pydensecrf"])
        rows.append({"data": name, "method": title, **row, **settings})
    cli.save_figure(_gallery(test, labels), options.out, f"pixels-{name}")
    return rows


def _gallery(test: Pictures, labels: dict[str, Sequence[np.ndarray]]) -> Figure:
    columns = {"image": test.images, "truth": test.masks} | labels
    figure = Figure(figsize=(1.7 * len(columns), 5.4), layout="constrained")
    axes = figure.subplots(4, len(columns))
    for row, index in zip(axes, np.linspace(0, len(test.images) - 1, 4, dtype=int), strict=True):
        for ax, own in zip(row, columns.values(), strict=True):
            shown = own[index] if own[index].ndim == 3 else np.ma.masked_less(own[index], 0)
            ax.imshow(shown, cmap="tab20", vmin=0, vmax=20, interpolation="nearest")
            ax.set_axis_off()
    for ax, title in zip(axes[0], columns, strict=True):
        ax.set_title(title, fontsize=9)
    return figure


def main(arguments: list[str] | None = None) -> list[dict[str, object]]:
    parser = records.parser(__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    options = parser.parse_args(arguments)
    rows = [row for name in options.sets for row in compare(options, name)]
    cli.print_table(rows)
    return rows


if __name__ == "__main__":
    main()
