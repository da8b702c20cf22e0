"""The engine that infers exactly on forests, and learns under `TreeReweighted` on any graph."""

import jax
import numpy as np

from dalcrf._data.arrays import as_array, constant, pad_rows
from dalcrf._data.pytree import static
from dalcrf._data.shapes import Count, NodeRows, Scalar, Tensor, Weights
from dalcrf._kernels.pair_scores import PairScores
from dalcrf._kernels.platforms import runs_on_accelerator
from dalcrf._kernels.tables import FORBIDDEN, cliques_first
from dalcrf._method.layout import Snapshot, require_room
from dalcrf._method.problem import State
from dalcrf._method.scores import Scores
from dalcrf._method.task import Task
from dalcrf._runtime import driver
from dalcrf._runtime.backends import HOST, Backend
from dalcrf._runtime.engine import Engine, Maximum, Multipliers, Request, Start, Wanted
from dalcrf._runtime.placement import Placement, mesh_advice
from dalcrf._runtime.status import RUNNING, Status
from dalcrf._runtime.threads import one_blas_thread
from dalcrf._trees.fit_derivative import at_optimum
from dalcrf._trees.inference_derivative import log_partition, marginals
from dalcrf._trees.packing import Packing, pack
from dalcrf._trees.passing import pass_messages, prepare
from dalcrf._trees.problem import tree_problem
from dalcrf._trees.schedule import Schedule
from dalcrf._trees.sdca import Iterate, TreeSDCA, start
from dalcrf._trees.sum_product import Beliefs, Field, edge_tables, sum_product

# NumPy is chosen while what it loses in an epoch is below this share of the time that XLA takes to compile.
_SPARE_SECONDS = 0.08
_PER_CHUNK, _PER_PAIR = 2.5e-4, 2e-8
_THREADED_PRODUCT = 30_000_000  # On fewer multiplications than this, BLAS's threads only spin.


class TreeEngine(Engine):
    """Infers by one pass of messages each way, and learns by SDCA on whole examples.

    Attributes:
        proximal: The first σ of a fit.
        blocks: The most blocks to cut its examples into.
        packing: The plan of a fit.
        schedule: The plan of an inference.
    """

    proximal: Scalar | None = None
    blocks: int | None = static(default=None)
    packing: Packing | None = None
    schedule: Schedule | None = None

    def plan_fit(self, task: Task, placement: Placement, warm: Snapshot | None, copies: int) -> Engine:
        # No edge keeps a table. `pack` checks that there is room for those of one block.
        sizes = task.sizes()
        on_edges = sizes.itemsize * sizes.edges * (3 * sizes.features[1] + 32)
        sizes.require(
            sizes._replace(edges=0).memory(copies) + on_edges,
            "Use fewer labels or features." + mesh_advice(),
        )
        shared = placement.backend.bucketed and placement.mesh is None
        return self.replace(packing=pack(task, self.blocks, placement.devices, placement.largest, shared))

    def start(self, task: Task, placement: Placement, warm: Snapshot | None) -> Start:
        assert self.packing is not None
        solver = TreeSDCA(self.proximal)
        weights = placement.warm_weights(warm)
        devices = placement.devices
        problem = tree_problem(placement.alike(task), self.packing)
        layout = task.sizes().whole()

        def snapshot(state: Iterate) -> Snapshot:
            return State(None, None, None, placement.fetch(state.weights)), layout

        if (
            placement.backend is HOST
            and placement.mesh is None
            and _sooner_in_numpy(self.packing, task.num_labels)
        ):
            problem = problem.in_numpy()
            small = problem.blocks[0].nodes.matrix.size * task.num_labels < _THREADED_PRODUCT  # type: ignore[index, union-attr]
            state = start(problem, solver, jax.tree.map(as_array, weights))
            advance = one_blas_thread()(driver.advance_in_numpy) if small else driver.advance_in_numpy
            return Start(solver, problem, state, snapshot, advance)
        sums = placement.add_up(
            {name: getattr(problem, name) for name in ("gram", "raw_gram", "edge_weight")}
        )
        shares = [jax.tree.map(lambda a, at=at: a[at::devices], problem.blocks) for at in range(devices)]
        problem = placement.spread(
            [problem.replace(blocks=own, axis=placement.axis, **sums) for own in shares]
        )
        state = placement.call(start, problem, solver, placement.spread([weights] * devices))
        return Start(solver, problem, state, snapshot, placement.advance)

    def optimum(
        self, task: Task, state: Iterate, snapshot: Snapshot, bounds: Tensor, spare_epochs: Count
    ) -> tuple[Tensor, Weights]:
        assert self.packing is not None
        return at_optimum(task, self.packing, state._replace(weights=snapshot[0].weights), bounds)

    def plan_inference(self, backend: Backend, task: Task, wanted: Wanted) -> Engine:
        plan = backend.prepare(prepare, constant(task))[1]
        edges = 0 if wanted is Wanted.VALUE else len(plan.edge)
        require_room(edges, task.num_labels, task.weight.dtype)
        return self.replace(schedule=plan)

    def maximum(
        self, backend: Backend, task: Task, request: Request, verdict: Count, wanted: Wanted
    ) -> Maximum:
        plan = self.schedule
        xp = backend.xp
        strength = task.entropy.strength
        assert plan is not None
        size = task.graph.num_nodes
        count = task.graph.num_edges
        labels = task.num_labels
        scores = Scores.of(task).padded(len(plan.root), len(plan.slot))
        weight = pad_rows(task.weight, len(plan.root))
        field = Field.of(plan, scores.nodes, scores.pairs, strength)
        beliefs = pass_messages(backend, _beliefs, plan, *constant((field.nodes, field.pairs)), passes=4)

        nodes = edges = None
        if wanted is not Wanted.VALUE:
            nodes = beliefs.nodes.T
            edges = edge_tables(constant(field), beliefs)
            if backend is not HOST:
                nodes, edges = marginals(field, beliefs, edges)
            nodes = nodes[:size]
            edges = cliques_first(plan.collect(edges))[:count]
        zero = np.zeros((), weight.dtype)
        return Maximum(
            nodes=nodes,
            edges=edges,
            multipliers=Multipliers(
                xp.zeros((count * (wanted is not Wanted.VALUE), 2, labels), weight.dtype)
            ),
            value=strength * backend.differentiable(log_partition)(field, weight, beliefs),
            is_bound=False,
            gap=zero,
            residual=zero,
            unrepaired=zero,
            epochs=np.int32(0),
            status=xp.where(verdict == RUNNING, np.int32(Status.CONVERGED), verdict),
            components=plan.root[:size],
            infeasible=beliefs.values[:size] < FORBIDDEN / 2,
        )


def _beliefs(plan: Schedule, nodes: NodeRows, pairs: PairScores) -> Beliefs:
    return sum_product(Field(plan, nodes, pairs))


def _sooner_in_numpy(packing: Packing, labels: int) -> bool:
    """Say whether NumPy would finish before XLA. On chains with one table it is the faster per node."""
    plan = packing.schedule
    if plan is None or runs_on_accelerator():
        return False
    if plan.lanes and packing.alike:
        return True
    return plan.chunks.sum() * _PER_CHUNK + plan.edge.size * labels**2 * _PER_PAIR < _SPARE_SECONDS
