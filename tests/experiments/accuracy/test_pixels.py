import numpy as np
import pytest

import dalcrf
from experiments.accuracy import pixels
from experiments.benchmark import layer
from experiments.common import energies


def test_the_search_climbs_both_ways_to_the_peak():
    def score(settings):
        return -(np.log2(settings["a"] / 8) ** 2) - np.log2(settings["b"] / 0.25) ** 2

    assert pixels.climb(score, {"a": 1.0, "b": 1.0}) == {"a": 8, "b": 0.25}


def test_an_energy_is_minus_the_score_that_decode_maximises():
    energy = energies.denoising(step=64)
    best = energy.decode()
    assert energy.of(best.labels) == pytest.approx(-float(best.score), rel=1e-5)


def test_the_plain_scans_are_the_layers_model():
    rng, edges = np.random.default_rng(0), dalcrf.chain_edges(3)
    table, logits, labels = rng.normal(size=(3, 3)), rng.normal(size=(1, 4, 3)), np.array([[0, 2, 1, 1]])
    mask, problem = np.array([[True, True, True, False]]), (logits[0, :3], table, edges)
    wanted = dalcrf.loss(*problem, labels[0, :3], entropy=dalcrf.TreeReweighted())
    assert layer.forward_algorithm(table, logits, labels, mask) == pytest.approx(float(wanted), rel=1e-5)
    assert layer.viterbi(table, logits, mask).tolist() == [[*dalcrf.decode(*problem).labels.tolist(), -1]]
