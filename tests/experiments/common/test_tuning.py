import numpy as np
import pytest

from experiments.common import tuning


def test_a_run_stops_after_three_passes_with_no_gain():
    scores = iter([0.5, 0.7, 0.6, 0.7, 0.8, 0.8005, 0.7, 0.8, 0.9])
    assert tuning.stop(scores) == (5, 0.8)
    assert list(scores) == [0.9]


@pytest.mark.parametrize("best", [0.01, 1, 1000])
def test_the_search_walks_either_way_to_the_peak(best):
    assert tuning.search(lambda strength: [-abs(np.log(strength / best))]).strength == pytest.approx(best)


def test_a_lead_has_the_normal_interval_of_paired_differences():
    ours, theirs = np.random.default_rng(0).binomial(10, [[0.8], [0.7]], size=(2, 1000))
    leads = (ours - theirs) / 10
    expected = leads.mean() + np.array([-1.96, 1.96]) * leads.std() / np.sqrt(1000)
    np.testing.assert_allclose(tuning.lead(ours, theirs, [10] * 1000), expected, atol=1e-3)
