"""Experiments on public data. From the checkout, run `python -m experiments.<group>.<name> DATA_FOLDER`."""

from pathlib import Path

# A command also answers without its group, as in `python -m experiments.certified`.
__path__ += [
    str(Path(__file__).parent / name) for name in ("accuracy", "differentiable", "exactness", "paper")
]
