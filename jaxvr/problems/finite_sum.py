"""Any per-example loss of any pytree of parameters, by automatic differentiation."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxvr import checks, constants, estimator, frames, hardware, narrowing, sampling, staging, tree
from jaxvr.matrices.dense import to_device
from jaxvr.matrices.streamed import Streamed, is_streamed
from jaxvr.problems import building, closures
from jaxvr.problems.base import Problem, Table, scalar_dtype
from jaxvr.problems.evaluation import Evaluation
from jaxvr.problems.regulariser import Regulariser, as_regulariser
from jaxvr.products import at_full_precision, matmul
from jaxvr.sampling import Batch, take
from jaxvr.streams.reader import Piece, Reader
from jaxvr.streams.source import Stream
from jaxvr.tree import PyTree, Scalar, pytree, static

_CHUNK = 2**18  # entries of the data that a full pass holds at a time: they stay in cache
_TRACE_PROBES = 8


def finite_sum(
    loss: Callable[[PyTree, PyTree], Array],
    data: PyTree,
    l2: Any = 0.0,
    l1: Any = 0.0,
    penalty: Any = None,
    weights: Any = None,
) -> "FiniteSum":
    """The weighted mean of `loss(params, example)` over the examples, plus penalties.

    Args:
      loss: returns a scalar for one example. Reuse the same function to reuse the compilation.
      data: a pytree of arrays, each with one row for each example.
      l2: the strength of (l2/2)‖params‖²: a number, or a prefix of the parameters' pytree.
        0 leaves that part free.
      l1: the strength of l1‖params‖₁, likewise.
      penalty: any further penalty or constraint; see `jaxvr.penalties`.
      weights: one non-negative number for each example. The loss never sees rows of weight 0.

    Examples:
      >>> def loss(params, example):
      ...     x, y = example
      ...     return (params["slope"] * x - y) ** 2
      >>> problem = jaxvr.finite_sum(loss, ([1.0, 2.0, 3.0], [2.0, 4.0, 6.0]))
      >>> print(f"{jaxvr.solve(problem, init={'slope': 0.0}).params['slope']:.2f}")
      2.00
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function of (params, example), not {type(loss).__name__}")
    paths, structure = jax.tree.flatten_with_path(data, is_leaf=checks.is_list_of_numbers)
    names = [f"data{jax.tree_util.keystr(path)}" for path, _ in paths]
    given = [leaf for _, leaf in paths]
    for name, leaf in zip(names, given, strict=True):
        if frames.is_frame(leaf):
            frames.require_numbers(name, leaf)
    arrays = [
        x if isinstance(x, Stream) else checks.as_array(name, x)
        for name, x in zip(names, given, strict=True)
    ]
    shapes = {name: array.shape for name, array in zip(names, arrays, strict=True)}
    if len(lengths := {shape[:1] for shape in shapes.values()}) != 1 or lengths & {(), (0,)}:
        raise ValueError(
            f"data must be arrays with the same, non-zero number of rows: got {shapes}"
        )

    weights = building.weights_of(weights, arrays[0].shape[0], checks.float_dtype(np.float64))
    leaves: list[Any] = []
    for name, source, array in zip(names, given, arrays, strict=True):
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if isinstance(array, Stream):
            leaves.append(_streamed(name, array, dtype, weights))
            continue
        frames.require_preserved(name, source, array, dtype, weights, narrowing.VALUE_SHARE)
        leaf, finite = to_device(name, array, dtype)
        sound = checks.require_finite_rows(name, finite, weights)
        if staging.is_traced(sound):
            weights = jnp.where(
                sound, jnp.ones(len(array)) if weights is None else weights, jnp.nan
            )
        leaves.append(leaf)
    narrowed = any(a.dtype == np.float64 != b.dtype for a, b in zip(arrays, leaves, strict=True))
    weights, regulariser = jax.device_put((weights, as_regulariser(l2, l1, penalty)))
    return FiniteSum(
        jax.tree.unflatten(structure, leaves),
        weights,
        regulariser,
        constants.as_pytree(loss),
        narrowed,
    )


def _streamed(name: str, stream: Stream, dtype: Any, weights: Any) -> Streamed:
    if jax.process_count() > 1 or stream.is_sparse:
        raise ValueError(
            f"{name} is a stream, which in a finite sum must be dense and in one process"
        )
    reader, block = Reader(name, stream), stream.block(0)
    reader.counts = None if weights is None else staging.to_host(weights) != 0
    narrowing.require_preserved(
        name, block, dtype, weights if weights is None else weights[: len(block)]
    )
    return Streamed.of(reader, dtype)


