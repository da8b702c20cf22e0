"""An example's answer depends neither on what else is in its batch, nor on the order of a frame's columns."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import dalcrf
from dalcrf.factors import Count, Learned, Table

NODES, EDGES = (
    5,
    {"chains": dalcrf.chain_edges(5), "loops": np.array([[0, 1], [1, 2], [2, 0], [2, 3], [3, 4]])},
)
TRIPLES, TIGHT = np.array([[0, 2, 4]]), {"tolerance": 1e-7}


def frame(rng, rows, names, shuffled):
    table = pd.DataFrame(rng.normal(size=(rows, len(names))), columns=list(names))
    order = rng.permutation(len(names))
    return table.iloc[:, order] if shuffled else table


def example(seed, kind, *, shuffled=False):
    """Draw a graph from data frames. The others in a batch have far larger features."""
    rng, scale, edges = np.random.default_rng(seed), 1 if seed < 100 else 30, EDGES[kind]
    nodes = scale * frame(rng, NODES, "abc", shuffled)
    factors = [Learned(TRIPLES, frame(rng, 1, "fgh", shuffled))] if kind == "loops" else None
    return dalcrf.Graph(nodes, edges, frame(rng, len(edges), "uvw", shuffled), factors=factors)


def labels_of(seed):
    return np.random.default_rng(seed).permutation(NODES) % 3


@functools.cache
def classifier(kind, entropy=None, shuffled=False):
    graphs = [example(seed, kind, shuffled=shuffled and seed > 0) for seed in range(6)]
    crf = dalcrf.CRFClassifier(entropy=entropy and getattr(dalcrf, entropy)(), fit_intercept=entropy is None)
    return crf.fit(graphs, [*map(labels_of, range(6))])


def on_a_model(function, entropy, **options):
    def answers(seeds, kind, shuffled):
        graph = dalcrf.batch(example(seed, kind, shuffled=shuffled) for seed in seeds)
        found = function(classifier(kind, entropy).model_, graph, **options)
        return np.split(np.asarray(found), len(seeds))

    return answers


def on_the_classifier(method):
    def answers(seeds, kind, shuffled):
        crf = classifier(kind, None, shuffled)
        return getattr(crf, method)([example(seed, kind, shuffled=shuffled) for seed in seeds])

    return answers


def logits(seeds):
    return np.stack([example(seed, "chains").node_features for seed in seeds])


def on_scores(function):
    def answers(seeds, kind, shuffled):
        edges = np.concatenate([EDGES[kind] + NODES * place for place in range(len(seeds))])
        return np.split(np.asarray(function(np.concatenate(logits(seeds)), np.eye(3), edges)), len(seeds))

    return answers


def on_the_layer(method, **options):
    def answers(seeds, kind, shuffled):
        layer = dalcrf.nn.CRF(3, kernel_init=nnx.initializers.normal(1.0), rngs=nnx.Rngs(0))
        factors = [Count([np.arange(NODES)], 0, 2, 2), Table(TRIPLES, np.arange(27.0).reshape(3, 3, 3) % 2)]
        graph = {"edges": EDGES[kind], "factors": factors} if kind == "loops" else {}
        labels = [np.stack([*map(labels_of, seeds)])] if method == "loss" else []
        return getattr(layer, method)(logits(seeds), *labels, **graph, **options)

    return answers


def on_several_labels(method):
    def answers(seeds, kind, shuffled):
        rng, structure = np.random.default_rng(0), EDGES[kind]
        y = pd.DataFrame(rng.integers(2, size=(30, NODES)), columns=list("vwxyz"))
        crf = dalcrf.MultiLabelCRF(structure=structure).fit(frame(rng, 30, "abc", False), y)
        known = pd.DataFrame([[1, -1, -1, 0, -1]] * len(seeds), columns=y.columns)
        X = pd.DataFrame(logits(seeds)[:, 0], columns=list("abc"))
        if shuffled:
            with pytest.raises(ValueError, match="same order"):
                getattr(crf, method)(X.iloc[:, ::-1])
        return getattr(crf, method)(X, known=known.iloc[:, ::-1] if shuffled else known)

    return answers


CALLS = {
    "predict": on_a_model(dalcrf.predict, "Gini"),
    "marginals": on_a_model(dalcrf.marginals, "Gini", **TIGHT),
    "exact marginals": on_a_model(dalcrf.marginals, "Exact"),
    "scores": on_a_model(lambda *arguments: dalcrf.scores(*arguments)[1], "Gini"),
    "CRFClassifier.predict": on_the_classifier("predict"),
    "CRFClassifier.predict_proba": on_the_classifier("predict_proba"),
    "MultiLabelCRF.predict": on_several_labels("predict"),
    "MultiLabelCRF.predict_proba": on_several_labels("predict_proba"),
    "decode": on_scores(lambda *scores: dalcrf.decode(*scores).labels),
    "the gradient of loss": on_scores(
        lambda x, *rest: jax.grad(dalcrf.loss)(x, *rest, np.arange(len(x)) % NODES % 3)
    ),
    "the layer's decode": on_the_layer("decode"),
    "the layer's marginals": on_the_layer("marginals"),
    "the layer's loss": on_the_layer("loss", reduction="none", tolerance=1e-5),
}
for name in ("Gini", "Shannon", "TreeReweighted", "Exact"):
    CALLS[f"infer under {name}"] = on_scores(
        lambda *scores, name=name: dalcrf.infer(*scores, entropy=getattr(dalcrf, name)()).nodes
    )


@pytest.mark.filterwarnings("ignore::dalcrf.ConvergenceWarning")
@pytest.mark.parametrize("kind", EDGES)
@pytest.mark.parametrize("name", CALLS)
def test_an_example_is_answered_alike_alone_and_in_a_batch(name, kind):
    for seed in range(10, 13):
        alone = CALLS[name]([seed], kind, False)[0]
        among_others = CALLS[name]([100 + seed, seed, 200 + seed], kind, True)[1]
        np.testing.assert_allclose(among_others, alone, atol=0.01)  # Both solves stop at a tolerance.
