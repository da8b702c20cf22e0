"""save and load. Every later release must read the files in saved/, so never remake them."""

import enum
import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import dalcrf
from dalcrf._runtime.archive import FORMAT, read_archive, write_archive

SAVED = Path(__file__).parents[1] / "saved"
GRAPH = dalcrf.chain([[-2.0], [-1.0], [1.0], [2.0]])
MODEL = dalcrf.Model([[[-1.0, 1.0]]], [[[[0.5, 0.0], [-0.25, 0.5]]]])
SENTENCE = [{"word": word} for word in ("in", "new", "york")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.crf"


def round_trip(model, path):
    dalcrf.save(model, path)
    return dalcrf.load(path)


def test_a_model_of_format_1_gives_its_pinned_output():
    model = dalcrf.load(SAVED / "format1_model.npz")
    assert repr(model.entropy) == "QuadraticTRW(strength=2.0, epsilon=0.25)"
    nodes, edges = dalcrf.scores(model, GRAPH)
    assert nodes.tolist() == [[2, -2], [1, -1], [-1, 1], [-2, 2]]
    assert edges.tolist() == [[[0.5, 0], [-0.25, 0.5]]] * 3


def test_a_classifier_of_format_1_gives_its_pinned_output():
    crf = dalcrf.load(SAVED / "format1_classifier.npz")
    assert (crf.constraints, crf.class_weight, crf.regularization) == ("BIO", {"O": 0.5}, 2.0)
    assert crf.certificate_.converged and crf.classes_.tolist() == ["B-X", "I-X", "O"]
    assert crf.predict([SENTENCE])[0].tolist() == ["O", "B-X", "I-X"]
    pinned = [[0.431, 0.0, 0.569], [0.549, 0.217, 0.234], [0.381, 0.46, 0.159]]
    # Marginals are solved to about two decimals.
    np.testing.assert_allclose(crf.predict_proba([SENTENCE])[0], pinned, atol=0.01)


def test_a_multilabel_crf_of_format_1_gives_its_pinned_output():
    crf = dalcrf.load(SAVED / "format1_multilabel.npz")
    predicted = crf.predict([[0.5, -0.5]])
    assert predicted.dtype == bool and predicted.tolist() == [[True, False, False]]
    np.testing.assert_allclose(crf.predict_proba([[0.5, -0.5]]), [[0.601, 0.348, 0.399]], atol=0.01)


@pytest.mark.parametrize(
    "entropy", [dalcrf.Gini(0.3), dalcrf.Shannon(np.float32(2)), dalcrf.QuadraticTRW(3.0, epsilon=0.1)]
)
def test_a_model_keeps_its_entropy_and_every_bit(entropy, path):
    for model in (MODEL.replace(entropy=entropy), jax.device_put(MODEL.replace(entropy=entropy))):
        loaded = round_trip(model, path)
        assert jax.tree.structure(loaded) == jax.tree.structure(model)
        np.testing.assert_equal(jax.tree.leaves(loaded), jax.device_get(jax.tree.leaves(model)))
    assert os.listdir(path.parent) == [path.name]


def test_float64_survives(path):
    with jax.enable_x64():
        loaded = round_trip(dalcrf.Model([[[0.1, 0.2]]], np.zeros((1, 1, 2, 2))), path)
    assert loaded.node_weights.tolist() == [[[0.1, 0.2]]]


@pytest.mark.parametrize(
    "classes",
    [("é", "字"), np.array([7, 200], np.uint8), (False, True), (("a", 1), ("b", 2)), (1, b"one")],
    ids=str,
)
def test_a_classifier_is_saved_whole(classes, path):
    first, second = classes
    crf = dalcrf.CRFClassifier(
        class_weight={first: 2.0}, constraints={(first, first), (first, second), (second, second)}
    )
    labels = classes.repeat(2) if isinstance(classes, np.ndarray) else [first, first, second, second]
    crf.fit([GRAPH], [labels]).set_params(margin=np.eye(2), ignore_label=255, pairwise=("full",))
    loaded = round_trip(crf, path)
    assert vars(loaded).keys() == vars(crf).keys()
    for name in vars(crf).keys() - {"model_", "certificate_", "entropy"}:
        assert type(getattr(loaded, name)) is type(getattr(crf, name))
        np.testing.assert_equal(getattr(loaded, name), getattr(crf, name))
    np.testing.assert_equal(vars(loaded.certificate_), vars(crf.certificate_))
    (predicted,) = loaded.predict([GRAPH])
    assert predicted.dtype == crf.classes_.dtype and predicted.tolist() == list(labels)
    assert pickle.loads(pickle.dumps(loaded)).predict([GRAPH])[0].tolist() == list(labels)


def test_a_moved_file_loads_in_a_new_process_and_a_model_needs_no_heavy_library(path, tmp_path):
    dalcrf.save(MODEL, path)
    moved = path.rename(tmp_path / "moved")
    dalcrf.save(dalcrf.load(SAVED / "format1_classifier.npz"), path)
    script = f"""
import json, sys, dalcrf
weights = dalcrf.load(sys.argv[1]).edge_weights.tolist()
listed = {{"CRFClassifier", "MultiLabelCRF", "plot", "save"}} <= set(dir(dalcrf))
heavy = sorted({{"sklearn", "matplotlib", "flax"}} & set(sys.modules))
print(json.dumps([weights, listed, heavy, dalcrf.load(sys.argv[2]).predict([{SENTENCE}])[0].tolist()]))
"""
    home = Path(dalcrf.__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", script, moved, path], cwd=home)
    assert json.loads(printed) == [MODEL.edge_weights.tolist(), True, [], ["O", "B-X", "I-X"]]


def test_a_cut_off_file_says_so(path):
    whole = (SAVED / "format1_classifier.npz").read_bytes()
    for size in (0, 10, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="cut off"):
            dalcrf.load(path)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"format": FORMAT + 1}, f"format {FORMAT + 1}.*Upgrade"),
        ({"model": {"this.Thing": {}}}, "'this.Thing' is not a kind"),
        ({"model": {"Model": {"node_weights": {"array": "absent"}}}}, "damaged.*absent"),
        ({"model": {"list": []}}, "no weights"),
    ],
)
def test_an_unreadable_header_says_why(header, message, path):
    own, arrays = read_archive(SAVED / "format1_model.npz")
    write_archive(path, own | header, arrays)
    with pytest.raises(ValueError, match=message):
        dalcrf.load(path)
    assert "this" not in sys.modules


