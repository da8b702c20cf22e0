import re
from pathlib import Path

import numpy as np
import pytest

from experiments.differentiable import end_to_end, networks


def test_the_command_trains_both_ways_and_times_a_step(
    data: Path, capsys: pytest.CaptureFixture[str], optimised: None
) -> None:
    end_to_end.main([str(data), "--quick", "--only", "ocr"])
    plain, crf = map(float, re.findall(r"\| ocr \| ([\d.]+) \| ([\d.]+) \|", capsys.readouterr().out)[0])
    assert min(plain, crf) > 100 * 3 / 26

    end_to_end.main([str(data), "--quick", "--only", "ocr", "--step-cost"])
    assert re.search(r"\| ocr \| \[16, 14\] \| [\d.]+ \| [\d.]+ \|", capsys.readouterr().out)


def test_camvids_network_gives_logits_for_each_label_and_starts_alike_with_both_losses(data: Path) -> None:
    task = networks.camvid(data, limit=2)
    plain, crf = (networks.Labeller(task, crf=crf, seed=0).network(task.train[0]) for crf in (False, True))
    assert plain.shape == (*task.train[1].shape, 11)
    np.testing.assert_array_equal(plain, crf)
