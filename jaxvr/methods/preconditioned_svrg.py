"""The default method: SVRG in the metric of a sampled Hessian."""

from typing import Any

from jax import Array

from jaxvr import checks, sampling, staging
from jaxvr.methods.base import Method, Watch
from jaxvr.methods.preconditioned_state import PreconditionedState
from jaxvr.methods.preconditioned_stepper import PreconditionedStepper
from jaxvr.newton.plan import PRECONDITIONERS, Plan
from jaxvr.newton.preconditioners import Preconditioner
from jaxvr.problems.base import Problem
from jaxvr.tree import PyTree, Scalar, pytree, static


def preconditioned_svrg(
    step_size: Any = None,
    batch_size: int | None = None,
    inner_steps: int | None = None,
    preconditioner: Any = None,
) -> "PreconditionedSVRG":
    """SVRG whose speed does not depend on the condition number. Each epoch:

    1. If the curvature has changed or progress is slow, estimate the Hessian P from a sample of
       the rows, and each row's leverage under it.
    2. Take steps w ← w − η·P⁻¹g along the SVRG estimate g, on batches drawn by leverage, and
       average the later iterates.
    3. Correct that displacement with the last few (L-BFGS), and search along it.

    Where sampling cannot pay (few rows for each feature, or sparse rows), step 2 is by default a
    single step on all rows. `preconditioned_svrg().plan(problem)` shows what is chosen.

    Args:
      step_size: η, where 1 is Newton's step. By default it is set from the leverage, and cut if
        an epoch overshoots.
      batch_size: rows in each step; by default three for each feature, and at least 256.
      inner_steps: steps in each epoch; by default enough to read 60% of the rows, from 8 to 128.
      preconditioner: "cholesky", "sampled", "woodbury", "nystrom", "diagonal", or a subclass of
        `jaxvr.Preconditioner`; by default chosen from the problem's shape.

    References:
      Dereziński, "Stochastic variance-reduced Newton", 2022.
      Frangella, Rathore, Zhao and Udell, "PROMISE: preconditioned stochastic optimization methods
      by incorporating scalable curvature estimates", 2024.
    """
    if isinstance(preconditioner, Preconditioner):
        name = type(preconditioner).__name__
        raise TypeError(f"preconditioner must be the class {name} itself, not an instance")
    if not (isinstance(preconditioner, type) and issubclass(preconditioner, Preconditioner)):
        checks.require_choice("preconditioner", preconditioner, (None, *PRECONDITIONERS))
    return PreconditionedSVRG(
        checks.as_positive("step_size", step_size),
        checks.as_count("batch_size", batch_size),
        checks.as_count("inner_steps", inner_steps),
        preconditioner,
    )


@pytree
class PreconditionedSVRG(Method[PreconditionedState]):
    step_size: Scalar | None
    batch_size: int | None = static()
    inner_steps: int | None = static()
    preconditioner: Any = static()

    stepper = PreconditionedStepper
    shares_batches = False  # Each lane draws its rows by its own leverage.
    merges_columns = True

    @property
    def follows_paths(self) -> bool:
        return self.step_size is None

    @property
    def reads_in_order(self) -> bool:
        return self.batch_size is None and self.inner_steps is None

    @property
    def is_automatic(self) -> bool:
        """Whether no option is given."""
        options = self.step_size, self.batch_size, self.inner_steps, self.preconditioner
        return all(option is None for option in options)

    def plan(self, problem: Problem, init: PyTree = None) -> Plan:
        """How this method solves the problem. `finite_sum` needs `init`, for the shapes."""
        init = None if init is None else problem.as_params(init, "init")
        with staging.eagerly(not staging.must_trace(problem, init)):
            return self.stepper.of(problem, self, staging.fetch(init)).plan

    def init(self, problem: Problem, params: PyTree, key: Array) -> PreconditionedState:
        params = None if params is None else problem.as_params(params, "params")
        return self.stepper.of(problem, self, params).init(params, key)

    def watched_epoch(
        self, problem: Problem, state: PreconditionedState, key: Array, watch: Watch | None
    ) -> tuple[PreconditionedState, PyTree]:
        return self.stepper.of(problem, self, state.params).next_state(
            state, sampling.key_words(key), watch
        )
