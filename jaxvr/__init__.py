"""Variance-reduced stochastic optimisers in JAX."""

import importlib
from types import ModuleType

from jaxvr import penalties, schedules, theory
from jaxvr.devices import shard_rows
from jaxvr.driver.result import History, Result, State
from jaxvr.driver.saving import load_state, save_state
from jaxvr.driver.solve import ConvergenceWarning, solve
from jaxvr.driver.stopping import Status
from jaxvr.inference.covariance import covariance
from jaxvr.inference.summary import summary
from jaxvr.methods.free_svrg import free_svrg
from jaxvr.methods.gd import gd
from jaxvr.methods.katyusha import katyusha
from jaxvr.methods.loopless_svrg import loopless_svrg
from jaxvr.methods.preconditioned_svrg import preconditioned_svrg
from jaxvr.methods.saga import saga
from jaxvr.methods.sarah import sarah
from jaxvr.methods.sgd import sgd
from jaxvr.methods.svrg import svrg
from jaxvr.newton.preconditioners import Preconditioner
from jaxvr.problems.base import Problem
from jaxvr.problems.finite_sum import finite_sum
from jaxvr.problems.linear_params import LinearParams
from jaxvr.problems.losses import Loss
from jaxvr.problems.models import (
    gamma,
    least_squares,
    linear_model,
    logistic,
    multinomial,
    negative_binomial,
    poisson,
    tweedie,
)
from jaxvr.streams.source import stream
from jaxvr.sweeps.grids import penalty_grid
from jaxvr.sweeps.result import Sweep
from jaxvr.sweeps.sweep import sweep
from jaxvr.training import (
    Snapshot,
    full_gradient,
    mars,
    proximal,
    refresh,
    scale_by_mars,
    scale_by_svrg,
    storm,
    svrg_value_and_grad,
)

__all__ = [
    "ConvergenceWarning",
    "History",
    "LinearParams",
    "Loss",
    "Preconditioner",
    "Problem",
    "Result",
    "Snapshot",
    "State",
    "Status",
    "Sweep",
    "covariance",
    "finite_sum",
    "free_svrg",
    "full_gradient",
    "gamma",
    "gd",
    "katyusha",
    "least_squares",
    "linear_model",
    "load_state",
    "logistic",
    "loopless_svrg",
    "mars",
    "multinomial",
    "negative_binomial",
    "penalties",
    "penalty_grid",
    "poisson",
    "preconditioned_svrg",
    "proximal",
    "refresh",
    "saga",
    "sarah",
    "save_state",
    "scale_by_mars",
    "scale_by_svrg",
    "schedules",
    "sgd",
    "shard_rows",
    "solve",
    "storm",
    "stream",
    "summary",
    "svrg",
    "svrg_value_and_grad",
    "sweep",
    "theory",
    "tweedie",
]


def __getattr__(name: str) -> ModuleType:
    """`jaxvr.plot` and `jaxvr.sklearn` need extras, so they are imported when first used."""
    if name in ("plot", "sklearn"):
        return importlib.import_module(f"jaxvr.{name}")
    raise AttributeError(f"module 'jaxvr' has no attribute {name!r}")
