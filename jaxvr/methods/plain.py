"""What the methods without a preconditioner share: batches, and a step that tunes itself."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxvr import checks, sampling, staging, tree
from jaxvr.methods.base import Method, MethodState, Watch, blank, first_point, inner_loop
from jaxvr.methods.stepper import StagedStepper
from jaxvr.problems import smoothness
from jaxvr.problems.base import Problem
from jaxvr.problems.evaluation import Evaluation
from jaxvr.problems.linear_params import pack_intercepts
from jaxvr.problems.smoothness import Smoothness
from jaxvr.sampling import Batch
from jaxvr.staging import stage, xp
from jaxvr.tree import PyTree, pytree, static

_MAX_CUTS = 40
_RECOVERY = 1.2  # of a cut step in each epoch, since f may have risen by bad luck alone
_MEASURE_EVERY = 32  # epochs, at the longest


@pytree
class PlainState(MethodState):
    step_size: Array  # the one in use, given or worked out
    cut: Array  # the factor on an automatic step that has proved too long
    ceiling: Array  # an epoch that ends above this shows an automatic step to be too long
    epochs: Array
    scores: Array | None  # of the rows, for importance sampling
    memory: PyTree  # whatever else the method carries from epoch to epoch


@pytree
class PlainMethod(Method[PlainState]):
    """A subclass gives `automatic_step` and `attempt`, the paper's pseudocode for one epoch.

    A step that the user gave is obeyed. An automatic one follows the curvature, which is measured
    again after 1, 2, 4, … epochs; if an epoch raises f, the step is cut and the epoch redone.
    """

    step_size: Any
    batch_size: int | None = static()
    sampling: str = static()

    # A method with a memory need not lower f in every epoch. Its ceiling is then a running mean
    # of f, in which the past has this share (Zhang and Hager's non-monotone rule).
    leniency: ClassVar[float] = 0.0
    uses_snapshots: ClassVar[bool] = True  # If not, an epoch's last pass is the stopping test's.
    stepper = StagedStepper

    @abc.abstractmethod
    def automatic_step(self, problem: Problem, constants: Smoothness) -> Array: ...

    @abc.abstractmethod
    def attempt(
        self, problem: Problem, state: PlainState, key: Array, watch: Watch | None
    ) -> tuple[PlainState, PyTree]:
        """One epoch with the step `state.step_size`, as `advanced` gives it, and the records."""

    def settled(self, problem: Problem, old: PlainState, new: PlainState) -> PlainState:
        """The state after an epoch, once its snapshot has been taken."""
        return new

    def first_memory(self, problem: Problem, state: PlainState) -> PlainState:
        """The state with its `memory` filled in."""
        return state

    def restart(self, problem: Problem, state: PlainState) -> PlainState:
        """The state from which to redo an epoch that failed."""
        return state

    def given_step(self, state: PlainState) -> Any:
        return self.step_size

    def init(self, problem: Problem, params: PyTree, key: Array) -> PlainState:
        state = _first_state(self, problem, _snapshot(problem, _start(problem, params)))
        if self.step_size is None or self.by_importance:
            state = _measure(state, self, problem, key)
        return state

    def watched_epoch(
        self, problem: Problem, state: PlainState, key: Array, watch: Watch | None
    ) -> tuple[PlainState, PyTree]:
        epochs = state.epochs
        if self.step_size is not None:
            new, records = _attempt(self, problem, state, key, watch)
        else:
            state = _rescale(state, xp.minimum(_RECOVERY, 1 / state.cut))
            due = (epochs & (epochs - 1) == 0) | (epochs % _MEASURE_EVERY == 0)
            state = staging.when(due & (epochs > 0), _measure, state, self, problem, key)
            new, records = self._attempt_until_lower(problem, state, key, watch)
        return tree.replace(new, epochs=epochs + 1), records

    @property
    def by_importance(self) -> bool:
        return self.sampling == "importance"

    def batch(self, problem: Problem) -> int:
        """The batch size. It depends on the problem alone, so that runs compare across devices.

        A step costs a CPU as much as a few rows do, and a GPU 7 µs, so a pass takes at most about
        4,000 of them.
        """
        root = 2 ** round(math.log2(problem.n) / 2)
        automatic = max(min(64, root // 8), 2 ** (problem.n // 4096).bit_length(), 1)
        return self.batch_size or max(automatic, problem.least_batch)

    def steps_for(self, problem: Problem, passes: float) -> int:
        """The steps that read so many times n rows."""
        return math.ceil(passes * problem.n / self.batch(problem))

    def batches(self, problem: Problem, state: PlainState, key: Array, steps: int) -> Batch:
        return sampling.draw(
            self.sampling, key, problem.n, steps, self.batch(problem), state.scores
        )

    def recalled_batches(
        self, problem: Problem, state: PlainState, key: Array, steps: int
    ) -> Batch:
        """`batches`, ready for `problem.svrg_gradient` with the state's snapshot."""
        return problem.recall(state.snapshot, self.batches(problem, state, key, steps))

    def advanced(
        self, problem: Problem, state: PlainState, params: PyTree, gradients: Any, **changes: Any
    ) -> PlainState:
        """The state at `params` after so many gradients on batches, with its snapshot still due."""
        on_batches = jnp.asarray(gradients, state.passes.dtype) * (self.batch(problem) / problem.n)
        snapshot = Evaluation(tree.cast_like(params, state.params), *[None] * 4)  # type: ignore[arg-type]
        passes = state.passes + on_batches + 1
        return tree.replace(state, snapshot=snapshot, passes=passes, **changes)

    def _obey(self, state: PlainState) -> PlainState:
        if self.step_size is None:
            return state
        return tree.replace(state, step_size=jnp.asarray(self.given_step(state), state.cut.dtype))

    def _attempt_until_lower(
        self, problem: Problem, state: PlainState, key: Array, watch: Watch | None
    ) -> tuple[PlainState, PyTree]:
        def attempt(carry: tuple) -> tuple:
            start, _, tries, _ = carry
            new, records = _attempt(self, problem, start, key, watch)
            value = new.snapshot.value
            ceiling = xp.maximum(start.ceiling, start.snapshot.value)
            lower = value <= ceiling + 8 * start.snapshot.noise
            new = tree.replace(new, ceiling=value + self.leniency * (start.ceiling - value))
            shorter = _rescale(start, xp.where(xp.isfinite(value), 0.5, 0.1))
            shorter = tree.replace(shorter, passes=new.passes)
            new = staging.cond(~lower, lambda: restarted(self, problem, shorter), new)
            hopeless = (tries == _MAX_CUTS) | ~xp.isfinite(start.snapshot.value)
            return new, records, tries + 1, lower | hopeless

        records = None
        if watch is not None and not staging.is_eager():
            shapes = jax.eval_shape(lambda: self.attempt(problem, state, key, watch)[1])
            records = jax.tree.map(lambda a: a[0], blank(shapes, 1))
        start = (state, records, xp.int32(0), xp.zeros((), bool))
        return staging.while_loop(lambda carry: ~carry[-1], attempt, start)[:2]


