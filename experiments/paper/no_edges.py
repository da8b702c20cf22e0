"""Race eight first-order methods on multinomial logistic regression of the OCR letters."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression

from experiments.common import cli, data, features
from experiments.paper.logistic_solvers import METHODS, Method, Problem, State, gradient, objective, start

TARGET = 1e-6
BLOWN_UP = 1e3


class Run(NamedTuple):
    """A step size, and the error (P − P*) / (P(0) − P*) after each number of passes."""

    step: float
    passes: np.ndarray
    errors: np.ndarray

    @property
    def cost(self) -> tuple[float, float, float]:
        """Order runs by their passes to the target, then by their last error, and blow-ups by their step."""
        error = self.errors[-1]
        return self.passes[-1] if error <= TARGET else np.inf, min(error, BLOWN_UP), self.step


def smoothness(x: np.ndarray) -> tuple[float, float]:
    """Bound the curvature of any one example's loss, and that of the mean loss."""
    return (x**2).sum(axis=1).max() / 2, np.linalg.norm(x, 2) ** 2 / (2 * len(x))


def optimum(problem: Problem) -> float:
    """Return P* from scikit-learn, after checking by strong convexity that it is far inside the target."""
    x, y, regularization = map(np.asarray, problem)
    strength = float(1 / (regularization * len(x)))
    model = LogisticRegression(C=strength, fit_intercept=False, solver="newton-cg", tol=1e-11, max_iter=1000)
    weights = model.fit(x, y.argmax(axis=1)).coef_.T
    if (excess := (gradient(problem, weights) ** 2).sum() / (2 * regularization)) > TARGET / 1000:
        raise RuntimeError(f"scikit-learn's objective may be {excess:.1e} above the optimum.")
    return float(objective(problem, weights))


def run(method: Method, problem: Problem, best: float, step: float, max_passes: int) -> Run:
    """Run a method until it reaches the target, blows up or is out of passes. Every run has one seed."""
    state, examples, rng = start(problem), len(problem.features), np.random.default_rng(0)
    initial, errors = float(objective(problem, state.weights)) - best, [1.0]
    while TARGET < errors[-1] < BLOWN_UP and len(errors) * method.passes <= max_passes:
        state, value = _advance(method, problem, state, step, rng.integers(examples, size=examples))
        errors.append((float(value) - best) / initial)
    return Run(step, method.passes * np.arange(len(errors)), np.nan_to_num(errors, nan=np.inf))


def tune(method: Method, problem: Problem, best: float, step: float, max_passes: int) -> Run:
    """Double or halve the step for as long as that helps, then try a factor of √2 each way."""
    winner, tried = run(method, problem, best, step, max_passes), {0.0}
    power = 0.0
    for move in (1, -1, 0.5, -0.5) if method.has_step else ():
        while power + move not in tried:
            tried.add(power + move)
            rival = run(method, problem, best, step * 2 ** (power + move), min(max_passes, winner.cost[0]))
            if rival.cost < winner.cost:
                winner, power = rival, power + move
    return winner


def known_rates(problem: Problem) -> dict[str, tuple[str, float]]:
    """Return each method's published order of passes to the target, and its value with a constant of 1."""
    examples, logarithm = len(problem.features), -np.log(TARGET)
    each, mean = np.divide(smoothness(problem.features), problem.regularization)
    return {
        "SGD": ("κ/nε", each / examples / TARGET),
        "Gradient descent": ("κ̄ ℓ", mean * logarithm),
        "Accelerated gradient": ("√κ̄ ℓ", np.sqrt(mean) * logarithm),
        **dict.fromkeys(("SVRG", "SAG", "SAGA", "SDCA"), ("(1 + κ/n) ℓ", (1 + each / examples) * logarithm)),
        "Accelerated SDCA": ("(1 + √(κ/n)) ℓ", (1 + np.sqrt(each / examples)) * logarithm),
    }


def plot(races: dict[str, dict[str, Run]]) -> Figure:
    """Draw error against passes, with a panel per condition number."""
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, (title, runs) in zip(figure.subplots(1, len(races), sharey=True), races.items(), strict=True):
        for name, result in runs.items():
            axes.loglog(result.passes[1:], result.errors[1:], label=name, lw=2.5 if "SDCA" in name else 1.3)
        axes.set(title=title, xlabel="passes over the data", ylabel="relative error", ylim=(TARGET, 3))
        axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def main(argv: list[str] | None = None) -> None:
    arguments = cli.parser(__doc__).parse_args(argv)
    words, max_passes = (20, 10) if arguments.quick else (None, 150)
    (pixels, labels), _ = data.ocr_split(arguments.data, "small")
    x = features.with_bias(np.concatenate(pixels[:words])).astype(float)
    classes, labels = np.unique(np.concatenate(labels[:words]), return_inverse=True)
    curvature, _ = smoothness(x)

    races, rows = {}, {name: {"method": name} for name in METHODS}
    with jax.enable_x64():
        for title, ratio in {"κ = n": 1, "κ = 30n": 30}.items():
            problem = jax.device_put(Problem(x, np.eye(len(classes))[labels], curvature / (ratio * len(x))))
            best, rates = optimum(problem), known_rates(problem)
            races[title] = {n: tune(m, problem, best, 4 / curvature, max_passes) for n, m in METHODS.items()}
            for name, (step, passes, errors) in races[title].items():
                rows[name] |= {
                    "known rate": rates[name][0],
                    f"{title}: rate": f"{rates[name][1]:,.0f}",
                    f"{title}: passes": passes[-1] if errors[-1] <= TARGET else f"({errors[-1]:.0e})",
                    f"{title}: step × L": f"{step * curvature:.2g}" if METHODS[name].has_step else "",
                }
    print(f"n = {len(x)}. Passes to an error of {TARGET:g}, or in brackets the error after {max_passes}.\n")
    cli.print_table(rows.values())
    cli.save_figure(plot(races), arguments.out, "no_edges")


@functools.partial(jax.jit, static_argnums=0)
def _advance(method: Method, problem: Problem, state: State, step: float, draws: np.ndarray) -> tuple:
    state = method.round(problem, state, step, draws)
    return state, objective(problem, state.weights)


if __name__ == "__main__":
    main()
