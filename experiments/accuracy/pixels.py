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
from experiments.common import cli, records, workloads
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
_STRIP = 12  # Learning sees a strip this wide of every training image.
_BALANCES = 0.0, 0.25  # A pixel weighs its class's share of all pixels to minus this power.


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


def pixel_features(probabilities: np.ndarray, image: np.ndarray, dense: Settings) -> np.ndarray:
    """Describe a pixel by its log-probabilities, its probabilities after `refine_dense`, and a bias."""
    cleaned = dalcrf.image.refine_dense(probabilities, image, **dense)
    logs = np.log(np.maximum(probabilities, 1e-6)) / 4
    return np.dstack([logs, cleaned, np.ones_like(logs[..., :1])])


def learn(train: Pictures, dense: Settings, balance: float, *, edges: bool = True) -> dalcrf.Model:
    """Fit pair scores for each direction, which depend on contrast, and a linear map of `pixel_features`."""
    rng, graphs, masks = np.random.default_rng(0), [], []
    for probabilities, image, mask in zip(*train, strict=True):
        whole = dalcrf.grid(pixel_features(probabilities, image, dense), contrast=image)
        first = rng.integers(mask.shape[1] - _STRIP + 1)
        columns = np.arange(mask.shape[1])
        inside = np.tile((columns >= first) & (columns < first + _STRIP), len(mask))
        graphs.append(_part(whole, inside, edges))
        masks.append(mask.ravel()[inside])
    graph, labels = workloads.joined(graphs, masks)
    weight = (np.bincount(labels[labels >= 0]) / len(labels) + 1e-4) ** -balance
    options = {"sample_weight": weight[labels] / weight[labels].mean(), "regularization": 10.0}
    count = train.probabilities[0].shape[2]
    return dalcrf.fit(graph, labels, num_labels=count, tolerance=1e-2, progress=False, **options).model


def learned(model: dalcrf.Model, dense: Settings) -> Method:
    def method(probabilities: np.ndarray, image: np.ndarray) -> np.ndarray:
        graph = dalcrf.grid(pixel_features(probabilities, image, dense), contrast=image)
        return graph.to_image(dalcrf.predict(model, graph))

    return method


def _part(graph: dalcrf.Graph, inside: np.ndarray, edges: bool) -> dalcrf.Graph:
    """Cut nodes out of a graph. Contrast stays that of the whole image."""
    kept = inside[graph.edges].all(1) & edges
    return dalcrf.Graph(
        graph.node_features[inside],
        (np.cumsum(inside) - 1)[graph.edges[kept]],
        graph.edge_features[kept],
        edge_types=graph.edge_types[kept],
        num_edge_types=graph.num_edge_types,
    )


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

    def fitted(edges: bool) -> tuple[Settings, dalcrf.Model]:
        models = {own: learn(pictures("train"), dense, own, edges=edges) for own in _BALANCES}
        balance = max(models, key=lambda own: sum(validated(learned(models[own], dense))))
        return {"balance": balance}, models[balance]

    methods = {"the network": ({}, lambda probabilities, _: probabilities.argmax(-1))}
    for title, (function, start) in REFINERS.items():
        settings = kept(f"{title} settings", functools.partial(tuned, function, start))
        methods[title] = settings, refined(function, settings)
    dense = methods["refine_dense"][0]
    for title, edges in (("learned with no edges", False), ("learned CRF", True)) if name == "camvid" else ():
        settings, model = kept(f"{title} model", functools.partial(fitted, edges))
        methods[title] = settings, learned(model, dense)

    rows, labels = [], {}
    for title, (settings, method) in methods.items():
        labels[title] = kept(title, lambda method=method: pictures("test").labelled(method))
        accuracy, overlap = pictures("test").scores(labels[title])
        rows.append({"data": name, "method": title, "accuracy": accuracy, "mean IoU": overlap, **settings})
    cli.save_figure(_gallery(pictures("test"), labels), options.out, f"pixels-{name}")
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
