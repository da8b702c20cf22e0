"""Check `fit`, `infer` and `decode` on seeded random problems, against cvxpy and enumeration."""

import argparse
import collections
import itertools
import random
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

import dalcrf
from experiments.common import cli
from experiments.soak import budgets, derivatives, factors, inference, large, learning, oracle
from experiments.soak.draws import Form, Verdict

_DTYPES, _ENTROPIES = ("float32", "float64"), ("Gini", "QuadraticTRW", "Shannon", "Shearer", "TreeReweighted")
_TRIALS = {
    "fit": learning.trial,
    "infer": inference.infer_trial,
    "bounds": inference.bounds_trial,
    "decode": inference.decode_trial,
    "factors": factors.trial,
    "budgets": budgets.trial,
    "latent": factors.latent_trial,
    "large": large.trial,
    "derivative": derivatives.trial,
}
_SHARES = {
    "fit": 0.3,
    "infer": 0.25,
    "bounds": 0.03,
    "decode": 0.15,
    "factors": 0.1,
    "budgets": 0.1,
    "latent": 0.05,
    "large": 0.02,
}


def forms() -> dict[str, list[Form]]:
    """List the programs to compile. Storage and ties take turns, so that each meets every other option."""
    runners, pairs = ("host", "blocks", "mesh", "jit"), ("tables", "shared", "Potts", "Linear", "Scaled")
    fits = [(*own, "") for own in itertools.product(_DTYPES, _ENTROPIES, (*runners, "scalar"))]
    fits += [(dtype, "Gini", runner, "slots") for dtype, runner in zip(_DTYPES * 2, runners, strict=True)]
    solves = [(*own, "") for own in itertools.product(_ENTROPIES, _DTYPES, ("host", "host", "jit"))]
    solves += [("Gini", _DTYPES[i % 2], ("host", "host", "jit")[i % 3], "slots") for i in range(len(pairs))]
    solves += [("Exact", dtype, "host", "") for dtype in _DTYPES * 2]
    storage, ties = ("dense", "sparse"), ("mixed", "mixed", "full")
    return {
        "fit": [
            Form("fit", dtype, name, runner, storage[(i + i // 10) % 2], ties[i % 3], store)
            for i, (dtype, name, runner, store) in enumerate(fits)
            if (name, runner) != ("TreeReweighted", "scalar")
        ],
        "infer": [
            Form("infer", dtype, name, runner, pairs[i % 5], store=store)
            for i, (name, dtype, runner, store) in enumerate(solves)
        ],
        "decode": [
            Form("decode", dtype, "", runner, kind)
            for dtype, runner in (("float32", "host"), ("float64", "host"), ("float32", "jit"))
            for kind in pairs
        ],
        "factors": [
            Form("factors", dtype, name, "host", kind)
            for dtype, name, kind in itertools.product(
                _DTYPES, ("Gini", "Shannon", "Shearer", "Exact", ""), ("tables", "counts")
            )
        ],
        "budgets": [
            Form("budgets", dtype, name, runner, "counts")
            for dtype in _DTYPES
            for name, runner in (("", "host"), ("", "jit"), ("Exact", "host"))
        ],
        "derivative": derivatives.forms(),
        "latent": [Form("latent", dtype, "Exact", "host", "dense") for dtype in _DTYPES],
        "large": [
            Form("large", "float32", *own)
            for own in itertools.product(("TreeReweighted", "Gini", ""), ("host", "jit"), large.FAMILIES)
        ],
        "bounds": [
            Form("bounds", dtype, "", "jit", kind) for dtype, kind in zip(_DTYPES, pairs[::2], strict=False)
        ],
    }


def covering(forms: list[Form]) -> Iterator[Form]:
    """Choose few forms that have every option between them."""
    missing = {word for form in forms for word in form}
    while missing:
        form = max(forms, key=lambda form: len(missing.intersection(form)))
        missing.difference_update(form)
        yield form


def plan(seeds: Iterable[int], words: Iterable[str] = ()) -> list[tuple[int, Form]]:
    """Give each seed a form, and keep those whose form has all the `words`."""
    choices, drawn = forms(), []
    for seed in seeds:
        rng = np.random.default_rng([seed, 1])
        own = choices[str(rng.choice(list(_SHARES), p=list(_SHARES.values())))]
        drawn.append((seed, own[rng.integers(len(own))]))
    return [(seed, form) for seed, form in drawn if set(words) <= set(form)]


def soak(trials: Iterable[tuple[int, Form]]) -> tuple[list[dict[str, Any]], list[str]]:
    """Return a row of counts for each call, and a line for each false claim.

    A seed and a form fix a problem. A warm start is the result of an earlier trial of the same run.
    """
    counts, earlier, faults = collections.defaultdict(collections.Counter), collections.defaultdict(list), []
    for seed, form in trials:
        rng, call = np.random.default_rng(seed), form.call
        name = f"seed {seed}, {' '.join(filter(None, form))}"
        count = counts[
            call + ", ScalarIDAL" * (form.runner == "scalar") + ", slots=4" * (form.store == "slots")
        ]
        with (
            jax.enable_x64(form.dtype == "float64"),
            warnings.catch_warnings(),
            np.errstate(invalid="ignore"),
        ):
            warnings.simplefilter("ignore", dalcrf.ConvergenceWarning)
            try:
                verdict = _TRIALS[call](rng, form, earlier[call])
            except oracle.Unsolved:
                count["too hard for cvxpy"] += 1
                continue
            except Exception as error:
                verdict = Verdict(False, False, [f"raised {error!r}"])
        if call == "derivative":  # Each row has programs of its own, and a process can hold only so many.
            jax.clear_caches()
        count.update(
            {"checked": 1, "false": int(bool(verdict.faults)), "well scaled": int(verdict.well_scaled)}
        )
        count["of those, converged"] += bool(verdict.well_scaled and verdict.converged)
        faults += [f"{name}: {fault}" for fault in verdict.faults]
        missed = verdict.well_scaled and not verdict.converged
        for remark in verdict.faults + ["did not converge"] * missed:
            tqdm.write(f"{name}: {remark}", sys.stderr)
    return [{"call": name, **count} for name, count in sorted(counts.items())], faults


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--only", nargs="+", default=(), help="words of a form, such as: fit float32 Shannon")
    parser.add_argument("--derivatives", type=int, default=40, help="rows of their table, of 2,016")
    options = parser.parse_args(arguments)
    jax.config.update("jax_num_cpu_devices", 2)
    seeds = range(options.first, options.first + options.problems)
    table = random.Random(options.first).sample(forms()["derivative"], options.derivatives)
    # A process keeps only so many programs, so the problems that share theirs go together.
    trials = sorted(plan(seeds, options.only), key=lambda trial: trial[1])
    trials += [own for own in enumerate(table) if set(options.only) <= set(own[1])]
    rows, faults = soak(tqdm(trials, disable=None))
    cli.print_table(rows)
    converged, drawn = (
        sum(row.get(key, 0) for row in rows) for key in ("of those, converged", "well scaled")
    )
    share = converged / drawn if drawn else 1
    print(f"\n{len(faults)} false claims. {share:.2%} of the well-scaled problems converged.")
    return int(bool(faults) or share < 0.99)


if __name__ == "__main__":
    sys.exit(main())
