"""The two learners on whole examples."""

import math
import operator
from typing import Self

import jax
import numpy as np
from jax import Array

from dalcrf._data.arrays import Count, Mask, Scalar, Weights, as_array, constant
from dalcrf._data.pytree import static
from dalcrf._idal.solver import IDAL
from dalcrf._learning.blocks import ExampleProblem, host_blocks, stacked_blocks
from dalcrf._learning.derivative import at_optimum
from dalcrf._learning.lbfgs import LBFGS, LBFGSState, model_weights, pairs_to_keep, start_lbfgs
from dalcrf._learning.likelihood import Likelihood
from dalcrf._learning.oracles import EngineOracle, LoopOracle
from dalcrf._learning.packing import Packing, in_one_block, pack
from dalcrf._learning.sdca import ExampleSDCA, SDCAState, start_sdca
from dalcrf._planning.blocks import Snapshot
from dalcrf._planning.task import TABLE_COPIES, Task
from dalcrf._runtime import driver
from dalcrf._runtime.engine import TRACE, Engine
from dalcrf._runtime.host import one_blas_thread
from dalcrf._runtime.placement import Learner, Placement, Start, mesh_advice

_THREADED_PRODUCT = 30_000_000  # On fewer multiplications than this, BLAS's threads only spin.
_WEIGHT_COPIES, _TABLE_COPIES, _FEATURE_COPIES = 16, 14, 6  # That L-BFGS holds beside its pairs.


class SDCALearner(Learner):
    """Learns by SDCA on blocks of examples, on any device and in a trace.

    Attributes:
        settings: The user's.
        engine: If given, it is the oracle, and its plan covers all examples as one block.
        in_chains: Whether the examples of every process are chains.
        in_numpy: Whether those are learned in NumPy, which needs them to have one table.
    """

    settings: IDAL
    engine: Engine | None = None
    in_chains: bool = static(default=False)
    in_numpy: bool = static(default=False)
    packing: Packing = None  # type: ignore[assignment]

    def plan_fit(self, task: Task, placement: Placement, warm: Snapshot | None, copies: int) -> Self:
        if self.engine is None:
            blocks = self.settings.blocks
            packing = placement.backend.prepare(
                lambda _, task: pack(task, placement, blocks, self.in_chains, self.in_numpy), constant(task)
            )
        elif placement.mesh is None:
            packing = in_one_block(task, EngineOracle.of(self.engine, TRACE, constant(task)))
        else:
            raise ValueError(
                "Exact on a graph with loops is not learned on a mesh. There, use TreeReweighted()."
            )
        labels = task.num_labels
        numbers = 5 * copies * task.num_nodes * labels + 12 * task.num_weights
        numbers += sum(len(group) * (3 * group.width + 32) for group in task.cliques)
        if isinstance(packing.oracle, LoopOracle) or packing.feature_rows[1].shape[1] > 1:
            # No edge keeps a table, but a step forms those of one block.
            blocks, edges = packing.rows[1].shape
            numbers += edges * labels * (TABLE_COPIES * labels * placement.devices + 4 * blocks)
        advice = "Use fewer labels or features, or cut the examples into smaller ones." + mesh_advice()
        task.require_memory(numbers, advice, on_host=self.in_numpy)
        return self.replace(packing=packing)

    def start(self, task: Task, placement: Placement, warm: Snapshot | None) -> Start:
        solver = ExampleSDCA(self.settings.proximal)
        weights = placement.warm_weights(warm)
        advance = placement.advance
        if self.in_numpy:
            problem = ExampleProblem.of(task, host_blocks(task, self.packing, narrow=True))
            state = start_sdca(problem, solver, jax.tree.map(as_array, weights))
            small = problem.blocks[0].features[0].matrix.size * task.num_labels < _THREADED_PRODUCT
            advance = one_blas_thread()(driver.advance_in_numpy) if small else driver.advance_in_numpy
        else:
            problem = ExampleProblem.of(task, stacked_blocks(placement.alike(task), self.packing))
            sums = placement.add_up(
                {name: getattr(problem, name) for name in ("gram", "raw_gram", "group_weight")}
            )
            devices = placement.devices
            shares = [
                jax.tree.map(operator.itemgetter(slice(at, None, devices)), problem.blocks)
                for at in range(devices)
            ]
            problem = placement.spread(
                [problem.replace(blocks=share, axis=placement.axis, **sums) for share in shares]
            )
            state = placement.call(start_sdca, problem, solver, placement.spread([weights] * devices))
        return Start(
            solver=solver,
            problem=problem,
            state=state,
            snapshot=lambda state: Snapshot.of_weights(task, placement.fetch(state.weights)),
            advance=advance,
        )

    def optimum(
        self, task: Task, state: SDCAState, snapshot: Snapshot, bounds: Array, spare_epochs: Count
    ) -> tuple[Array, Weights]:
        return at_optimum(task, self.packing, snapshot.state.weights, state.blocks[1], bounds)


class LBFGSLearner(Learner):
    """Minimises a `Likelihood` from the host. An epoch is one iteration of L-BFGS.

    Attributes:
        engine: The one that finds log Z, or its bound, and the marginals. Chains with one table need none.
        tolerance: The fit's.
        allowed: [nodes, K], the labels that each node may have had, in place of the task's.
    """

    engine: Engine | None
    tolerance: Scalar
    allowed: Mask | None = None

    whitens = False

    def plan_fit(self, task: Task, placement: Placement, warm: Snapshot | None, copies: int) -> Self:
        if placement.mesh is not None:
            raise ValueError("Missing labels are not learned on a mesh. There, minimise loss with allowed=.")
        numbers = (2 * pairs_to_keep(task.num_weights) + _WEIGHT_COPIES) * task.num_weights
        for group in task.cliques:
            varies = group is task.cliques[0] or math.prod(group.shape[:2]) > 1 or len(group.table) > 2
            numbers += len(group) * (_FEATURE_COPIES * group.width + varies * _TABLE_COPIES * group.entries)
        task.require_memory(
            8 / task.dtype.itemsize * numbers, "Use fewer labels, features or examples.", on_host=True
        )
        return self

    def start(self, task: Task, placement: Placement, warm: Snapshot | None) -> Start:
        problem = Likelihood(task, self.engine, self.allowed)
        weights = np.zeros(task.num_weights) if warm is None else problem.join(warm.state.weights)

        def snapshot(state: LBFGSState) -> Snapshot:
            return Snapshot.of_weights(task, problem.split(model_weights(problem, state).astype(task.dtype)))

        return Start(
            solver=LBFGS(float(self.tolerance)),
            problem=problem,
            state=start_lbfgs(problem, weights),
            snapshot=snapshot,
            advance=one_blas_thread()(driver.advance_in_numpy),
        )
