"""The one loop that runs every solver: a chunk of steps, a certificate, a verdict. Also what a solver is."""

import enum
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.arrays import Count, Flag, Labels, Mask, Scalar, Seed, Tensor, divide, namespace
from dalcrf._data.pytree import Pytree, public
from dalcrf._kernels.platforms import compiled
from dalcrf._kernels.sweeps import scramble
from dalcrf._method.certificate import Audit, Certificate
from dalcrf._runtime.tracing import freeze, repeat, unless_batched

RUNNING = -1

Problem = TypeVar("Problem")
State = TypeVar("State")

CHUNK = 10
"""The most multiplier steps between two certificates. Each multiple of it gets one, and a row of history."""

# A solve stops as stalled when its gap has not fallen by a hundredth for this many steps, nor in the latter
# half of the solve. One that runs out of epochs is also called stalled if its gap has not halved in as long.
_PATIENCE = 300
_FALLS = np.array([0.99, 0.5])
_SLOW = 30  # The steps after which a goal's `leniency` applies.
_IDLE = 100  # A solver that may be enlarged is, if its gap has not halved for so many steps.

_CAUTION = 1.3  # Gaps fall ever more slowly, so the steps that a trend predicts are stretched by this.
_HISTORY = "primal", "dual", "gap", "residual", "violation", "inner_gap"


@public()
class Status(enum.IntEnum):
    """Why a solve stopped. It equals its integer code, which is what a traced result holds, and its text.

    A status hashes as its integer, so to look one up in a set or dict of texts, use `str(status)`.

    Attributes:
        CONVERGED: It met the tolerance.
        OUT_OF_EPOCHS: It reached `max_epochs`.
        STALLED: The gap stopped falling.
        NON_FINITE: The numbers overflowed.
        INFEASIBLE: No labelling is allowed.
        INVALID: Traced input failed a check.

    Example:
        >>> str(Status.OUT_OF_EPOCHS), Status.CONVERGED == "converged"
        ('out of epochs', True)
        >>> str(Status.CONVERGED) in {"converged", "stalled"}
        True
    """

    CONVERGED = 0
    OUT_OF_EPOCHS = 1
    STALLED = 2
    NON_FINITE = 3
    INFEASIBLE = 4
    INVALID = 5

    def __str__(self) -> str:
        return self.name.lower().replace("non_", "non-").replace("_", " ")

    def __eq__(self, other: object) -> bool:
        return str(self) == other if isinstance(other, str) else int(self).__eq__(other)

    __ne__ = object.__ne__  # This negates `__eq__`, which that of `int` does not.

    __hash__ = int.__hash__
    __format__ = enum.Enum.__format__  # This formats the text, and that of `int` the code.


class Solver(Pytree, Generic[Problem, State]):
    """Steps on a problem and a state of its own kinds. It must define `step` and `certify`."""

    first_rate = 0.5  # The guess, before any is measured, at how much a step lowers the logarithm of the gap.
    certificate_cost = 3  # An extra certificate must promise to save this many steps.

    @property
    def passes(self) -> float:
        """The epochs that one `step` takes."""
        return 1

    def opening(self) -> Count:
        """Return the number of steps to take before the first certificate."""
        return np.int32(0)

    def step(self, problem: Problem, state: State, seed: Seed) -> State:
        """Take one outer step."""
        raise NotImplementedError

    def certify(self, problem: Problem, state: State) -> Audit:
        """Bound the optimum, trusting nothing about the state."""
        raise NotImplementedError

    def review(self, problem: Problem, state: State, audit: Audit, steps: Count) -> State:
        """Adopt the weights that the certificate is about, and learn from it, after `steps` steps in all."""
        return state

    def chunk(self, problem: Problem, state: State, steps: Callable[[Problem, State], State]) -> State:
        """Take the `steps` between two certificates."""
        return steps(problem, state)

    def pause(self, steps: Count, ahead: Count) -> Count:
        """Say how many of the steps `ahead` to take before the next certificate."""
        return ahead

    def saturated(self, problem: Problem, state: State, audit: Audit, steps: Count) -> Flag:
        """Say whether the gap cannot fall much more in the room that the state has."""
        return False

    def enlarged(self, problem: Problem) -> "Solver[Problem, State] | None":
        """Return the solver that takes over from a saturated one, if any may."""
        return None

    def adopt(self, problem: Problem, state: State) -> State:
        """Take over the state of the solver that this one was `enlarged` from."""
        return state

    def brief(self, problem: Problem) -> bool:
        """Say whether a solve takes a small part of the time that compiling it does."""
        return False


