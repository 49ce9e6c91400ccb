"""What the built-in methods share: their state, and an inner loop that can be watched."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxvr import tree
from jaxvr.methods.stepper import Stepper, Watch
from jaxvr.problems.base import Problem
from jaxvr.problems.evaluation import Evaluation
from jaxvr.staging import xp
from jaxvr.tree import PyTree, pytree


@pytree
class MethodState:
    """An epoch ends with a snapshot, which serves both the stopping test and the next epoch."""

    snapshot: Evaluation
    passes: Array  # per-example gradients that the method has evaluated, divided by n

    @property
    def params(self) -> PyTree:
        return self.snapshot.params

    def without_caches(self) -> Self:
        """The state without what its stepper can compute again, bit for bit."""
        return tree.replace(self, snapshot=tree.replace(self.snapshot, memory=None))


S = TypeVar("S", bound=MethodState)


class Offers:
    """What a method declares to the driver and the sweeps."""

    stepper: ClassVar[type[Stepper]] = Stepper
    # Lanes with one seed draw the same batches, so that a sweep gains by running them as one.
    shares_batches: ClassVar[bool] = True
    # It steps in a sparse matrix's merged columns, so that a run needs no others.
    merges_columns: ClassVar[bool] = False

    @property
    def reads_in_order(self) -> bool:
        """Whether the method can run on a stream."""
        return False

    @property
    def follows_paths(self) -> bool:
        """Whether a sweep should by default start each lane from its neighbours' answers."""
        return False


class Method(Offers, abc.ABC, Generic[S]):
    """`solve` needs only `init` and `epoch`, so a method of your own need not derive from this."""

    def __repr__(self) -> str:
        """The name, and the options that are not left to be worked out."""
        options = {
            name: "schedule" if callable(x) else repr(x)
            for name, x in vars(self).items()
            if x is not None and name != "_class"
        }
        return f"{type(self).__name__}({', '.join(f'{name}={x}' for name, x in options.items())})"

    @abc.abstractmethod
    def init(self, problem: Problem, params: PyTree, key: Array) -> S:
        """The state before the first epoch; at the null model if `params` is None."""

    def epoch(self, problem: Problem, state: S, key: Array) -> S:
        """The state after one more epoch. This is a pure function."""
        return self.watched_epoch(problem, state, key, None)[0]

    @abc.abstractmethod
    def watched_epoch(
        self, problem: Problem, state: S, key: Array, watch: Watch | None
    ) -> tuple[S, PyTree]:
        """`epoch`, and what `watch` kept along the way."""


def declared(method: Any) -> Offers:
    """What a method offers. One that has only `init` and `epoch` offers the defaults."""
    return method if isinstance(method, Offers) else Offers()


def bind(method: Any, problem: Problem, params: PyTree) -> Stepper:
    """What the driver steps. `params` is where it will start, if the user has said."""
    return declared(method).stepper.of(problem, method, params)


def first_point(problem: Problem, params: PyTree) -> PyTree:
    """Where a run starts: the nearest feasible point to `params`, or the null model."""
    params = problem.null_params() if params is None else problem.as_params(params, "params")
    return problem.regulariser.feasible(params)


def inner_loop(
    step: Callable[[Any, Any], Any],
    carry: tuple,
    inputs: PyTree,
    state: MethodState,
    watch: Watch | None,
    length: Array | None = None,
) -> tuple[Any, PyTree]:
    """Scan `carry = step(carry, input)`, where `carry[0]` is the iterate; also returns the records.

    A traced `length` stops the loop before the inputs run out.
    """
    steps = len(jax.tree.leaves(inputs)[0])
    if watch is None and length is None:
        return lax.scan(lambda carry, x: (step(carry, x), None), carry, inputs)[0], None

    def watched_step(t: Array, both: tuple) -> tuple:
        carry, records = both
        if watch is not None:

            def write() -> PyTree:
                record = watch.function(carry[0], state)
                return jax.tree.map(lambda a, b: a.at[t // watch.every].set(b), records, record)

            records = lax.cond(t % watch.every == 0, write, lambda: records)
        return step(carry, jax.tree.map(lambda x: x[t], inputs)), records

    records = None
    if watch is not None:
        records = blank(jax.eval_shape(watch.function, carry[0], state), -(-steps // watch.every))
    return lax.fori_loop(0, steps if length is None else length, watched_step, (carry, records))


def blank(shapes: PyTree, count: int, axis: int = 0) -> PyTree:
    """Room for `count` records along an axis: NaN until written, or 0 if the dtype has none."""

    def room(leaf: Any) -> Array:
        fill = jnp.nan if jnp.issubdtype(leaf.dtype, jnp.inexact) else 0
        return xp.full((*leaf.shape[:axis], count, *leaf.shape[axis:]), fill, leaf.dtype)

    return jax.tree.map(room, shapes)
