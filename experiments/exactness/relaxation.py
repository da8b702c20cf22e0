"""Measure what the relaxation costs: in learning on chains and narrow grids, and on the UAI networks."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize_scalar

import dalcrf
from experiments.common import cli, data, features, records
from experiments.exactness import references

ENTROPIES = {"Gini": dalcrf.Gini, "Quadratic TRW": dalcrf.QuadraticTRW, "Shannon": dalcrf.Shannon}
LETTERS = 26
BINS = 10


class Predictions(NamedTuple):
    """A model's marginals [letters, 26] and best labelling [letters], beside the truth."""

    marginals: np.ndarray
    labelling: np.ndarray
    truth: np.ndarray

    def brier(self) -> float:
        """Return the mean squared distance from the truth: a proper score that stays finite at zeros."""
        return ((self.marginals - np.eye(self.marginals.shape[1])[self.truth]) ** 2).sum(axis=1).mean()

    def reliability(self) -> np.ndarray:
        """Sort letters into equal bins by their largest marginal. Return its mean, and the accuracy."""
        pairs = np.column_stack([self.marginals.max(axis=1), self.marginals.argmax(axis=1) == self.truth])
        return np.array([part.mean(axis=0) for part in np.array_split(pairs[pairs[:, 0].argsort()], BINS)]).T

    def row(self) -> dict[str, float]:
        chances = self.marginals[np.arange(len(self.truth)), self.truth]
        return {
            "accuracy": (self.labelling == self.truth).mean(),
            "log loss": -np.log(chances).mean() if chances.all() else np.inf,
            "truth at 0": (chances == 0).mean(),
            "Brier": self.brier(),
            "calibration error": np.abs(np.subtract(*self.reliability())).mean(),
        }


def predictions(model: dalcrf.Model, words: data.Examples) -> Predictions:
    """Predict under the model's own entropy."""
    graph = dalcrf.batch([dalcrf.chain(word) for word in words[0]])
    marginals = np.asarray(dalcrf.marginals(model, graph, tolerance=1e-4), float)
    return Predictions(marginals, np.asarray(dalcrf.predict(model, graph)), np.concatenate(words[1]))


def rescaled(model: dalcrf.Model, words: data.Examples) -> dalcrf.Model:
    """Read the weights as an ordinary CRF, at the temperature that makes these words most likely."""
    graph, labels = dalcrf.batch([dalcrf.chain(word) for word in words[0]]), np.concatenate(words[1])
    scores = dalcrf.scores(model, graph)

    def log_loss(factor: float) -> float:
        return factor * float(dalcrf.loss(*scores, graph.edges, labels, entropy=dalcrf.Exact(1 / factor)))

    return model.replace(entropy=dalcrf.Exact(1 / minimize_scalar(log_loss, bounds=(0.01, 20)).x))


def descend(grid: Sequence[float], attempt: Callable[[float], tuple[float, Any]]) -> tuple[float, Any]:
    """Walk the grid while the error falls. Return the best setting, and what `attempt` made of it."""
    best = np.inf, grid[0], None
    for setting in grid:
        error, made = attempt(setting)
        if error >= best[0]:
            break
        best = error, setting, made
    return best[1:]


def chains(folder: Path, limit: int | None, grid: Sequence[float]) -> dict[str, tuple[dict, Predictions]]:
    """Train on fold 1 of OCR, choose λ by the Brier score on fold 0, and test on fold 2."""
    pixels, labels, folds = data.ocr(folder)
    train, val, test = (
        ([features.with_bias(pixels[i]) for i in chosen], [labels[i] for i in chosen])
        for chosen in (np.flatnonzero(folds == fold)[:limit] for fold in (1, 0, 2))
    )
    graph = dalcrf.batch([dalcrf.chain(word) for word in train[0]])

    results = {}
    for name, family in {"Exact likelihood": dalcrf.Exact, **ENTROPIES}.items():
        # The quadratic TRW entropy of an edge is about K² times Gini's.
        entropy = family(LETTERS**-2.0 if family is dalcrf.QuadraticTRW else 1.0)

        def fitted(strength: float, entropy: dalcrf.Entropy = entropy) -> tuple[float, dalcrf.FitResult]:
            options = {"num_labels": LETTERS, "regularization": strength, "entropy": entropy}
            result = dalcrf.fit(graph, np.concatenate(train[1]), max_epochs=200, **options)
            return predictions(result.model, val).brier(), result

        strength, result = descend(
            grid if family in (dalcrf.Exact, dalcrf.Shannon) else [3 * x for x in grid], fitted
        )
        cells = {"λ": strength, "epochs": int(result.epochs), "gap": f"{result.gap / result.primal:.0e}"}
        results[name] = cells, predictions(result.model, test)
        if name in ENTROPIES:
            results[f"{name}, rescaled"] = {}, predictions(rescaled(result.model, val), test)
    return results


def grids(count: int, strengths: Sequence[float]) -> list[dict[str, Any]]:
    """Learn from 6×6 grids drawn from a Potts CRF with 3 labels, whose loops `Exact` can sum over."""
    rng, edges = np.random.default_rng(0), dalcrf.grid_edges(6, 6)
    splits = []
    for seed, size in enumerate((count, 2 * count, 10 * count)):
        graph = dalcrf.batch(dalcrf.Graph(own, edges) for own in rng.normal(size=(size, 36, 3)))
        labels = dalcrf.sample(graph.node_features, 0.8 * np.eye(3), graph.edges, key=jax.random.key(seed))
        splits.append((graph, np.asarray(labels[0])))

    def judged(model: dalcrf.Model, graph: dalcrf.Graph, labels: np.ndarray) -> Predictions:
        marginals = np.asarray(dalcrf.marginals(model, graph, tolerance=1e-4), float)
        return Predictions(marginals, marginals.argmax(1), labels)

    truth = dalcrf.Model(np.eye(3)[None], 0.8 * np.eye(3)[None, None], dalcrf.Exact())
    rows = [{"model": "the true CRF"} | judged(truth, *splits[2]).row()]
    for name, family in {"Exact": dalcrf.Exact, "TreeReweighted": dalcrf.TreeReweighted, **ENTROPIES}.items():
        models = {
            own: dalcrf.fit(*splits[0], entropy=family(), regularization=own).model for own in strengths
        }
        best = min(strengths, key=lambda own, models=models: judged(models[own], *splits[1]).brier())
        rows.append({"model": name, "λ": best} | judged(models[best], *splits[2]).row())
    return rows


