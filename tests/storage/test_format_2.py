"""Every later release must read the files that format 2 wrote into saved/, so never remake them."""

import pickle
import shutil
from pathlib import Path

import flax
import numpy as np
import pytest
from flax import nnx
from packaging.version import Version

import dalcrf
from tests.idal import test_slots

SAVED = Path(__file__).parents[1] / "saved"
GRAPH = dalcrf.chain([[-2.0], [-1.0], [1.0], [2.0]])
SENTENCE = [{"word": word} for word in ("in", "new", "york")]
NODES, TABLE, EDGES = np.float32([[2, 0], [0, 0], [0, 0.5]]), np.eye(2), [[0, 1], [1, 2], [2, 0]]


def stored(name, suffix="pickle"):
    path = SAVED / f"format2_{name}.{suffix}"
    return dalcrf.load(path) if suffix == "npz" else pickle.loads(path.read_bytes())


@pytest.mark.parametrize("suffix", ["npz", "pickle"])
def test_a_tagger(suffix):
    crf = stored("classifier", suffix)
    assert (crf.constraints, crf.min_count, crf.warm_start, crf.slots) == ("BILOU", 2, True, None)
    assert crf.classes_.tolist() == crf.classes == ["O", "B-X", "I-X", "L-X", "U-X"]
    assert crf.random_state.randint(1000) == 664 and crf.certificate_.converged
    sentence = [{"word": word, "a=b": "c", "v": [1.0, len(word) / 4]} for word in ("in", "new", "york")]
    tags, chances = zip(*crf.predict_top_k([sentence], 2)[0], strict=True)
    assert [own.tolist() for own in tags] == [["O", "B-X", "L-X"], ["O", "O", "U-X"]]
    np.testing.assert_allclose(chances, [0.74184, 0.06982], atol=1e-5)


def test_a_multilabel_crf():
    crf = dalcrf.load(SAVED / "format2_multilabel.npz")
    assert (crf.structure, crf.slots) == ("tree", 4)
    np.testing.assert_allclose(crf.predict_proba([[0.5]]), [[0.67735, 0.35348]], atol=1e-5)


def test_a_model():
    model = dalcrf.load(SAVED / "format2_model.npz")
    assert repr(model.entropy) == "TreeReweighted(strength=0.5)"
    assert model.node_weights.tolist() == [[[-1, 1]]]
    assert model.edge_weights.tolist() == [[[[0.5, 0], [-0.25, 0.5]]]]


def test_a_checkpoint_in_slots_resumes(tmp_path):
    path = shutil.copy(SAVED / "format2_checkpoint_slots.npz", tmp_path)
    result = test_slots.fit(*test_slots.problem(0), regularization=0.5, tolerance=1e-3, checkpoint=path)
    assert result.epochs == 0 and float(result.primal) == pytest.approx(13.132, rel=1e-3)


def test_a_checkpoint_of_an_exact_fit_resumes(tmp_path):
    path = shutil.copy(SAVED / "format2_checkpoint_trees.npz", tmp_path)
    result = dalcrf.fit(GRAPH, [0, 0, 1, 1], entropy=dalcrf.TreeReweighted(), checkpoint=path)
    assert result.epochs == 0 and float(result.primal) == pytest.approx(1.0323, rel=1e-3)


@pytest.mark.parametrize("suffix", ["npz", "pickle"])
@pytest.mark.parametrize(
    ("kind", "last"), [("default", [0.347, 0.5252, 0.1279]), ("latent", [0.3327, 0.5452, 0.1222])]
)
def test_estimators_with_the_defaults_of_their_day(kind, last, suffix):
    crf, table = stored(f"{kind}_classifier", suffix), stored(f"{kind}_multilabel", suffix)
    for own in (crf, table):
        assert own.latent == (kind == "latent") and repr(own.entropy) == "Gini(strength=1.0)"
        assert own.get_params(deep=False).keys() == type(own)().get_params().keys()
    assert crf.predict([SENTENCE])[0].tolist() == ["O", "B-X", "I-X"]
    assert table.predict([[0.3, -0.2]]).tolist() == [[1, 0, 0]]
    # Marginals are solved to about two decimals.
    np.testing.assert_allclose(crf.predict_proba([SENTENCE])[0][-1], last, atol=0.01)
    np.testing.assert_allclose(table.predict_proba([[0.3, -0.2]]), [[0.5542, 0.462, 0.4458]], atol=0.01)


def test_a_search_and_its_scorers():
    search = stored("search")
    assert search.best_params_ == {"regularization": 10}
    scores = {
        name: scorer(search, [SENTENCE], [["O", "B-X", "O"]]) for name, scorer in search.scorer_.items()
    }
    assert scores == pytest.approx({"token_accuracy": 2 / 3, "span_f1": 0, "mean_iou": 0.5})


