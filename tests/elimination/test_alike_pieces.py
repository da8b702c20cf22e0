"""Many small, dense components with the same factors, as in multi-label learning, against enumeration."""

import itertools

import numpy as np
import pytest
from scipy.special import logsumexp

import dalcrf
from dalcrf._elimination import waves

MEMBERS, NODES, LABELS = 9, 5, 3
PAIRS = np.array(list(itertools.combinations(range(NODES), 2)))
TRIPLE = np.array([[3, 0, 4]])
EVERY = np.array(list(itertools.product(range(LABELS), repeat=NODES)))


@pytest.mark.parametrize("scale", [1, 30, 3000])
@pytest.mark.parametrize("shared", [True, False])
def test_the_value_and_all_marginals_are_those_of_enumeration(float64, scale, shared, monkeypatch):
    monkeypatch.setattr(waves, "_READS_PER_FACTOR", 0)  # So few members would go in waves.
    rng = np.random.default_rng(scale)
    nodes = scale * rng.normal(size=(MEMBERS, NODES, LABELS))
    nodes[:, 1, 0] = nodes[2, 3, 2] = -np.inf
    tables = np.tile(scale * rng.normal(size=(len(PAIRS), LABELS, LABELS)), (MEMBERS, 1, 1, 1))
    tables[:, 3, 1, 2] = -np.inf
    tables[-1, 0, 2, 2] += scale * (not shared)
    triple = scale * rng.normal(size=(LABELS,) * 3)
    firsts = NODES * np.arange(MEMBERS)[:, None, None]
    out = dalcrf.infer(
        nodes.reshape(-1, LABELS),
        tables.reshape(-1, LABELS, LABELS),
        (firsts + PAIRS).reshape(-1, 2),
        factors=[dalcrf.factors.Table((firsts + TRIPLE)[:, 0], triple)],
        entropy=dalcrf.Exact(),
    )

    scores = nodes[:, np.arange(NODES), EVERY].sum(2) + triple[*EVERY[:, TRIPLE[0]].T]
    scores += tables[:, np.arange(len(PAIRS)), EVERY[:, PAIRS[:, 0]], EVERY[:, PAIRS[:, 1]]].sum(2)
    totals = logsumexp(scores, 1, keepdims=True)
    assert out.value == pytest.approx(totals.sum(), rel=1e-12)
    for marginals, scopes in (
        (out.nodes, np.arange(NODES)[:, None]),
        (out.edges, PAIRS),
        (out.factors[0], TRIPLE),
    ):
        entries = np.ravel_multi_index(np.moveaxis(EVERY[:, scopes], 2, 0), marginals.shape[1:])
        expected = np.tensordot(np.exp(scores - totals), np.eye(marginals[0].size)[entries], 1)
        np.testing.assert_allclose(marginals, expected.reshape(marginals.shape), atol=1e-9)
