"""Compiled programs hold memory maps, of which a process may have only so many."""

import gc

import jax.extend
import numpy as np

from dalcrf._kernels import platforms as compiling


def test_the_programs_that_are_kept_are_bounded(monkeypatch):
    def live():
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    def double(values):
        return 2 * values

    monkeypatch.setattr(compiling, "_MOST_PROGRAMS", 4)
    before = live()
    for size in range(1, 21):
        assert np.asarray(compiling.compiled(double)(np.ones(size))).tolist() == [2] * size
    assert live() <= before + 4
