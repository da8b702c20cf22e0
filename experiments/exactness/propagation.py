"""`Bethe` and the bounds on log Z on wide graphs, beside plain belief propagation in float64."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import entr, logsumexp, softmax

import dalcrf
from dalcrf.factors import Table
from experiments.common import cli, data
from experiments.exactness import references

_FLOOR = -1e4  # It stands for -inf.


class Beliefs(NamedTuple):
    marginals: np.ndarray
    value: float
    settled: bool


def plain_propagation(nodes: np.ndarray, factors: Sequence[Table], sweeps: int = 1000) -> Beliefs:
    """Update all messages at once, half way, in NumPy."""
    nodes = np.maximum(np.asarray(nodes, float), _FLOOR)
    groups = [(np.asarray(own.nodes), _tables(own)) for own in factors]
    for scopes, tables in groups:
        for column, length in zip(scopes.T, tables.shape[1:], strict=True):
            nodes[column, length:] = _FLOOR
    messages = [[np.zeros((len(tables), length)) for length in tables.shape[1:]] for _, tables in groups]
    for _ in range(sweeps):
        beliefs, change, joints = nodes.copy(), 0.0, []
        for (scopes, _), sent in zip(groups, messages, strict=True):
            for column, message in zip(scopes.T, sent, strict=True):
                np.add.at(beliefs[:, : message.shape[1]], column, message)
        for (scopes, tables), sent in zip(groups, messages, strict=True):
            axes = set(range(1, tables.ndim))
            cavities = [
                beliefs[column, : own.shape[1]] - own for column, own in zip(scopes.T, sent, strict=True)
            ]
            joints.append(
                tables + sum(np.expand_dims(own, tuple(axes - {at + 1})) for at, own in enumerate(cavities))
            )
            for at, old in enumerate(sent):
                new = logsumexp(joints[-1], tuple(axes - {at + 1})) - cavities[at]
                new = np.maximum(new - new.max(1, keepdims=True), _FLOOR)
                change = max(change, np.abs(np.exp(new) - np.exp(old)).max())
                sent[at] = (old + new) / 2
        if change < 1e-7:
            break
    marginals = softmax(beliefs, 1)
    value = (marginals * nodes + entr(marginals)).sum()
    for (scopes, tables), joint in zip(groups, joints, strict=True):
        own = softmax(joint, tuple(range(1, joint.ndim)))
        value += (own * tables + entr(own)).sum() - entr(marginals[scopes]).sum()
    return Beliefs(marginals=marginals, value=float(value), settled=change < 1e-7)


def _tables(group: Table) -> np.ndarray:
    return np.broadcast_to(
        np.maximum(np.asarray(group.scores, float), _FLOOR), (len(group.nodes), *group.shape)
    )


def ising(side: int, *, glass: bool) -> tuple[np.ndarray, list[Table]]:
    """Draw spins with fields of deviation 0.3, and couplings of 0.3 or else of deviation 0.5."""
    rng, edges, spins = np.random.default_rng(0), dalcrf.grid_edges(side, side), np.array([-1.0, 1.0])
    couplings = 0.5 * rng.normal(size=len(edges)) if glass else np.full(len(edges), 0.3)
    nodes = 0.3 * rng.normal(size=(side**2, 1)) * spins
    return nodes, [Table(edges, couplings[:, None, None] * np.outer(spins, spins))]


def compare(
    name: str, nodes: np.ndarray, factors: list[Table], true: np.ndarray, log_z: float | None
) -> dict[str, Any]:
    """An error is the mean over the nodes of the largest difference from the true marginal."""

    def error(marginals: Any) -> str:
        return f"{np.abs(np.asarray(marginals) - true).max(1).mean():.4f}"

    out = dalcrf.infer(nodes, factors=factors, entropy=dalcrf.Bethe())
    plain = plain_propagation(nodes, factors)
    lower, upper = dalcrf.log_partition_bounds(nodes, factors=factors)
    return {
        "graph": name,
        "`Bethe`": error(out.nodes) + "*" * (not out.converged),
        "plain": error(plain.marginals) + "*" * (not plain.settled),
        "log Z": "" if log_z is None else f"{log_z:.1f}",
        "`Bethe`'s": f"{out.value:.1f}",
        "bounds": f"{lower:.1f} to {upper:.1f}",
    }


def rows(folder: Path, quick: bool) -> Iterator[dict[str, Any]]:
    """The grids' true marginals come from long Gibbs chains, and the networks' are published."""
    for name, glass in ("ferromagnet", False), ("spin glass", True):
        nodes, factors = ising(6 if quick else 40, glass=glass)
        (table,) = factors
        yield compare(name, nodes, factors, references.gibbs(nodes, table.scores, table.nodes), None)
    for path in [] if quick else sorted(data.locate(folder, "networks").glob("linkage_*.uai.MAR.gz")):
        name = path.name.split(".")[0]
        yield compare(name, *data.network(folder, name), *data.uai_solution(data.network_stem(folder, name)))


if __name__ == "__main__":
    arguments = cli.parser(__doc__).parse_args()
    with warnings.catch_warnings(action="ignore", category=dalcrf.ConvergenceWarning):
        cli.print_table(rows(arguments.data, arguments.quick))
