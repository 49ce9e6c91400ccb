"""What every problem offers to methods."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvr import checks, estimator, staging, tree
from jaxvr.matrices.streamed import Streamed, streams_in
from jaxvr.problems.evaluation import Evaluation
from jaxvr.problems.regulariser import Regulariser
from jaxvr.sampling import Batch, take
from jaxvr.streams.reader import Piece
from jaxvr.tree import PyTree, Scalar


class Table(NamedTuple):
    """SAGA's memory of each example's gradient, in the least room that the problem allows."""

    first: Any  # From a snapshot, this gives all the entries and the passes that they took.
    entries: Any  # From parameters and rows, this gives their entries.
    gradient: Any  # From entries and their batch, this gives its estimate of the loss's gradient.


class WeightedRows(abc.ABC):
    """n examples, each with a weight."""

    weights: Array | None  # Their mean is 1.
    usable: Array | None  # The loss may see these rows. If None, those of non-zero weight.

    @property
    @abc.abstractmethod
    def n(self) -> int:
        """The number of examples."""

    def usable_rows(self) -> Array | None:
        """A row of weight 0 may hold anything, and 0 × ∞ is NaN, so it is kept from the loss."""
        return self.usable if self.usable is not None or self.weights is None else self.weights != 0

    def batch_weights(self, batch: Batch, dtype: Any) -> Array:
        """What each row of the batch counts for in an unbiased estimate of the mean."""
        weights = jnp.full(len(batch.rows), 1 / len(batch.rows), dtype)
        if self.weights is not None:
            weights *= take(self.weights, batch.rows).astype(dtype)
        return weights if batch.scale is None else weights * batch.scale.astype(dtype)

    def row_weights(self, dtype: Any) -> Array:
        if self.weights is None:
            return staging.xp.ones(self.n, dtype)
        return staging.xp.asarray(self.weights, dtype)

    def mean(self, rows: Array) -> Array:
        return self.weigh(rows).sum() / self.n

    def weigh(self, rows: Array) -> Array:
        if self.weights is None:
            return rows
        return _along_rows(self.weights, rows) * self.drop_unweighted(rows)

    def drop_unweighted(self, rows: Array) -> Array:
        if (usable := self.usable_rows()) is None:
            return rows
        return jnp.where(_along_rows(usable, rows), rows, jnp.zeros_like(rows))


class Problem(WeightedRows):
    """f(w) = the weighted mean of n losses + a regulariser.

    A problem is a pytree that holds its data. Users call `value`, `loss` and `grad`; the other
    operations are for methods, which never need to know what kind of problem they solve.
    """

    name: str  # This is the function that made the problem.
    regulariser: Regulariser
    narrowed: bool  # JAX's x64 flag turned float64 input into float32.
    difference_cost: int  # `svrg_gradient` evaluates so many gradients for each row.
    exact = False  # If so, the loss and the penalty are known well enough to bound the gap.
    has_null_model = False
    least_batch = 1  # A step on fewer rows mostly pays for updating the parameters.

    @property
    def is_smooth(self) -> bool:
        """Whether `grad` covers the whole objective, so that `prox` does nothing."""
        return self.regulariser.is_smooth

    @property
    def streams(self) -> list[Streamed]:
        """The parts of the data that are read a block at a time."""
        return streams_in(self)

    @property
    def widest_stream(self) -> Streamed:
        return max(self.streams, key=lambda stream: stream.entries)

    def for_each_part(self, visit: Callable[[Any, Piece], None], blocks: Any = None) -> None:
        """Visit the problem of each piece of its widest stream, and that piece."""
        stream = self.widest_stream
        stream.can_read()
        weights = (
            np.ones(1, checks.float_dtype(stream.dtype))
            if self.weights is None
            else np.asarray(self.weights)
        )

        def of_piece(piece: Piece) -> None:
            own = piece.of(np.broadcast_to(weights, self.n))
            visit(self.part(piece, own * (len(own) / piece.length)), piece)

        stream.reader.for_each(of_piece, stream.dtype, blocks)

    @abc.abstractmethod
    def part(self, piece: Piece, weights: Any) -> "Problem":
        """The problem of one piece's rows, in memory."""

    def loss(self, params: PyTree) -> Array:
        """The weighted mean loss, without penalties."""
        return _loss(self, self.as_params(params, "params"))

    def value(self, params: PyTree) -> Array:
        """The objective f."""
        return _value(self, self.as_params(params, "params"))

    def grad(self, params: PyTree, rows: Any = None) -> PyTree:
        """The gradient of the loss and the l2 term, or its unbiased estimate from some rows."""
        params = self.as_params(params, "params")
        batch = rows if rows is None or isinstance(rows, Batch) else Batch(self._as_rows(rows))
        return _grad(self, params, batch)

    def svrg_gradient(self, snapshot: Evaluation, params: PyTree, batch: Batch) -> PyTree:
        """The SVRG estimate of `grad(params)`."""
        moved = self.regulariser.l2_product(tree.subtract(params, snapshot.params))
        difference = tree.add(self._grad_difference(snapshot, params, batch), moved)
        return estimator.svrg_gradient(difference, snapshot.grad)

    def recall(self, snapshot: Evaluation, batches: Batch) -> Batch:
        """Stacked batches, made quicker for `svrg_gradient` to use with this snapshot."""
        return batches

    def prox(self, params: PyTree, step: Scalar) -> PyTree:
        """The proximal step on the penalties that `grad` leaves out."""
        return self.regulariser.prox(params, step)

    def fitted(self, params: PyTree) -> PyTree:
        """The part of `params` that is fitted. Its leaves come first among those of `params`."""
        return params

    def computes_in_float64(self, params: PyTree) -> bool:
        """Whether the loss and the penalty, given float64 data and parameters, keep to float64."""
        try:
            program = jax.make_jaxpr(_value)(self, params)
        except TypeError:  # They mix their own float32 arrays with these.
            return False
        return "new_dtype=float32" not in str(program)

    def null_params(self) -> PyTree:
        """Where a run starts if the user has not said."""
        raise ValueError(f"init is required for {self.name}, which cannot guess the parameters")

    @abc.abstractmethod
    def as_params(self, params: Any, name: str) -> PyTree:
        """What the user passed as `name`, in the form that the other operations take."""

    @abc.abstractmethod
    def snapshot(self, params: PyTree) -> Evaluation:
        """One pass over the data."""

    @property
    @abc.abstractmethod
    def table(self) -> Table: ...

    @abc.abstractmethod
    def hessian_product(self, snapshot: Evaluation, v: PyTree) -> PyTree:
        """The Hessian of the loss and the l2 term at the snapshot, times v."""

    @abc.abstractmethod
    def example_smoothness(self, snapshot: Evaluation, key: Array) -> tuple[Array, Scalar]:
        """Each weighted loss's largest curvature at the snapshot, and the passes that took."""

    @abc.abstractmethod
    def _mean_loss(self, params: PyTree) -> Array: ...

    @abc.abstractmethod
    def _loss_grad(self, params: PyTree, batch: Batch | None) -> PyTree: ...

    @abc.abstractmethod
    def _grad_difference(self, snapshot: Evaluation, params: PyTree, batch: Batch) -> PyTree:
        """The gradient of the batch's loss at `params`, minus that at the snapshot."""

    def __repr__(self) -> str:
        return f"{self.name}({', '.join([*self._summary(), *self.regulariser.summary()])})"

    def _summary(self) -> list[str]:
        return [f"n={self.n:,}"] + ["weighted"] * (self.weights is not None)

    def _as_rows(self, rows: Any) -> Array:
        rows = checks.as_array("rows", rows).reshape(-1)
        if not (jnp.issubdtype(rows.dtype, jnp.integer) and rows.size):
            raise ValueError(f"rows must be one or more integers, not {rows.size} {rows.dtype}")
        if not staging.is_traced(rows) and not -self.n <= rows.min() <= rows.max() < self.n:
            raise ValueError(f"rows must be below n = {self.n}: got {rows.min()} to {rows.max()}")
        return jnp.asarray(rows, jnp.int32) % self.n


# These are compiled so that calls from plain Python, such as scipy's, are quick.
_compiled = functools.partial(staging.program, inline=True)


@_compiled
def _loss(problem: Problem, params: PyTree) -> Array:
    return problem._mean_loss(params)


@_compiled
def _value(problem: Problem, params: PyTree) -> Array:
    return problem._mean_loss(params) + problem.regulariser.value(params)


@_compiled
def _grad(problem: Problem, params: PyTree, batch: Batch | None) -> PyTree:
    return tree.add(problem._loss_grad(params, batch), problem.regulariser.l2_product(params))


def _along_rows(per_row: Array, like: Array) -> Array:
    """One number for each row, shaped to broadcast against `like`."""
    return per_row.reshape(-1, *[1] * (like.ndim - 1))


def scalar_dtype(params: PyTree) -> Any:
    """The dtype of values, steps and counts for these parameters."""
    return jnp.result_type(jnp.float32, *jax.tree.leaves(params))


def require_problem(problem: Any) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(
            f"problem must come from jaxvr.logistic or the like, not {type(problem).__name__}"
        )