AnySolver = Solver[Any, Any]


class Goal(NamedTuple):
    """When to stop.

    Attributes:
        relative: Converged means gap ≤ relative · primal + absolute.
        absolute: See `relative`. In inference, it and `floor` have an entry for each connected component.
        residual: The largest |Aμ| that edges which cannot be repaired may keep.
        floor: No feasible point is worth less, so an upper bound below it proves that there is none.
        max_steps: The most multiplier steps to take.
        verdict: `RUNNING`, or a status that the input has already decided.
        seed: That of the random order of the steps.
        leniency: The factor by which `absolute` grows after `_SLOW` steps.
    """

    relative: Scalar
    absolute: Tensor
    residual: Scalar
    floor: Tensor
    max_steps: Count
    verdict: Count
    seed: Seed
    leniency: Scalar | float = 1.0

    def allowed_gaps(self, certificate: Certificate, steps: Count) -> Tensor:
        """Return the largest gap, or gap of each component, that meets the goal after so many steps."""
        xp = namespace(certificate, steps)
        absolute = xp.where(steps < _SLOW, self.absolute, self.leniency * self.absolute)
        allowed = self.relative * (certificate.dual + certificate.gap) + absolute
        # Where the precision leaves room for it, the bounds meet the tolerance after their own rounding too.
        rounding = certificate.primal - certificate.dual - certificate.gap
        return allowed * (1 - xp.minimum(divide(rounding, allowed.sum()), 0.5))


class Run(NamedTuple):
    """A solve in progress. The certificate is always that of the state.

    Attributes:
        best_gap: The gap when it last fell by a hundredth, and when it last halved.
        best_step: The steps at which it did.
        ahead: How many steps to take before the next certificate.
        infeasible: Marks the components whose bound is below their floor. The others are still solved.
        saturated: Whether the solver needs more slots.
    """

    state: Any
    certificate: Certificate
    steps: Count
    status: Count
    best_gap: Tensor
    best_step: Tensor
    ahead: Count
    infeasible: Mask
    saturated: Flag = np.False_

    def spare_steps(self, max_steps: Count) -> Count:
        """Return the steps that a derivative may take to settle. A solve that was cut short gets none."""
        return max_steps * (self.status == int(Status.CONVERGED))

    def at_nodes(self, components: Labels) -> Mask:
        """Mark the nodes of the `infeasible` components."""
        return self.infeasible[components] if self.infeasible.ndim else np.zeros(len(components), bool)


History = dict[str, Tensor]


def _begin(solver: AnySolver, state: Any, goal: Goal) -> Run:
    """Wrap a state that has no certificate yet. The first `advance` gives it one."""
    unknown: Scalar = np.array(np.inf, goal.relative.dtype)
    return Run(
        state=state,
        certificate=Certificate(*[unknown] * len(Certificate._fields)),
        steps=np.int32(0),
        status=np.int32(RUNNING),
        best_gap=np.full(2, unknown),
        best_step=np.zeros(2, np.int32),
        ahead=solver.opening(),
        infeasible=np.zeros(goal.floor.shape, bool),
    )


