import pytest

from experiments.accuracy import few_labels


@pytest.mark.parametrize("options", [{}, {"homophily": 0.6}], ids=str)
def test_the_recipe_gains_eight_points_at_every_regularization(options):
    graph = few_labels.communities(7, count=250, **options)
    found = few_labels.accuracies(graph, few_labels.REGULARIZATIONS)
    recipe = [value for name, value in found.items() if name.startswith("λ")]
    assert len(recipe) == 4 and min(recipe) > found["features alone"] + 0.08
