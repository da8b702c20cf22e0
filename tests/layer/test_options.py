"""The layer's options, against enumeration or against the plain layer on input prepared by hand."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import PIL.Image
import pytest
from flax import nnx

import dalcrf
from dalcrf.nn import CRF
from experiments.soak import oracle

# The shapes are those of test_nn.py, so that programs are shared.
RNG = np.random.default_rng(1)
LOGITS = RNG.normal(0, 2, (2, 4, 3)).astype(np.float32)
LABELS = np.array([[0, 1, 2, 0], [1, 2, 0, 0]])
MASK = np.array([[True] * 4, [True, True, True, False]])
HOLES = np.array([[False, True, False, True], [True, True, False, True]])
ALLOWED = np.array([[1, 1, 0], [0, 0, 1], [1, 0, 0]], bool)


def layer(**options):
    crf = CRF(3, kernel_init=nnx.initializers.normal(1.0), rngs=nnx.Rngs(0), **options)
    if crf.boundaries:
        crf.start_scores[...], crf.end_scores[...] = jnp.array([3.0, -4, 0]), jnp.array([-4.0, 3, 0])
    return crf


def enumerated(mask, table, start=(0, 0, 0), end=(0, 0, 0)):
    """Decode the positions that the mask keeps as one chain."""
    best = np.full(mask.shape, -1)
    for row, logits, kept in zip(best, LOGITS, mask, strict=True):
        paths = np.array([*itertools.product(range(3), repeat=kept.sum())])
        inside = logits[np.flatnonzero(kept), paths].sum(1) + table[paths[:, :-1], paths[:, 1:]].sum(1)
        row[kept] = paths[np.argmax(inside + np.array(start)[paths[:, 0]] + np.array(end)[paths[:, -1]])]
    return best.tolist()


def test_constraints_boundaries_and_skipping_decode_as_enumeration_does():
    crf = layer(constraints=ALLOWED, boundaries=True)
    scores = np.where(ALLOWED, crf.edge_weights[0, 0], -np.inf), crf.start_scores[...], crf.end_scores[...]
    traced = nnx.jit(lambda crf, logits, mask: crf.decode(logits, mask=mask, skip_masked=True))
    for mask in (MASK, HOLES):
        logits, wanted = np.where(mask[..., None], LOGITS, np.nan), enumerated(mask, *scores)
        assert crf.decode(logits, mask=mask, skip_masked=True).tolist() == wanted
        assert traced(crf, logits, mask).tolist() == wanted != enumerated(mask, scores[0])
    assert crf.decode(LOGITS, mask=MASK).tolist() == enumerated(MASK, *scores)
    assert crf.loss(LOGITS, LABELS, mask=MASK) < np.inf == crf.loss(LOGITS, 2 - LABELS, mask=MASK)


def test_skipping_equals_closing_the_gaps_by_hand():
    crf, weight, features = layer(boundaries=True), 1.0 + LABELS, RNG.uniform(1, 2, (2, 3, 1))
    moved = np.arange(2)[:, None], np.array([[1, 3, 0, 2], [0, 1, 3, 2]])
    by_hand = {"mask": HOLES[moved], "edge_features": features[[[0], [1]], [[2, 0, 0], [0, 2, 0]]]}
    skipping = {"skip_masked": True, "edge_features": features}
    wanted = crf.loss(LOGITS[moved], LABELS[moved], sample_weight=weight[moved], **by_hand)
    got = crf.loss(LOGITS, np.where(HOLES, LABELS, -100), sample_weight=weight, **skipping)
    assert got == pytest.approx(float(wanted))
    np.testing.assert_allclose(
        crf(LOGITS, mask=HOLES, **skipping)[moved], crf(LOGITS[moved], **by_hand), atol=1e-6
    )


@pytest.mark.parametrize("pairwise", ["full", "symmetric", "antisymmetric", "potts"])
def test_a_forbidden_weight_survives_ties_features_and_padding_under_jit(pairwise):
    crf = layer(pairwise=pairwise, num_edge_features=2)
    forbidden = np.eye(3, dtype=bool) if pairwise == "potts" else ~(ALLOWED | ALLOWED.T)
    crf.kernel[...] = jnp.where(forbidden, -np.inf, crf.kernel[...])
    assert not np.isnan(crf.edge_weights).any()
    features = np.tile([1.0, 0.0], (3, 1))
    got = nnx.jit(lambda crf, mask, x: crf.decode(LOGITS, mask=mask, edge_features=x))(crf, MASK, features)
    table = np.asarray(crf.edge_weights[0, 0])
    assert (np.isneginf(table) == forbidden).all()
    assert got.tolist() == enumerated(MASK, table)


def test_forbidden_weights_leave_the_gradient_finite():
    crf = layer(boundaries=True)
    crf.kernel[...] = jnp.where(ALLOWED, crf.kernel[...], -np.inf)
    step = nnx.jit(nnx.value_and_grad(lambda crf, mask: crf.loss(LOGITS, LABELS, mask=mask)))
    value, slope = step(crf, MASK)
    assert value == pytest.approx(float(crf.loss(LOGITS, LABELS, mask=MASK)), abs=0.02)
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(slope))
    decoded = nnx.jit(lambda crf, mask: crf.decode(LOGITS, mask=mask))(crf, MASK)
    assert decoded.tolist() == crf.decode(LOGITS, mask=MASK).tolist()


def test_reductions_agree_with_each_example_alone():
    crf, weight = layer(tolerance=1e-6), 1.0 + LABELS
    alone = [
        crf.loss(LOGITS, LABELS, mask=MASK & own, sample_weight=weight)
        for own in np.eye(2, dtype=bool)[..., None]
    ]
    each = crf.loss(LOGITS, LABELS, mask=MASK, sample_weight=weight, reduction="none")
    np.testing.assert_allclose(each, alone, rtol=1e-4)
    mean = crf.loss(LOGITS, np.where(MASK, LABELS, -1), sample_weight=weight, reduction="mean")
    assert mean == pytest.approx(float(sum(alone)) / 7, rel=1e-4)
    assert crf.loss(LOGITS, 0 * LABELS - 1, reduction="mean") == 0


def test_labels_may_be_missing_in_any_way_and_come_in_any_container():
    crf = layer()
    wanted = crf.loss(LOGITS, LABELS, mask=MASK)
    for labels in (
        np.where(MASK, LABELS, np.nan),
        np.where(MASK, LABELS, None),
        np.ma.array(LABELS, mask=~MASK),
    ):
        assert crf.loss(LOGITS, labels) == wanted
    assert (
        crf.loss(iter(LOGITS), iter(np.where(MASK, LABELS, 255).astype(np.uint8)), ignore_label=255) == wanted
    )
    pandas = pytest.importorskip("pandas")
    assert (
        crf.loss(pandas.Series(list(LOGITS)), pandas.DataFrame(LABELS, dtype="Int64").where(MASK)) == wanted
    )


@pytest.mark.parametrize(("shape", "connectivity"), [((2, 2), 8), ((2, 1, 2), 6), ((2, 1, 2), 26)])
def test_lattices_match_the_model_on_the_builders_graph(shape, connectivity):
    crf = layer(num_edge_types=connectivity // 2, num_edge_features=2, connectivity=connectivity)
    logits, images = LOGITS.reshape(2, *shape, 3), RNG.uniform(size=(2, *shape, 3))
    build = dalcrf.grid if len(shape) == 2 else dalcrf.volume
    graphs = [
        build(image, contrast=True, node_offsets=own, connectivity=connectivity)
        for image, own in zip(images, logits, strict=True)
    ]
    model = dalcrf.Model(np.zeros((1, 3, 3)), crf.edge_weights, dalcrf.Shearer())
    wanted = dalcrf.marginals(model, dalcrf.batch(graphs))
    np.testing.assert_allclose(crf(logits, contrast=images).reshape(8, 3), wanted, atol=1e-3)


def test_contrast_reads_a_list_of_palette_images_as_colours():
    crf, images = layer(num_edge_features=2), RNG.integers(256, size=(2, 2, 2, 3), dtype=np.uint8)
    logits, photos = LOGITS.reshape(2, 2, 2, 3), [PIL.Image.fromarray(image).quantize() for image in images]
    # On a GPU, scatter-adds have no fixed order, so two solves need not agree in the last bit.
    np.testing.assert_allclose(crf(logits, contrast=photos), crf(logits, contrast=images), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CRF(1, rngs=nnx.Rngs(0)), "sigmoid's, pass num_labels=2.*only one class"),
        (lambda: layer(constraints=[(0, 1), (1, 2)]), r"must be \[3, 3\] booleans"),
        (lambda: layer(constraints=np.where(ALLOWED, 0, -np.inf)), "booleans"),
        (lambda: layer(constraints=np.zeros((3, 3))), "allows no pair"),
        (lambda: layer().loss(LOGITS, LABELS, reduction="avg"), "reduction must be"),
        (lambda: layer().loss([LOGITS[0], LOGITS[1, :3]], LABELS), "Pad them"),
        (lambda: layer(boundaries=True)(LOGITS, edges=[[0, 1]]), "for chains"),
        (lambda: layer()(LOGITS[None], skip_masked=True), "for chains"),
        (
            lambda: layer(constraints=ALLOWED)(LOGITS, edge_scores=dalcrf.pairs.Potts(1)),
            "cannot go with constraints",
        ),
        (lambda: layer(connectivity=8)(LOGITS), "for grids and volumes"),
        (lambda: layer()(LOGITS[None], connectivity=6), "4 or 8 for an image"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("features", [None, RNG.normal(size=(2, 3, 1))])
def test_potts_ties_need_no_tables_and_learn_as_tables_do(features, monkeypatch):
    # Constraints that allow everything keep the tables.
    ours, tabled = (
        layer(pairwise="potts", entropy=dalcrf.TreeReweighted(), constraints=allowed)
        for allowed in (None, np.ones((3, 3), bool))
    )
    options = {"mask": MASK, "edge_features": features}
    step = nnx.jit(nnx.value_and_grad(lambda crf: crf.loss(LOGITS, LABELS, **options)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), step(ours), step(tabled))

    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "0.002")
    wide, logits = CRF(200, pairwise="potts", rngs=nnx.Rngs(0)), RNG.normal(size=(2, 4, 200))
    np.testing.assert_array_equal(wide.decode(logits, edge_features=features), logits.argmax(2))


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_given_pair_scores_take_the_place_of_the_kernel(shape):
    crf, weight = layer(entropy=dalcrf.TreeReweighted(), num_edge_features=2), RNG.normal(size=shape)

    def ours(weight):
        return crf.loss(LOGITS, LABELS, mask=MASK, edge_scores=dalcrf.pairs.Linear(weight), reduction="none")

    def plain(own, logits, labels):
        tables = -own[:, None, None] * abs(np.subtract.outer(range(3), range(3)))
        return dalcrf.loss(logits, tables, dalcrf.chain_edges(4), labels, entropy=crf.entropy)

    wanted = [*map(plain, np.broadcast_to(weight, (2, 3)), LOGITS, np.where(MASK, LABELS, -1))]
    values, slopes = jax.jit(lambda weight: jax.jvp(ours, (weight,), (1 + 0 * weight,)))(weight)
    np.testing.assert_allclose(values, wanted, rtol=1e-5)
    nudged = [*map(plain, np.broadcast_to(weight + 0.003, (2, 3)), LOGITS, np.where(MASK, LABELS, -1))]
    np.testing.assert_allclose(slopes, np.subtract(nudged, wanted) / 0.003, atol=0.01)


@pytest.mark.parametrize("pairwise", ["full", "potts"])
def test_a_traced_edge_type_out_of_range_is_invalid(pairwise):
    crf = layer(pairwise=pairwise, num_edge_types=2)
    decode = jax.jit(lambda types: crf.decode_with_info(LOGITS, edge_types=types)[1].converged)
    assert decode(np.array([0, 1, 1])) and not decode(np.array([0, 1, 2]))


@pytest.mark.parametrize("large", [12, 13], ids=["in turns", "together"])
def test_a_traced_batch_of_images_agrees_with_cvxpy(monkeypatch, large):
    monkeypatch.setattr("dalcrf._layer.solving.LARGE", large)
    crf = layer(pairwise="potts", num_edge_features=2, tolerance=1e-6)
    logits, labels, images = LOGITS.reshape(2, 2, 2, 3), LABELS.reshape(2, 2, 2), RNG.random((2, 2, 2))
    graph = dalcrf.batch([dalcrf.grid(image, contrast=True) for image in images])
    tables = np.einsum("ef,fkl->ekl", graph.edge_features.astype(float), crf.edge_weights[0])
    scores = LOGITS.reshape(8, 3), tables, graph.edges
    wanted, rough = (
        oracle.infer(*scores, dalcrf.Shearer()),
        crf.marginals_with_info(logits / 2, contrast=images)[1],
    )

    def loss(logits):
        return crf.loss_with_info(logits, labels, contrast=images, init=rough)

    (value, out), slope = jax.jit(jax.value_and_grad(loss, has_aux=True))(logits)
    assert out.converged and out.gap < 1e-3
    excess = wanted.value - oracle.scores_of(*scores, LABELS.ravel())
    np.testing.assert_allclose([value, out.value], [excess, wanted.value], atol=1e-4)
    # Tables are within about √(tolerance · cliques) of the optimum.
    np.testing.assert_allclose(out.edges, wanted.edges, atol=5e-3)
    np.testing.assert_allclose(slope.reshape(8, 3), wanted.nodes - np.eye(3)[labels.ravel()], atol=5e-3)
    marginals = jax.jit(lambda logits: crf.marginals(logits, contrast=images))(logits)
    np.testing.assert_allclose(marginals.reshape(8, 3), wanted.nodes, atol=5e-3)


def test_a_new_layer_on_a_grid_is_cross_entropy():
    crf, logits, labels = (
        dalcrf.nn.CRF(3, rngs=nnx.Rngs(0)),
        LOGITS.reshape(2, 2, 2, 3),
        LABELS.reshape(2, 2, 2),
    )
    wanted = -np.take_along_axis(np.asarray(jax.nn.log_softmax(logits)), labels[..., None], 3).sum()
    np.testing.assert_allclose(crf.loss(logits, labels), wanted, rtol=1e-3)
    np.testing.assert_allclose(crf.marginals(logits), jax.nn.softmax(logits), atol=1e-3)


def test_marginals_that_keep_no_tables_skip_masked_positions():
    crf, logits = layer(entropy=dalcrf.Shearer()), LOGITS.reshape(1, 8, 3)
    kept = np.arange(8) % 3 > 0
    found = crf.marginals(logits, mask=kept[None], skip_masked=True)
    np.testing.assert_allclose(found[:, kept], crf.marginals(logits[:, kept]), atol=1e-3)


def test_labels_of_plus_and_minus_one_are_refused_unless_they_are_traced():
    layer, logits, signs = dalcrf.nn.CRF(2, rngs=nnx.Rngs(0)), np.zeros((1, 3, 2)), np.array([[1, -1, 1]])
    for call in (lambda: layer.loss(logits, signs), lambda: dalcrf.loss(logits[0], labels=signs[0])):
        with pytest.raises(ValueError, match="Every label is -1 or 1"):
            call()
    for padded in (
        layer.loss(logits, signs, mask=signs > 0),
        layer.loss(logits, signs, ignore_label=-1),
        jax.jit(lambda labels: layer.loss(logits, labels))(signs),
    ):
        assert float(padded) == pytest.approx(np.log(4))


def test_factors_hold_in_each_example():
    layer, logits = dalcrf.nn.CRF(2, entropy=dalcrf.Exact(), rngs=nnx.Rngs(0)), np.tile([0.0, 1], (2, 3, 1))
    factors, labels = [dalcrf.factors.Count([[0, 1, 2]], 1)], np.eye(2, 3, dtype=int)
    assert layer.decode(logits, factors=factors).sum(1).tolist() == [1, 1]
    each = layer.loss(logits, labels, factors=factors, reduction="none")
    np.testing.assert_allclose(each, np.log(1 + 3 * np.e) - 1, rtol=1e-5)
    assert float(layer.loss(logits, labels, factors=factors)) == pytest.approx(float(each.sum()))
    with pytest.raises(ValueError, match="outside 0 to 2"):
        layer.decode(logits, factors=[dalcrf.factors.Count([[0, 3]], 1)])


def test_constraints_on_the_first_and_last_labels_survive_weight_decay():
    allowed = np.ones((3, 3), bool)
    allowed[2, 1] = allowed[0, 2] = False  # Label 1 may not come first, nor label 0 last.
    layer = dalcrf.nn.CRF(2, constraints=allowed, boundaries=True, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(layer, optax.adamw(0.1), wrt=nnx.Param)
    logits, labels = np.zeros((1, 4, 2)), np.array([[0, 0, 1, -100]])
    assert float(layer.loss(logits, labels)) == pytest.approx(np.log(2))
    optimizer.update(layer, nnx.grad(lambda layer: layer.loss(logits, labels))(layer))
    assert 0 < layer.loss(logits, labels) < np.log(2)
    assert layer.decode(logits + [[[0, 9], [0, 0], [0, 0], [9, 0]]])[0, ::3].tolist() == [0, 1]
