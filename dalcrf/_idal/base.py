"""What all solvers over cliques share, and how many blocks `IDAL` cuts a problem into."""

import math

from dalcrf._data.shapes import Count
from dalcrf._method.certificate import Audit, certify
from dalcrf._method.problem import Problem, State
from dalcrf._planning.blocks import Blocks, Layout
from dalcrf._planning.task import Group, Task, bucket, buckets
from dalcrf._runtime.driver import Solver

_FEW_LABELS, _FEW_ENTRIES = 8, 2**20

# The numbers in one block. On CPU a block's temporaries should stay in the cache; an accelerator wants the
# largest blocks whose temporaries are still small beside its memory.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 100_000, 30_000_000
_SMALL = 1024  # So few cliques take longer to compile than to solve, and are always padded.
_FEW_NUMBERS = 1 << 21  # Up to so many, spare blocks cost little memory, and so may be many.
_LARGE_TABLE = 2_000  # A few tables with more entries are not padded.


class CliqueSolver(Solver[Problem, State]):
    """A solver that works on the problem as it is stored: in blocks, with the clique axis last."""

    @property
    def active(self) -> int | None:
        """The number of labels that each node keeps, if edge tables are held in slots."""
        return None

    def layout(self, task: Task, *, bucketed: bool, accelerator: bool) -> Layout:
        """Choose the blocks. If they are `bucketed`, problems of nearly one size share a compiled program."""
        return Layout.whole(task)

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


def choose_layout(
    task: Task,
    blocks: int | None = None,
    kept: int | None = None,
    *,
    bucketed: bool = False,
    accelerator: bool = False,
) -> Layout:
    """Cut the nodes and each group into `blocks` blocks each, or choose how many. `kept` is R, with slots."""

    def entries(group: Group) -> int:
        return kept ** len(group.table) if kept else group.entries

    def cut(group: Group, slots: int) -> Blocks:
        numbers = slots * entries(group)
        number = min(
            math.ceil(numbers / (_ACCELERATOR_BLOCK if accelerator else _CPU_BLOCK)), max(slots // 64, 1)
        )
        if weights := math.prod(group.shape):
            # Blocks that share weights take longer steps the more of them there are, but each step also
            # touches every weight, and on an accelerator it waits for the launch of some dozens of kernels.
            number = max(number, min(slots // 32, 2 if accelerator else 16))
            number = min(number, max(numbers * group.width // (4 * weights), 4))
        return Blocks.of(slots, blocks or number)

    def blocks_of(group: Group, room: int) -> Blocks:
        count = len(group)
        if count == 0 or (entries(group) > _LARGE_TABLE and count < bucket(1)):
            room = max(count, 1)
        elif not bucketed or blocks:
            room = bucket(count) if count <= _SMALL else count
        elif cut(group, room).number > 1 and not accelerator:
            # All problems with this room get one shape, whose blocks suit those that fill the usual share.
            usual = cut(group, int(room * (0.7 if few else 0.96)))
            number = math.ceil(count / usual.size)
            return usual._replace(cliques=count, number=number, spare=math.ceil(room / usual.size) - number)
        return cut(group, room)._replace(cliques=count)

    counts = [*map(len, task.cliques)]
    few = sum(len(group) * (entries(group) + group.width) for group in task.cliques) <= _FEW_NUMBERS
    rooms = buckets(*counts) if few else [bucket(count, bits=4) for count in counts]
    return Layout.of(map(blocks_of, task.cliques, rooms))
