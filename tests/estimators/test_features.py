"""How tokens become named columns."""

import collections
import datetime

import jax.numpy as jnp
import numpy as np
import pytest

from dalcrf import CRFClassifier


def vocabulary(*sentences, **options):
    labels = [["x"] * len(sentence) for sentence in sentences]
    return CRFClassifier(classes=["x", "y"], **options).fit(sentences, labels).vocabulary_


def values(sentence, names, spelling="escaped"):
    """Read the features of a sentence's one token from the log odds of a tagger with a label for each."""
    weights = {(name, number): 1.0 for number, name in enumerate(names)}
    tagger = CRFClassifier.from_weights(weights, {}, spelling=spelling, classes=range(len(names) + 1))
    logs = np.log(tagger.predict_proba([sentence])[0][0])
    return dict(zip(names, (logs[:-1] - logs[-1]).astype(float).round(4), strict=True))


class Flattened:
    """Stands for a `pycrfsuite.ItemSequence`."""

    def __init__(self, *tokens):
        self.items = lambda: list(tokens)


@pytest.mark.parametrize(
    ("token", "expected"),
    [
        *(({"v": form([0.5, -1.0])}, {"v:0": 0.5, "v:1": -1}) for form in (np.array, list, tuple, jnp.array)),
        ({"v": np.array([[2], [3]]), "s": np.array(4)}, {"v:0:0": 2, "v:1:0": 3, "s": 4}),
        ({"v": np.array(["a", "b", "a"]), "w": ["x", 3]}, {"v=a": 2, "v=b": 1, "w=x": 1, "w:1": 3}),
        (["a", "b", "a"], {"a": 2, "b": 1}),
        (collections.Counter(["a", "a"]), {"a": 2}),
        ({"a:b": 1, "a": {"b": 2}}, {"a:b": 3}),
        ({"w": "a=b", "w=a": "b"}, {"w=a=b": 1, r"w\=a=b": 1}),
        ({"w": {"a=": 2, "b": ["c="]}, "w=a": 3}, {r"w:a\=": 2, "w:b=c=": 1, r"w\=a": 3}),
        (["w=a", b"w=a"], {"w=a": 2}),
        ({"é".encode(): "字".encode(), 7: False}, {"é=字": 1, "7": 0}),
    ],
)
def test_a_token_has_these_features(token, expected):
    assert values([token], vocabulary([token])) == expected


def test_a_vocabulary_of_format_1_keeps_its_spelling():
    expected = {"w=a=b": 1, "x=y": 3, "b'k'=v": 1}
    assert values([{"w=a": "b", "x=y": 3, b"k": "v"}], expected, "unescaped") == expected


def test_any_colon_of_crfsuite_may_be_our_equals_sign():
    token = {"-1:word": "10:30", "a=b": "c", "n": {"k=": 2.0}}
    flat = {"-1:word:10:30": 1.0, "a=b:c": 1.0, "n:k=": 2.0, "un:seen": 1.0}
    names = vocabulary([token])
    assert values(Flattened(flat), names) == values([token], names)


def test_min_count_counts_the_tokens_in_which_a_feature_is_not_zero():
    tokens = [["twice", "repeated", "repeated"], {"twice": -1, "off": False}, {"off": True, "large": 9}]
    assert vocabulary(tokens[:1], tokens[1:], min_count=2) == {"twice": 0}
    with pytest.raises(ValueError, match="no feature occurs in 3 or more"):
        vocabulary(tokens, min_count=3)


@pytest.mark.parametrize(
    ("value", "message"), [({1, 2}, "'v' is a set that holds 1"), (datetime.date.min, "'v' is a date")]
)
def test_other_values_are_refused_by_name(value, message):
    with pytest.raises(TypeError, match=message):
        vocabulary([{"v": value}])
