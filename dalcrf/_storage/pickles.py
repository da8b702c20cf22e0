"""The names that pickles hold, beyond the public ones."""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

PARTS = {
    "Blocks": "dalcrf._planning.blocks",
    "FitCertificate": "dalcrf._estimators.certificate",
    "GridGraph": "dalcrf._images.graphs",
    "KnownArray": "dalcrf._distributions.batches",
    "Layout": "dalcrf._planning.blocks",
    "Overflow": "dalcrf._data.sparse",
    "RegionGraph": "dalcrf._images.graphs",
    "SlotTables": "dalcrf._kernels.slots",
    "SparseRows": "dalcrf._data.sparse",
}
"""Classes that users never name, but that their objects hold. Pickles find each as `dalcrf.<name>`."""

# Format 1 named the module that defined each object. For those that are gone, this gives the public one.
_FORMAT_1 = {
    "dalcrf": """_maths _maths.assembly _maths.blocks _maths.entropies _maths.entropy _shell _shell.builders
        _shell.certificate _shell.classifier _shell.image_graphs _shell.latent _shell.multilabel
        _shell.storage _solvers _solvers.idal _solvers.scalar _solvers.status _tasks _tasks.decode _tasks.fit
        _tasks.infer _tasks.model _tasks.outcome _tasks.predict _tasks.results""",
    "dalcrf.ops": "_maths.certificate _maths.linear_maps _maths.objective _maths.problem",
}


def public_object(name: str, home: str = "dalcrf") -> Any:
    """Return what a saved file means by a name in a public module."""
    if name.startswith("_"):
        raise AttributeError(name)
    if name == "Certificate" and home == "dalcrf":
        name = "FitCertificate"
    return getattr(importlib.import_module(home), name)


def answer_to_old_names() -> None:
    """Let `pickle` import the modules of format 1, each of which looks its names up in a public module."""
    for home, names in _FORMAT_1.items():
        for name in names.split():
            module = sys.modules[f"dalcrf.{name}"] = ModuleType(f"dalcrf.{name}")
            vars(module)["__getattr__"] = partial(public_object, home=home)
