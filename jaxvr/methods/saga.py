"""SAGA: a table of the examples' last gradients takes the place of the snapshot."""

from typing import Any, NamedTuple

import jax
from jax import Array

from jaxvr import checks, tree
from jaxvr.methods.base import Watch
from jaxvr.methods.plain import PlainMethod, PlainState, common_arguments, descend, run_steps
from jaxvr.problems.base import Problem, scalar_dtype
from jaxvr.problems.smoothness import Smoothness
from jaxvr.sampling import Batch, count_repeats, take
from jaxvr.staging import xp
from jaxvr.tree import PyTree, pytree, static


def saga(
    step_size: Any = None,
    batch_size: int | None = None,
    inner_steps: int | None = None,
    sampling: str = "uniform",
) -> "SAGA":
    """SAGA. With gᵢ the gradient of example i when it was last drawn, a step on a batch B is

        xₜ₊₁ = xₜ − η·(∇f_B(xₜ) − g_B + ḡ), and then gᵢ = ∇fᵢ(xₜ) for i in B.

    The table holds n numbers for a linear model. For `finite_sum` it holds n gradients, and is
    refused if they do not fit in memory.

    Args:
      step_size: η. By default 1/(4·max{L(b), ρ(b) + αn/(4b)}), and cut if f rises.
      batch_size: b; by default about √n/8, at most 64.
      inner_steps: the steps between stopping tests; by default n/b.
      sampling: "uniform" (with replacement), "reshuffle" or "importance".

    Examples:
      >>> problem = jaxvr.least_squares([[1, 0], [0, 1], [1, 1]], [1, 2, 3])
      >>> jaxvr.solve(problem, jaxvr.saga()).params.coef.round(1)
      Array([1., 2.], dtype=float32)

    References:
      Defazio, Bach and Lacoste-Julien, "SAGA: a fast incremental gradient method with support for
      non-strongly convex composite objectives", 2014.
      Gazagnadou, Gower and Salmon, "Optimal mini-batch and step sizes for SAGA", 2019.
    """
    common = common_arguments(step_size, batch_size, sampling)
    return SAGA(*common, checks.as_count("inner_steps", inner_steps))


class _Memory(NamedTuple):
    table: PyTree
    mean: PyTree  # ḡ, of the losses alone: the l2 term's gradient is always exact


@pytree
class SAGA(PlainMethod):
    inner_steps: int | None = static()

    leniency, uses_snapshots = 0.8, False

    def automatic_step(self, problem: Problem, constants: Smoothness) -> Array:
        b = self.batch(problem)
        smoothness, residual = constants.of_batch(b)
        staleness = constants.convexity * problem.n / (4 * b)
        return 1 / (4 * xp.maximum(smoothness, residual + staleness))

    def first_memory(self, problem: Problem, state: PlainState) -> PlainState:
        table, passes = problem.table.first(state.snapshot)
        mean = tree.subtract(state.snapshot.grad, problem.regulariser.l2_product(state.params))
        return tree.replace(state, memory=_Memory(table, mean), passes=state.passes + passes)

    def attempt(
        self, problem: Problem, state: PlainState, key: Array, watch: Watch | None
    ) -> tuple[PlainState, PyTree]:
        m = self.inner_steps or self.steps_for(problem, 1)
        table, mean = state.memory

        def step(carry: tuple, batch: Batch) -> tuple:
            # The epoch's change in ḡ is summed apart: one step's would be lost in ḡ's rounding.
            x, change, table = carry
            difference, more, table = _table_step(problem, table, x, batch)
            g = tree.add(tree.add(difference, change), mean)
            g = tree.add(g, problem.regulariser.l2_product(x))
            return descend(problem, x, g, state.step_size), tree.add(change, more), table

        carry = (tree.widen(state.params), tree.zeros_like(mean), table)
        batches = self.batches(problem, state, key, m)
        (x, change, table), records = run_steps(problem, step, carry, batches, state, watch)
        memory = _Memory(table, tree.add(mean, change))
        return self.advanced(problem, state, x, m, memory=memory), records


def _table_step(
    problem: Problem, table: PyTree, params: PyTree, batch: Batch
) -> tuple[PyTree, PyTree, PyTree]:
    """Refresh the batch's rows of the table at `params`.

    Returns:
      The batch's loss gradient at `params` minus that in the table, the change in the table's
      weighted mean (in which a repeated row counts once), and the new table.
    """
    rows, size = batch.rows, len(batch.rows)
    old = jax.tree.map(lambda column: take(column, rows), table)
    change = tree.subtract(problem.table.entries(params, rows), old)
    repeats = count_repeats(rows).astype(scalar_dtype(params))

    # Adding the change makes the write depend on the read, so XLA does not copy the table.
    def write(column: Array, delta: Array) -> Array:
        share = delta / repeats.reshape(-1, *[1] * (delta.ndim - 1))
        return column.at[rows].add(share, mode="promise_in_bounds")

    difference = problem.table.gradient(change, batch)
    mean_change = problem.table.gradient(change, Batch(rows, size / problem.n / repeats))
    return difference, mean_change, jax.tree.map(write, table, change)
