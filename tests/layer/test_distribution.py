"""The layer as a distribution, and tables that a network supplies."""

import jax
import numpy as np
import pytest
from flax import nnx

import dalcrf
from tests.distributions import enumeration
from tests.distributions.enumeration import assert_close

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(2, 5, 3)).astype("f4")
MASK = np.array([[0, 1, 0, 1, 1], [1, 1, 1, 1, 0]], bool)
START = nnx.initializers.normal(1.0)


def tagger():
    allowed = np.ones((4, 4), bool)
    allowed[0, 2] = allowed[3, 2] = False
    layer = dalcrf.nn.CRF(3, constraints=allowed, boundaries=True, kernel_init=START, rngs=nnx.Rngs(0))
    layer.end_scores[...] += np.arange(3)
    return layer


def test_a_taggers_distribution_has_its_constraints_boundaries_and_positions():
    layer, options = tagger(), {"mask": MASK, "skip_masked": True}
    p = layer.distribution(LOGITS, **options)
    marginals, info = layer.marginals_with_info(LOGITS, **options)
    assert_close((p.marginals(), p.edge_marginals().reshape(8, 3, 3)), (marginals, info.edges))
    assert (p.argmax() == layer.decode(LOGITS, **options)).all()
    drawn = p.sample(jax.random.key(0), 4)
    assert ((drawn >= 0) == MASK).all()
    assert_close(p.log_prob(drawn)[3], -layer.loss(LOGITS, drawn[3], reduction="none", **options))
    allowed = np.broadcast_to(np.arange(15).reshape(5, 3) != 10, LOGITS.shape)
    assert_close(p.given(allowed).marginals(), layer.marginals(LOGITS, allowed=allowed, **options))

    nodes = LOGITS[0, MASK[0]] + np.array([[0, 0, -np.inf], [0, 0, 0], [0, 1, 2]])
    pairs = np.where(layer.constraints[:3, :3], layer.kernel[0, 0], -np.inf)
    scores = enumeration.graph_scores(nodes, pairs, dalcrf.chain_edges(3))[1]

    @nnx.jit
    @nnx.value_and_grad
    def entropy(layer, mask):
        return layer.distribution(LOGITS, mask=mask, skip_masked=True).entropy()[0]

    value, slopes = entropy(layer, MASK)
    assert_close(value, enumeration.cross_entropy(scores, scores))
    assert all(np.isfinite(slope).all() and slope.any() for slope in jax.tree.leaves(slopes))


def test_one_chain_is_a_distribution_with_no_batch():
    layer, options = tagger(), {"mask": MASK[0], "skip_masked": True}
    p = layer.distribution(LOGITS[0], **options)
    assert p.batch_shape == ()
    assert_close(p.marginals(), layer.marginals(LOGITS[0], **options))


def test_images_keep_their_shape_and_the_layers_entropy():
    layer = dalcrf.nn.CRF(3, pairwise="potts", kernel_init=START, rngs=nnx.Rngs(0))
    logits = RNG.normal(size=(2, 2, 3, 3)).astype("f4")
    assert_close(layer.distribution(logits).marginals(), layer.marginals(logits), 1e-3)
    exact = layer.distribution(logits, entropy=dalcrf.Exact())
    assert exact.sample(jax.random.key(0), 4).shape == (4, 2, 2, 3)
    scores = enumeration.graph_scores(
        logits[1].reshape(6, 3), layer.edge_weights[0, 0], dalcrf.grid_edges(2, 3)
    )[1]
    assert_close(exact.log_prob(exact.argmax())[1], jax.nn.log_softmax(scores).max())


def test_a_network_can_supply_a_table_for_each_edge():
    tables = RNG.normal(size=(2, 4, 3, 3)).astype("f4")
    allowed = np.arange(9).reshape(3, 3) != 2
    layer = dalcrf.nn.CRF(3, constraints=allowed, rngs=nnx.Rngs(0))

    def truth(tables):
        pairs = tables[1] + np.where(allowed, 0, -np.inf)
        return jax.nn.logsumexp(enumeration.graph_scores(LOGITS[1], pairs, dalcrf.chain_edges(5), MASK[1])[1])

    def value(tables):
        return layer.distribution(LOGITS, mask=MASK, edge_scores=tables).log_partition()[1]

    assert_close(*(jax.jit(jax.value_and_grad(function))(tables) for function in (value, truth)))
    p = layer.distribution(LOGITS, mask=MASK, edge_scores=tables)
    assert_close(layer.marginals(LOGITS, mask=MASK, edge_scores=tables[1])[1], p.marginals()[1])
    assert_close(layer.loss(LOGITS, p.argmax(), edge_scores=tables), -p.log_prob(p.argmax()).sum())
    with pytest.raises(ValueError, match="edge_scores has shape"):
        layer.marginals(LOGITS, edge_scores=tables[:, :3])