def network_errors(
    path: Path, strengths: Sequence[float], sweeps: int
) -> dict[tuple[str, float], np.ndarray]:
    """Give each (method, γ) its mean total variation, its log Z error per node, and whether it converged."""
    network, (truth, log_partition) = dalcrf.io.read_uai(path), data.uai_solution(path)
    answers = {
        ("Bethe", 0): references.belief_propagation(*network, max_sweeps=sweeps),
        ("Tree-reweighted", 0): references.tree_reweighted(*network, max_sweeps=2 * sweeps),
        ("Gibbs", 0): (references.gibbs(*network, sweeps=sweeps), np.nan, np.nan),
    }
    for name, family in ENTROPIES.items():
        for strength in strengths:
            out = dalcrf.infer(*network, entropy=family(strength), max_epochs=sweeps)
            answers[name, strength] = np.asarray(out.nodes), float(out.value), bool(out.converged)
    return {
        method: np.array(
            [np.abs(nodes - truth).sum() / 2 / len(truth), (value - log_partition) / len(truth), done]
        )
        for method, (nodes, value, done) in answers.items()
    }


def network_rows(errors: dict[str, dict]) -> list[dict[str, Any]]:
    """Average per family. An entropy gets two rows: γ = 1, and the γ with the best marginals elsewhere."""
    kinds = np.array([name.split("_")[0] for name in errors])
    table = {
        method: np.array([own[method] for own in errors.values()]) for method in next(iter(errors.values()))
    }

    def row(title: str, methods: list[tuple[str, float]]) -> dict[str, Any]:
        cells, converged = {"method": title}, 0
        for kind in np.unique(kinds):
            method = min(methods, key=lambda method: table[method][kinds != kind, 0].sum())
            distance, excess, done = table[method][kinds == kind].T
            cells[kind] = f"{distance.mean():.3f} / {excess.mean():+.3f}".removesuffix(" / +nan")
            cells[kind] += f" (γ = {method[1]:g})" * (len(methods) > 1)
            converged += done.sum()
        return cells | {"converged": f"{converged:.0f} of {len(kinds)}" if np.isfinite(converged) else ""}

    rows = [row(method[0], [method]) for method in table if method[0] not in ENTROPIES]
    for name in ENTROPIES:
        rows += [
            row(f"{name}, γ = 1", [(name, 1.0)]),
            row(f"{name}, tuned", [m for m in table if m[0] == name]),
        ]
    return rows


def plot(results: dict[str, tuple[dict, Predictions]], errors: dict[str, dict]) -> Figure:
    """Draw reliability on OCR, and the mean error of the marginals on the UAI networks against γ."""
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    colours = {"Exact likelihood": "black"} | {name: f"C{i}" for i, name in enumerate(ENTROPIES)}
    for name, colour in colours.items():
        left.plot(*results[name][1].reliability(), "o-", ms=3, color=colour, label=name)
    left.axline((1, 1), slope=1, color="grey", lw=0.5)
    left.set(title="OCR test letters", xlabel="largest marginal", ylabel="accuracy")

    means = {m: np.mean([own[m][0] for own in errors.values()]) for m in next(iter(errors.values()))}
    for index, name in enumerate(dict.fromkeys(name for name, _ in means)):
        if name in ENTROPIES:
            points = [(strength, error) for (own, strength), error in means.items() if own == name]
            right.semilogx(*np.transpose(points), "o-", ms=3, color=colours[name], label=name)
        else:
            right.axhline(means[name, 0], ls="--", color=f"C{index + 3}", label=name)
    right.set(title="UAI networks", xlabel="γ", ylabel="mean total variation", ylim=(0, None))
    left.legend(frameon=False)
    right.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def main(argv: list[str] | None = None) -> None:
    arguments = records.parser(__doc__).parse_args(argv)
    folder, paths = arguments.data, data.uai_networks(arguments.data)
    limit, grid, strengths, sweeps = None, (3.0, 1.0, 0.3, 0.1), (0.1, 0.3, 1.0, 3.0), 1000
    if arguments.quick:
        limit, grid, strengths, sweeps, paths = 10, (3.0,), (0.3, 1.0), 50, paths[:1]
    results = records.measured(arguments, "chains", lambda: chains(folder, limit, grid))
    errors = records.measured(
        arguments, "networks", lambda: {path.stem: network_errors(path, strengths, sweeps) for path in paths}
    )
    cli.print_table({"model": name} | own.row() | cells for name, (cells, own) in results.items())
    print("\nLearning on grids:\n")
    cli.print_table(
        records.measured(
            arguments, "grids", lambda: grids(*((1, (1,)) if arguments.quick else (20, (10, 1, 0.1))))
        )
    )
    print("\nMean total variation of the marginals / error of log Z per node:\n")
    cli.print_table(network_rows(errors))
    cli.save_figure(plot(results, errors), arguments.out, "relaxation")


if __name__ == "__main__":
    main()
