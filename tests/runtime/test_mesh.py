"""Several devices and several processes. JAX fixes both at start-up, so each case runs this file anew."""

import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import dalcrf

OPTIONS = {"num_labels": 3, "regularization": 2.0, "tolerance": 1e-5}


ENTROPIES = {"grids": dalcrf.Gini(1.0), "chains": dalcrf.TreeReweighted(), "trees": dalcrf.TreeReweighted()}


def examples(kind, first, last):
    """Among the trees, the first two are chains."""
    graphs, labels = [], []
    for seed in range(first, last):
        rng = np.random.default_rng(seed)
        truth = rng.integers(3, size=(2 + seed % 3, 4))
        graph = dalcrf.grid(np.eye(3)[truth] + rng.normal(size=(*truth.shape, 3)))
        if kind != "grids":
            later = np.arange(1, truth.size)
            earlier = rng.integers(later) if kind == "trees" and seed >= 2 else later - 1
            graph = dalcrf.Graph(graph.node_features, np.stack([earlier, later], 1))
        graphs.append(graph)
        labels.append(truth.ravel())
    return dalcrf.batch(graphs), np.concatenate(labels)


def work(kind, folder, process=0, processes=1, port=None):
    if processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, processes, process, coordinator_bind_address=address)
    graph, labels = examples(kind, *((0, 7) if processes == 1 else [(0, 2), (2, 7)][process]))
    options = OPTIONS | {
        "entropy": ENTROPIES[kind],
        "mesh": jax.make_mesh((jax.device_count(),), ("data",)),
        "checkpoint": f"{folder}/state",
    }
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, fun_name="", **__: compiled.append(fun_name) if "backend_compile" in event else None
    )
    result, again = dalcrf.fit(graph, labels, **options), dalcrf.fit(graph, labels, **options)
    assert sum("advance" in name for name in compiled) == 1, compiled
    report = {name: float(getattr(result, name)) for name in ("primal", "dual", "gap")}
    report |= {
        "weights": result.model.edge_weights.tolist(),
        "resumed": [int(again.epochs), float(again.primal)],
    }
    print(json.dumps(report))


def launch(devices, *arguments):
    settings = {
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "0",
    }
    command = [sys.executable, __file__, json.dumps(arguments)]
    return subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True)


def check(kind, processes):
    try:
        reports = [json.loads(process.communicate(timeout=400)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    single = dalcrf.fit(*examples(kind, 0, 7), entropy=ENTROPIES[kind], **OPTIONS)
    assert all(report == reports[0] for report in reports)
    assert reports[0]["gap"] <= 1e-5 * reports[0]["primal"]
    assert [reports[0]["primal"], reports[0]["dual"]] == pytest.approx(
        [float(single.primal), float(single.dual)], rel=1.5e-5
    )
    # A checkpoint of trees keeps the weights alone, so their dual may take a few epochs to catch up.
    assert reports[0]["resumed"][0] <= (0 if kind == "grids" else 10)
    assert reports[0]["resumed"][1] == pytest.approx(reports[0]["primal"], rel=1e-5)
    np.testing.assert_allclose(reports[0]["weights"], single.model.edge_weights, atol=0.02)


@pytest.mark.parametrize("kind", ["grids", "chains"])
def test_four_devices_reach_the_optimum_of_one(kind, tmp_path):
    check(kind, [launch(4, kind, str(tmp_path))])


@pytest.mark.parametrize("kind", ["grids", "trees"])
def test_two_processes_with_their_own_examples_reach_the_optimum_of_one(kind, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    check(kind, [launch(1, kind, str(tmp_path), process, 2, port) for process in range(2)])


if __name__ == "__main__":
    work(*json.loads(sys.argv[1]))