def advance(problem: Any, solver: AnySolver, goal: Goal, run: Run, first: Count, count: Count) -> Run:
    """Take steps `first` to `first + count`, at most `CHUNK` of them, then certify and judge the result."""

    def steps(problem: Any, state: Any) -> Any:
        def step(state: Any, index: Array) -> tuple[Any, None]:
            # A scan cannot stop early, and `lax.cond` would copy the tables. A loop of 0 or 1 turns does not.
            turns = (index < first + count).astype(np.int32)
            seed = goal.seed ^ scramble(index)
            return lax.fori_loop(0, turns, lambda _, state: solver.step(problem, state, seed), state), None

        return lax.scan(step, state, first + jnp.arange(CHUNK, dtype=np.int32))[0]

    state = solver.chunk(problem, run.state, steps)
    return _judge(problem, solver, goal, run._replace(state=state, steps=first + count), count)


@np.errstate(all="ignore")
def advance_in_numpy(
    problem: Any, solver: AnySolver, goal: Goal, run: Run, first: Count, count: Count
) -> Run:
    """`advance`, for a solver that also runs on NumPy arrays. It compiles nothing."""
    state = run.state
    for index in range(first, first + count):
        state = solver.step(problem, state, goal.seed ^ scramble(np.array([index])))
    return _judge(problem, solver, goal, run._replace(state=state, steps=first + count), count)


def _judge(problem: Any, solver: AnySolver, goal: Goal, run: Run, count: Count) -> Run:
    """Give a run its new certificate, `count` steps after its last, and decide whether it goes on."""
    steps = run.steps
    audit = solver.certify(problem, run.state)
    certificate = audit.certificate
    gap = certificate.gap
    xp = namespace(audit, steps)

    # The goal concerns the components that may be feasible.
    infeasible = run.infeasible | (audit.primals < goal.floor) if goal.floor.ndim else run.infeasible
    gaps = xp.where(infeasible, 0, audit.gaps)
    unrepaired = xp.where(infeasible, 0, audit.unrepaired).max()
    allowed = goal.allowed_gaps(certificate, steps)
    met = (gaps <= allowed).all() & (unrepaired <= goal.residual)

    # Components that have met their goal must not hide one that is still on its way.
    unmet = xp.where(gaps > allowed, gaps, 0).sum()
    unmet = xp.where(unmet > 0, unmet, xp.where(infeasible.any(), 0, gap) + unrepaired)
    improved = unmet < _FALLS.astype(gap.dtype) * run.best_gap
    best_step = xp.where(improved, steps, run.best_step)
    not_falling, not_halving = steps - best_step > xp.maximum(_PATIENCE, best_step)
    spent = steps >= goal.max_steps

    verdicts = [  # The first that holds is the status.
        (goal.verdict != RUNNING, goal.verdict),
        (~xp.isfinite(gap + certificate.primal), Status.NON_FINITE),
        (infeasible.any() & (met | not_falling | spent), Status.INFEASIBLE),
        (met & (gap <= allowed.sum()), Status.CONVERGED),
        (not_falling | (not_halving & spent), Status.STALLED),
        (spent, Status.OUT_OF_EPOCHS),
    ]
    status = xp.int32(RUNNING)
    for holds, verdict in reversed(verdicts):
        status = xp.where(holds, xp.int32(verdict), status)

    excess = xp.where(gaps > 0, gaps / allowed, 0).max()
    return Run(
        state=solver.review(problem, run.state, audit, steps),
        certificate=certificate,
        steps=steps,
        status=status,
        best_gap=xp.where(improved, unmet, run.best_gap),
        best_step=best_step,
        ahead=solver.pause(steps, steps_ahead(solver, steps, count, run.certificate.gap / gap, excess)),
        infeasible=infeasible,
        saturated=xp.asarray(solver.saturated(problem, run.state, audit, steps)),
    )


