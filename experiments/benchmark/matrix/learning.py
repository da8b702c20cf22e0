"""`fit` and the estimators."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.multioutput import ClassifierChain

import dalcrf
from experiments.benchmark.matrix.cells import EAGER, EVERY, VARIANT, Work
from experiments.benchmark.matrix.inference import BEST, ON_LOOPS
from experiments.benchmark.matrix.inputs import chains, label_sets, molecules, pictures, sentences

_CONCAVE = [name for name in ON_LOOPS if name != "Bethe"]


class Training(NamedTuple):
    """Examples that are joined into one graph. Their features are logits, one for each label."""

    features: np.ndarray
    regularization: np.ndarray
    graph: dalcrf.Graph
    labels: np.ndarray


class Fitted(NamedTuple):
    estimator: Any
    X: Any
    y: Any


def _joined(graphs: list[dalcrf.Graph], labels: Any) -> Training:
    graph = dalcrf.batch(graphs)
    return Training(np.asarray(graph.node_features), np.float32(1), graph, np.ravel(labels))


def _pictures(size: str) -> Training:
    return _joined(*pictures(size))


def _chains(size: str) -> Training:
    given = chains(size)
    return _joined([*map(dalcrf.chain, given.nodes)], given.labels)


def _molecules(size: str) -> Training:
    given = molecules(size)
    return _joined([dalcrf.Graph(given.nodes, given.edges)], given.labels)


def _fit(entropy: dalcrf.Entropy, given: Training) -> np.ndarray:
    graph = given.graph.replace(node_features=given.features)
    options = {"num_labels": given.features.shape[1], "regularization": given.regularization}
    return dalcrf.fit(graph, given.labels, entropy=entropy, **options).model.node_weights


def _fit_latent(given: Training) -> dalcrf.LatentResult:
    """Learn with a third of the labels missing."""
    return dalcrf.fit_latent(given.graph, np.where(np.arange(len(given.labels)) % 3, given.labels, -1))


def _fit_triples(given: Training) -> dalcrf.FitResult:
    """Learn factors over three nodes in a row, in place of the edges."""
    factors = [dalcrf.factors.Learned(np.arange(len(given.labels) - 2)[:, None] + np.arange(3))]
    return dalcrf.fit(dalcrf.Graph(given.features, [], factors=factors), given.labels)


def _crfsuite() -> Any:
    """CRFsuite with our objective, which stops when ten iterations gain under our tolerance."""
    from sklearn_crfsuite import CRF

    return CRF(c2=0.5, delta=1e-3, all_possible_states=True, all_possible_transitions=True)


def _chains_as_dicts(size: str) -> tuple[list, list]:
    given = chains(size)
    rows = [[{str(column): float(x) for column, x in enumerate(row)} for row in rows] for rows in given.nodes]
    return rows, given.labels.astype(str).tolist()


def _classifier_chain() -> ClassifierChain:
    return ClassifierChain(LogisticRegression())


def _train(make: Callable[[], Any], examples: tuple[Any, Any]) -> Any:
    return make().fit(*examples)


@cache
def _fitted(make: Callable[[], Any], inputs: Callable[[str], tuple[Any, Any]], size: str) -> Fitted:
    examples = inputs(size)
    return Fitted(_train(make, examples), *examples)


def _ask(method: str, given: Fitted) -> Any:
    more = {"score": [given.y], "score_samples": [given.y], "predict_top_k": [BEST]}.get(method, [])
    return getattr(given.estimator, method)(given.X, *more)


def _ask_model(function: Callable, given: Fitted) -> Any:
    return function(given.estimator.model_, dalcrf.batch(given.X))


def _without_intercept() -> dalcrf.CRFClassifier:
    """Its model reads the examples as they are, so the functions can answer beside it."""
    return dalcrf.CRFClassifier(fit_intercept=False)


def _from_weights(given: Fitted) -> dalcrf.CRFClassifier:
    tagger = given.estimator
    return dalcrf.CRFClassifier.from_weights(tagger.state_features_, tagger.transition_features_)


tagger = partial(_fitted, dalcrf.CRFClassifier, sentences)
_segmenter = partial(_fitted, _without_intercept, pictures)


def works() -> Iterator[Work]:
    quickest = ("fit pictures Gini", "fit pictures Shannon")
    for name in _CONCAVE:
        entropy = getattr(dalcrf, name)()
        fit = f"fit pictures {name}"
        yield Work(fit, _pictures, partial(_fit, entropy), quickest, EVERY if name == "Gini" else EAGER)
        train = partial(_train, partial(dalcrf.CRFClassifier, entropy=entropy))
        yield Work(f"CRFClassifier.fit pictures {name}", pictures, train, (fit,), sizes=VARIANT)
    yield Work("fit chains Gini", _chains, partial(_fit, dalcrf.Gini()), ("CRFsuite.fit chains",))
    yield Work("fit chains Exact", _chains, partial(_fit, dalcrf.Exact()), ("CRFsuite.fit chains",), EVERY)
    exact = partial(_fit, dalcrf.Exact())
    yield Work("fit molecules Exact", _molecules, exact, ("fit molecules Shearer",), sizes=VARIANT)
    yield Work("fit_latent chains", _chains, _fit_latent, ("fit chains Exact",))
    yield Work("fit_latent pictures", _pictures, _fit_latent, ("fit pictures TreeReweighted",))
    yield Work("factors.Learned fit", _pictures, _fit_triples, quickest)

    yield Work(
        "CRFClassifier.fit sentences", sentences, partial(_train, dalcrf.CRFClassifier), ("CRFsuite.fit",)
    )
    for method, against in {
        "predict": "CRFsuite.predict",
        "predict_proba": "CRFsuite.predict_marginals",
        "predict_spans": "CRFClassifier.predict_proba sentences",
        "predict_top_k": "CRFClassifier.predict_proba sentences",
        "score": "CRFsuite.score",
        "score_samples": "CRFClassifier.predict_proba sentences",
    }.items():
        yield Work(f"CRFClassifier.{method} sentences", tagger, partial(_ask, method), (against,))
    yield Work("CRFClassifier.from_weights", tagger, _from_weights, ("plain list of weights",))
    yield Work(
        "CRFClassifier.top_features",
        tagger,
        lambda given: given.estimator.top_features(),
        ("plain list of weights",),
    )
    for method, function in {"predict": "predict", "predict_proba": "marginals"}.items():
        sibling = f"{function} pictures"
        yield Work(f"CRFClassifier.{method} pictures", _segmenter, partial(_ask, method), (sibling,))
        against = (f"CRFClassifier.{method} pictures",)
        yield Work(sibling, _segmenter, partial(_ask_model, getattr(dalcrf, function)), against)

    yield Work(
        "MultiLabelCRF.fit", label_sets, partial(_train, dalcrf.MultiLabelCRF), ("ClassifierChain.fit",)
    )
    for name in [*_CONCAVE, "Exact"]:
        train = partial(_train, partial(dalcrf.MultiLabelCRF, entropy=getattr(dalcrf, name)()))
        yield Work(f"MultiLabelCRF.fit {name}", label_sets, train, ("MultiLabelCRF.fit",), sizes=VARIANT)
    for method in "predict", "predict_proba", "score":
        fitted = partial(_fitted, dalcrf.MultiLabelCRF, label_sets)
        yield Work(f"MultiLabelCRF.{method}", fitted, partial(_ask, method), (f"ClassifierChain.{method}",))


def yardsticks() -> Iterator[Work]:
    yield Work("fit molecules Shearer", _molecules, partial(_fit, dalcrf.Shearer()))
    yield Work("CRFsuite.fit chains", _chains_as_dicts, partial(_train, _crfsuite))
    yield Work("plain list of weights", tagger, lambda given: sorted(given.estimator.state_features_.items()))
    for peer, make, inputs, methods in [
        ("CRFsuite", _crfsuite, sentences, ("predict", "predict_marginals", "score")),
        ("ClassifierChain", _classifier_chain, label_sets, ("predict", "predict_proba", "score")),
    ]:
        yield Work(f"{peer}.fit", inputs, partial(_train, make))
        for method in methods:
            yield Work(f"{peer}.{method}", partial(_fitted, make, inputs), partial(_ask, method))
