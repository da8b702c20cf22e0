"""Tune λ on Yeast by the gradient of a validation loss through `fit`, and by a 12-point grid."""

import time
from typing import NamedTuple

import jax
import numpy as np
import scipy.optimize

import dalcrf
from experiments.common import cli, data, features

GRID = np.linspace(-1, 4.5, 12)  # log₁₀ λ
TOLERANCE = 1e-4


class Split(NamedTuple):
    """Genes as one graph, and a binary label for each node."""

    graph: dalcrf.Graph
    labels: np.ndarray


def as_split(x: np.ndarray, y: np.ndarray) -> Split:
    """Join each gene's labels in a ring. Every label, and every pair in the ring, has its own weights."""
    genes, labels = y.shape
    types = np.tile(np.arange(labels), genes)
    nodes = np.arange(y.size).reshape(y.shape)
    edges = np.stack([nodes.ravel(), np.roll(nodes, -1, axis=1).ravel()], axis=1)
    graph = dalcrf.Graph(
        features.with_bias(x).repeat(labels, axis=0), edges, node_types=types, edge_types=types
    )
    return Split(graph, y.ravel())


def validation_loss(exponent: float, train: Split, validation: Split) -> tuple[jax.Array, dalcrf.FitResult]:
    """Fit at λ = 10^exponent. Return the loss per validation node, and the fit."""
    result = dalcrf.fit(*train, num_labels=2, regularization=10.0**exponent, tolerance=TOLERANCE)
    scores = dalcrf.scores(result.model, validation.graph)
    loss = dalcrf.loss(*scores, validation.graph.edges, validation.labels, tolerance=TOLERANCE)
    return loss / len(validation.labels), result


class Trial(NamedTuple):
    """One fit. Trials compare by their validation loss."""

    loss: float
    exponent: float
    result: dalcrf.FitResult


def by_grid(train: Split, validation: Split) -> list[Trial]:
    """Fit at each point of the grid."""
    runs = [validation_loss(exponent, train, validation) for exponent in GRID]
    return [Trial(float(loss), exponent, result) for exponent, (loss, result) in zip(GRID, runs, strict=True)]


def by_gradient(train: Split, validation: Split) -> list[Trial]:
    """Run BFGS from the default λ = 1, until a tenfold change of λ would move the loss by under 0.002."""
    evaluate, trials = jax.jit(jax.value_and_grad(validation_loss, has_aux=True)), []

    def objective(point: np.ndarray) -> tuple[float, float]:
        (loss, result), slope = evaluate(point[0], train, validation)
        trials.append(Trial(float(loss), point[0], result))
        return float(loss), float(slope)

    scipy.optimize.minimize(
        objective, [0.0], jac=True, method="L-BFGS-B", options={"gtol": 2e-3, "maxfun": 20}
    )
    return trials


def main(argv: list[str] | None = None) -> None:
    arguments = cli.parser(__doc__).parse_args(argv)
    size = 20 if arguments.quick else 500
    (x, y), (test_x, test_y) = (data.yeast(arguments.data, split) for split in ("train", "test"))
    mean, deviation = x[: 2 * size].mean(axis=0), x[: 2 * size].std(axis=0)
    x, test_x = (x - mean) / deviation, (test_x - mean) / deviation
    train, validation = as_split(x[: 2 * size], y[: 2 * size]), as_split(x[-size:], y[-size:])
    test = as_split(test_x[:size], test_y[:size]) if arguments.quick else as_split(test_x, test_y)

    rows = []
    for name, search in {"grid": by_grid, "gradient": by_gradient}.items():
        began = time.process_time()
        trials = search(train, validation)
        seconds, best = time.process_time() - began, min(trials, key=lambda trial: trial.loss)
        predicted = dalcrf.predict(best.result.model, test.graph, method="marginal", tolerance=TOLERANCE)
        print(f"{name}: λ = {', '.join(f'{10**trial.exponent:.3g}' for trial in trials)}", flush=True)
        rows.append(
            {
                "search": name,
                "fits": len(trials),
                "converged": sum(trial.result.converged for trial in trials),
                "λ": 10**best.exponent,
                "validation loss": best.loss,
                "test accuracy": np.mean(predicted == test.labels),
                "CPU seconds": round(seconds),
            }
        )
    print()
    cli.print_table(rows)


if __name__ == "__main__":
    main()
