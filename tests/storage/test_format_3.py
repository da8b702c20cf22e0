"""Every later release must read the files that format 3 wrote into saved/, so never remake them."""

import pickle
import shutil
from pathlib import Path

import flax
import jax
import numpy as np
import pytest
from flax import nnx
from packaging.version import Version

import dalcrf

SAVED = Path(__file__).parents[1] / "saved"


def stored(name, suffix="pickle"):
    path = SAVED / f"format3_{name}.{suffix}"
    return dalcrf.load(path) if suffix == "npz" else pickle.loads(path.read_bytes())


@pytest.mark.parametrize(
    ("name", "primal", "first"), [("Gini", 3.27997, [0.9605, 0.6653]), ("Exact", 0.94599, [0.9393, 0.8225])]
)
def test_learned_factors_predict_and_resume(name, primal, first, tmp_path):
    graph, result = stored(f"result_{name.lower()}")
    for model in (result.model, stored(f"model_{name.lower()}", "npz")):
        assert type(model.entropy).__name__ == name and model.factor_weights[0].shape == (1, 2, 2, 2)
        np.testing.assert_allclose(dalcrf.marginals(model, graph)[:2, 0], first, atol=5e-3)
    path = shutil.copy(SAVED / f"format3_checkpoint_{name.lower()}.npz", tmp_path)
    for start in ({"init": result}, {"checkpoint": path}):
        resumed = dalcrf.fit(graph, [0, 0, 1, 1], entropy=getattr(dalcrf, name)(), **start)
        assert resumed.epochs == 0 and float(resumed.primal) == pytest.approx(primal, rel=1e-3)


@pytest.mark.parametrize("suffix", ["npz", "pickle"])
def test_a_sparse_tagger_and_an_exact_multilabel_crf(suffix):
    crf, table = stored("classifier", suffix), stored("multilabel", suffix)
    assert (crf.l1, crf.entropy, crf.latent, len(crf.state_features_)) == (0.1, None, True, 15)
    assert isinstance(crf.entropy_, dalcrf.Exact) and isinstance(table.entropy_, dalcrf.Exact)
    sentence = [{"word": word} for word in ("in", "new", "york")]
    assert crf.predict([sentence])[0].tolist() == ["O", "B-X", "I-X"]
    np.testing.assert_allclose(crf.predict_proba([sentence])[0][-1], [0.1881, 0.73306, 0.07885], atol=1e-5)
    np.testing.assert_allclose(table.predict_proba([[0.3, -0.2]]), [[0.71123, 0.48183, 0.37536]], atol=1e-5)


def test_factors_and_their_results():
    factors, out, best, latent = stored("others").values()
    again = dalcrf.infer(np.eye(3), factors=factors, init=out)
    assert again.epochs < out.epochs and float(again.value) == pytest.approx(4.71297, rel=1e-4)
    np.testing.assert_allclose(out.factors[2], 1, atol=1e-4)
    assert best.optimal and best.labels.tolist() == [0, 1, 2]
    # This pickle has the field `residual`, which a `Decoding` does not.
    fresh = dalcrf.decode(np.eye(3))
    assert jax.tree.structure(best) == jax.tree.structure(fresh) and not hasattr(fresh, "residual")
    assert repr(jax.device_put(best)).startswith("Decoding(converged")
    assert latent.converged and latent.labels.tolist() == [0, 0, 1, 1]


ESTIMATORS = """wide_classifier latent_classifier narrow_classifier narrow_classifier_on_a_wide_graph
    weighted_tagger balanced_classifier converted_tagger crfsuite_tagger chain_classifier factor_classifier
    wide_multilabel tree_multilabel""".split()  # noqa: SIM905


@pytest.mark.filterwarnings("ignore:.*too wide")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_predicts_what_it_did_when_it_was_saved(name):
    case = stored("estimators")[name]
    for estimator in (case["estimator"], stored(name, "npz")):
        for labels, before in zip(estimator.predict(case["X"]), case["labels"], strict=True):
            assert labels.tolist() == before.tolist()
        for marginals, before in zip(estimator.predict_proba(case["X"]), case["probabilities"], strict=True):
            np.testing.assert_allclose(marginals, before, atol=0.01)  # Both solves stop at a tolerance.


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("kind", ["chain", "grid"])
def test_a_layer_with_the_default_entropy(kind, whole):
    if whole and Version(flax.__version__) < Version("0.12.8"):
        pytest.skip("flax cannot read the pickles of a later flax.")
    layer, logits, marginals, labels = stored("layers" if whole else "layer_states")[kind]
    if not whole:
        options = {
            "chain": {"boundaries": True, "constraints": [[1, 1, 0], [1, 1, 1], [1, 1, 1]]},
            "grid": {"pairwise": "symmetric", "entropy": dalcrf.Gini(1.0)},
        }
        parameters, layer = layer, dalcrf.nn.CRF(3, **options[kind], rngs=nnx.Rngs(1))
        nnx.update(layer, parameters)
    np.testing.assert_allclose(layer.marginals(logits), marginals, atol=0.01)
    assert layer.decode(logits).tolist() == labels.tolist()


@pytest.mark.parametrize("name", ["Shannon", "TreeReweighted"])
def test_results_on_loops_resume(name, tmp_path):
    case, entropy = stored("results_on_loops")[name], getattr(dalcrf, name)()
    path = shutil.copy(SAVED / f"format3_checkpoint_{name.lower()}.npz", tmp_path)
    for start in ({"init": case["result"]}, {"checkpoint": path}):
        resumed = dalcrf.fit(case["graph"], case["labels"], num_labels=3, entropy=entropy, **start)
        assert resumed.epochs < case["result"].epochs
        assert float(resumed.primal) == pytest.approx(float(case["result"].primal), rel=1e-3)
    again = dalcrf.infer(case["scores"], np.eye(3), case["edges"], entropy=entropy, init=case["inference"])
    np.testing.assert_allclose(again.nodes, case["inference"].nodes, atol=0.01)


def test_scorers():
    case, (accuracy, iou, _) = stored("estimators")["crfsuite_tagger"], stored("results_on_loops")["scorers"]
    assert [scorer(case["estimator"], case["X"], case["labels"]) for scorer in (accuracy, iou)] == [1, 1]
