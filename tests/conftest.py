"""Fixtures shared by all tests."""

import os
from pathlib import Path

import jax
import matplotlib
import pytest

matplotlib.use("Agg")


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
