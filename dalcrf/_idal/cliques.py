"""What all solvers over cliques share: the paper's problem, its state and its certificate."""

from dalcrf._data.shapes import Count
from dalcrf._method.certificate import Audit, certify
from dalcrf._method.layout import Layout, Sizes
from dalcrf._method.problem import Problem, State
from dalcrf._runtime.solver import Solver

_FEW_LABELS, _FEW_ENTRIES = 8, 2**20


class CliqueSolver(Solver[Problem, State]):
    """A solver that works on the problem as it is stored: in blocks, with the clique axis last."""

    @property
    def active(self) -> int | None:
        """The number of labels that each node keeps, if edge tables are held in slots."""
        return None

    def layout(self, sizes: Sizes) -> Layout:
        """Choose the blocks."""
        return Layout.whole(sizes.nodes, sizes.edges)

    def init(self, problem: Problem, state: State) -> State:
        """Give a starting state its memory."""
        raise NotImplementedError

    def resume(self, state: State) -> State:
        """Bring the memory in line with edge tables that have changed between two steps."""
        return state

    def certify(self, problem: Problem, state: State) -> Audit:
        return certify(problem, state)

    def review(self, problem: Problem, state: State, audit: Audit, steps: Count) -> State:
        return state.replace(weights=audit.weights)

    def brief(self, problem: Problem) -> bool:
        labels = problem.nodes.features.shape[-1]
        return labels <= _FEW_LABELS and problem.edges.weight.size * labels**2 <= _FEW_ENTRIES
