"""Fixtures shared by all tests."""

import os
from pathlib import Path

import jax
import matplotlib
import pytest

matplotlib.use("Agg")

# Most of the tests' time is compiling, so workers, notebooks and subprocesses share what they compile.
_CACHE = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
jax.config.update("jax_compilation_cache_dir", _CACHE)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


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


@pytest.fixture(scope="module")
def quick_compile():
    """Skip LLVM's optimiser, in a module whose problems are so small that compiling is all their time."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
