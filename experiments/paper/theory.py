"""Check the theory of IDAL in float64: a linear rate in μ and ξ, where a soft penalty stops short."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

import dalcrf
from dalcrf.ops import Objective, State
from experiments.common import cli, records
from experiments.paper.baselines import SoftSDCA

WINDOW = 1e-2, 1e-9
"""Rates are fitted while the squared distance falls from the first of these to the second."""


class Run(NamedTuple):
    """A solver's settings, its squared distances after each multiplier step, and its last gap."""

    solver: dalcrf.ScalarIDAL
    tables: np.ndarray
    multipliers: np.ndarray
    gap: float

    @property
    def passes(self) -> np.ndarray:
        return self.solver.passes * np.arange(1, len(self.tables) + 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Recorded:
    """A solver that sends the tables and multipliers of each step to `trail`."""

    solver: dalcrf.ScalarIDAL
    trail = []  # Shared, so that all penalties use one compiled program.

    @property
    def passes(self) -> float:
        return self.solver.passes

    def init(self, objective: Objective, state: State) -> State:
        return self.solver.init(objective, state)

    def step(self, objective: Objective, state: State, key: jax.Array) -> State:
        state = self.solver.step(objective, state, key)
        jax.debug.callback(Recorded.keep, state.nodes, state.edges, state.multipliers)
        return state

    @classmethod
    def keep(cls, nodes: Any, edges: Any, multipliers: Any) -> None:
        cls.trail.append((np.append(nodes, edges), np.array(multipliers).ravel()))


def trajectory(solver: dalcrf.ScalarIDAL, max_passes: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Fit two 5×5 Potts grids, with λ = 10 and γ = 1. Return μ and ξ after each step, and the last gap."""
    features, labels = dalcrf.datasets.make_potts_grids(2, shape=(5, 5), num_labels=3, num_features=3)
    graph = dalcrf.batch([dalcrf.grid(grid.astype(float)) for grid in features])
    Recorded.trail.clear()
    options = {"regularization": 10.0, "tolerance": 1e-13, "max_epochs": max_passes}
    result = dalcrf.fit(graph, labels.ravel(), solver=Recorded(solver), **options)
    jax.effects_barrier()
    return *map(np.array, zip(*Recorded.trail, strict=True)), float(result.gap)


def measure(panels: dict[str, list[dalcrf.ScalarIDAL]], max_passes: int) -> dict[str, list[Run]]:
    """Measure μ against a certified optimum, and ξ, which is not unique, against each run's own limit."""

    def run(solver: dalcrf.ScalarIDAL) -> Run:
        tables, multipliers, gap = trajectory(solver, max_passes)
        distances = tables - reference[-1], multipliers - multipliers[-1]
        return Run(solver, *((difference**2).sum(axis=1) for difference in distances), gap)

    with jax.enable_x64():
        reference, _, gap = trajectory(dalcrf.ScalarIDAL(0.3), 5000)
        if gap > WINDOW[1] / 10:
            raise RuntimeError(f"The reference may be {gap:.1e} from the optimum, in squared distance.")
        return {title: [run(solver) for solver in solvers] for title, solvers in panels.items()}


def rate(passes: np.ndarray, distances: np.ndarray) -> tuple[float, float]:
    """Fit a line to the logarithm. Return the passes per factor of 10, and R²."""
    inside = (distances < WINDOW[0]) & (distances > WINDOW[1])
    x, y = passes[inside], np.log10(distances[inside])
    return -1 / np.polyfit(x, y, 1)[0], np.corrcoef(x, y)[0, 1] ** 2


def row(run: Run) -> dict[str, Any]:
    """Summarise a run. One that did not converge has no limit for ξ, and gets no rate."""
    cells = {"solver": type(run.solver).__name__, "ρ": run.solver.penalty, "inner passes": run.solver.passes}
    cells |= {"last ‖μ − μ*‖²": f"{run.tables[-1]:.1e}", "last gap": f"{run.gap:.1e}"}
    if run.tables[-1] < WINDOW[1]:
        for name, distances in {"μ": run.tables, "ξ": run.multipliers}.items():
            passes, fit = rate(run.passes, distances)
            cells |= {f"{name}: passes per decade": f"{passes:.1f}", f"{name}: R²": f"{fit:.3f}"}
    return cells


def plot(panels: dict[str, list[Run]]) -> Figure:
    """Draw the distances against passes: μ in solid lines, and ξ in dotted ones."""
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for axes, (title, runs) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        for run in runs:
            label = f"ρ = {run.solver.penalty:g}, {run.solver.passes:g} inner"
            (line,) = axes.semilogy(run.passes, run.tables, label=label)
            if run.tables[-1] < WINDOW[1]:
                axes.semilogy(run.passes, run.multipliers, ":", color=line.get_color())
        axes.set(title=title, xlabel="passes", ylim=(WINDOW[1] / 10, 1e3))
        axes.set_ylabel("‖μ − μ*‖² (solid), ‖ξ − ξ*‖² (dotted)")
        axes.legend(fontsize=8, frameon=False)
        axes.label_outer()
    return figure


def main(argv: list[str] | None = None) -> None:
    arguments = records.parser(__doc__).parse_args(argv)
    inner, penalties = (
        ((1,), (1.0,)) if arguments.quick else ((0.25, 0.5, 1, 2, 8), (10.0, 3.0, 1.0, 0.3, 0.1))
    )
    solvers = {
        "IDAL: inner passes": [dalcrf.ScalarIDAL(1.0, passes=passes) for passes in inner],
        "IDAL: penalty": [dalcrf.ScalarIDAL(penalty) for penalty in penalties],
        "Soft penalty": [SoftSDCA(penalty) for penalty in (1.0, 0.1, 0.01)],
    }
    panels = records.measured(arguments, "theory", lambda: measure(solvers, 500 if arguments.quick else 5000))
    cli.print_table(row(run) for runs in panels.values() for run in runs)
    cli.save_figure(plot(panels), arguments.out, "theory")


if __name__ == "__main__":
    main()
