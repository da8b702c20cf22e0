"""Keeping an experiment's raw measurements, so that its tables and figure can be redrawn without a rerun."""

import argparse
import warnings
from collections.abc import Callable
from typing import TypeVar

import joblib

import dalcrf
from experiments.common import cli

Result = TypeVar("Result")


def parser(description: str | None) -> argparse.ArgumentParser:
    """Return the experiments' parser, with `--reuse` added."""
    arguments = cli.parser(description)
    arguments.add_argument("--reuse", action="store_true", help="keep the measurements already in --out")
    return arguments


def measured(arguments: argparse.Namespace, name: str, measure: Callable[[], Result]) -> Result:
    """Call `measure` and save its result. Solves may stop short in silence, so it must report their gaps."""
    path = arguments.out / f"{name}{'-quick' * arguments.quick}.joblib"
    if arguments.reuse and path.exists():
        return joblib.load(path)
    with warnings.catch_warnings(action="ignore", category=dalcrf.ConvergenceWarning):
        result = measure()
    arguments.out.mkdir(parents=True, exist_ok=True)
    joblib.dump(result, path)
    return result
