import pytest

from experiments.accuracy import few_labels
from experiments.common.data import cora


@pytest.mark.parametrize(("homophily", "gain", "seeds"), [(0.8, 0.15, [1]), (0.2, -0.01, few_labels.SEEDS)])
def test_the_default_uses_edges_that_help_and_is_not_misled_by_others(homophily, gain, seeds, optimised):
    graphs = (few_labels.communities(seed, homophily=homophily) for seed in seeds)
    found = [few_labels.accuracies(graph, (1.0,)) for graph in graphs]
    assert sum(own["λ = 1"] - own["features alone"] for own in found) / len(found) > gain


def test_cora_from_140_labels(data, optimised):
    assert few_labels.accuracies(cora(data), (1.0,))["λ = 1"] >= 0.79
