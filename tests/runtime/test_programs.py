"""Compiled programs hold memory maps, of which a process may have only so many."""

import gc

import jax.extend
import numpy as np

from dalcrf._kernels import platforms as compiling


def test_the_programs_that_are_kept_are_bounded(monkeypatch, request):
    def live():
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    def double(values):
        return 2 * values

    monkeypatch.setattr(compiling, "_MOST_PROGRAMS", 4)
    gc.freeze()  # A collection would visit all that earlier tests left.
    request.addfinalizer(gc.unfreeze)
    before = live()
    for size in range(1, 21):
        assert np.asarray(compiling.compiled(double)(np.ones(size))).tolist() == [2] * size
    assert live() <= before + 4
