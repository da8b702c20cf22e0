"""Ctrl-C and checkpoints."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import dalcrf
from tests.api.test_fit import TRIANGLE, TRIANGLE_LABELS


@pytest.fixture
def terminal():
    """Let Ctrl-C through, as at a terminal. A job in the background inherits a handler that ignores it."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_ctrl_c_hands_over_a_result_that_resumes(terminal, monkeypatch):
    def press_at_epoch_20(bar, epochs):
        bar.n += epochs
        if bar.n == 20:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="20 epochs") as caught:
        patch.setattr("tqdm.tqdm.update", press_at_epoch_20)
        dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, tolerance=0, progress=True)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    stopped = caught.value.result
    resumed = dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, init=stopped, tolerance=1e-6)
    assert (stopped.epochs, stopped.converged) == (20, False)
    assert resumed.history["gap"][0] == pytest.approx(float(stopped.gap), rel=1e-3)
    assert stopped.dual <= resumed.primal <= stopped.primal


def test_a_killed_fit_resumes_from_its_checkpoint(tmp_path):
    path = tmp_path / "state.npz"
    program = f"""
import warnings, dalcrf
warnings.simplefilter("ignore")
graph = dalcrf.Graph({TRIANGLE.node_features.tolist()}, {TRIANGLE.edges.tolist()})
while True:
    dalcrf.fit(graph, {TRIANGLE_LABELS.tolist()}, tolerance=0, checkpoint={str(path)!r}, checkpoint_every=0)
"""
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        try:
            seen, deadline = set(), time.monotonic() + 240
            while len(seen) < 5 and process.poll() is None and time.monotonic() < deadline:
                seen |= {path.stat().st_mtime_ns} if path.exists() else set()
                time.sleep(0.002)
        finally:
            process.kill()

    resumed = dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, tolerance=1e-5, checkpoint=path)
    cold = dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, tolerance=1e-5)
    assert resumed.epochs < cold.epochs
    assert list(tmp_path.iterdir()) == [path]
    assert resumed.primal == pytest.approx(float(cold.primal), rel=1e-5)


def test_a_checkpoint_of_other_data_is_left_alone(tmp_path):
    path = tmp_path / "state.npz"
    dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, checkpoint=path)
    written = path.read_bytes()
    with pytest.raises(ValueError, match="not a checkpoint of this graph"):
        dalcrf.fit(TRIANGLE, 1 - TRIANGLE_LABELS, checkpoint=path)
    assert path.read_bytes() == written
    with pytest.raises(FileNotFoundError, match="folder"):
        dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, checkpoint=tmp_path / "missing" / "state.npz")


def test_a_checkpoint_of_format_1_resumes(request, tmp_path):
    path = tmp_path / "state.npz"
    path.write_bytes((request.path.parents[1] / "saved" / "checkpoint-format-1.npz").read_bytes())
    result = dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, checkpoint=path)
    assert result.epochs == 0
    np.testing.assert_allclose(result.primal, dalcrf.fit(TRIANGLE, TRIANGLE_LABELS).primal, rtol=1e-3)


@pytest.mark.parametrize("broken", ["numpy.savez", "pathlib.Path.replace"], ids=["full disk", "rename"])
def test_a_checkpoint_that_cannot_be_written_warns_and_the_fit_goes_on(broken, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(broken, fail)
    with pytest.warns(UserWarning, match="could not be written.*No space"):
        result = dalcrf.fit(TRIANGLE, TRIANGLE_LABELS, checkpoint=tmp_path / "state", checkpoint_every=0)
    assert result.converged and not list(tmp_path.iterdir())
