"""Check the default device: a slice of the soak, and then a short benchmark on synthetic data."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial

import jax

from experiments.benchmark import growth
from experiments.benchmark.clock import timed
from experiments.common import cli
from experiments.soak import __main__ as soak

_CALLS = ("fit", "fit, TreeReweighted", "infer", "decode", "gradient of loss", "gradient of a marginal")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=128, help="of the benchmark's grids")
    parser.add_argument(
        "--only", nargs="+", default=[], help="calls of the soak and the benchmark, such as: fit"
    )
    options = parser.parse_args(arguments)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}.\n")

    def wanted(call: str) -> bool:
        return call in (options.only or [call])

    # Every device has float32, and a mesh needs two of them.
    forms = [
        form
        for call, own in soak.forms().items()
        for form in soak.covering([form for form in own if form.dtype == "float32" and form.runner != "mesh"])
        if wanted(call)
    ]
    rows, faults = soak.soak((10 * at + n, form) for at, form in enumerate(forms) for n in range(5))
    cli.print_table(rows)
    print(f"\n{len(faults)} false claims.\n")

    def seconds(name: str) -> dict[str, object]:
        job = partial(timed, growth.job(name, (options.side, options.side)))
        return {"call": name, "first call, s": job()[1].wall, "compiled, s": job()[1].wall}

    cli.print_table(map(seconds, filter(wanted, _CALLS)))
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
