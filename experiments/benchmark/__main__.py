"""Run dalcrf and its peers side by side, and print ratios. Run nothing else meanwhile."""

import argparse
import contextlib
import importlib
import io
import pkgutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from experiments import benchmark
from experiments.benchmark.clock import Row
from experiments.common import cli, records


def parts() -> dict[str, Callable[[argparse.Namespace], Iterator[Row]]]:
    """Collect the `PARTS` of this package's modules."""
    names = [module.name for module in pkgutil.iter_modules(benchmark.__path__) if module.name != "__main__"]
    modules = [importlib.import_module(f"{benchmark.__name__}.{name}") for name in names]
    return {name: part for module in modules for name, part in getattr(module, "PARTS", {}).items()}


@contextlib.contextmanager
def checked_out(version: str | None) -> Iterator[Path | None]:
    """Give a folder that holds a version of the package: the one named, or a revision of this repository."""
    if version is None or Path(version, "dalcrf").is_dir():
        yield version and Path(version)
        return
    with tempfile.TemporaryDirectory() as folder:
        command = ["git", "archive", "--format=zip", version, "dalcrf"]
        archive = subprocess.check_output(command, cwd=Path(__file__).parents[2])
        zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
        yield Path(folder)


def main(arguments: list[str] | None = None) -> list[Row]:
    parser, known = records.parser(__doc__), parts()
    parser.add_argument("--only", nargs="+", choices=known, help="the parts to run; the default is all")
    parser.add_argument("--runs", type=int, help="of each job; the default is 3, or 1 with --quick")
    parser.add_argument("--baseline", help="a git revision, or a checkout's folder, to time beside this")
    parser.add_argument("--pystruct", help="the Python 3.6 that has pystruct, without which it is left out")
    parser.add_argument("--pgmax", help="likewise, a Python that has PGMax")
    options = parser.parse_args(arguments)
    options.runs = options.runs or (1 if options.quick else 3)
    tables = {}
    with checked_out(options.baseline) as options.baseline:
        for name in options.only or known:
            for row in known[name](options):
                print(*row.values(), sep=" | ", file=sys.stderr, flush=True)
                tables.setdefault(name, []).append(row)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}.")
    print(f"Seconds: the median of {options.runs} runs, then their range. Above 1×, dalcrf is faster.")
    for name, rows in tables.items():
        print(f"\n## {name}\n")
        used = [key for key in dict.fromkeys(k for row in rows for k in row) if any(r.get(key) for r in rows)]
        cli.print_table({key: row.get(key, "") for key in used} for row in rows)
    return [row for rows in tables.values() for row in rows]


if __name__ == "__main__":
    main()
