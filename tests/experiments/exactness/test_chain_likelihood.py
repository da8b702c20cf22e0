import itertools
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

from experiments.common.data import ocr_split
from experiments.common.features import with_bias
from experiments.exactness import chain_likelihood


def test_losses_marginals_and_viterbi_match_enumeration() -> None:
    rng = np.random.default_rng(0)
    model = chain_likelihood.Chain(rng.normal(size=(2, 3)), 2 * rng.normal(size=(3, 3)))
    features = [rng.normal(size=(length, 2)) for length in (1, 5, 3)]
    losses = chain_likelihood.log_losses(model, features, [np.full(len(x), 2) for x in features])
    for x, loss, tables in zip(features, losses, chain_likelihood.marginals(model, features), strict=True):
        paths = np.array(list(itertools.product(range(3), repeat=len(x))))
        nodes = (x @ model.node_weights)[np.arange(len(x)), paths].sum(axis=1)
        logs = log_softmax(nodes + model.transitions[paths[:, :-1], paths[:, 1:]].sum(axis=1))
        assert loss == pytest.approx(-logs[-1])
        np.testing.assert_allclose(tables, np.tensordot(np.exp(logs), np.eye(3)[paths], 1))
        assert chain_likelihood.viterbi(model, x).tolist() == paths[logs.argmax()].tolist()


def test_at_the_optimum_the_weights_balance_the_errors_in_the_moments() -> None:
    rng = np.random.default_rng(1)
    features = [rng.normal(size=(length, 2)) for length in rng.integers(1, 6, size=20)]
    labels = [rng.integers(3, size=len(x)) for x in features]
    model, _ = chain_likelihood.fit(features, labels, 3, regularization=2.0)
    errors = np.eye(3)[np.concatenate(labels)] - np.concatenate(chain_likelihood.marginals(model, features))
    np.testing.assert_allclose(np.concatenate(features).T @ errors, 2 * model.node_weights, atol=1e-4)


def test_the_minimum_on_ocr_is_crfsuites(data: Path) -> None:
    (words, labels), _ = ocr_split(data, "small")
    _, loss = chain_likelihood.fit([with_bias(word) for word in words], labels, 26, regularization=10.0)
    assert loss == pytest.approx(4771.56, abs=0.02)  # Measured with CRFsuite at c2 = 5; it stops early.