# Each file holds a result with its graph, labels, options and predictions. The first has three blocks in
# runs of 8, and the second three blocks in slots.
@pytest.mark.parametrize(
    ("name", "primal"),
    [("shuffled", 117.905), ("shuffled_slots", 23.3485), ("reweighted", 4.00642), ("chain", 1.03225)],
)
def test_a_result_and_its_checkpoint_resume(name, primal, tmp_path):
    graph, labels, options, result, predicted = stored(f"result_{name}").values()
    starts = [{"init": result}, {"init": pickle.loads(pickle.dumps(result))}]
    if name != "chain":
        starts.append({"checkpoint": shutil.copy(SAVED / f"format2_checkpoint_{name}.npz", tmp_path)})
    for start in starts:
        resumed = dalcrf.fit(graph, labels, **options, **start)
        assert resumed.epochs == 0 and float(resumed.primal) == pytest.approx(primal, rel=1e-4)
    if name in ("shuffled", "chain"):  # Decoding compiles for each number of labels.
        assert dalcrf.predict(result.model, graph).tolist() == predicted.tolist()


def test_new_checkpoints_and_pickles_are_in_graph_order(tmp_path):
    graph, labels, options, earlier, _ = stored("result_shuffled").values()
    result = dalcrf.fit(graph, labels, **options, init=earlier, checkpoint=tmp_path / "new")
    marginals = dalcrf.marginals(result.model, graph)
    with np.load(tmp_path / "new") as checkpoint:
        for (nodes,) in (checkpoint["nodes"], result.__getstate__()["_state"].nodes):
            # The fit stopped at a gap of 0.01, which bounds the squared distance of its tables.
            np.testing.assert_allclose(nodes.T, marginals, atol=0.1)


@pytest.mark.parametrize(
    ("name", "first", "value"),
    [
        ("inference", [0.6704, 0.5271, 0.4912], 7.42189),
        ("reweighted", [0.8364, 0.6557, 0.6188], 5.7119),
        ("slots", [1, 0, 0.2946], 32.1982),
    ],
)
def test_an_inference(name, first, value):
    things = stored("others")
    out = things[name]
    assert out.converged and float(out.value) == pytest.approx(value, rel=1e-5)
    np.testing.assert_allclose(out.nodes[:, 0], first, atol=1e-4)
    np.testing.assert_allclose(np.sum(out.edges, 2), out.nodes, atol=1e-4)
    if name != "slots":
        entropy = dalcrf.TreeReweighted() if name == "reweighted" else dalcrf.Gini()
        again = dalcrf.infer(NODES, TABLE, EDGES, entropy=entropy, init=out)
        np.testing.assert_allclose(again.nodes, out.nodes, atol=5e-3)


def test_the_other_results():
    things = stored("others")
    latent, decoding, top = things["latent"], things["decoding"], things["top"]
    assert (latent.labels.tolist(), latent.rounds, latent.converged) == ([0, 0, 1, 1], 1, True)
    assert dalcrf.fit(GRAPH, latent.labels, init=latent).epochs == 0
    assert (decoding.labels.tolist(), float(decoding.score), decoding.status) == ([0, 0, 0], 5, "converged")
    assert top.labels.tolist() == [[0, 0, 0], [0, 1, 1], [0, 0, 1]] and top.scores.tolist() == [4, 3.5, 3.5]


def test_graphs_pair_scores_and_settings():
    things, rows = stored("others"), np.eye(30, dtype=np.float32)
    best = [
        dalcrf.top_k(NODES, pairs, [*EDGES[:2], [-1, -1]], 2).scores.tolist() for pairs in things["pairs"]
    ]
    assert best == [[3.5, 2], [2, 1], [5, 4.5]]
    rows[3] = np.arange(1, 31) / 30  # This one lies in the overflow.
    model = dalcrf.Model(np.arange(60.0).reshape(1, 30, 2), np.zeros((1, 1, 2, 2)))
    expected = rows @ model.node_weights[0]
    np.testing.assert_allclose(dalcrf.scores(model, things["overflow"])[0], expected, rtol=1e-5)
    assert things["grid"].to_image(range(6)).shape == (2, 3) and things["volume"].shape == (2, 2, 2)
    assert things["regions"].to_image([4, 5]).tolist() == [[4, 4], [5, 5]]
    assert things["solvers"][0].blocks == 2 and things["solvers"][1].penalty == 0.5
    assert [entropy.strength for entropy in things["entropies"]] == [0.5, 2, 2, 0.5]
    assert things["status"] is dalcrf.Status.STALLED


@pytest.mark.parametrize("whole", [False, True])
def test_a_layer_with_boundaries_and_constraints(whole):
    if not whole:
        allowed = np.array([[1, 1, 0], [1, 1, 1], [1, 0, 1]], bool)
        options = {"entropy": dalcrf.TreeReweighted(), "boundaries": True, "constraints": allowed}
        nnx.update(layer := dalcrf.nn.CRF(3, **options, rngs=nnx.Rngs(1)), stored("layer_state"))
    elif Version(flax.__version__) < Version("0.12.8"):
        pytest.skip("flax cannot read the pickles of a later flax.")
    else:
        layer = stored("layer")
    assert float(layer.loss(np.eye(3), [0, 1, 2])) == pytest.approx(2.087088, rel=1e-5)
    assert layer.decode(np.eye(3)).tolist() == [0, 0, 0]
    np.testing.assert_allclose(layer.marginals(np.eye(3))[0], [0.5817, 0.217, 0.2013], atol=1e-4)