class ContinuingMethod(PlainMethod):
    """A method whose iterate, its `memory`, runs on from epoch to epoch apart from the snapshot."""

    leniency = 0.8

    def restart(self, problem: Problem, state: PlainState) -> PlainState:
        return tree.replace(state, memory=tree.widen(state.params))

    first_memory = restart


def run_steps(
    problem: Problem,
    step: Callable,
    carry: tuple,
    inputs: PyTree,
    state: PlainState,
    watch: Watch | None,
    length: Array | None = None,
) -> tuple[Any, PyTree]:
    """`inner_loop`, on a carry that is packed to take few kernels."""
    pack, unpack = pack_intercepts(carry, problem)

    def packed_step(packed: tuple, inputs: PyTree) -> tuple:
        return (pack(step(unpack(packed[0]), inputs)),)

    if watch is not None:
        record = watch.function
        watch = tree.replace(watch, function=lambda packed, state: record(unpack(packed)[0], state))
    (packed,), records = inner_loop(packed_step, (pack(carry),), inputs, state, watch, length)
    return unpack(packed), records


def descend(problem: Problem, x: PyTree, gradient: PyTree, step: Array) -> PyTree:
    """prox(x − step·gradient)."""
    return problem.prox(tree.add(x, gradient, -step), step)


def accumulate(total: PyTree, x: PyTree, anchor: PyTree, share: Any) -> PyTree:
    """Add an iterate to a mean that is kept as its displacement from `anchor`.

    That keeps digits which a sum of iterates would lose, and the zeros that all of them share.
    """
    return tree.add(total, tree.subtract(x, anchor), share)


def _rescale(state: PlainState, factor: Array) -> PlainState:
    factor = factor.astype(state.cut.dtype)
    return tree.replace(state, step_size=factor * state.step_size, cut=factor * state.cut)


_start = stage(first_point)


@stage
def _snapshot(problem: Problem, params: PyTree) -> Evaluation:
    """This is a stage of its own, so that the start and the epochs share its program."""
    return problem.snapshot(params)


@stage
def _first_state(method: PlainMethod, problem: Problem, snapshot: Evaluation) -> PlainState:
    one = jnp.ones_like(snapshot.value)
    scores = jnp.ones(problem.n, one.dtype) if method.by_importance else None
    state = PlainState(snapshot, one, one, one, snapshot.value, jnp.int32(0), scores, None)
    return method.first_memory(problem, method._obey(state))


def _attempt(
    method: PlainMethod, problem: Problem, state: PlainState, key: Array, watch: Watch | None
) -> tuple[PlainState, PyTree]:
    new, records = _steps(method, problem, state, key, watch)
    new = tree.replace(new, snapshot=_snapshot(problem, new.params))
    return method.settled(problem, state, new), records


@stage
def _steps(
    method: PlainMethod, problem: Problem, state: PlainState, key: Array, watch: Watch | None
) -> tuple[PlainState, PyTree]:
    return method.attempt(problem, method._obey(state), sampling.as_key(key), watch)


@stage
def restarted(method: PlainMethod, problem: Problem, state: PlainState) -> PlainState:
    return method.restart(problem, state)


def _measure(state: PlainState, method: PlainMethod, problem: Problem, key: Array) -> PlainState:
    needs_beta = method.step_size is None and method.batch(problem) > 1
    constants = smoothness.measure(problem, state.snapshot, key, method.by_importance, needs_beta)
    state = tree.replace(state, passes=state.passes + constants.passes, scores=constants.scores)
    if method.step_size is not None:
        return state
    cut = xp.minimum(1, 2 * state.cut)
    return tree.replace(state, step_size=cut * method.automatic_step(problem, constants), cut=cut)


def common_arguments(step_size: Any, batch_size: Any, sampling_rule: str) -> tuple[Any, Any, str]:
    """The checked fields of `PlainMethod`."""
    if callable(step_size):
        raise ValueError("step_size must be a number: only sgd needs, and takes, a schedule")
    checks.require_choice("sampling", sampling_rule, sampling.SAMPLINGS)
    return (
        checks.as_positive("step_size", step_size),
        checks.as_count("batch_size", batch_size),
        sampling_rule,
    )
