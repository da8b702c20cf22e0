"""Every later release must read the files that format 4 wrote into saved/, so never remake them."""

import pickle
import shutil
from pathlib import Path

import flax
import numpy as np
import pytest
from packaging.version import Version

import dalcrf

SAVED = Path(__file__).parents[1] / "saved"


def stored(name):
    return pickle.loads((SAVED / f"format4_{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", ["wide_classifier", "framed_classifier", "multilabel"])
def test_an_estimator_predicts_what_it_did_when_it_was_saved(name):
    case = stored("estimators")[name]
    for estimator in (case["estimator"], dalcrf.load(SAVED / f"format4_{name}.npz")):
        for labels, before in zip(estimator.predict(case["X"]), case["labels"], strict=True):
            assert labels.tolist() == before.tolist()
        for marginals, before in zip(estimator.predict_proba(case["X"]), case["probabilities"], strict=True):
            np.testing.assert_allclose(marginals, before, atol=0.01)  # Both solves stop at a tolerance.


def test_a_model_keeps_its_columns():
    assert dalcrf.load(SAVED / "format4_framed_classifier.npz").model_.columns[0][:3] == (
        "a",
        "b",
        "c",
    )


def test_results_under_shearer_resume(tmp_path):
    case, entropy = stored("results"), dalcrf.Shearer()
    path = shutil.copy(SAVED / "format4_checkpoint_shearer.npz", tmp_path)
    for start in ({"init": case["result"]}, {"checkpoint": path}):
        resumed = dalcrf.fit(case["graph"], case["labels"], entropy=entropy, **start)
        assert resumed.epochs < case["result"].epochs
        assert float(resumed.primal) == pytest.approx(float(case["result"].primal), rel=1e-3)
    before = case["inference"]
    again = dalcrf.infer(case["scores"], np.eye(3), case["graph"].edges, entropy=entropy, init=before)
    assert again.epochs < before.epochs
    np.testing.assert_allclose(again.nodes, before.nodes, atol=0.01)


def test_a_model_under_bethe():
    case, model = stored("results"), dalcrf.load(SAVED / "format4_model_bethe.npz")
    np.testing.assert_allclose(dalcrf.marginals(model, case["graph"]), case["bethe"], atol=1e-3)


def test_a_budget_stays_exact():
    best = dalcrf.decode([[0, 1], [0, 1.5], [0, 1]], factors=[stored("results")["count"]])
    assert best.labels.tolist() == [1, 0, 1]


@pytest.mark.skipif(Version(flax.__version__) < Version("0.12.8"), reason="It is the pickle of a later flax.")
def test_a_layer_with_the_default_entropy():
    layer, logits, marginals = stored("layer")
    np.testing.assert_allclose(layer.marginals(logits), marginals, atol=0.01)


def test_distributions_keep_their_values():
    for distribution, log_partition in stored("distributions").values():
        np.testing.assert_allclose(distribution.log_partition(), log_partition, rtol=1e-5)
