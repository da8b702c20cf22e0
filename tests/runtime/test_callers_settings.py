"""Calls work whatever the caller has set in JAX, flax and BLAS."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import threadpoolctl
from flax import nnx

import dalcrf
from dalcrf._api import learning
from dalcrf._data import memory
from dalcrf._estimators.multilabel import label_edges
from dalcrf._runtime.host import one_blas_thread

LOOP, LABELS = np.array([[0, 1], [1, 2], [2, 3], [3, 0]]), np.array([0, 1, 2, 0])
NODES, PAIRS = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32), np.eye(3, dtype=np.float32)


@contextlib.contextmanager
def strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def through_the_layer(nodes):
    layer = dalcrf.nn.CRF(3, boundaries=True, rngs=nnx.Rngs(0))
    return layer.loss(nodes, LABELS) + layer(nodes)[0, 0]


FUNCTIONS = {
    "the layer": through_the_layer,
    "infer": lambda nodes: dalcrf.infer(nodes, PAIRS, LOOP).nodes[0, 0],
    "messages": lambda nodes: dalcrf.infer(nodes, PAIRS, LOOP, entropy=dalcrf.TreeReweighted()).nodes[0, 0],
    "elimination": lambda nodes: dalcrf.loss(nodes, PAIRS, LOOP, LABELS, entropy=dalcrf.Exact()),
    "decode": lambda nodes: dalcrf.decode(nodes, PAIRS, LOOP).score,
    "fit": lambda nodes: dalcrf.fit(dalcrf.Graph(nodes, LOOP), LABELS).model.node_weights[0, 0, 0],
    "conjugate": lambda nodes: dalcrf.QuadraticTRW().conjugate(nodes)[1][0, 0],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_strict_promotion_and_disabled_jit_change_nothing(name):
    function = FUNCTIONS[name]
    with strict_promotion():
        strict = jax.grad(jax.jit(function))(NODES)
        value = function(NODES)
    with jax.disable_jit():
        assert function(NODES) == pytest.approx(float(value), abs=1e-3)
        np.testing.assert_allclose(jax.grad(function)(NODES), strict, atol=1e-3)


def test_flax_tabulates_the_layer():
    assert "kernel" in nnx.tabulate(dalcrf.nn.CRF(3, rngs=nnx.Rngs(0)), NODES[None])


@pytest.mark.parametrize("kind", ["rbg", "unsafe_rbg", "threefry2x32"])
def test_keys_of_any_kind(kind):
    def draw(key):
        return dalcrf.sample(NODES, PAIRS, LOOP, key=key, num_samples=20).tolist()

    assert draw(jax.random.key(1, impl=kind)) == draw(jax.random.PRNGKey(1, impl=kind))
    with jax.default_prng_impl(kind):
        assert draw(jax.random.key(1)) != draw(jax.random.key(2))
        assert dalcrf.CRFClassifier().fit([dalcrf.chain(NODES)], [LABELS]).certificate_.converged
    with pytest.raises(ValueError, match="one JAX key"):
        draw(jax.random.split(jax.random.key(1, impl=kind)))


@threadpoolctl.threadpool_limits.wrap(limits=2)
def test_blas_gets_its_threads_back_when_the_first_thread_to_limit_them_leaves_first():
    def threads():
        return [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]

    inside, first_has_left, before = threading.Barrier(2), threading.Event(), threads()

    def second():
        with one_blas_thread():
            inside.wait()
            first_has_left.wait()

    with ThreadPoolExecutor(1) as pool:
        with one_blas_thread():
            done = pool.submit(second)
            inside.wait()
        first_has_left.set()
        done.result()
    assert threads() == before


def test_work_on_the_host_ignores_a_small_accelerator(monkeypatch):
    class Small:
        def memory_stats(self):
            return {"bytes_limit": 1}

    monkeypatch.setattr(memory, "current_device", Small)
    assert dalcrf.fit(dalcrf.Graph(NODES, LOOP), LABELS, entropy=dalcrf.Exact()).converged
    assert dalcrf.infer(NODES, PAIRS, LOOP, entropy=dalcrf.Exact()).converged
    assert len(label_edges("tree", np.eye(4, dtype=int), np.ones(4))) == 3


@pytest.mark.parametrize("guess", [None, LABELS])
def test_an_interrupted_fit_latent_has_a_latent_result(guess, monkeypatch):
    @contextlib.contextmanager
    def bar(*_):
        yield (
            lambda run: (
                signal.getsignal(signal.SIGINT) is signal.default_int_handler
                or signal.raise_signal(signal.SIGINT)
            )
        )

    monkeypatch.setattr(learning, "progress_bar", bar)
    with pytest.raises(dalcrf.Interrupted) as stop:
        dalcrf.fit_latent(dalcrf.Graph(NODES, LOOP), [0, 1, 2, -1], guess=guess)
    assert isinstance(stop.value.result, dalcrf.LatentResult) and not stop.value.result.converged
    assert stop.value.result.labels[:3].tolist() == [0, 1, 2]
