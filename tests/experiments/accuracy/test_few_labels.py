import pytest

from experiments.accuracy import few_labels


@pytest.mark.parametrize(("homophily", "gain"), [(0.8, 0.15), (0.2, -0.03)])
def test_the_default_uses_edges_that_help_and_is_not_misled_by_others(homophily, gain):
    found = few_labels.accuracies(few_labels.communities(7, count=250, homophily=homophily), (1.0,))
    assert found["λ = 1"] > found["features alone"] + gain
