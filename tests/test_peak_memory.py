"""What a call takes stays within the estimate by which it would have been refused."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.sparse

import dalcrf
from dalcrf import chain_edges, grid_edges
from dalcrf._data import memory
from dalcrf.factors import AllDifferent, Learned, Table

# What XLA takes while it compiles, whatever the problem. Its newer code generator takes twice as much.
_COMPILER = 2.5e8 if jax.__version_info__ < (0, 11) else 5e8
T, LOOP = dalcrf.TreeReweighted(), [[0, 1], [1, 2], [2, 0]]


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def triples(nodes):
    return np.arange(nodes - 2)[:, None] + np.arange(3)


def solve(nodes, labels, edges=(), call=dalcrf.infer, **options):
    scores = normal(nodes, labels), normal(labels, labels), edges
    return lambda: call(*scores, **{"max_epochs": 1} if call is not dalcrf.sample else {}, **options)


def fit(nodes, labels, edges, width=2, factors=None, **options):
    rows = scipy.sparse.eye_array(nodes, width, dtype="f4", format="csr") if width > 2 else normal(nodes, 2)
    graph = dalcrf.Graph(rows, edges, factors=factors)
    return lambda: dalcrf.fit(graph, np.arange(nodes) % labels, max_epochs=1, **options)


CALLS = {
    "huge tables on a loop": lambda: solve(3, 1500, LOOP, entropy=T),
    "huge tables on a chain": lambda: solve(3, 2000, chain_edges(3), entropy=T),
    "huge tables under Shannon": lambda: solve(3, 2500, LOOP, entropy=dalcrf.Shannon()),
    "many tables": lambda: solve(40_000, 19, grid_edges(200, 200)),
    "many tables by messages": lambda: solve(40_000, 20, grid_edges(200, 200), entropy=T),
    "many edges": lambda: solve(10**6, 2, grid_edges(1000, 1000)),
    "factors": lambda: solve(4000, 20, factors=[Table(triples(4000), normal(20, 20, 20))]),
    "constraints": lambda: solve(2000, 2000, factors=[AllDifferent([np.arange(2000)])]),
    "elimination": lambda: solve(2000, 50, grid_edges(1000, 2), entropy=dalcrf.Exact()),
    "decoding": lambda: solve(250_000, 24, grid_edges(500, 500), dalcrf.decode),
    "decoding many edges": lambda: solve(10**6, 2, grid_edges(1000, 1000), dalcrf.decode),
    "samples": lambda: solve(
        1000, 20, chain_edges(1000), dalcrf.sample, key=jax.random.key(0), num_samples=2000
    ),
    "a fit's slots": lambda: fit(90_000, 24, grid_edges(300, 300)),
    "a fit's weights": lambda: fit(1000, 10, grid_edges(10, 100), 10**6),
    "a fit's factors": lambda: fit(6000, 20, chain_edges(6000), factors=[Learned(triples(6000))]),
    "a tagger's weights": lambda: fit(1000, 20, chain_edges(1000)[::2], 10**6, entropy=T, l1=0.1),
    "a likelihood's weights": lambda: fit(1000, 3, grid_edges(500, 2), 10**6, entropy=dalcrf.Exact()),
}


@pytest.mark.skipif(sys.platform != "linux", reason="The peak is read from /proc.")
@pytest.mark.parametrize("name", CALLS)
def test_the_peak_is_within_the_estimate(name, optimised, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # The peak is that of the host's memory.
    command = [sys.executable, "-W", "ignore", "-m", "tests.test_peak_memory", name]
    peak, estimate = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    assert estimate / 8 < peak <= estimate + _COMPILER


def held(name):
    return 1024 * int(Path("/proc/self/status").read_text().split(name)[1].split()[0])


if __name__ == "__main__":
    call, honest, estimates = CALLS[sys.argv[1]](), memory.require_memory, []
    for module in list(sys.modules.values()):
        if module.__name__.startswith("dalcrf") and vars(module).get("require_memory") is honest:
            module.require_memory = lambda size, *_, **__: estimates.append(float(size))
    before = held("VmRSS:")
    jax.block_until_ready(call())
    print(json.dumps([held("VmHWM:") - before, max(estimates)]))
