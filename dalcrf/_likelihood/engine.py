"""The engine that learns from log Z and its gradient alone."""

import math

import numpy as np

from dalcrf._data.shapes import Mask, Scalar
from dalcrf._likelihood import lbfgs
from dalcrf._likelihood.objective import Likelihood
from dalcrf._method.layout import Snapshot
from dalcrf._method.problem import State
from dalcrf._method.task import Task
from dalcrf._runtime import driver
from dalcrf._runtime.backends import HOST
from dalcrf._runtime.engine import Engine, Start
from dalcrf._runtime.placement import Placement
from dalcrf._runtime.threads import one_blas_thread

_WEIGHT_COPIES, _TABLE_COPIES, _FEATURE_COPIES = 16, 14, 4  # Beside L-BFGS's pairs.


class LikelihoodEngine(Engine):
    """Minimises a `Likelihood` on the host. An epoch is one iteration of L-BFGS.

    Attributes:
        inference: The engine that finds log Z, or its bound, and the marginals.
        tolerance: The fit's.
        allowed: [nodes, K], the labels that each node may have had, in place of the task's.
    """

    inference: Engine
    tolerance: Scalar
    allowed: Mask | None = None

    whitens = False

    def plan_fit(self, task: Task, placement: Placement, warm: Snapshot | None, copies: int) -> Engine:
        if placement.backend is not HOST or placement.mesh is not None:
            raise ValueError(
                "Missing labels, and Exact on a graph with loops, are learned on the host: not on a mesh, "
                "and not under jit, vmap or grad. There, use fit with TreeReweighted(), or minimise loss."
            )
        sizes = task.sizes()
        graph = task.graph
        weights = sum(sizes.weights)
        varied = graph.num_edge_types * graph.edge_features.shape[1] > 1
        tables = sizes.nodes * sizes.labels + varied * sizes.edges * sizes.labels**2 + sizes.factor_entries()
        features = sizes.nodes * sizes.features[0] + sizes.edges * sizes.features[1]
        numbers = (2 * lbfgs.memory(weights) + _WEIGHT_COPIES) * weights + _TABLE_COPIES * tables
        sizes.require(
            8 * (numbers + _FEATURE_COPIES * features),
            "Use fewer labels, features or examples.",
            on_host=True,
        )
        return self

    def start(self, task: Task, placement: Placement, warm: Snapshot | None) -> Start:
        problem = Likelihood(task, self.inference, self.allowed)
        layout = task.sizes().whole()
        weights = (
            np.zeros(sum(map(math.prod, problem.shapes))) if warm is None else problem.join(warm[0].weights)
        )

        def snapshot(state: lbfgs.Iterate) -> Snapshot:
            rounded = lbfgs.model_weights(problem, state).astype(problem.dtype)
            return State(None, None, None, problem.split(rounded)), layout

        advance = one_blas_thread()(driver.advance_in_numpy)
        return Start(
            lbfgs.LBFGS(float(self.tolerance)), problem, lbfgs.start(problem, weights), snapshot, advance
        )
