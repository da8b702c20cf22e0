"""The quick ways to predict give what the general ones do: threads, pictures, chains and one sentence."""

import threading
import warnings

import jax
import joblib
import numpy as np
import pytest
from scipy.special import logsumexp

import dalcrf
from dalcrf import CRFClassifier
from dalcrf._decoding import annealing, decoder
from dalcrf._estimators import estimator, tagging

BIO = ["O", "B-A", "I-A", "B-B", "I-B"]


def with_weights(nodes, pairs, **options):
    """Return an estimator of graphs whose features are multiplied by `nodes`."""
    crf = CRFClassifier(fit_intercept=False, classes=range(nodes.shape[1]), max_epochs=0, **options)
    with warnings.catch_warnings(action="ignore"):
        crf.fit([np.zeros((2, len(nodes)))], [[0, 1]])
    crf.model_ = crf.model_.replace(node_weights=nodes[None], edge_weights=pairs)
    return crf


@pytest.fixture
def grids(monkeypatch):
    """An estimator and six narrow pictures, which make three chunks."""
    monkeypatch.setattr(estimator, "_CHUNK_NUMBERS", 400)
    rng = np.random.default_rng(0)
    crf = with_weights(np.eye(3), rng.normal(size=(2, 1, 3, 3)))
    return crf, [dalcrf.grid(features) for features in rng.normal(size=(6, 3, 3, 3))]


@pytest.fixture
def threads(monkeypatch):
    """The threads that have scored a chunk."""
    seen, score = set(), tagging.Tagging._scores

    def noted(self, chunk):
        seen.add(threading.current_thread())
        return score(self, chunk)

    monkeypatch.setattr(tagging.Tagging, "_scores", noted)
    return seen


@pytest.mark.parametrize("method", ["predict", "predict_proba", "score_samples"])
def test_threads_give_the_same_answers_in_the_callers_precision(grids, threads, method, float64):
    crf, pictures = grids
    several = getattr(crf.set_params(n_jobs=3), method)(pictures)
    assert threads and threading.current_thread() not in threads
    for answer, alone in zip(several, getattr(crf.set_params(n_jobs=1), method)(pictures), strict=True):
        np.testing.assert_array_equal(answer, alone, strict=True)


def test_threads_use_the_callers_device_and_warn_at_its_line(grids, monkeypatch):
    crf, pictures = grids
    device, score = jax.devices()[-1], tagging.Tagging._scores

    def warning(self, chunk):
        assert jax.config.jax_default_device is device
        tagging.warn(f"chunk {chunk.start}")
        return score(self, chunk)

    monkeypatch.setattr(tagging.Tagging, "_scores", warning)
    with jax.default_device(device), pytest.warns(UserWarning, match="chunk") as caught:
        crf.set_params(n_jobs=3).predict(pictures)
    assert [(str(w.message), w.filename) for w in caught] == [(f"chunk {n}", __file__) for n in (0, 2, 4)]


def test_threads_raise_the_error_of_the_first_bad_example(grids):
    crf, pictures = grids
    pictures[3] = pictures[5] = dalcrf.grid(np.full((3, 3, 3), np.nan))
    with pytest.raises(ValueError, match="of example 3 "):
        crf.set_params(n_jobs=3).predict(pictures)


def test_a_parallel_search_or_a_memory_limit_leaves_one_thread(grids, threads, monkeypatch):
    crf, pictures = grids

    def in_worker():
        crf.predict(pictures)
        return threading.current_thread()

    workers = joblib.Parallel(2, backend="threading")(joblib.delayed(in_worker)() for _ in range(2))
    assert threads == set(workers)
    threads.clear()
    monkeypatch.setenv("DALCRF_MEMORY_LIMIT_GB", "8e-5")
    crf.set_params(n_jobs=3).predict_proba(pictures)
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("n_jobs", [0, 1.5, "all"])
def test_n_jobs_is_checked(grids, n_jobs):
    crf, pictures = grids
    crf.set_params(n_jobs=n_jobs)
    for call in lambda: crf.predict(pictures), lambda: crf.fit(pictures, np.zeros((6, 3, 3), int)):
        with pytest.raises(ValueError, match="n_jobs must be"):
            call()


