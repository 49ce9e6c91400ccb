"""Runs whose states version 0.1.0 saved, so that later versions keep opening users' checkpoints.

The files under `states/` stand for what is on users' disks, and never change. If the layout of a
state changes, the library must learn to read the old one.
"""

import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxvr

STATES = Path(__file__).parent / "states"
METHODS = {"default": None, "svrg": jaxvr.svrg()}  # These two are also kept as plain arrays.
EPOCHS = 2


def data(n=40, d=3):
    """Built without a random generator, whose streams may change between versions of numpy."""
    X = np.sin(np.arange(n * d, dtype=float) ** 2).reshape(n, d)
    return X, X.sum(axis=1) + np.cos(np.arange(n, dtype=float) ** 2)


def problem(l2=0.01, l1=0.0, shape=(40, 3)):
    X, score = data(*shape)
    return jaxvr.logistic(X, score > 0, l2, l1, intercept=True)


def tall():
    """Its rows repeat, so that the checkpoint compresses well."""
    X, score = data()
    return jaxvr.logistic(np.tile(X, (101, 1)), np.tile(score > 0, 101), 0.01, intercept=True)


def sparse(d):
    X, score = data(d=30)
    X = scipy.sparse.hstack([scipy.sparse.csr_array(X), scipy.sparse.csr_array((40, d - 30))])
    return jaxvr.logistic(X.tocsr(), score > 0, 0.01, intercept=True)


def multinomial():
    X, score = data()
    return jaxvr.multinomial(X, np.digitize(score, [-0.5, 0.5]), 0.01, intercept=True)


def logistic_loss(params, example):
    x, y = example
    z = x @ params["w"] + params["b"]
    return jnp.logaddexp(0, z) - y * z


def finite_sum():
    X, score = data()
    return jaxvr.finite_sum(logistic_loss, (X, (score > 0) * 1.0), l2=0.01)


class HeavyBallState(NamedTuple):
    params: Any
    velocity: Any
    snapshot: Any
    passes: Any


class HeavyBall(NamedTuple):
    """A user's own method, whose state holds one of the library's snapshots."""

    step_size: float
    momentum: float

    def init(self, problem, params, key):
        velocity = jax.tree.map(jnp.zeros_like, params)
        return HeavyBallState(params, velocity, problem.snapshot(params), jnp.ones(()))

    def epoch(self, problem, state, key):
        grad = state.snapshot.grad
        velocity = jax.tree.map(lambda g, v: g + self.momentum * v, grad, state.velocity)
        params = jax.tree.map(lambda x, v: x - self.step_size * v, state.params, velocity)
        return HeavyBallState(params, velocity, problem.snapshot(params), state.passes + 1)


class Case(NamedTuple):
    """A run of `EPOCHS` epochs with `tol=0` and the default key."""

    problem: Callable[[], Any]  # Call it under `jax.enable_x64(case.x64)`.
    method: Any = None
    init: Any = None
    x64: bool = True
    axes: dict | None = None  # If there are any, the run was a sweep over them.


INIT = {"w": np.array([0.1, -0.2, 0.3]), "b": np.array(0.05)}
CASES = {
    "gd": Case(problem, jaxvr.gd()),
    "sgd": Case(problem, jaxvr.sgd()),
    "sgd_averaged": Case(problem, jaxvr.sgd(average="uniform")),
    "svrg": Case(problem, jaxvr.svrg()),
    "svrg_importance": Case(problem, jaxvr.svrg(sampling="importance")),
    "free_svrg": Case(problem, jaxvr.free_svrg()),
    "loopless_svrg": Case(problem, jaxvr.loopless_svrg()),
    "saga": Case(problem, jaxvr.saga()),
    "sarah": Case(problem, jaxvr.sarah()),
    "katyusha": Case(problem, jaxvr.katyusha()),
    "saga_multinomial": Case(multinomial, jaxvr.saga()),
    "saga_l1": Case(lambda: problem(l1=0.05), jaxvr.saga()),
    "saga_finite_sum": Case(finite_sum, jaxvr.saga(), INIT),
    "svrg_float32": Case(problem, jaxvr.svrg(), x64=False),
    "svrg_sweep": Case(problem, jaxvr.svrg(), axes={"l2": [0.1, 0.01]}),
    "own_method": Case(problem, HeavyBall(0.5, 0.5)),
    # The default method's cases are named after the preconditioner that version 0.1.0 chose.
    "default_cholesky": Case(problem),
    "default_cholesky_sampled": Case(tall),
    "default_cholesky_unbuilt": Case(lambda: sparse(400)),
    "default_kernel": Case(lambda: problem(shape=(8, 201))),
    "default_low_rank": Case(lambda: sparse(1101)),
    "default_low_rank_unbuilt": Case(lambda: sparse(1101)),
    "default_multinomial": Case(multinomial),
    "default_l1": Case(lambda: problem(l1=0.05)),
    "default_finite_sum": Case(finite_sum, init=INIT),
    "default_float32": Case(problem, x64=False),
    "default_sweep": Case(problem, axes={"l2": [0.1, 0.01]}),
}


def unpack(name, folder):
    """Put a case's orbax checkpoint in `folder`, and return its path."""
    with tarfile.open(STATES / "format1" / "checkpoints.tar.gz") as archive:
        members = [member for member in archive if member.name.startswith(f"{name}/")]
        archive.extractall(folder, members, filter="data")
    return Path(folder).absolute() / name


def saved_params(name):
    """The leaves of the parameters in a case's checkpoint."""
    return _leaves("saved", name)


def resumed_params(name):
    """The leaves of the parameters that version 0.1.0 reached `EPOCHS` epochs after resuming."""
    return _leaves("resumed", name)


def _leaves(stage, name):
    with np.load(STATES / "format1" / f"{stage}_params.npz") as arrays:
        return [arrays[key] for key in arrays if key.startswith(f"{name}.")]


def run(name, **options):
    return jaxvr.solve(problem(), METHODS[name], tol=0, max_epochs=EPOCHS, **options)


def path(name):
    return STATES / f"{name}.npz"
