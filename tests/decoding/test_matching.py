"""Rows of `AllDifferent` that share no node."""

import jax
import numpy as np
import pytest

import dalcrf
from dalcrf._decoding import matching
from dalcrf.factors import AllDifferent
from experiments.soak.factor_oracle import enumerate_scores

pytestmark = pytest.mark.filterwarnings("ignore::dalcrf.ConvergenceWarning")

# A square row, a shorter one that is padded, and node 2 in neither.
ROWS = [AllDifferent([[5, 0, 3]]), AllDifferent([[-1, 4, 1], [-1, -1, -1]])]


def problems(count):
    """Scores of many sizes with ties, penalties and -inf, a mask, and known labels."""
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(count, 6, 3)) * 10.0 ** rng.integers(-4, 5, (count, 1, 1))
    scores[::3] = rng.integers(4, size=scores[::3].shape) / 10
    scores[rng.random(scores.shape) < 0.25] = -np.inf
    scores[::4] = scores[::4].clip(-1e9)
    known = np.where(rng.random((count, 6)) < 0.1, rng.integers(3, size=(count, 6)), -1)
    return scores.astype(np.float32), rng.random((count, 6)) < 0.85, known


def decode(scores, mask, known):
    return dalcrf.decode(scores, factors=ROWS, node_mask=mask, known=known)


def on_host(*batch):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *map(decode, *batch))


in_trace = jax.jit(jax.vmap(decode))


@pytest.mark.parametrize("solve", [on_host, in_trace])
def test_matchings_are_those_of_enumeration(solve):
    batch = problems(80)
    best = jax.device_get(solve(*batch))
    assert 5 < np.isinf(best.score).sum() < 60
    for at, (scores, mask, known) in enumerate(zip(*batch, strict=True)):
        held = np.where((known[:, None] < 0) | (known[:, None] == np.arange(3)), scores, -np.inf)
        rows = [AllDifferent(np.where(np.append(mask, False)[row.nodes], row.nodes, -1)) for row in ROWS]
        _, totals = enumerate_scores(np.where(mask[:, None], held, 0).astype(float), rows)
        if totals.max() == -np.inf:
            assert best.status[at] == int(dalcrf.Status.INFEASIBLE) and not best.optimal[at]
            continue
        reached = totals.reshape([3] * 6)[*np.where(mask, best.labels[at], slice(None))].max()
        assert best.optimal[at] and best.bound[at] >= totals.max() and (best.labels[at][~mask] == -1).all()
        assert reached == pytest.approx(totals.max(), rel=1e-6)
        np.testing.assert_allclose(best.score[at], reached, 1e-6, 1e-6 * abs(scores[scores > -1e9]).max())


def test_a_row_that_allows_nothing_leaves_the_others_their_labels():
    scores = np.array([[0, -np.inf], [0, -np.inf], [0, 2], [0, 1], [0, 1]])
    best = dalcrf.decode(scores, factors=[AllDifferent([[0, 1], [2, 3]])])
    assert best.status == "infeasible" and best.labels.tolist() == [-1, -1, 1, 0, 1]


def test_traced_scores_that_are_not_numbers_are_invalid_and_nothing_calls_back():
    scores, mask, known = problems(80)
    scores[0] = np.nan
    scores[1] = np.inf
    assert (in_trace(scores, mask, known).status[:2] == int(dalcrf.Status.INVALID)).all()
    assert "callback" not in str(in_trace.trace(scores, mask, known).jaxpr)


@pytest.mark.parametrize("lie", [[0, 1, 2], [2, 2, 2], [2, 1, 3]])
def test_a_false_assignment_proves_nothing(lie, monkeypatch):
    monkeypatch.setattr(matching, "linear_sum_assignment", lambda _: (np.arange(3), lie))
    best = dalcrf.decode([[0, 0, 3], [0, 1, 2], [1, 0, 2]], factors=[AllDifferent([[0, 1, 2]])])
    assert sorted(best.labels.tolist()) == [0, 1, 2] and best.score < 5 <= best.bound
    assert not best.converged and not best.optimal
