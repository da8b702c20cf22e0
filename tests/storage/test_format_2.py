"""Every later release must read the files that format 2 wrote into saved/, so never remake them."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import dalcrf
from tests.idal import test_slots

SAVED = Path(__file__).parents[1] / "saved"
GRAPH = dalcrf.chain([[-2.0], [-1.0], [1.0], [2.0]])


@pytest.mark.parametrize("suffix", ["npz", "pickle"])
def test_a_tagger(suffix):
    path = SAVED / f"format2_classifier.{suffix}"
    crf = dalcrf.load(path) if suffix == "npz" else pickle.loads(path.read_bytes())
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
