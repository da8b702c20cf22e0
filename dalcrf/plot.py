"""Pictures of predictions, fits and models. Each function returns its matplotlib figure."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from dalcrf._estimators.labels import as_labels, index_labels, sorted_labels, without_void
from dalcrf._images.pixels import as_colours, check_plane

__all__ = ["convergence", "pair_weights", "segmentation"]


def segmentation(
    image: Any,
    predicted: Any,
    truth: Any = None,
    *,
    label_names: Sequence[str] | Mapping[Any, str] | None = None,
    ignore_label: Any = None,
    alpha: bool | None = None,
    title: str = "Predicted",
    axes: Sequence[Axes] | None = None,
) -> Figure:
    """Show an image, its predicted labels and the true ones side by side, with one legend.

    Args:
        image: An array or a PIL image.
        predicted: [height, width] labels of any type. Or a dict from titles to such arrays, to compare.
        truth: [height, width] true labels.
        label_names: The name of each label, looked up by the label.
        ignore_label: A label to leave blank, as negative labels, None and NaN are.
        alpha: Whether a second or fourth band is alpha, and is ignored. If not, any number of bands are
            averaged, in order, into red, green and blue.
        title: The title of a single prediction.
        axes: One for each panel. The default is a new figure.

    Example:
        >>> figure = segmentation(np.eye(2), [[0, 1], [1, 1]], [[0, 1], [1, 0]], label_names=["sky", "sea"])
        >>> [ax.get_title() for ax in figure.axes]
        ['Image', 'Predicted', 'Truth']
    """
    bands = as_colours(image, alpha)
    thirds = np.array_split(bands if bands.shape[2] > 2 else bands[..., [0, 1, 1]], 3, axis=2)
    rgb = np.dstack([third.mean(axis=2) for third in thirds])
    height, width, _ = rgb.shape
    panels = [*predicted.items()] if isinstance(predicted, Mapping) else [(title, predicted)]
    if truth is not None:
        panels.append(("Truth", truth))
    values, places, _ = index_labels([as_labels(labels) for _, labels in panels])
    classes = sorted_labels(without_void(values, ignore_label))
    try:
        names = [str(label if label_names is None else label_names[label]) for label in classes]
    except (LookupError, TypeError):
        raise ValueError(f"label_names must name every label in {classes}, but is {label_names}.") from None
    colours = dict(zip(classes, _colours(classes), strict=False))
    palette = np.array([colours.get(value, np.zeros(4)) for value in values])
    pictures = [("Image", (rgb / max(rgb.max(), 1)).clip(0, 1))]
    for (name, _), plane in zip(panels, places, strict=True):
        check_plane(plane, (height, width), name, ndim=2)
        pictures.append((name, palette[plane]))

    count = len(pictures)
    if axes is None:
        axes = _subplots(3 * count + 1, 3 * min(height / width, 2) + 0.5, count)
    if len(axes) != count:
        raise ValueError(f"There are {count} panels to draw, but {len(axes)} axes.")
    for ax, (name, picture) in zip(axes, pictures, strict=True):
        ax.imshow(picture, interpolation="nearest")
        ax.set_axis_off()
        figure = _titled(ax, name)

    # Names are set afterwards, because a legend drops those that start with an underscore.
    patches = [Patch(color=colour, label="label") for colour in colours.values()]
    columns = len(classes) // 12 + 1
    legend = ax.legend(
        handles=patches, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, ncols=columns
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)
    return figure


def convergence(result: Any, *, title: str = "", ax: Axes | None = None) -> Figure:
    """Plot a fit's relative duality gap and its constraint residual against epochs, on a log scale.

    The relative gap, gap / primal, is what `tolerance` bounds.

    Args:
        result: What `dalcrf.fit` returned.
        title: The title.
        ax: The axes to draw on. The default is a new figure.

    Example:
        >>> import dalcrf
        >>> graph = dalcrf.Graph([[1.0], [0.2], [-0.1], [-1.0]], [[0, 1], [1, 2], [2, 3], [3, 0]])
        >>> [line.get_label() for line in convergence(dalcrf.fit(graph, [0, 0, 1, 1])).axes[0].lines]
        ['relative duality gap', 'constraint residual']
    """
    valid = np.asarray(result.history["valid"], bool)
    if valid.ndim != 1:
        raise ValueError(f"convergence plots one fit, but the history has shape {list(valid.shape)}.")
    epoch, primal, gap, residual = (
        np.asarray(result.history[name])[valid] for name in ("epoch", "primal", "gap", "residual")
    )
    ax = ax or _subplots(5.5, 3.5)
    ax.plot(epoch, gap / np.where(primal > 0, primal, np.nan), marker=".", label="relative duality gap")
    ax.plot(epoch, residual, marker=".", label="constraint residual")
    ax.set_yscale("log", nonpositive="mask")
    ax.set_xlabel("epoch")
    ax.grid(alpha=0.3)
    ax.legend(frameon=False)
    return _titled(ax, title)


def pair_weights(
    model: Any,
    *,
    edge_type: int = 0,
    feature: int = 0,
    label_names: Sequence[str] | None = None,
    title: str = "",
    ax: Axes | None = None,
) -> Figure:
    """Show one table of edge weights: red pairs of labels are favoured, and blue ones avoided.

    Args:
        model: A `dalcrf.Model`, an `nn.CRF`, or a fitted `CRFClassifier`, whose classes name the labels.
        edge_type: Which type of edge. In a grid, 0 is to the right and 1 is down.
        feature: Which edge feature. In the built-in graphs, 0 is the constant.
        label_names: A name for each label.
        title: The title.
        ax: The axes to draw on. The default is a new figure.

    Example:
        >>> import dalcrf
        >>> graph = dalcrf.Graph([[1.0], [0.2], [-0.1], [-1.0]], [[0, 1], [1, 2], [2, 3], [3, 0]])
        >>> figure = pair_weights(dalcrf.fit(graph, [0, 0, 1, 1]).model, label_names=["sky", "sea"])
        >>> figure.axes[0].images[0].get_array().shape
        (2, 2)
    """
    weights = np.asarray(getattr(model, "model_", model).edge_weights)
    types, features, labels, _ = weights.shape
    for name, index, count in (("edge_type", edge_type, types), ("feature", feature, features)):
        if not 0 <= index < count:
            raise ValueError(f"{name} must be from 0 to {count - 1} for this model, not {index}.")
    given = getattr(model, "classes_", range(labels)) if label_names is None else label_names
    names = [*map(str, given)]
    if len(names) != labels:
        raise ValueError(f"The model has {labels} labels, but there are {len(names)} names.")

    side = min(3 + labels / 6, 12)
    ax = ax or _subplots(side + 1, side)
    table = weights[edge_type, feature]
    limit = np.abs(table[np.isfinite(table)]).max(initial=0) or 1
    heat = ax.imshow(table.clip(-limit, limit), cmap="RdBu_r", vmin=-limit, vmax=limit)
    ax.set_xticks(range(labels), names, parse_math=False, rotation=90 if max(map(len, names)) > 2 else 0)
    ax.set_yticks(range(labels), names, parse_math=False)
    ax.set(xlabel="label of the second node", ylabel="label of the first node")
    ax.figure.colorbar(heat, label="weight")
    return _titled(ax, title)


def _colours(classes: list[Any]) -> np.ndarray:
    """Return an RGBA colour per class, or more. Small integers keep their colours from figure to figure."""
    pairs = plt.get_cmap("tab20")(range(20))  # Each strong colour is followed by a pale one.
    palette = np.vstack([pairs[::2], pairs[1::2], plt.get_cmap("tab20b")(range(20))])
    if all(type(label) is int and label < len(palette) for label in classes):
        return palette[classes]
    return palette if len(classes) <= len(palette) else plt.get_cmap("turbo")(np.linspace(0, 1, len(classes)))


def _subplots(width: float, height: float, count: int = 1) -> Any:
    """Return the axes of a new figure, or a row of them."""
    return plt.subplots(1, count, figsize=(width, height), layout="constrained")[1]


def _titled(ax: Axes, title: str) -> Figure:
    """Give axes a title that is not read as maths, and return the whole figure that holds them."""
    ax.set_title(title, parse_math=False)
    return ax.figure.figure
