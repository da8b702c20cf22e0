import re
import runpy

import PIL.Image
import pytest

from dalcrf._demo import main


def test_the_demo_shows_the_gain_from_edges_and_draws_it(tmp_path, monkeypatch, capsys, optimised):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["dalcrf"])
    runpy.run_module("dalcrf", run_name="__main__")
    printed = capsys.readouterr().out
    plain, crf = map(float, re.findall(r"test accuracy ([\d.]+)%", printed))
    assert crf > max(plain + 10, 95)
    assert [float(gap) <= 1e-3 for gap in re.findall(r"duality gap (\S+)", printed)] == [True, True]
    with PIL.Image.open(tmp_path / "dalcrf-demo.png") as picture:
        assert picture.width > picture.height > 200


@pytest.mark.parametrize("name", ["missing/demo.png", "demo.txt"])
def test_a_bad_path_is_refused_before_learning(tmp_path, capsys, name):
    with pytest.raises(SystemExit):
        main(["--out", str(tmp_path / name)])
    printed = capsys.readouterr()
    assert "--out must name" in printed.err and not printed.out
