"""Pickles. Every later release must read those in saved/, which format 1 wrote, so never remake them."""

import pickle
import subprocess
import sys
from pathlib import Path

import flax
import numpy as np
import pytest
from flax import nnx
from packaging.version import Version

import dalcrf
from tests.api.test_fit import TRIANGLE, TRIANGLE_LABELS

SAVED = Path(__file__).parents[1] / "saved"


@pytest.fixture(params=["as written", "pickled again"])
def load(request):
    def load(name):
        thing = pickle.loads((SAVED / f"format1_{name}.pickle").read_bytes())
        if request.param == "as written":
            return thing
        again = pickle.dumps(thing)
        assert b"dalcrf._" not in again
        return pickle.loads(again)

    return load


def test_a_classifier(load):
    crf, sentence = load("classifier"), [{"word": word} for word in ("in", "new", "york")]
    assert crf.certificate_.converged and crf.get_params()["constraints"] == "BIO"
    assert (
        crf.get_params(deep=False).keys() == dalcrf.CRFClassifier().get_params().keys() and crf.slots is None
    )
    pinned = [[0.340, 0.0, 0.660], [0.566, 0.190, 0.244], [0.398, 0.404, 0.198]]
    np.testing.assert_allclose(crf.predict_proba([sentence])[0], pinned, atol=0.01)
    assert crf.predict([[{"a=b": 1.0}], []])[0].tolist() == ["O"]
    assert crf.fit([sentence], [["O", "B-X", "O"]]).classes_.tolist() == ["B-X", "O"]


def test_a_multilabel_crf(load):
    assert load("multilabel").get_params()["slots"] is None
    np.testing.assert_allclose(load("multilabel").predict_proba([[0.5]]), [[0.620, 0.380]], atol=0.01)


def test_a_model(load):
    model = load("model")
    assert repr(model.entropy) == "QuadraticTRW(strength=2.0, epsilon=0.25)"
    assert dalcrf.scores(model, dalcrf.chain([[2.0], [1.0]]))[0].tolist() == [[-2, 2], [-1, 1]]


def test_a_result_resumes(load):
    result = load("result")
    assert (result.status, result.epochs) == ("converged", 16)
    resumed = dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, init=result)
    assert resumed.epochs == 0 and float(resumed.primal) == pytest.approx(3.36668, rel=1e-5)


def test_a_layers_state(load):
    layer = dalcrf.nn.CRF(3, entropy=dalcrf.Shannon(0.5), rngs=nnx.Rngs(1))
    nnx.update(layer, load("layer_state"))
    assert float(layer.loss(np.eye(3), [0, 1, 2])) == pytest.approx(3.4129, abs=3e-3)


@pytest.mark.skipif(
    Version(flax.__version__) < Version("0.12.8"), reason="flax cannot read the pickles of a later flax."
)
def test_a_whole_layer(load):
    assert float(load("layer").loss(np.eye(3), [0, 1, 2])) == pytest.approx(3.4129, abs=3e-3)


def test_the_other_public_objects(load):
    things = load("others")
    assert things["latent"].labels.tolist() == [0, 0, 1, 1]
    assert things["decoding"].converged and things["decoding"].labels.tolist() == [0, 0]
    assert things["inference"].edges.shape == (1, 2, 2)
    again = dalcrf.infer([[2.0, 0.0], [0.0, 0.0]], 3 * np.eye(2), [[0, 1]], init=things["inference"])
    np.testing.assert_allclose(again.nodes, things["inference"].nodes, atol=5e-3)
    assert things["sparse"].node_features.tocsr().toarray().tolist() == np.eye(3).tolist()
    assert things["grid"].to_image(range(6)).shape == (2, 3) and things["regions"].shape == (2, 2)
    assert things["solvers"][0].blocks == 2 and things["solvers"][1].penalty == 0.5
    assert isinstance(things["certificate"], dalcrf.ops.Certificate)
    assert (things["status"], things["warning"]) == ("stalled", dalcrf.ConvergenceWarning)
    assert things["functions"][0] is dalcrf.fit and things["functions"][-1] is dalcrf.ops.moments_adjoint


def test_a_pickle_opens_before_dalcrf_is_imported():
    program = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).num_labels)"
    command = [sys.executable, "-c", program, SAVED / "format1_model.pickle"]
    assert subprocess.check_output(command, cwd=SAVED.parents[1], text=True).strip() == "2"


def test_every_name_beyond_the_public_ones_that_a_pickle_of_format_1_or_2_can_hold_is_found():
    for module, *names in map(str.split, (SAVED / "private_names.txt").read_text().splitlines()):
        for name in names:
            assert pickle.loads(f"c{module}\n{name}\n.".encode()).__name__.endswith(name)
