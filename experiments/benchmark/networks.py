"""Exact marginals beside pyAgrum, and best labellings beside toulbar2, on the UAI networks.

Every time is a first call in a new process, on one thread, from arrays in memory. `queries` adds later calls.
"""

import argparse
import resource
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import dalcrf
from experiments.benchmark.clock import (
    Job,
    Row,
    Time,
    Timing,
    in_new_process,
    measure,
    peak_bytes,
    row,
    timed,
)
from experiments.common import data

SMALL = ("alarm", "hepar2", "pathfinder", "win95pts")
MARGINALS = (*SMALL, "CSP_13", "Pedigree_12", "Promedus_11", "Promedus_24", "relational_3")
LABELLINGS = ("Promedas_61", "Promedas_69", "wcsp_11", "wcsp_13")
_MEMORY, _SECONDS = 8e9, 20  # For pyAgrum, and for toulbar2.


def exact(folder: Path, name: str) -> Job:
    nodes, factors = data.network(folder, name)
    true, log_z = data.uai_solution(data.network_stem(folder, name))

    def job() -> str:
        out = dalcrf.infer(nodes, factors=factors, entropy=dalcrf.Exact())
        return f"{np.abs(np.asarray(out.nodes) - true).max():.0e}; {abs(float(out.value) - log_z):.0e}"

    return job


def pyagrum(folder: Path, name: str) -> Job:
    import pyagrum as gum

    (nodes, factors), model, tables = data.network(folder, name), gum.MarkovRandomField(), {}
    sizes = np.isfinite(nodes[:, ::-1]).cumsum(1).astype(bool).sum(1)
    for group in factors:
        sizes[group.nodes] = group.shape
        for scope, table in zip(group.nodes, group.scores, strict=True):
            key = tuple(sorted(scope.tolist()))
            tables[key] = tables.get(key, 0) + table.transpose(np.argsort(scope))
    tables |= {(node,): nodes[node, :size] for node, size in enumerate(sizes)}
    for node, size in enumerate(sizes):
        model.add(gum.RangeVariable(str(node), "", 0, int(size) - 1))
    for scope, table in tables.items():
        factor = model.addFactor([str(node) for node in scope])
        axes = [scope.index(int(own)) for own in factor.names[::-1]]
        factor.fillWith(np.exp(table - table.max()).transpose(axes).ravel().tolist())
    held = {str(node): int(own.argmax()) for node, own in enumerate(nodes) if np.isfinite(own).sum() == 1}
    resource.setrlimit(resource.RLIMIT_AS, (int(_MEMORY) + 3 * 2**30,) * 2)

    def job() -> str:
        inference = gum.ShaferShenoyMRFInference(model)
        inference.setNumberOfThreads(1)
        inference.setEvidence(held)
        inference.makeInference()
        for node in range(len(nodes)):
            inference.posterior(str(node))
        return ""

    return job


def decode(folder: Path, name: str) -> Job:
    nodes, factors = data.network(folder, name)

    def job() -> str:
        best = dalcrf.decode(nodes, factors=factors)
        return f"{best.score:.4f}, {'proved' if best.optimal else f'bound {best.bound:.4f}'}"

    return job


def toulbar2(folder: Path, name: str) -> Job:
    import pytoulbar2

    (nodes, factors), model = data.network(folder, name), pytoulbar2.CFN(1e6, resolution=7)
    sizes = np.isfinite(nodes[:, ::-1]).cumsum(1).astype(bool).sum(1)
    for group in factors:
        sizes[group.nodes] = group.shape
    for node, size in enumerate(sizes):
        model.AddVariable(f"x{node}", range(size))
        model.AddFunction([node], (-nodes[node, :size]).clip(max=2e6).tolist())
    for group in factors:
        for scope, table in zip(group.nodes, group.scores, strict=True):
            model.AddFunction(scope.tolist(), (-table).clip(max=2e6).ravel().tolist())

    def job() -> str:
        found, spent = timed(lambda: model.Solve(timeLimit=_SECONDS))
        return (
            f"{-found[1]:.4f}, {'proved' if spent.cpu < 0.99 * _SECONDS else 'not proved'}"
            if found
            else "none"
        )

    return job


def _first_call(prepare: Callable[[Path, str], Job], folder: Path, name: str) -> tuple[Any, Time, int]:
    job = prepare(folder, name)
    with threadpool_limits(1):
        return *timed(job), peak_bytes()


def _compare(
    options: argparse.Namespace, names: tuple[str, ...], ours: Any, theirs: Any, answer: str
) -> Iterator[Row]:
    names = (*(path.stem for path in data.uai_networks(options.data)), *names)
    for name in names[3:4] if options.quick else names:
        runs = [in_new_process(_first_call, ours, options.data, name) for _ in range(options.runs)]
        own = Timing([run[1] for run in runs])
        line = {"network": name, "dalcrf": str(own), answer: runs[0][0], "peak GB": f"{runs[0][2] / 1e9:.1f}"}
        try:
            runs = [in_new_process(_first_call, theirs, options.data, name)]
        except subprocess.CalledProcessError:
            yield line | {theirs.__name__: "failed"}
            continue
        # A long run is not repeated.
        runs += [
            in_new_process(_first_call, theirs, options.data, name)
            for _ in range((options.runs - 1) * (runs[0][1].wall < 5))
        ]
        other = Timing([run[1] for run in runs])
        yield line | {
            theirs.__name__: str(other),
            "its answer": runs[0][0],
            "ratio": f"{other.wall / own.wall:.3g}×",
        }


def queries(options: argparse.Namespace) -> Iterator[Row]:
    """Ask a small Bayesian network for all marginals, again and again."""
    for name in SMALL[: 1 if options.quick else None]:
        ours, theirs = (measure(partial(side, options.data, name), options.runs) for side in (exact, pyagrum))
        yield row("pyAgrum", f"all marginals of {name}", ours, theirs)


PARTS = {
    "queries": queries,
    "marginals": lambda options: _compare(options, MARGINALS, exact, pyagrum, "error of marginals; of log Z"),
    "labellings": lambda options: _compare(options, LABELLINGS, decode, toulbar2, "score"),
}
