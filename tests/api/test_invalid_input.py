"""Bad input raises on the host. Under a trace, neither a result nor its derivative may pass for an answer."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dalcrf
from dalcrf import pairs

EXACT, EDGES = dalcrf.TreeReweighted(), dalcrf.chain_edges(4)
NODES, TABLE = np.random.default_rng(0).normal(size=(4, 2)).astype(np.float32), np.eye(2, dtype=np.float32)
ADDITIVE_MASK = np.array([0, 0, 0, -1e9], np.float32)
COSTS = np.array([[0, 255], [0, 255], [255, 0], [255, 0]], np.uint8)


@pytest.mark.parametrize(
    "call",
    [
        lambda: dalcrf.decode(-COSTS, pairs.Potts(10.0), dalcrf.grid_edges(2, 2)),
        lambda: dalcrf.infer(NODES, -COSTS[:2], EDGES),
        lambda: dalcrf.loss(-jnp.asarray(COSTS), TABLE, EDGES, [0] * 4),
        lambda: pairs.Potts(-COSTS[:3, 0]),
        lambda: pairs.Linear(-COSTS[:3, 0]),
        lambda: pairs.Scaled(1.0, -COSTS[:2]),
        lambda: dalcrf.chain(NODES, node_offsets=-COSTS),
    ],
)
def test_unsigned_scores_are_refused(call):
    with pytest.raises(TypeError, match="uint8.*wrap around"):
        call()


def test_costs_as_floats_give_the_least_energy():
    best = dalcrf.decode(-COSTS.astype(float), -10 * (1 - TABLE), dalcrf.grid_edges(2, 2))
    assert best.labels.tolist() == [0, 0, 1, 1] and best.score == -20


def test_rows_of_unequal_length_are_named():
    with pytest.raises(ValueError, match="rows of node_scores differ in length.*-inf"):
        dalcrf.infer([[0.0, 1.0], [0.0, 1.0, 2.0]], TABLE, [[0, 1]])


def test_a_traced_mask_of_scores_gives_no_answer_and_no_gradient():
    model = dalcrf.Model(TABLE[None], TABLE[None, None], EXACT)

    def loss(nodes, mask):
        return dalcrf.loss(nodes, TABLE, EDGES, [0, 1, 0, -1], node_mask=mask, entropy=EXACT)

    @jax.jit
    def answers(mask):
        graph = dalcrf.chain(NODES, node_mask=mask)
        numbers = jax.value_and_grad(loss)(NODES, mask), dalcrf.scores(model, graph)
        return numbers, dalcrf.predict(model, graph)

    ((value, gradient), scores), labels = answers(ADDITIVE_MASK)
    assert all(np.isnan(part).all() for part in (value, gradient[:3], *scores)) and (labels == -1).all()
    ((value, gradient), scores), labels = answers(np.array([1, 1, 1, 0], np.float32))
    assert value == pytest.approx(float(loss(NODES, [True, True, True, False])), rel=1e-5)
    assert np.isfinite(gradient).all() and (labels >= 0).tolist() == [True, True, True, False]
    with pytest.raises(ValueError, match="node_mask must hold True or False"):
        loss(NODES, ADDITIVE_MASK)


def test_a_traced_label_does_not_wrap_into_range(float64):
    loss = jax.jit(lambda labels: dalcrf.loss(NODES, TABLE, EDGES, labels, entropy=EXACT))
    assert np.isnan(loss(np.array([0, 1, 0, 2**32 + 1]))) and np.isfinite(loss(np.array([0, 1, 0, -100])))


@pytest.mark.parametrize("fit", [dalcrf.fit, dalcrf.fit_latent])
@pytest.mark.parametrize("num_labels", [None, 2])
def test_labels_of_plus_and_minus_one_are_refused(fit, num_labels):
    with pytest.raises(ValueError, match=r"two classes, pass labels > 0.*None or -100"):
        fit(dalcrf.chain(NODES), [1, -1, 1, -1], num_labels=num_labels, entropy=EXACT)


@pytest.mark.parametrize("mark", [None, -100])
def test_another_mark_says_that_labels_are_missing(mark):
    assert dalcrf.fit(dalcrf.chain(NODES), [1, 1, mark, mark], entropy=EXACT).converged


ON_THE_SECOND_DEVICE = """
import jax, numpy as np, dalcrf
device, exact, edges = jax.devices()[1], dalcrf.TreeReweighted(), dalcrf.chain_edges(3)
x, table, graph = jax.device_put(np.eye(3, dtype="f4"), device), np.eye(3), dalcrf.chain(np.eye(3))
fitted = dalcrf.fit(jax.device_put(graph, device), [0, 1, 2], entropy=exact)
results = [
    fitted, dalcrf.predict(fitted.model, graph), dalcrf.marginals(fitted.model, graph),
    dalcrf.infer(x, table, edges, entropy=exact), dalcrf.loss(x, table, edges, [0, 1, 2], entropy=exact),
]
assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(results))
"""


def test_results_lie_on_the_device_of_the_input():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", ON_THE_SECOND_DEVICE], env=environment, check=True)
