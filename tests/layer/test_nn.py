import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dalcrf
from dalcrf.nn import CRF

# Compiling dominates the time, so every solve is on two examples of four nodes and three labels.
RNG = np.random.default_rng(0)
LOGITS = RNG.normal(0, 2, (2, 4, 3)).astype(np.float32)
LABELS = np.array([[0, 1, 2, 0], [1, 2, 0, 0]])
MASK = np.array([[True] * 4, [True, True, True, False]])
PADDED = np.where(MASK[..., None], LOGITS, np.nan)
IMAGES = RNG.integers(256, size=(2, 2, 2, 3), dtype=np.uint8)
CHAINS = [[0, 1], [1, 2], [2, 3], [4, 5], [5, 6], [6, 7]]


def layer(**options):
    return CRF(3, kernel_init=nnx.initializers.normal(1.0), rngs=nnx.Rngs(0), **options)


def best_chain(logits, table):
    def score(labels):
        return logits[range(len(labels)), labels].sum() + table[labels[:-1], labels[1:]].sum()

    return max(map(list, itertools.product(range(3), repeat=len(logits))), key=score)


@pytest.mark.parametrize("entropy", [dalcrf.Gini(2.0), dalcrf.QuadraticTRW(0.5), dalcrf.Shannon(0.5)])
def test_a_batch_is_its_examples_side_by_side(entropy):
    crf = layer(entropy=entropy, tolerance=1e-6)
    loss, marginals = crf.loss(PADDED, LABELS, mask=MASK), crf.marginals(PADDED, mask=MASK)
    scores, total = (LOGITS.reshape(8, 3), crf.edge_weights[0, 0], CHAINS), 0.0
    for example in range(2):
        alone = (MASK & (np.arange(2) == example)[:, None]).ravel()
        own, out = dalcrf.loss_with_info(
            *scores, LABELS.ravel(), node_mask=alone, entropy=entropy, tolerance=1e-6
        )
        total += own
        # Tables are within about √(tolerance · cliques) of the optimum.
        np.testing.assert_allclose(marginals[example], out.nodes.reshape(2, 4, 3)[example], atol=5e-3)
    np.testing.assert_allclose(loss, total, rtol=1e-5)
    assert not marginals[1, 3].any()


def test_the_loss_has_the_hessian_of_the_marginals():
    crf, direction = layer(tolerance=1e-7), LOGITS[::-1] / 2
    gradient = jax.grad(lambda logits: crf.loss(logits, LABELS))
    _, second = jax.jit(lambda logits: jax.jvp(gradient, (logits,), (direction,)))(LOGITS)
    ahead, behind = (crf.marginals(LOGITS + sign * 0.02 * direction) for sign in (1, -1))
    assert np.abs(second).max() > 0.05
    np.testing.assert_allclose(second, (ahead - behind) / 0.04, atol=0.02)


