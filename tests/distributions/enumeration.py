"""Every method of a distribution, from a list of all labellings. It shares no code with the package."""

import itertools

import jax
import numpy as np
import scipy.special
from scipy.stats import chisquare


def libraries(*arrays):
    """Return NumPy and SciPy, which compile nothing, unless an array is traced."""
    traced = any(isinstance(array, jax.core.Tracer) for array in jax.tree.leaves(arrays))
    return (jax.numpy, jax.scipy.special) if traced else (np, scipy.special)


def graph_scores(nodes, pairs, edges, mask=None, triples=None, keep=None):
    """Return all labellings, with -1 for padding, and their scores. `triples` is (nodes, table)."""
    xp, _ = libraries(nodes, pairs, triples)
    count, labels = nodes.shape
    mask = np.ones(count, bool) if mask is None else mask
    every = np.array([*itertools.product(*(range(labels) if live else [-1] for live in mask))])
    every = every if keep is None else every[keep(every)]
    pairs = xp.broadcast_to(pairs, (len(edges), labels, labels))
    terms = [xp.asarray(nodes)[node, every[:, node]] for node in np.flatnonzero(mask)]
    terms += [pairs[e, every[:, s], every[:, t]] for e, (s, t) in enumerate(edges) if mask[s] and mask[t]]
    if triples is not None:
        terms += [xp.asarray(triples[1])[*every[:, row].T] for row in triples[0] if mask[row].all()]
    return every, sum(terms)


def segment_scores(segments, transitions, length):
    """Return the labels and starts of all segmentations, and their scores."""
    xp, _ = libraries(segments, transitions)
    size, longest, labels = segments.shape

    def cuts(first):
        if first == length:
            yield ()
        for extent, label in itertools.product(range(min(longest, length - first)), range(labels)):
            yield from (((first, extent, label), *rest) for rest in cuts(first + extent + 1))

    every = [*cuts(0)]
    tags = np.full((len(every), size), -1)
    starts = np.zeros((len(every), size), bool)
    uses = np.zeros((len(every), *segments.shape))
    steps = np.zeros((len(every), labels, labels))
    for row, cut in enumerate(every):
        for first, extent, label in cut:
            tags[row, first : first + extent + 1] = label
            starts[row, first] = uses[row, first, extent, label] = 1
        for before, after in itertools.pairwise(cut):
            steps[row, before[2], after[2]] += 1
    on_segments = (uses * xp.where(uses > 0, segments, 0)).sum((1, 2, 3))
    return (tags, starts), on_segments + (steps * xp.where(steps > 0, transitions, 0)).sum((1, 2))


def log_total(scores, chosen):
    xp, special = libraries(scores)
    return special.logsumexp(xp.where(chosen, scores, -np.inf), axis=-1)


def log_marginals(every, scores, labels):
    xp, special = libraries(scores)
    chosen = (every.T[:, None] == np.arange(labels)[:, None]) & (scores > -np.inf)
    possible = chosen.any(2)
    logs = log_total(xp.where(scores > -np.inf, scores, 0), chosen | ~possible[..., None])
    return xp.where(possible, logs - special.logsumexp(scores), -np.inf)


def edge_marginals(every, scores, edges, labels):
    xp, special = libraries(scores)
    one_hot = every[..., None] == np.arange(labels)
    first, second = np.transpose(edges)
    return xp.einsum("y,yek,yel->ekl", special.softmax(scores), one_hot[:, first], one_hot[:, second])


def cross_entropy(scores, others):
    xp, special = libraries(scores, others)
    return -(special.softmax(scores) * xp.where(scores > -np.inf, special.log_softmax(others), 0)).sum()


def assert_frequencies(drawn, every, scores):
    """The draws are all allowed, and pass a test of fit. Rare labellings are pooled."""
    counts = (np.asarray(drawn)[:, None] == every).all(2).sum(0)
    expected = len(drawn) * scipy.special.softmax(np.asarray(scores, float))
    assert counts[np.asarray(scores) > -np.inf].sum() == len(drawn)
    rare = expected <= max(5, np.min(expected, where=expected > 0, initial=np.inf))
    counts, expected = (np.append(rows[~rare], rows[rare].sum()) for rows in (counts, expected))
    assert chisquare(counts, expected * counts.sum() / expected.sum()).pvalue > 1e-3


def assert_close(ours, truth, tolerance=1e-4):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(truth), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)
