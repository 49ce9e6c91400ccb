"""From a problem to the SVRG that is proved to solve it."""

from typing import NamedTuple

from jaxvr import checks, staging
from jaxvr.methods.svrg import SVRG, svrg
from jaxvr.problems.base import Problem
from jaxvr.theory.problem_constants import Constants, constants
from jaxvr.theory.svrg import epochs_needed, svrg_best_rate, svrg_inner_steps, svrg_step_size
from jaxvr.tree import PyTree


class Guarantee(NamedTuple):
    """After `epochs` of `method`, E[f − f*] is at most `accuracy` times its starting value."""

    method: SVRG
    epochs: int
    rate: float  # for each epoch
    constants: Constants
    proved: bool  # False if α or L is only an estimate


def guaranteed_svrg(problem: Problem, accuracy: float = 1e-6, params: PyTree = None) -> Guarantee:
    """The SVRG whose proved rate is best for the gradients it takes, and the epochs that it needs.

    The proof is cautious: `jaxvr.svrg()` is usually several times faster.

    Args:
      problem: smooth and strongly convex, with convex examples.
      accuracy: the factor by which the expected gap must shrink.
      params: where `constants` measures the curvature, if it has no known limits.

    Examples:
      >>> problem = jaxvr.logistic([[1.0], [2.0], [-1.0], [0.5]], [1, 1, 0, 0], l2=0.1)
      >>> plan = jaxvr.theory.guaranteed_svrg(problem, accuracy=1e-4)
      >>> plan.method.inner_steps, plan.epochs, plan.proved
      (460, 16, True)
      >>> result = jaxvr.solve(problem, plan.method, tol=0, max_epochs=plan.epochs)
    """
    if staging.is_traced((problem, accuracy, params)):
        raise TypeError("guaranteed_svrg chooses the inner loop's length, so call it outside jit")
    accuracy = checks.as_positive("accuracy", accuracy)
    found = constants(problem, params)
    if not problem.is_smooth:
        raise ValueError("problem has an l1 term or a penalty, which SVRG's theorem does not cover")
    if not found.alpha > 0:
        raise ValueError(
            f"problem is not known to be strongly convex (alpha = {found.alpha:.3g}), so no rate "
            "is guaranteed. Add l2, and replace a free intercept by a column of ones."
        )
    given = {"alpha": found.alpha, "beta": found.L}
    m = svrg_inner_steps(**given, n=problem.n)
    rate = svrg_best_rate(**given, inner_steps=m)
    method = svrg(svrg_step_size(**given, inner_steps=m), 1, m, "random")
    proved = "estimate" not in (found.kinds["alpha"], found.kinds["L"])
    return Guarantee(method, epochs_needed(rate=rate, accuracy=accuracy), rate, found, proved)