def test_training_follows_the_gradient_and_learns_what_the_logits_cannot_say():
    crf = CRF(3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(crf, optax.adam(0.5), wrt=nnx.Param)

    @nnx.jit
    def step(crf, optimizer, logits, mask):
        def loss(crf, logits):
            return crf.loss_with_info(logits, LABELS, mask=mask)

        (value, out), (slope, to_logits) = nnx.value_and_grad(loss, argnums=(0, 1), has_aux=True)(crf, logits)
        optimizer.update(crf, slope)
        return value, out, to_logits

    logits = np.where(MASK[..., None], 20.0 * np.eye(3)[LABELS] * (np.arange(4) == 0)[:, None], np.nan)
    assert crf.decode(logits, mask=MASK).tolist() != [[0, 1, 2, 0], [1, 2, 0, -1]]
    first, out, slope = step(crf, optimizer, logits, MASK)
    assert out.converged
    errors = out.nodes.reshape(2, 4, 3) - np.eye(3)[LABELS] * MASK[..., None]
    np.testing.assert_allclose(slope, errors, atol=1e-5)
    for _ in range(30):
        last, *_ = step(crf, optimizer, logits, MASK)
    assert last < first / 10
    assert crf.decode(logits, mask=MASK).tolist() == [[0, 1, 2, 0], [1, 2, 0, -1]]


def test_chains_decode_exactly_under_jit_without_the_relaxation():
    crf = layer()
    table = np.asarray(crf.edge_weights[0, 0])
    wanted = [best_chain(LOGITS[0], table), [*best_chain(LOGITS[1, :3], table), -1]]
    masked = jax.jit(lambda logits, mask: crf.decode_with_info(logits, mask=mask))
    labels, best = masked(PADDED, MASK)
    assert labels.tolist() == wanted
    assert best.converged and best.gap == 0
    unmasked = jax.jit(crf.decode).lower(LOGITS).as_text()
    assert masked.lower(PADDED, MASK).as_text().count("stablehlo.while") == unmasked.count("stablehlo.while")


def test_grids_match_the_model_on_a_grid_graph():
    crf = layer(num_edge_types=2, num_edge_features=2, pairwise=("full", "potts"))
    model = dalcrf.Model(np.zeros((1, 3, 3)), crf.edge_weights, dalcrf.Shearer())
    logits, mask = LOGITS.reshape(2, 2, 2, 3), MASK.reshape(2, 2, 2)
    graphs = [
        dalcrf.grid(image, contrast=True, node_offsets=own, node_mask=live)
        for image, own, live in zip(IMAGES, logits, mask, strict=True)
    ]
    wanted = dalcrf.marginals(model, dalcrf.batch(graphs)).reshape(logits.shape)
    np.testing.assert_allclose(crf(logits, mask=mask, contrast=IMAGES), wanted, atol=1e-3)


def test_each_example_may_have_its_own_edges_and_weights():
    crf, edges = layer(), [[[0, 1], [1, 2], [2, 0]], [[3, 0], [-1, -1], [-1, -1]]]
    joined, weight = [[0, 1], [1, 2], [2, 0], [7, 4], [-1, -1], [-1, -1]], 1.0 + LABELS
    scores = LOGITS.reshape(8, 3), crf.edge_weights[0, 0], joined
    wanted = dalcrf.loss(
        *scores, LABELS.ravel(), sample_weight=weight.ravel(), entropy=dalcrf.Shearer(), tolerance=1e-3
    )
    np.testing.assert_allclose(crf.loss(LOGITS, LABELS, edges=edges, sample_weight=weight), wanted)


def test_the_default_is_the_exact_crf_on_chains_and_shearer_on_other_input():
    crf, exact, relaxed = (layer(entropy=h) for h in (None, dalcrf.TreeReweighted(), dalcrf.Shearer()))
    assert crf.entropy is None
    for default, chosen in [
        (crf(LOGITS), exact(LOGITS)),
        (crf(LOGITS.reshape(8, 3), edges=CHAINS), relaxed(LOGITS).reshape(8, 3)),
        (crf(LOGITS.reshape(2, 2, 2, 3)), relaxed(LOGITS.reshape(2, 2, 2, 3))),
    ]:
        # On a GPU, scatter-adds have no fixed order, so two solves need not agree in the last bit.
        np.testing.assert_allclose(default, chosen, rtol=0, atol=1e-6)


def test_a_traced_edge_cannot_reach_into_the_next_example():
    crf = layer(entropy=dalcrf.TreeReweighted())
    loss = jax.jit(lambda edges: crf.loss(LOGITS, LABELS, edges=edges))
    assert loss(jnp.array([[[0, 3]], [[0, 3]]])) == pytest.approx(crf.loss(LOGITS, LABELS, edges=[[0, 3]]))
    assert np.isnan(loss(jnp.array([[[0, 4]], [[0, 3]]])))


def test_ties_shape_the_weights():
    ties = "symmetric", "antisymmetric", "potts"
    symmetric, antisymmetric, potts = layer(num_edge_features=3, pairwise=ties).edge_weights[0]
    np.testing.assert_array_equal(symmetric, symmetric.T)
    np.testing.assert_array_equal(antisymmetric, -antisymmetric.T)
    np.testing.assert_array_equal(potts, potts[0, 0] * np.eye(3))
    assert symmetric.any() and antisymmetric.any() and potts.any()


def test_the_kernel_is_the_only_state_and_equal_layers_share_programs():
    (first, state), (second, _) = (nnx.split(layer(entropy=dalcrf.Shannon(0.5))) for _ in range(2))
    assert first == second and hash(first) == hash(second)
    assert [leaf.shape for leaf in jax.tree.leaves(state)] == [(1, 1, 3, 3)]
    assert nnx.merge(first, state).entropy.strength == 0.5


def test_a_solve_that_falls_short_says_so():
    with pytest.warns(dalcrf.ConvergenceWarning):
        _, out = layer(entropy=dalcrf.Gini(), max_epochs=1, tolerance=1e-9).loss_with_info(LOGITS, LABELS)
    assert out.status == dalcrf.Status.OUT_OF_EPOCHS


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layer(pairwise="pots"), "pairwise must be one of"),
        (lambda: layer(entropy=dalcrf.Gini(0.0)), "strength must be finite and positive"),
        (lambda: layer()(LOGITS[..., :2]), r"\[2, 4, 2\].*3 labels"),
        (lambda: layer()(LOGITS[0, 0]), r"logits has shape \[3\], but must be chains"),
        (lambda: layer()(PADDED), "NaN or \\+inf at node 7"),
        (lambda: layer().loss(LOGITS, LABELS.T), r"labels has shape \[4, 2\].*\[2, 4\]"),
        (lambda: layer().loss(LOGITS, 255 * LABELS), "has 255 in labels"),
        (lambda: layer()(LOGITS, mask=MASK[0]), r"mask has shape \[4\].*\[2, 4\]"),
        (lambda: layer()(LOGITS, edges=[[0, 4]]), r"\(0, 4\), names a node outside 0 to 3"),
        (lambda: layer()(LOGITS, edges=[[0, 1, 2], [1, 2, 3]]), "Transpose"),
        (lambda: layer()(LOGITS, edges=[[[0, 1]]] * 3), "the batch has 2 examples"),
        (lambda: layer()(LOGITS, edge_features=np.ones((4, 1))), r"must be \[3, ...\] or \[2, 3, ...\]"),
        (lambda: layer()(LOGITS, edge_features=np.ones((3, 2))), "num_edge_features=1, but the edges have 2"),
        (lambda: layer(num_edge_types=2)(LOGITS), "needs edge_types"),
        (lambda: layer()(LOGITS, contrast=IMAGES), "contrast is for grids"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