@pytree
class FiniteSum(Problem):
    """A snapshot keeps nothing for each example, so a gradient difference takes two gradients."""

    data: PyTree
    weights: Array | None
    regulariser: Regulariser
    example_loss: Callable[..., Array]
    narrowed: bool = static()
    usable: Array | None = None
    captured: tuple = ()  # further arguments of the loss

    name = "finite_sum"
    difference_cost = 2

    @property
    def n(self) -> int:
        return jax.tree.leaves(self.data, is_streamed)[0].shape[0]

    @property
    def entries(self) -> int:
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(self.data, is_streamed))

    def examples(self, rows: Any) -> PyTree:
        def of_leaf(leaf: Any) -> Array:
            return leaf.take(rows) if is_streamed(leaf) else take(leaf, rows)

        return jax.tree.map(of_leaf, self.data, is_leaf=is_streamed)

    def part(self, piece: Piece, weights: Any) -> "FiniteSum":
        return tree.replace(self, data=self.examples(piece.rows), weights=weights, usable=None)

    def as_params(self, params: Any, name: str) -> PyTree:
        def as_leaf(leaf: Any) -> Array:
            leaf = checks.as_array(name, leaf)
            dtype = leaf.dtype if jnp.issubdtype(leaf.dtype, jnp.floating) else np.float64
            return checks.on_device(leaf, jax.dtypes.canonicalize_dtype(dtype))

        params = checks.map_arrays(as_leaf, params)
        if tree.size(params) == 0:
            raise ValueError(f"{name} must hold at least one parameter")
        return params

    def row_losses(self, params: PyTree) -> Array:
        return self.over_chunks(None, params, lambda rows: self.losses(tree.widen(params), rows))[1]

    def _mean_loss(self, params: PyTree) -> Array:
        return self.over_chunks(lambda *chunk: self.total(tree.widen(params), *chunk)[0], params)[0]

    def _loss_grad(self, params: PyTree, batch: Batch | None) -> PyTree:
        def grad(rows: Array, weights: Array) -> PyTree:
            return jax.grad(self.total, has_aux=True)(tree.widen(params), rows, weights)[0]

        if batch is None:
            return self.over_chunks(grad, params)[0]
        return grad(batch.rows, self.batch_weights(batch, scalar_dtype(params)))

    def _grad_difference(self, snapshot: Evaluation, params: PyTree, batch: Batch) -> PyTree:
        grads = self._loss_grad(params, batch), self._loss_grad(snapshot.params, batch)
        return estimator.gradient_difference(*grads)

    def snapshot(self, params: PyTree) -> Evaluation:
        def evaluate(*chunk: Array) -> PyTree:
            return jax.value_and_grad(self.total, has_aux=True)(tree.widen(params), *chunk)

        (loss, magnitude), grad = self.over_chunks(evaluate, params)[0]
        penalty = self.regulariser.value(params)
        grad = tree.add(grad, self.regulariser.l2_product(params))
        return Evaluation(params, loss + penalty, grad, magnitude + jnp.abs(penalty), None)

    @property
    def table(self) -> Table:
        return Table(self._first_entries, self._entries, self._mean_entry)

    def hessian_product(self, snapshot: Evaluation, v: PyTree) -> PyTree:
        return jax.jvp(self.grad, (tree.widen(snapshot.params),), (v,))[1]

    def example_smoothness(self, snapshot: Evaluation, key: Array) -> tuple[Array, Scalar]:
        """An estimate of each weighted example's trace, which bounds its largest curvature."""
        w, unravel = ravel_pytree(tree.widen(snapshot.params))
        probes = min(len(w), _TRACE_PROBES)
        vectors = sampling.signs(key, (probes, len(w)), w.dtype)
        if probes == len(w):
            vectors = jnp.eye(probes, dtype=w.dtype) * probes**0.5
        forms = self.row_forms(unravel(w), jax.vmap(unravel)(vectors))
        return self.row_weights(w.dtype) * forms, probes

    def row_forms(self, params: PyTree, vectors: PyTree) -> Array:
        """|vᵀHᵢv| for each example's Hessian, averaged over the stacked vectors v."""

        def each(rows: Array) -> Array:
            forms = jax.vmap(lambda v: self.derivatives(params, rows, v)[2])(vectors)
            return jnp.abs(forms).mean(axis=0)

        return self.over_chunks(None, params, each, len(jax.tree.leaves(vectors)[0]))[1]

    def derivatives(self, params: PyTree, rows: Array, v: PyTree) -> tuple[Array, Array, Array]:
        """Each of these rows' loss, and its first and second derivatives along v."""

        def first(w: PyTree) -> tuple[Array, Array]:
            return jax.jvp(lambda w: self.losses(w, rows), (w,), (v,))

        (loss, slope), (_, curvature) = jax.jvp(first, (params,), (v,))
        return loss, slope, curvature

    def _first_entries(self, snapshot: Evaluation) -> tuple[PyTree, Scalar]:
        count = tree.size(snapshot.grad)
        size = 2 * self.n * count * snapshot.value.dtype.itemsize  # An epoch makes a second.
        checks.require_memory(f"saga's table of {self.n:,} gradients of {count:,} parameters", size)
        return self._entries(snapshot.params, jnp.arange(self.n, dtype=jnp.int32)), 1

    def _entries(self, params: PyTree, rows: Array) -> PyTree:
        grad = jax.grad(lambda w, row: self.losses(w, row[None])[0])
        return jax.vmap(grad, (None, 0))(tree.widen(params), rows)

    def _mean_entry(self, entries: PyTree, batch: Batch) -> PyTree:
        def mean(leaf: Array) -> Array:
            flat = matmul(self.batch_weights(batch, leaf.dtype), leaf.reshape(len(leaf), -1))
            return flat.reshape(leaf.shape[1:])

        return jax.tree.map(mean, entries)

    def losses(self, params: PyTree, rows: Array) -> Array:
        """The unweighted loss of each of these rows."""
        if (usable := self.usable_rows()) is not None:
            rows = jnp.where(take(usable, rows), rows, jnp.argmax(usable).astype(rows.dtype))
        examples = tree.widen(self.examples(rows))
        each = jax.vmap(self.example_loss, (None, 0, *[None] * len(self.captured)))
        losses = at_full_precision(each, params, examples, *self.captured)
        if not hasattr(losses, "shape") or losses.size != len(rows):
            shape = jax.tree.map(lambda leaf: leaf.shape[1:], losses)
            raise ValueError(f"loss must return one number for an example, not shape {shape}")
        return losses.reshape(-1).astype(scalar_dtype(params))

    def total(self, params: PyTree, rows: Array, weights: Array) -> tuple[Array, Array]:
        """The weighted sum of these rows' losses, and that of their absolute values."""
        losses = weights * self.losses(params, rows)
        return losses.sum(), jnp.abs(losses).sum()

    def over_chunks(
        self, add: Callable | None, params: PyTree, each: Callable | None = None, width: int = 1
    ) -> tuple[PyTree, Any]:
        """One pass in bounded memory: the sum of `add(rows, weights)`, and `each(rows)` joined."""
        # A chunk's gradient costs as much as the parameters are large, so it must not be smaller.
        entries = max(_CHUNK, 4 * tree.size(params))
        most = max(256, min(entries * self.n // self.entries, 2**15 // width, self.n))
        chunks = -(-self.n // most)
        even = 1 if chunks == 1 else math.gcd(hardware.even_length(), 48)
        size = even * -(-self.n // (even * chunks))
        dtype = scalar_dtype(params)

        def visit(start: Any, size: int = size, end: int = self.n) -> tuple[PyTree, Array | None]:
            rows = start + jnp.arange(size, dtype=jnp.int32)
            batch = Batch(jnp.minimum(rows, end - 1), (rows < end).astype(dtype))
            weights = self.batch_weights(batch, dtype) * (size / self.n)
            return add and add(batch.rows, weights), each and each(batch.rows)

        if (streams := self.streams) and streams[0].can_read():
            return self._over_pieces(visit)
        if chunks == 1:
            return visit(jnp.int32(0))

        def accumulate(total: PyTree, start: Array) -> tuple[PyTree, Array | None]:
            part, rows = visit(start)
            return tree.add(total, part), rows

        starts = size * jnp.arange(chunks, dtype=jnp.int32)
        zero = tree.zeros_like(jax.eval_shape(visit, jnp.int32(0))[0])
        total, rows = lax.scan(accumulate, zero, starts)
        return total, None if rows is None else rows.reshape(-1, *rows.shape[2:])[: self.n]

    def _over_pieces(self, visit: Callable) -> tuple[PyTree, Any]:
        """The same pass, as the widest stream is read. The others follow it."""
        totals: list[PyTree] = []
        joined: list[Any] = []
        stream = self.widest_stream

        def of_piece(piece: Piece) -> None:
            total, rows = visit(piece.start, len(piece.values), piece.start + piece.length)
            totals[:] = [tree.add(totals[0], total) if totals else total]
            joined.append(None if rows is None else rows[: piece.length])

        stream.reader.for_each(of_piece, stream.dtype)
        return totals[0], None if joined[0] is None else jnp.concatenate(joined)


def with_captured_values(problem: Problem, params: PyTree) -> Problem:
    """The same problem, holding as data any traced values that a finite sum's loss closes over."""
    if not isinstance(problem, FiniteSum) or params is None or problem.captured:
        return problem
    example = jax.eval_shape(lambda: tree.widen(jax.tree.map(lambda a: a[0], problem.data)))
    loss, values = closures.hoist(problem.example_loss, tree.widen(params), example)
    return tree.replace(problem, example_loss=loss, captured=(values,)) if values else problem
