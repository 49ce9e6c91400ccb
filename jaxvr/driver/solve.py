"""The entry point: check the arguments, then run the compiled loop."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvr import checks, devices, frames, tree
from jaxvr.driver import implicit, loop, resuming
from jaxvr.driver.chunks import advance_in_chunks, first_chunk
from jaxvr.driver.result import Result, State
from jaxvr.driver.stopping import Status
from jaxvr.methods.preconditioned_svrg import preconditioned_svrg
from jaxvr.problems.base import Problem
from jaxvr.tree import PyTree


class ConvergenceWarning(UserWarning):
    """A solve ended without reaching its tolerance."""


def solve(
    problem: Problem,
    method: Any = None,
    init: PyTree = None,
    key: Any = None,
    tol: Any = None,
    max_epochs: int = 500,
    record: Callable[[PyTree, Any], PyTree] | None = None,
    progress: bool | None = None,
    *,
    record_every: int | None = None,
    state: State | None = None,
) -> Result:
    """Minimise a problem. This works under `jax.jit`, `jax.vmap` and `jax.grad`.

    `converged` is a promise: f − f* ≤ tol·(f₀ − f*), where f₀ is the value of the null model.

    Args:
      problem: what to minimise, such as `jaxvr.logistic(X, y)`.
      method: how; `preconditioned_svrg()` by default.
      init: the starting parameters. `finite_sum` needs them; a linear model starts at zero
        coefficients and the best intercept, and also takes a plain array of coefficients.
      key: a JAX key or an integer seed. The default is fixed, so runs repeat.
      tol: 1e-9 in float64 and 1e-5 in float32 by default. With 0, every epoch runs.
      max_epochs: the most epochs to run in this call.
      record: a function of `(params, method_state)`, kept in `result.records` for the start and
        each epoch.
      progress: whether to show a bar. By default one appears after two seconds, in a terminal or
        a notebook.
      record_every: keep `record` before every so many inner steps instead.
      state: an earlier `result.state`, from which to carry on exactly.

    Examples:
      >>> problem = jaxvr.logistic([[1.0], [2.0], [-1.0], [0.5]], [1, 1, 0, 0], l2=0.1)
      >>> result = jaxvr.solve(problem)
      >>> print(result.status.name, f"{result.params.coef[0]:.2f}")
      converged 1.05
    """
    plan = as_plan(problem, method, tol, max_epochs, record, record_every)
    checks.require_choice("progress", progress, (None, False, True))
    init = as_init(problem, init)
    if state is not None:
        require_resumable(state, init, key)
        resuming.require_match(state, problem, plan.method)

    inputs = (init, as_key(key), state)
    run = None if checks.is_traced((plan, inputs)) else loop.start(plan, *inputs)
    if run is None or checks.is_traced(run):
        return frames.name_result(solve_traced(plan, *inputs), problem)
    if state is not None and int(run.result.code) == Status.diverged and plan.max_epochs:
        raise ValueError(resuming.OTHER_OBJECTIVE)

    first = first_chunk(problem, plan.method)
    advance = functools.partial(loop.advance_in_place, plan)
    result = advance_in_chunks(advance, run, plan.max_epochs, first, progress).result
    if result.status != Status.converged and (plan.tol != 0 or result.status == Status.diverged):
        warnings.warn(result.message, ConvergenceWarning, stacklevel=2)
    return frames.name_result(result, problem)


def solve_traced(plan: loop.Plan, init: PyTree, key: Any, state: State | None) -> Result:
    """One XLA program, whose derivatives come from the solution alone."""
    problem = plan.problem.with_captured_values(init if state is None else state.params)
    plan, *inputs = lax.stop_gradient((tree.replace(plan, problem=problem), init, key, state))
    result = loop.advance(plan, loop.start(plan, *inputs), np.int32(plan.max_epochs)).result
    params, value = implicit.solution(problem, result.params, result.value)
    return tree.replace(result, params=params, value=value)


def require_resumable(state: Any, init: Any, key: Any) -> None:
    if init is not None or key is not None:
        raise ValueError("state already holds the parameters and the key: drop init and key")
    if isinstance(state, State) and state.method is None:
        raise ValueError("state is from a sweep that did not keep it: give that keep_state=True")


def as_init(problem: Problem, init: Any) -> PyTree:
    if init is None:
        return None
    init = problem.as_params(init, "init")
    if not checks.is_traced(init) and not all(np.isfinite(a).all() for a in jax.tree.leaves(init)):
        raise ValueError("init has NaN or infinity")
    return init


def as_plan(
    problem: Any, method: Any, tol: Any, max_epochs: Any, record: Any, record_every: Any
) -> loop.Plan:
    if not isinstance(problem, Problem):
        raise TypeError(
            f"problem must come from jaxvr.logistic or the like, not {type(problem).__name__}"
        )
    method = preconditioned_svrg() if method is None else method
    if not (hasattr(method, "init") and hasattr(method, "epoch")):
        raise TypeError(f"method must have `init` and `epoch`, as jaxvr.svrg() has; got {method!r}")
    if max_epochs is None:
        raise ValueError("max_epochs must be a whole number, since it sets the history's length")
    max_epochs = checks.as_count("max_epochs", max_epochs, least=0)
    checks.require_memory(f"The history of max_epochs={max_epochs:,}", 48 * max_epochs)
    record_every = checks.as_count("record_every", record_every)
    if record_every is not None and (record is None or not hasattr(method, "watched_epoch")):
        raise ValueError("record_every needs record=, and a method that has `watched_epoch`")
    if record is not None and not callable(record):
        raise TypeError(
            f"record must be a function of (params, state), not {type(record).__name__}"
        )
    tol = checks.as_positive("tol", tol, zero=True)
    problem = devices.let_compiler_partition(problem)
    return loop.Plan(
        problem, tree.as_pytree(method), tol, tree.as_pytree(record), record_every, max_epochs
    )


def as_key(key: Any) -> Any:
    if key is None or isinstance(key, int):
        return np.uint32((key or 0) % 2**32)
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if dtype is not None and not typed and jnp.issubdtype(dtype, jnp.integer) and shape == ():
        return key.astype(np.uint32)
    if not (
        (typed and shape == ()) or (not typed and dtype == np.uint32 and shape in ((2,), (4,)))
    ):
        raise TypeError(f"key must be one JAX key or an integer seed, not {key!r}")
    return key
