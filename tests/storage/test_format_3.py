"""Every later release must read the files that format 3 wrote into saved/, so never remake them."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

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
    assert latent.converged and latent.labels.tolist() == [0, 0, 1, 1]
