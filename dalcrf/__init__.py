"""Learn conditional random fields on any graph, with a certificate of how close the fit came."""

import importlib
from typing import TYPE_CHECKING, Any

from dalcrf import ops
from dalcrf._data.graph import Graph, batch, pad
from dalcrf._maths.entropies import Gini, QuadraticTRW, Shannon
from dalcrf._maths.entropy import Entropy
from dalcrf._shell.builders import chain, chain_edges, grid, grid_edges
from dalcrf._solvers.idal import IDAL
from dalcrf._solvers.scalar import ScalarIDAL
from dalcrf._solvers.status import Status
from dalcrf._tasks.decode import Decoding, decode
from dalcrf._tasks.fit import fit
from dalcrf._tasks.infer import Inference, infer, loss, loss_with_info
from dalcrf._tasks.model import Model
from dalcrf._tasks.outcome import ConvergenceWarning
from dalcrf._tasks.predict import marginals, predict, scores
from dalcrf._tasks.results import FitResult, Interrupted

__version__ = "0.1.0"

# These load scikit-learn, scikit-image, matplotlib or flax, so they are imported on first use.
_LAZY_MODULES = ("datasets", "image", "io", "metrics", "nn", "plot")


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"dalcrf.{name}")
    raise AttributeError(f"module 'dalcrf' has no attribute {name!r}")


__all__ = [
    "IDAL",
    "ConvergenceWarning",
    "Decoding",
    "Entropy",
    "FitResult",
    "Gini",
    "Graph",
    "Inference",
    "Interrupted",
    "Model",
    "QuadraticTRW",
    "ScalarIDAL",
    "Shannon",
    "Status",
    "batch",
    "chain",
    "chain_edges",
    "decode",
    "fit",
    "grid",
    "grid_edges",
    "infer",
    "loss",
    "loss_with_info",
    "marginals",
    "ops",
    "pad",
    "predict",
    "scores",
]
