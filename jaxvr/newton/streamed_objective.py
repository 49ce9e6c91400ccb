"""A linear model whose X is a stream. A pass, or a product with its Hessian, is one reading."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxvr import staging, tree
from jaxvr.newton import row_losses, vectors
from jaxvr.newton.line_search import Line
from jaxvr.newton.linear_hessian import Design, LinearHessian, Predictions
from jaxvr.newton.linear_objective import LinearObjective
from jaxvr.newton.objective import Move, Point, Rules
from jaxvr.newton.row_losses import Targets
from jaxvr.problems.linear import LinearModel
from jaxvr.staging import program, xp
from jaxvr.streams.reader import Piece
from jaxvr.tree import pytree

_NEAR = 0.45  # A step that leaves this share of the slope is not worth a reading to correct.


@pytree
class StreamedHessian(LinearHessian):
    def product(self, v: Array) -> Array:
        model, (X,) = self.design.model, self.design.model.streams
        if not X.can_read(v):
            return v
        z, total = np.asarray(self.rows.z), np.zeros(v.shape)

        def visit(part: LinearModel, piece: Piece) -> None:
            image = _product(tree.replace(self.design, model=part), z[piece.rows], v)
            total[...] += piece.length / model.n * np.asarray(image)

        model.for_each_part(visit)
        return vectors.add(self.design.balanced(X.reader.total(total).astype(v.dtype)), v, self.l2)


@pytree
class StreamedObjective(LinearObjective):
    def hessian(self, point: Point) -> LinearHessian:
        plain = super().hessian(point)
        return StreamedHessian(plain.design, plain.rows, plain.l2, plain.centres_outputs)

    def evaluate(self, w: Array, rows: Predictions | None = None) -> Point:
        model, (X,) = self.design.model, self.design.model.streams
        if rows is not None or not X.can_read(w):
            return super().evaluate(w, rows)
        # XLA's threads each keep the memory that they free, so the host holds the long vectors.
        reader, shape = X.reader, (X.reader.stream.shape[0], *model.outputs)
        z, derivative = (staging.zeros_on_host(shape, w.dtype) for _ in range(2))
        totals: Any = None

        def visit(part: LinearModel, piece: Piece) -> None:
            nonlocal totals
            own, means = jax.device_get(_pass(tree.replace(self.design, model=part), w))
            for whole, rows in zip((z, derivative), own, strict=True):
                whole[piece.start - reader.first :][: piece.length] = rows[: piece.length]
            shares = jax.tree.map(lambda a: piece.length / model.n * a.astype(float), means)
            totals = shares if totals is None else jax.tree.map(np.add, totals, shares)

        model.for_each_part(visit)
        loss, scales, losses, grad = jax.tree.map(lambda a: reader.total(a).astype(w.dtype), totals)
        all_z, all_derivatives = jax.device_put((reader.joined(z), reader.joined(derivative)))
        rows = Predictions(all_z, all_derivatives, xp.ones((), w.dtype), losses)
        return self._point(w, loss, scales, self.design.balanced(grad), rows)

    def search(self, point: Point, line: Line, rules: Rules) -> Move:
        end = self.evaluate(line.end)
        left = vectors.dot(end.grad, line.direction) + line.chord
        near = abs(left) <= -_NEAR * line.slope or (rules.limit is not None and left < 0)
        if not (near and end.value <= point.value + rules.margin):
            return self._search_towards(end.rows, point, line, rules)
        best = line.slope / min(line.slope - left, line.slope / 4)
        return Move(end, best, -line.slope / 2, 1, rules.roughly)


@program
def _pass(design: Design, w: Array) -> tuple[tuple, tuple]:
    """What a point keeps of each of a piece's rows, and what it needs the mean of."""
    z = design.model.with_offset(design.forward(w))
    loss, scales, rows = row_losses.evaluate(Targets.of(design.model), z, z, xp.ones((), z.dtype))
    return (z, rows.derivative), (loss, scales[:3], rows.losses, design.backward(rows.derivative))


@program
def _product(design: Design, z: Array, v: Array) -> Array:
    model = design.model
    return design.backward(model.row_loss.hessian_product(z, model.y, design.forward(v)))
