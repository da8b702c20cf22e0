"""Run dalcrf and its peers side by side, and print ratios. Run nothing else meanwhile."""

import sys
from typing import Any

import jax

from experiments.benchmark import libraries, scale, solvers
from experiments.common import cli

PARTS = {
    "scale": scale.growth,  # First, since a new process inherits its parent's record of peak memory.
    "solvers": solvers.same_problem,
    "clarabel": solvers.conic,
    "compile": solvers.compiling,
    "predict": scale.predicting,
    "layer": scale.training_step,
    "crfsuite": libraries.against_crfsuite,
    "pystruct": libraries.against_pystruct,
}


def main(arguments: list[str] | None = None) -> list[dict[str, Any]]:
    parser = cli.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, help="the parts to run; the default is all")
    parser.add_argument(
        "--pystruct", help="the Python 3.6 that has pystruct; without it, that part is left out"
    )
    options = parser.parse_args(arguments)
    rows = []
    for part in options.only or [name for name in PARTS if name != "pystruct" or options.pystruct]:
        for row in PARTS[part](options):
            print(*row.values(), sep=" | ", file=sys.stderr, flush=True)
            rows.append(row)
    print(
        f"JAX {jax.__version__} on {jax.devices()[0].device_kind}. Seconds, with CPU seconds in brackets.\n"
    )
    cli.print_table(rows)
    return rows


if __name__ == "__main__":
    main()
