"""Time the matrix's cells, and rank them by the ratio to their yardsticks. Run nothing else meanwhile."""

import argparse
import itertools
import json
import math
import re
import sys
import time
from pathlib import Path

from experiments.benchmark.__main__ import checked_out
from experiments.benchmark.matrix import catalogue
from experiments.benchmark.matrix.ranking import ranked
from experiments.benchmark.matrix.worker import Result, measured
from experiments.common import cli


def _options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression, such as '^loss.*grad'")
    parser.add_argument(
        "--results",
        type=Path,
        default=Path(__file__).parents[2] / "out" / "matrix.jsonl",
        help="the file that gets each result as it comes",
    )
    parser.add_argument("--resume", action="store_true", help="skip the cells that are in that file")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no cell after so many")
    parser.add_argument("--cap", type=float, default=30, help="the most seconds for one cell")
    parser.add_argument("--every-size", action="store_true", help="give every door both sizes")
    parser.add_argument("--revision", help="a git revision of the package, to time in place of this one")
    return parser.parse_args(arguments)


def _saved(path: Path) -> dict[str, Result]:
    """Read the latest result of each cell."""
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {fields["name"]: Result(**fields) for fields in map(json.loads, lines)}


def main(arguments: list[str] | None = None) -> None:
    options = _options(arguments)
    deadline = time.monotonic() + options.seconds
    known = catalogue.cells(every_size=options.every_size)
    ours = (cell for cell in known.values() if cell.work.name in catalogue.WORKS)
    chosen = [cell for cell in ours if re.search(options.pattern, cell.name)]
    if not chosen:
        sys.exit(f"No cell's name matches {options.pattern!r}. They are such as {next(iter(known))!r}.")
    results = _saved(options.results) if options.resume else {}
    needed = dict.fromkeys(other.name for cell in chosen for other in (cell, *catalogue.beside(cell, known)))
    waiting = [name for name in needed if name not in results]

    options.results.parent.mkdir(parents=True, exist_ok=True)
    with checked_out(options.revision) as folder, options.results.open("a", encoding="utf-8") as file:
        if folder is not None:
            sys.path.insert(0, str(folder))  # The process that times inherits this.
        in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, waiting)
        for result in measured(in_time, options.cap):
            results[result.name] = result
            print(json.dumps(result._asdict()), file=file, flush=True)
            print(result.name, result.note, file=sys.stderr, flush=True)
    cli.print_table(ranked(chosen, known, results))
    print(f"\n{len(needed.keys() - results.keys())} of {len(needed)} cells and yardsticks are left to time.")


if __name__ == "__main__":
    main()
