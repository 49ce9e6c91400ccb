"""The entry point: check the arguments, then run the loop, eagerly or traced."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tqdm import tqdm

from jaxvr import checks, constants, devices, frames, sampling, staging, tree
from jaxvr.driver import implicit, loop, merging, refining, resuming, timing
from jaxvr.driver.progress import Bar
from jaxvr.driver.result import Result, State
from jaxvr.driver.stopping import RUNNING, Status
from jaxvr.methods.base import bind, declared
from jaxvr.methods.preconditioned_svrg import preconditioned_svrg
from jaxvr.problems import finite_sum
from jaxvr.problems.base import Problem, require_problem
from jaxvr.tree import PyTree

_PILOT_TOL, _PILOT_EPOCHS = 1e-3, 20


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
    timed: bool = False,
) -> Result:
    """Minimise a problem. This works under `jax.jit`, `jax.vmap` and `jax.grad`.

    `converged` is a promise: f − f* ≤ tol·(f₀ − f*), where f₀ is the value of the null model.

    Args:
      problem: what to minimise, such as `jaxvr.logistic(X, y)`.
      method: how; `preconditioned_svrg()` by default.
      init: the starting parameters. `finite_sum` needs them; a linear model starts at zero
        coefficients and the best intercept, and also takes a plain array of coefficients.
      key: a JAX key or an integer seed. The default is fixed, so runs repeat.
      tol: 1e-9 in float64 and 1e-5 in float32 by default, and then a linear model that fits very
        well goes on until the gap is also small beside its loss. With 0, every epoch runs.
      max_epochs: the most epochs to run in this call.
      record: a function of `(params, method_state)`, kept in `result.records` for the start and
        each epoch.
      progress: whether to show a bar. By default one appears after two seconds, in a terminal or
        a notebook.
      record_every: keep `record` before every so many inner steps instead.
      state: an earlier `result.state`, from which to carry on exactly.
      timed: whether to keep `history.seconds`. A run that has to compile is then made twice.

    Examples:
      >>> problem = jaxvr.logistic([[1.0], [2.0], [-1.0], [0.5]], [1, 1, 0, 0], l2=0.1)
      >>> result = jaxvr.solve(problem)
      >>> print(result.status.name, f"{result.params.coef[0]:.2f}")
      converged 1.05
    """
    task = as_task(problem, method, tol, max_epochs, record, record_every, timed)
    checks.require_choice("progress", progress, (None, False, True))
    init = as_init(problem, init)
    if state is not None:
        require_resumable(state, init, key)
        resuming.require_match(state, problem, task.method)

    if staging.must_trace(task, init, key := as_key(key), state):
        return frames.name_result(solve_traced(task, init, key, state), problem)

    def run_eagerly(task: loop.Task) -> Result:
        start = staging.fetch(init if state is None else state.params)
        stepper = clocked(task, bind(task.method, task.problem, start))

        def begin() -> loop.Run:
            if state is not None:
                return resume_eagerly(task, stepper, state)
            first = _from_pilot(task, stepper) if start is None else start
            return loop.start(task, stepper, first, sampling.key_words(key))

        # No name holds the first run here, so its vectors of length n are freed after one epoch.
        return loop.finish(task, stepper, advance_eagerly(task, stepper, begin(), progress))

    def run() -> Result:
        is_fresh = init is None and state is None
        return merging.on_merged_columns(task, run_eagerly) if is_fresh else run_eagerly(task)

    with staging.eagerly():
        result = timing.once_compiled(run) if timed else run()
    status, result = result.status, staging.to_device(result)
    if status != Status.converged and (task.tol != 0 or status == Status.diverged):
        warnings.warn(result.message, ConvergenceWarning, stacklevel=2)
    return frames.name_result(result, problem)


def _from_pilot(task: loop.Task, stepper: Any) -> PyTree:
    if (problem := stepper.pilot()) is None:
        return None
    pilot = loop.Task(problem, task.method, _PILOT_TOL, None, None, _PILOT_EPOCHS)
    stepper = bind(task.method, problem, None)
    run = loop.start(pilot, stepper, None, np.zeros(2, np.uint32))  # type: ignore[arg-type]
    state = loop.advance(pilot, stepper, run).state
    return state.params if state.converged else None


def clocked(task: loop.Task, stepper: Any) -> Any:
    return timing.Timed(stepper) if task.timed else stepper


def resume_eagerly(task: loop.Task, stepper: Any, state: State) -> loop.Run:
    run = loop.resume(task, stepper, state)
    if task.max_epochs and np.any(run.code == Status.diverged):
        raise ValueError(resuming.OTHER_OBJECTIVE)
    return run


def advance_eagerly(
    task: loop.Task,
    stepper: Any,
    run: loop.Run,
    progress: bool | None,
    checkpoint: Callable[[], None] = lambda: None,
) -> loop.Run:
    """Run to the end, with a bar. `checkpoint` may raise after any epoch, to give the run up."""
    streams = [matrix.reader.stream for matrix in task.problem.streams]
    before = sum(stream.bytes_read for stream in streams)
    with Bar(progress, task.max_epochs, "epoch") as bar:
        while loop.is_running(run):
            run = loop.next_epoch(task, stepper, run)
            checkpoint()
            running = run.code == RUNNING
            worst = np.max(run.state.monitor.residual, where=running | ~running.any(), initial=0)
            read = sum(stream.bytes_read for stream in streams) - before
            note = f", {tqdm.format_sizeof(read, 'B')} read" * bool(streams)
            bar.show(int(run.clock), f"residual {worst:.1e}{note}")
        return refining.refined(task, stepper, run)


def solve_traced(task: loop.Task, init: PyTree, key: Any, state: State | None) -> Result:
    """One XLA program, whose derivatives come from the solution alone."""
    if task.problem.streams:
        raise TypeError(
            "a stream is read on the host, so it cannot be used under jit, vmap or grad"
        )
    if task.timed:
        raise ValueError("timed needs a clock, so it cannot be used under jit, vmap or grad")
    problem = finite_sum.with_captured_values(task.problem, init if state is None else state.params)
    arguments = lax.stop_gradient((tree.replace(task, problem=problem), init, key, state))
    result = devices.on_automatic_axes(_run, *arguments)
    params, value = implicit.solution(problem, result.params, result.value)
    return tree.replace(result, params=params, value=value)


@staging.program
def _run(task: loop.Task, init: PyTree, key: Any, state: State | None) -> Result:
    stepper = bind(task.method, task.problem, init if state is None else state.params)
    if state is None:
        run = loop.start(task, stepper, init, sampling.key_words(key))
    else:
        run = loop.resume(task, stepper, state)
    return loop.finish(task, stepper, loop.advance(task, stepper, run))


def require_resumable(state: Any, init: Any, key: Any) -> None:
    if init is not None or key is not None:
        raise ValueError("state already holds the parameters and the key: drop init and key")
    if isinstance(state, State) and state.method is None:
        raise ValueError("state is from a sweep that did not keep it: give that keep_state=True")


def as_init(problem: Problem, init: Any) -> PyTree:
    if init is None:
        return None
    init = problem.as_params(init, "init")
    if not staging.is_traced(init) and not all(np.isfinite(a).all() for a in jax.tree.leaves(init)):
        raise ValueError("init has NaN or infinity")
    return init


def as_task(
    problem: Any,
    method: Any,
    tol: Any,
    max_epochs: Any,
    record: Any,
    record_every: Any,
    timed: Any = False,
) -> loop.Task:
    require_problem(problem)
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
    checks.require_choice("timed", timed, (False, True))
    tol = checks.as_positive("tol", tol, zero=True)
    if problem.streams and (record_every or not declared(method).reads_in_order):
        raise ValueError(
            f"{'record_every' if record_every else repr(method)} cannot be used with a stream, "
            "which is read in order. The default method can, without batch_size or inner_steps. "
            "In one process so can svrg, with at most step_size and batch_size."
        )
    problem = devices.let_compiler_partition(problem)
    return loop.Task(
        problem,
        constants.as_pytree(method),
        tol,
        constants.as_pytree(record),
        record_every,
        max_epochs,
        bool(timed),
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
