"""The feature templates that dalcrf and its peers share."""

import numpy as np
import scipy.linalg
import scipy.ndimage
from numpy.lib.stride_tricks import sliding_window_view

from experiments.common.data import Sentence

# Red, green, yellow, blue and cyan. Blue is the background; the others say which way the snake went.
_SNAKE_COLOURS = 255 * np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 1], [0, 1, 1]])
_BACKGROUND = 3


def with_bias(features: np.ndarray) -> np.ndarray:
    """Append a constant 1 to the last axis, in float32: the template of OCR and Yeast."""
    return np.concatenate([features, np.ones_like(features[..., :1])], axis=-1, dtype=np.float32)


def chunking(sentence: Sentence) -> list[dict[str, str | float]]:
    """Describe each token by the words and parts of speech within two places, two pairs, and a bias."""
    padded = [("<s>", "<s>")] * 2 + sentence + [("</s>", "</s>")] * 2
    words, parts = [word.lower() for word, _ in padded], [part for _, part in padded]
    return [
        {
            "bias": 1.0,
            **{f"word[{offset}]": words[i + offset] for offset in range(-2, 3)},
            **{f"pos[{offset}]": parts[i + offset] for offset in range(-2, 3)},
            "pos[-1,0]": f"{parts[i - 1]}|{parts[i]}",
            "pos[0,1]": f"{parts[i]}|{parts[i + 1]}",
        }
        for i in range(2, len(padded) - 2)
    ]


def entities(words: list[str]) -> list[dict[str, str | float]]:
    """Describe each token by its spelling and its ends, by its neighbours' words and case, and by a bias."""
    padded = ["<s>", *words, "</s>"]
    return [
        {
            "bias": 1.0,
            **{f"word[{offset}]": padded[i + offset].lower() for offset in (-1, 0, 1)},
            **{
                f"case[{offset}]": f"{padded[i + offset].istitle()}{padded[i + offset].isupper()}"
                for offset in (-1, 0, 1)
            },
            **{f"suffix{length}": padded[i][-length:] for length in (2, 3)},
            "first": padded[i][0],
        }
        for i in range(1, len(padded) - 1)
    ]


def snake_graph(image: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return node features [nodes, 45], edges [edges, 2] and edge features [edges, 180].

    A node has the one-hot colours of its 3×3 window. An edge has both its ends' features: in the first
    90 columns if it points right, and in the last 90 if it points down. Edges to the right come first.
    """
    height, width, _ = image.shape
    colours = (image[:, :, None] == _SNAKE_COLOURS).all(axis=-1).argmax(axis=-1)
    windows = sliding_window_view(np.pad(colours, 1, constant_values=_BACKGROUND), (3, 3))
    nodes = np.eye(len(_SNAKE_COLOURS), dtype=np.float32)[windows].reshape(height * width, -1)

    index = np.arange(height * width, dtype=np.int32).reshape(height, width)
    right = np.stack([index[:, :-1].ravel(), index[:, 1:].ravel()], axis=1)
    down = np.stack([index[:-1].ravel(), index[1:].ravel()], axis=1)
    ends = [nodes[edges].reshape(len(edges), -1) for edges in (right, down)]
    return nodes, np.concatenate([right, down]), scipy.linalg.block_diag(*ends)


def pixels(image: np.ndarray) -> np.ndarray:
    """Describe each pixel of a uint8 RGB image by 15 numbers of order 1: [height, width, 15].

    They are its colour (3), the mean colour around it (3), its brightness squared, the texture across and
    down (2), its position as x, y, x², y² and |x|y (5), and a bias.
    """
    height, width, _ = image.shape
    red, green, blue = np.moveaxis(image.astype(np.float32) / 255, -1, 0)
    brightness = (red + green + blue) / 3
    colour = np.stack([2 * brightness - 1, 8 * (red - green), 8 * (blue - (red + green) / 2)])
    slopes = np.abs(np.gradient(brightness))

    window = max(3, height // 12 | 1)
    around = scipy.ndimage.uniform_filter(colour, window, axes=(1, 2))
    texture = 4 * np.sqrt(np.abs(scipy.ndimage.uniform_filter(slopes, window, axes=(1, 2))))
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    planes = [*colour, *around, colour[0] ** 2, *texture, x, y, x**2, y**2, np.abs(x) * y, np.ones_like(x)]
    return np.stack(planes, axis=-1, dtype=np.float32)