@pytest.mark.parametrize("n_jobs", [None, 2])
def test_n_jobs_is_saved_only_if_it_is_set(grids, n_jobs, tmp_path):
    dalcrf.save(grids[0].set_params(n_jobs=n_jobs), tmp_path / "crf.npz")
    assert dalcrf.load(tmp_path / "crf.npz").n_jobs == n_jobs
    assert (b"n_jobs" in np.load(tmp_path / "crf.npz")["header"].tobytes()) == (n_jobs is not None)


def test_wide_pictures_get_no_search_and_warn_only_of_a_large_gap(monkeypatch):
    monkeypatch.setattr(decoder, "search", None)
    monkeypatch.setattr(annealing, "_WORK", 0)  # It would only take time.
    rng = np.random.default_rng(0)
    picture = dalcrf.grid(0.1 * rng.normal(size=(14, 14, 5)))
    crf = with_weights(np.eye(5, dtype=np.float32), np.eye(5, dtype=np.float32)[None, None].repeat(2, 0))
    frustrated = picture.replace(edge_features=rng.normal(size=(picture.num_edges, 1)).astype(np.float32))
    with pytest.warns(dalcrf.ConvergenceWarning):
        (labels,) = crf.predict([frustrated])
    # The same problem in units of a large γ.
    crf.model_ = crf.model_.replace(entropy=dalcrf.Shearer(1e3))
    with warnings.catch_warnings(action="error"):
        assert crf.predict([frustrated])[0].tolist() == labels.tolist()
    del crf.searches_pictures_  # As in a file of an earlier release, which must still search.
    with pytest.raises(TypeError, match="not callable"):
        crf.predict([frustrated])


def chain_marginals(scores, table):
    forward, backward = scores.copy(), np.zeros_like(scores)
    for at in range(1, len(scores)):
        forward[at] += logsumexp(forward[at - 1, :, None] + table, 0)
        backward[~at] = logsumexp(table + scores[-at] + backward[-at], 1)
    return np.exp(forward + backward - logsumexp(forward[-1]))


@pytest.mark.parametrize("scale", [1, 30, 1000])
def test_long_chains_under_constraints_are_exact_and_compile_nothing(scale, monkeypatch):
    rng = np.random.default_rng(0)
    scores, table = scale * rng.normal(size=(300, 5)).astype(np.float32), rng.normal(size=(5, 5))
    crf = with_weights(np.eye(5, dtype=np.float32), table[None, None]).set_params(constraints="BIO")
    crf.classes_ = np.array(BIO)
    known = [None] * 100 + ["O"] + [None] * 199
    monkeypatch.setattr(jax, "device_put", None)
    (marginals,) = crf.predict_proba([scores], known=[known])

    scores = scores.astype(float)
    scores[0, [2, 4]] = scores[100, 1:] = table[[0, 3, 4], 2] = table[[0, 1, 2], 4] = -np.inf
    np.testing.assert_allclose(marginals, chain_marginals(scores, table), atol=1e-6)
    assert not marginals[[0, 101]][:, [2, 4]].any() and not marginals[100, 1:].any()


def test_one_sentence_gets_the_tags_that_it_gets_among_others():
    sentences, tags = dalcrf.datasets.make_sentences(40)
    crf = CRFClassifier(tolerance=0.1).fit(sentences[:20], tags[:20])
    examples = [*sentences[20:], [], [{"unseen": 1}], [{"unseen": 1}, *sentences[0], {}]]
    for sentence, among_others in zip(examples, crf.predict(examples), strict=True):
        assert crf.predict([sentence])[0].tolist() == among_others.tolist()


def test_small_graphs_score_together_as_they_do_one_by_one(grids, monkeypatch):
    crf, pictures = grids
    labels = np.random.default_rng(0).integers(3, size=(6, 3, 3)).astype(object)
    labels[1, 1], labels[2, 0, 0] = None, {0, 2}
    together = crf.score_samples(pictures, labels)
    monkeypatch.setattr(tagging, "_FEW_NODES", 0)
    np.testing.assert_allclose(together, crf.score_samples(pictures, labels), 1e-5)
