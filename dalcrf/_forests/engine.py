"""The engine that infers exactly on forests, by one pass of messages each way."""

import jax
import jax.numpy as jnp
from jax import Array

from dalcrf._data.arrays import (
    FORBIDDEN,
    Mask,
    PerClique,
    Scalar,
    as_array,
    cliques_first,
    constant,
    divide,
    pad_rows,
    scale,
)
from dalcrf._forests.schedule import FixedCount, Schedule, ordered_scores
from dalcrf._forests.sum_product import Forest, forest_gradient, forest_value, log_marginals, sum_product
from dalcrf._method.pair_scores import Tabled
from dalcrf._planning.scores import Scores
from dalcrf._planning.task import Task, require_tables
from dalcrf._runtime.engine import HOST, Backend, Engine, Request, Solution, Wanted


class ForestEngine(Engine):
    """Infers under the entropies of whole graphs, which on a forest are all exact."""

    schedule: Schedule = None  # type: ignore[assignment]

    def plan_inference(self, backend: Backend, task: Task, wanted: Wanted) -> "ForestEngine":
        _, plan = backend.prepare(ordered_scores, constant(task))
        if wanted is not Wanted.VALUE:
            require_tables(len(plan.edge), task.num_labels, task.dtype)
        if wanted is Wanted.LOGARITHMS and backend is not HOST:
            plan = plan.replace(chunks=FixedCount(plan.chunks))
        return ForestEngine(plan)

    def maximum(self, backend: Backend, task: Task, request: Request) -> Solution:
        plan = self.schedule
        scores = Scores.of(task).padded(len(plan.root), len(plan.slot))
        weight = pad_rows(task.weight, len(plan.root))
        solved = backend.call(_solve, plan, scores, weight, task.entropy.strength, request)
        value, tables, infeasible = jax.tree.map(as_array, solved)
        return Solution(
            value=value,
            tables=[rows[: len(group)] for rows, group in zip(tables, task.cliques, strict=False)],
            components=plan.root[: task.num_nodes],
            infeasible=infeasible[: task.num_nodes],
        )


def _solve(
    plan: Schedule, scores: Scores, weight: PerClique, strength: Scalar, request: Request
) -> tuple[Scalar, list[Array], Mask]:
    """Return the maximum, the wanted marginals, and a mark on a node of each tree that allows nothing."""
    forest = Forest(plan, scale(scores.nodes, 1 / strength), plan.arrange(scores.pairs.scaled(1 / strength)))
    beliefs = None
    if request.wanted is Wanted.TABLES:
        beliefs = sum_product(constant(forest))
        by_slot = jnp.broadcast_to(forest.pairs.tables(), (*forest.pairs.table, len(plan.edge)))
        by_table = forest_gradient(forest.replace(pairs=Tabled(by_slot)), jnp.ones_like(weight), beliefs)
        tables = [by_table.nodes, cliques_first(by_table.pairs.tables()[..., plan.slot])]
    gradient = forest_gradient(forest, weight, beliefs)
    if request.wanted is Wanted.VALUE:
        tables = []
    elif request.wanted is Wanted.NODES:
        tables = [divide(gradient.nodes, weight[:, None])]
    elif request.wanted is Wanted.LOGARITHMS:
        tables = [log_marginals(forest)]
    return strength * forest_value(forest, weight, gradient), tables, gradient.values < FORBIDDEN / 2
