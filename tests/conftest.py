"""Fixtures shared by all tests."""

import gc
import os
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import matplotlib
import pytest
from jax import clear_caches  # The slice of the soak patches the name in `jax`.

from dalcrf._kernels import platforms

matplotlib.use("Agg")

# Most of the tests' time is compiling. So LLVM's optimiser is off, and workers, notebooks and subprocesses
# share what they compile. The environment may set any of these otherwise.
for name, value, kind in [
    ("jax_disable_most_optimizations", 1, lambda text: bool(int(text))),
    ("jax_compilation_cache_dir", Path(__file__).parents[1] / ".jax_cache", str),
    ("jax_persistent_cache_min_compile_time_secs", 0.2, float),
    ("jax_traceback_in_locations_limit", 0, int),  # Only a profiler reads where each operation came from.
]:
    jax.config.update(name, kind(os.environ.setdefault(name.upper(), str(value))))
# The workers keep the cores busy, so a program need not be split among threads. The older code generator is
# the one that dalcrf asks for from the host. It also halves the compiling under `jax.jit`.
older = " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
# Hoisting values out of loops takes a seventh of the compiling, which small problems never earn back.
NO_HOISTING = " --xla_disable_hlo_passes=while-loop-invariant-code-motion"
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1" + older + NO_HOISTING)
platforms._MOST_PROGRAMS = 10_000  # `room_for_programs` drops them only when it has to.
gc.set_threshold(200_000, 50, 1000)  # JAX keeps millions of objects, which each full collection would visit.


def on_a_large_stack(run):
    """CPython maps and unmaps its stack in pieces of 16 kB, which slows the deep calls of tracing."""
    run()


# A frame of over 1 MB gets a piece of 2 MB, and the rest of that takes all the frames below it.
on_a_large_stack.__code__ = on_a_large_stack.__code__.replace(co_stacksize=2**17)


def pytest_itemcollected(item):
    item.runtest = partial(on_a_large_stack, item.runtest)


def pytest_unconfigure():
    gc.freeze()  # Python ends with full collections.


@pytest.fixture(scope="session")
def last_count():
    """When the memory maps were last counted, which takes too long to do for each test."""
    return SimpleNamespace(time=time.monotonic())


@pytest.fixture(autouse=True)
def room_for_programs(last_count):
    """Each compiled program keeps 100 memory maps or more, and Linux allows a process 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and time.monotonic() > last_count.time + 10:
        if maps.read_bytes().count(b"\n") > 40_000:
            clear_caches()
            gc.collect()
        last_count.time = time.monotonic()


@pytest.fixture(scope="session")
def data():
    """The folder of real data sets, which are not part of the repository."""
    folder = Path(os.environ.get("DALCRF_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"No real data in {folder}: set DALCRF_DATA to the folder that holds it.")
    return folder


@pytest.fixture
def float64():
    """Run a test with JAX in double precision."""
    with jax.enable_x64(True):
        yield


@pytest.fixture
def optimised(monkeypatch):
    """Turn LLVM's optimiser on, for a test that runs longer than it compiles. Subprocesses get all passes."""
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].replace(NO_HOISTING, ""))
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "0")
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