def test_other_files_are_refused(path):
    path.write_bytes(pickle.dumps(MODEL))
    with pytest.raises(ValueError, match="not a dalcrf file"):
        dalcrf.load(path)
    write_archive(path, {}, {})
    with pytest.raises(ValueError, match="no saved model"):
        dalcrf.load(path)


def test_the_earlier_file_survives_a_crash(path, monkeypatch):
    def crash(file, **arrays):
        file.write(b"half a file")
        raise OSError("No space left on device")

    dalcrf.save(MODEL, path)
    monkeypatch.setattr(np, "savez", crash)
    with pytest.raises(OSError, match="No space"):
        dalcrf.save(jax.tree.map(np.negative, MODEL), path)
    np.testing.assert_array_equal(dalcrf.load(path).node_weights, MODEL.node_weights)
    assert os.listdir(path.parent) == [path.name]


def test_what_cannot_be_saved_says_what_to_do(path):
    class Gini(dalcrf.Gini):
        pass

    sides = [*enum.IntEnum("Side", "LEFT RIGHT")]
    cases = [
        (MODEL.replace(entropy=Gini()), r"model.replace\(entropy="),
        (dalcrf.CRFClassifier().fit([GRAPH], [sorted(sides * 2)]), "Cannot save a Side.*pickle"),
        (dalcrf.fit(GRAPH, [0, 0, 1, 1]), r"Pass its \.model"),
        (dalcrf.CRFClassifier(), "has been fitted"),
        (path, "model first"),
    ]
    for value, message in cases:
        with pytest.raises(TypeError, match=message):
            dalcrf.save(value, path)
    assert not path.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes.")
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_saving_over_a_file_keeps_its_mode(mode, path):
    path.touch()
    path.chmod(mode)
    assert round_trip(MODEL, path).num_labels == 2 and path.stat().st_mode & 0o777 == mode


@pytest.mark.parametrize("name", ["format1_model.npz", "checkpoint-format-1.npz"])
def test_damage_to_any_byte_is_a_value_error_or_harmless(name, path):
    whole, (_, expected), refused = (SAVED / name).read_bytes(), read_archive(SAVED / name), 0
    for place in range(0, len(whole), 1 + len(whole) // 1500):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ (1 << place % 8)]) + whole[place + 1 :])
        try:
            arrays = read_archive(path)[1]
        except ValueError as error:
            refused += str(path) in str(error)
        else:
            assert all(np.array_equal(array, expected[key]) for key, array in arrays.items())
    assert refused > 500


def test_damage_to_the_header_of_a_large_array_is_found(path):
    # The zip reader looks 4 kB ahead, so only a larger array can be read without reaching its checksum.
    dalcrf.save(dalcrf.Model(np.ones((1, 9000, 2)), np.zeros((1, 1, 2, 2))), path)
    graph, labels, *_ = pickle.loads((SAVED / "format2_result_shuffled.pickle").read_bytes()).values()
    for whole, read in [
        (path.read_bytes(), lambda: dalcrf.load(path)),
        (
            (SAVED / "format2_checkpoint_shuffled.npz").read_bytes(),
            lambda: dalcrf.fit(graph, labels, checkpoint=path),
        ),
    ]:
        for member in re.finditer(b"\x93NUMPY", whole):
            place = member.end() + 2  # The header's length.
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :])
            with pytest.raises(ValueError, match="damaged.*checksum"):
                read()


@pytest.mark.parametrize(
    "model", [{"Model": 7}, {"bytes": 1}, {"objects": [[10**30], []]}, {"Status": "X"}, {}]
)
def test_a_header_that_makes_no_sense_is_a_value_error(model, path):
    write_archive(path, {"model": model}, {})
    with pytest.raises(ValueError, match="is damaged"):
        dalcrf.load(path)


def test_a_flipped_bit_in_a_checkpoints_directory_is_harmless_or_called_damage(tmp_path):
    graph, path = dalcrf.Graph(np.eye(3), [[0, 1], [1, 2], [2, 0]]), tmp_path / "state.npz"
    dalcrf.fit(graph, [0, 1, 1], checkpoint=path)
    whole, (_, arrays) = path.read_bytes(), read_archive(path)
    for place in range(whole.index(b"PK\x01\x02"), len(whole)):
        for bit in (1, 16, 128):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :])
            try:
                assert read_archive(path)[1].keys() == arrays.keys()
            except ValueError as error:
                assert "damaged" in str(error)
