"""How often a growing grid with 5 labels compiles. The jobs use the released API alone."""

import argparse
from collections.abc import Iterator

import jax
import numpy as np

import dalcrf
from experiments.benchmark.clock import Job, Row, figure, in_new_process, timed

_LABELS = 5
_ON_HOST = ("fit", "fit, TreeReweighted", "infer", "infer, TreeReweighted", "decode")
_UNDER_JIT = ("gradient of loss", "gradient of a marginal")
_ESTIMATORS = ("CRFClassifier", "MultiLabelCRF")


def job(name: str, shape: tuple[int, int]) -> Job:
    """Prepare one call. A fit has four grids."""
    rng, edges, size = np.random.default_rng(0), dalcrf.grid_edges(*shape), shape[0] * shape[1]
    nodes, table = rng.normal(size=(size, _LABELS)).astype(np.float32), np.eye(_LABELS, dtype=np.float32)
    labels, options = nodes.argmax(1), {"entropy": dalcrf.TreeReweighted()} if "Tree" in name else {}
    if name.startswith("fit") or name in _ESTIMATORS:
        images, masks = dalcrf.datasets.make_potts_grids(4, shape=shape)
        graphs = [dalcrf.grid(image) for image in images]
        options |= {"regularization": 10.0}
    rows = nodes, nodes + rng.normal(size=nodes.shape) > 0
    calls = {
        "fit": lambda _: dalcrf.fit(dalcrf.batch(graphs), masks.ravel(), num_labels=_LABELS, **options).gap,
        "infer": lambda nodes: dalcrf.infer(nodes, table, edges, **options).nodes,
        "decode": lambda nodes: dalcrf.decode(nodes, table, edges).labels,
        "gradient of loss": jax.grad(lambda nodes: dalcrf.loss(nodes, table, edges, labels)),
        "gradient of a marginal": jax.grad(lambda nodes: dalcrf.infer(nodes, table, edges).nodes[0, 0]),
        "CRFClassifier": lambda _: dalcrf.CRFClassifier(**options).fit(graphs, masks).predict(graphs),
        "MultiLabelCRF": lambda _: dalcrf.MultiLabelCRF(**options).fit(*rows).predict(rows[0]),
    }
    call = calls[name.removesuffix(", TreeReweighted")]
    call = jax.jit(call) if name in _UNDER_JIT else call
    return lambda: np.asarray(call(nodes))


def growth(options: argparse.Namespace) -> Iterator[Row]:
    """Count how often a problem that is 10% larger than the last one compiles anything."""
    widths = np.rint(10 * 1.1 ** np.arange(3 if options.quick else 16)).astype(int).tolist()
    for name in _ON_HOST[:1] if options.quick else _ON_HOST + _ESTIMATORS:
        count = in_new_process(_compilations, name, widths)
        yield figure(
            "", f"{name}, 10×{widths[0]} to 10×{widths[-1]}", f"{count} of {len(widths) - 1} compile"
        )


def _compilations(name: str, widths: list[int]) -> int:
    compiling = set()
    jax.config.update("jax_disable_most_optimizations", True)  # Programs are counted, and not timed.
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiling.add(width) if "backend_compile" in event else None
    )
    for width in widths:
        timed(job(name, (10, width)))
    return len(compiling - {widths[0]})


PARTS = {"growth": growth}