def steps_ahead(solver: AnySolver, steps: Count, count: Count, fall: Scalar, excess: Scalar) -> Array:
    """Go to the next multiple of `CHUNK`, or stop once on the way if the goal should be met by then.

    Args:
        steps: The steps taken in all.
        count: The steps since the last certificate.
        fall: The factor by which those lowered the gap.
        excess: The factor by which it must still fall.
    """
    xp = namespace(steps, count, fall, excess)
    rate = xp.where(fall < np.inf, xp.log(fall) / xp.maximum(count, 1), solver.first_rate)
    needed = xp.ceil(_CAUTION * xp.log(excess) / rate)
    left = CHUNK - steps % CHUNK
    may_stop = (left == CHUNK) | (count == steps)
    early = may_stop & (rate > 0) & (needed > 0) & (needed <= left - solver.certificate_cost)
    return xp.where(early, needed, left).astype(np.int32)


def compiled_advance(problem: Any, solver: AnySolver, *arguments: object) -> Run:
    """Run `advance` from the host. It overwrites the run's state."""
    program = compiled(advance, blockwise=True, brief=solver.brief(problem), donate=(3,))
    return program(problem, solver, *arguments)


def _adopt(problem: Any, solver: AnySolver, state: Any) -> Any:
    return solver.adopt(problem, state)


def solve_on_host(
    problem: Any,
    solver: AnySolver,
    goal: Goal,
    state: Any,
    *,
    watch: Callable[[Run], bool] = lambda run: False,
    advance: Callable[..., Run] = compiled_advance,
    call: Callable[..., Any],
) -> tuple[Run, History]:
    """Solve chunk by chunk, using up `state`.

    Args:
        watch: Sees each run, and returns True to stop.
        advance: Takes the steps of one chunk.
        call: Runs a function of the problem, a solver and a state where they lie.
    """
    run = _begin(solver, state, goal)
    rows = {}
    while True:
        count = np.int32(min(run.ahead, goal.max_steps - run.steps))
        run = advance(problem, solver, goal, run, run.steps, count)
        # As NumPy values these compile nothing when used, and match those that `advance` was compiled for.
        run = jax.tree.map(np.array, run._replace(state=None))._replace(state=run.state)
        rows[int(_row_number(run.steps))] = _row(run)
        if watch(run) or run.status != RUNNING:
            return run, jax.tree.map(lambda *column: np.stack(column), *rows.values())
        idle = run.steps - run.best_step[1] >= _IDLE
        larger = solver.enlarged(problem) if run.saturated or idle else None
        if larger is not None:
            solver = larger
            run = run._replace(
                state=call(_adopt, problem, solver, run.state), best_step=np.full(2, run.steps)
            )


def solve_in_trace(
    problem: Any, solver: AnySolver, goal: Goal, state: Any, *, rows: int = 0
) -> tuple[Run, History]:
    """Solve inside one `lax.while_loop`. The history keeps the first `rows` certificates."""

    def chunk(carry: tuple[Run, History, Count]) -> tuple[Run, History, Count]:
        run, history, first = carry
        # The members of a batch share their counters, so they cannot each choose when to certify.
        count = unless_batched(run.ahead, jnp.where(first < 0, opening, CHUNK - first % CHUNK))
        first = jnp.maximum(first, 0)
        count = jnp.minimum(count, goal.max_steps - first).astype(np.int32)
        new = advance(problem, solver, goal, run, first, count)
        written = history
        if rows:
            index = _row_number(first + count)
            written = jax.tree.map(lambda column, x: column.at[index].set(x, mode="drop"), history, _row(new))
        return *freeze(run.status != RUNNING, (run, history), (new, written)), first + count

    run = _begin(solver, state, goal)
    opening = solver.opening()
    start = run, jax.tree.map(lambda x: jnp.zeros(rows, x.dtype), _row(run)), np.int32(-1)
    return repeat(lambda carry: carry[0].status == RUNNING, chunk, start)[:2]


def _row_number(steps: Count) -> Count:
    return -(-steps // CHUNK)


def _row(run: Run) -> History:
    return dict({name: getattr(run.certificate, name) for name in _HISTORY}, epoch=run.steps, valid=np.True_)
