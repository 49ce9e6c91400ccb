"""The device count is fixed when JAX starts, so the test runs this file as a program."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxvr


@pytest.mark.exhaustive
def test_sharded_parameters_give_the_same_run_and_a_state_sharded_like_them():
    run = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.split() == ["Auto", "Explicit"]


def loss(w, x):
    return jnp.mean(jnp.tanh(x @ w - 1) ** 2)


def train(w, batches):
    tx = optax.chain(jaxvr.scale_by_svrg(optax.linear_schedule(1.0, 0.5, 4)), optax.sgd(0.5))

    @jax.jit
    def step(w, opt_state, x):
        def grad_fn(p):
            return jax.grad(loss)(p, x)

        updates, opt_state = tx.update(grad_fn(w), opt_state, w, grad_fn=grad_fn)
        return optax.apply_updates(w, updates), opt_state

    def check(opt_state):
        for copy in (opt_state[0].snapshot_params, opt_state[0].full_grad):
            assert copy.sharding.is_equivalent_to(w.sharding, w.ndim), copy.sharding

    opt_state = tx.init(w)
    check(opt_state)
    for _ in range(2):
        opt_state = jaxvr.refresh(opt_state, w, jaxvr.full_gradient(loss, w, batches))
        check(opt_state)
        for x in batches:
            w, opt_state = step(w, opt_state, x)
    check(opt_state)
    return w


def two_steps(tx, exact, w, batches):
    @jax.jit
    def step(w, opt_state, x):
        extra = {"grad_fn": lambda p: jax.grad(loss)(p, x)} if exact else {}
        updates, opt_state = tx.update(jax.grad(loss)(w, x), opt_state, w, **extra)
        return optax.apply_updates(w, updates), opt_state

    new, opt_state = step(*step(w, tx.init(w), batches[0]), batches[1])
    for copy in (leaf for leaf in jax.tree.leaves(opt_state) if leaf.ndim):
        assert copy.sharding.is_equivalent_to(w.sharding, w.ndim), copy.sharding
    return np.asarray(new)


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    rng = np.random.default_rng(0)
    w, batches = jnp.asarray(rng.normal(size=(3, 4))), list(rng.normal(size=(2, 6, 3)))
    expected = np.asarray(train(w, batches))
    cases = (jaxvr.mars(0.1), False), (jaxvr.mars(0.1), True), (jaxvr.storm(), True)
    plain = [two_steps(*case, w, batches) for case in cases]
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type,) * 2)
        with jax.set_mesh(mesh):
            result = train(
                jax.device_put(w, NamedSharding(mesh, P(None, "model"))),
                jax.device_put(batches, NamedSharding(mesh, P("data"))),
            )
        assert result.addressable_shards[0].data.shape == (3, 2)
        np.testing.assert_allclose(result, expected, atol=1e-5)
        with jax.set_mesh(mesh):
            sharded = jax.device_put(w, NamedSharding(mesh, P(None, "model")))
            results = [two_steps(*case, sharded, batches) for case in cases]
        np.testing.assert_allclose(results, plain, atol=1e-5)
        print(axis_type.name)


if __name__ == "__main__":
    main()
