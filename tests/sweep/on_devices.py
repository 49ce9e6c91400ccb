"""Checks that need several devices. Their number is fixed when JAX starts, so this is a program.

python -m tests.sweep.on_devices [PROCESS PORT]
"""

import re
import sys

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec
from scipy.sparse import csr_array

import jaxvr
from jaxvr import devices
from tests.oracle import Model

N, D = 4103, 7  # no multiple of the devices, and enough rows for the default method to sample
rng = np.random.default_rng(0)
X = rng.standard_normal((N, D))
y = (X @ rng.standard_normal(D) + rng.logistic(size=N) > 0).astype(float)


def require_solved(params, l2=0.01, weights=None, rows=N):
    model = Model("logistic", X[:rows], y[:rows], l2, weights, intercept=True)
    assert model.relative_gap(params) <= 1e-9


def lanes():
    """Five lanes and two seeds on four devices; each equals its own run on one device."""
    problem, steps = jaxvr.logistic(X, y, l2=0.01), [0.01, 0.02, 0.05, 0.1, 1e6]
    options = {"tol": 0, "max_epochs": 3}
    with pytest.warns(jaxvr.ConvergenceWarning, match="2 of 10"):
        results = jaxvr.sweep(
            problem, jaxvr.svrg(), step_size=steps, seeds=2, devices=jax.devices(), **options
        )
    for i, seed in np.ndindex(4, 2):
        solo = jaxvr.solve(problem, jaxvr.svrg(steps[i]), key=seed, **options)
        np.testing.assert_allclose(results[i, seed].params.coef, solo.params.coef, rtol=1e-10)


def rows():
    problem = jaxvr.shard_rows(jaxvr.logistic(X, y, l2=0.01, intercept=True))
    assert {shard.data.shape for shard in problem.X.values.addressable_shards} == {(1026, D)}
    labels = np.arange(N) % 2
    results = jaxvr.sweep(problem, l2=[0.1, 0.01], folds=labels)
    assert results.converged.all()
    require_solved(results[1, 0].params, weights=labels)
    z = results[1, 0].params.predict(X[::2])
    expected = np.logaddexp(0, -(2 * y[::2] - 1) * z).mean()
    np.testing.assert_allclose(results.validation_loss[1, 0], expected)


def given_in_pieces():
    """X as users make it: an array on a mesh, whose axes `make_mesh` leaves explicit."""
    n = N - N % 4
    sharding = NamedSharding(jax.make_mesh((4,), ("rows",)), PartitionSpec("rows"))
    pieces = jax.make_array_from_callback((n, D), sharding, lambda index: X[:n][index])
    problem = jaxvr.logistic(pieces, y[:n], l2=0.01, intercept=True)
    result = jaxvr.solve(problem)
    assert result.converged and result.params.coef.is_fully_replicated
    require_solved(result.params, rows=n)
    require_never_whole(problem, (n, D))


def explicit_axes():
    """The same X, with the problem built under `jit`, and with its mesh as the default one."""
    n, mesh = N - N % 4, jax.make_mesh((4,), ("rows",))
    pieces = jax.device_put((X[:n], y[:n]), NamedSharding(mesh, PartitionSpec("rows")))

    def fit(X, y):
        return jaxvr.solve(jaxvr.logistic(X, y, l2=0.01, intercept=True)).params

    require_solved(jax.jit(fit)(*pieces), rows=n)
    with jax.set_mesh(mesh):
        require_solved(jax.jit(fit)(*pieces), rows=n)
        require_solved(fit(*pieces), rows=n)


def own_streams():
    """Each process has other rows, and another number of them."""
    own = np.array_split(np.argsort(y), [1500])[jax.process_index()]
    problem = jaxvr.logistic(jaxvr.stream(X[own], 512), y[own], l2=0.01, intercept=True)
    params = jaxvr.solve(problem).params
    require_solved(params)
    first, second = multihost_utils.process_allgather(np.asarray(params.coef))
    np.testing.assert_array_equal(first, second)


def sparse_rows():
    problem = jaxvr.shard_rows(jaxvr.logistic(csr_array(X), y, l2=0.01, intercept=True))
    require_solved(jaxvr.solve(problem).params)
    require_never_whole(problem, problem.X.by_row.values.shape)


def a_finite_sum():
    def loss(w, example):
        z = example[0] @ w[:-1] + w[-1]
        return jax.nn.softplus(z) - example[1] * z

    problem = jaxvr.shard_rows(jaxvr.finite_sum(loss, (X, y), l2=0.01 * (np.arange(D + 1) < D)))
    w = np.asarray(jaxvr.solve(problem, init=np.zeros(D + 1)).params)
    require_solved(jaxvr.LinearParams(w[:-1], w[-1]))


def require_never_whole(problem, shape):
    """A traced solve holds every stage that an eager one can reach."""
    (n, d), problem = shape, devices.let_compiler_partition(problem)
    text = jax.jit(jaxvr.solve).lower(problem).compile().as_text()
    assert f"[{n // 4},{d}]" in text
    whole = re.findall(rf".*\[(?:{n},{d}|{d},{n})\].*", text)
    assert not whole, f"a device holds the whole of X: {whole}"


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_num_cpu_devices", 2 if sys.argv[1:] else 4)
    if sys.argv[1:]:
        address = f"127.0.0.1:{sys.argv[2]}"
        jax.distributed.initialize(
            address,
            2,
            int(sys.argv[1]),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    own = (own_streams,) if sys.argv[1:] else (rows, sparse_rows, a_finite_sum, explicit_axes)
    for check in (lanes, *own, given_in_pieces):
        check()
        print("passed", check.__name__, flush=True)
