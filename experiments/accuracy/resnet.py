"""The feature maps of a ResNet-18 trained on ImageNet. This needs huggingface_hub and safetensors."""

import functools

import jax
import numpy as np
from jax import Array, lax

_MEAN, _DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
_SIDE_STEP = 32  # Images are padded to multiples of this, so that few shapes are compiled.


def feature_maps(image: np.ndarray, stages: int) -> list[np.ndarray]:
    """Return the [rows, columns, channels] output of each of the first stages, for a uint8 RGB image.

    The four stages have 64, 128, 256 and 512 channels, and one cell for every 4, 8, 16 and 32 pixels.
    """
    height, width, _ = image.shape
    margins = (0, -height % _SIDE_STEP), (0, -width % _SIDE_STEP), (0, 0)
    pixels = np.pad((image / np.float32(255) - _MEAN) / _DEVIATION, margins, mode="edge")
    return [
        np.asarray(maps)[0, : -(-height // stride), : -(-width // stride)]
        for maps, stride in zip(_forward(_weights(), pixels[None], stages), (4, 8, 16, 32), strict=False)
    ]


@functools.cache
def _weights() -> dict[str, Array]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    return jax.device_put(
        {name: w.transpose(2, 3, 1, 0) if w.ndim == 4 else w for name, w in weights.items()}
    )


@jax.jit(static_argnums=2)
def _forward(weights: dict[str, Array], x: Array, stages: int) -> list[Array]:
    def layer(x: Array, convolution: str, norm: str, stride: int = 1) -> Array:
        kernel, layout = weights[f"{convolution}.weight"], ("NHWC", "HWIO", "NHWC")
        padding = [(len(kernel) // 2,) * 2] * 2
        x = lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)
        scale = weights[f"{norm}.weight"] * lax.rsqrt(weights[f"{norm}.running_var"] + 1e-5)
        return (x - weights[f"{norm}.running_mean"]) * scale + weights[f"{norm}.bias"]

    def block(x: Array, name: str, stride: int) -> Array:
        y = jax.nn.relu(layer(x, f"{name}.conv1", f"{name}.bn1", stride))
        shortcut = x if stride == 1 else layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return jax.nn.relu(shortcut + layer(y, f"{name}.conv2", f"{name}.bn2"))

    x = jax.nn.relu(layer(x, "conv1", "bn1", 2))
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0)))
    outputs = []
    for stage in range(1, stages + 1):
        x = block(block(x, f"layer{stage}.0", min(stage, 2)), f"layer{stage}.1", 1)
        outputs.append(x)
    return outputs
