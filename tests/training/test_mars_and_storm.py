"""MARS and STORM, against their papers' algorithms written out in numpy."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from numpy.testing import assert_allclose
from test_checkpoints import stores
from test_hosts import BATCHES, KEYS, equinox_case, equinox_loss

import jaxvr

rng = np.random.default_rng(0)
DATA = [(rng.standard_normal((5, 3)), rng.standard_normal(5)) for _ in range(8)]
START = np.array([0.5, -1.0, 0.2])
FORMS = {"approximate": (jaxvr.mars(0.1), False), "exact": (jaxvr.mars(0.1), True)}
FORMS["storm"] = jaxvr.storm(), True
forms = pytest.mark.parametrize(("tx", "exact"), FORMS.values(), ids=FORMS)


def grad(w, batch):
    return batch[0].T @ (batch[0] @ w - batch[1]) / 5


def train(tx, exact, w=START, state=None, data=DATA, grad=grad):
    @jax.jit(donate_argnums=(0, 1))
    def step(w, state, batch):
        extra = {"grad_fn": lambda w: grad(w, batch)} if exact else {}
        updates, state = tx.update(grad(w, batch), state, w, **extra)
        return optax.apply_updates(w, updates), state

    w = jax.tree.map(jnp.array, w)
    state = tx.init(w) if state is None else state
    for batch in data:
        w, state = step(w, state, batch)
    return w, state


@pytest.mark.parametrize("exact", [False, True])
def test_mars_is_the_papers_algorithm(exact):
    w, m, v, clipped, before = START, 0, 0, [], (START, DATA[0])
    for t, batch in enumerate(DATA, 1):
        g, old = grad(w, batch), grad(before[0], batch if exact else before[1])
        c = g + 0.05 * 0.9 / 0.1 * (g - old)
        clipped.append(np.linalg.norm(c) > 1)
        c, before = c / max(1, np.linalg.norm(c)), (w, batch)
        m, v = 0.9 * m + 0.1 * c, 0.99 * v + 0.01 * c**2
        w = w - 0.1 * (m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.99**t)) + 1e-8) + 0.2 * w)
    assert 0 < sum(clipped) < len(DATA)
    assert_allclose(train(jaxvr.mars(0.1, 0.05, 0.9, weight_decay=0.2), exact)[0], w, rtol=1e-12)


def test_storm_is_the_papers_algorithm():
    w, d = START, grad(START, DATA[0])
    total = d @ d
    for batch in [*DATA[1:], DATA[0]]:
        rate = 0.3 / (0.1 + total) ** (1 / 3)
        old, w = w, w - rate * d
        d = grad(w, batch) + (1 - 4 * rate**2) * (d - grad(old, batch))
        total += grad(w, batch) @ grad(w, batch)
    assert_allclose(train(jaxvr.storm(0.3, c=4), True)[0], w, rtol=1e-12)


def test_without_correction_or_clipping_mars_is_adamw():
    small = [(X / 10, y / 10) for X, y in DATA]
    ours, theirs = (
        jaxvr.mars(0.1, gamma=0, weight_decay=0.1),
        optax.adamw(0.1, 0.95, 0.99, weight_decay=0.1),
    )
    assert_allclose(*(train(tx, False, data=small)[0] for tx in (ours, theirs)), rtol=1e-14)


@pytest.mark.parametrize("base", [optax.lion(0.02, 0.9, 0.9), optax.contrib.muon(0.02, beta=0.9)])
def test_other_optimisers_get_the_corrected_gradient(base):
    first, second, w = *(0.1 * rng.standard_normal((2, 3, 2))), jnp.ones((3, 2))
    chained = optax.chain(jaxvr.scale_by_mars(0.1, 0.9), base)

    def last_update(tx, *grads):
        return jax.jit(lambda a, b: tx.update(b, tx.update(a, tx.init(w), w)[1], w)[0])(*grads)

    expected = last_update(base, first, second + 0.9 * (second - first))
    assert_allclose(last_update(chained, first, second), expected, rtol=1e-6)


@forms
@stores
def test_a_mixed_precision_run_resumes_bit_for_bit(tx, exact, store, tmp_path):
    def of_tree(params, batch):
        return jax.grad(lambda p: jnp.cosh(batch[0] @ p["w"] + p["b"]).mean())(params)

    params = {"w": np.ones(3, np.float32), "b": jnp.zeros((), jnp.bfloat16)}
    start, half = (params, tx.init(params)), train(tx, exact, params, None, DATA[:3], of_tree)
    chex.assert_trees_all_equal_dtypes(half, start)
    resumed = train(tx, exact, *store(half, start, tmp_path / "checkpoint"), DATA[3:], of_tree)
    chex.assert_trees_all_equal(resumed, train(tx, exact, params, None, DATA, of_tree))


def test_mars_runs_in_a_flax_train_state():
    state = TrainState.create(apply_fn=None, params={"w": START}, tx=jaxvr.mars(0.1))
    for batch in DATA:
        state = state.apply_gradients(grads={"w": grad(state.params["w"], batch)})
    assert_allclose(state.params["w"], train(jaxvr.mars(0.1), False)[0], rtol=1e-12)


@forms
def test_an_nnx_optimizer(tx, exact):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Dict(w=nnx.Param(jnp.array(START)))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, batch):
        def grad_fn(params):
            return jax.tree.map(lambda w: grad(w, batch), params)

        extra = {"grad_fn": grad_fn} if exact else {}
        optimizer.update(model, grad_fn(nnx.state(model, nnx.Param)), **extra)

    for batch in DATA:
        step(model, optimizer, batch)
    assert_allclose(model["w"][...], train(tx, exact)[0], rtol=1e-12)


@forms
def test_an_equinox_model_with_leaves_that_are_not_arrays(tx, exact):
    model = equinox_case()[0]
    params, rest = eqx.partition(model, eqx.is_inexact_array)

    def of_arrays(params, batch):
        return eqx.filter_grad(equinox_loss)(eqx.combine(params, rest), batch, KEYS[0])

    @eqx.filter_jit
    def step(model, state, batch):
        def grad_fn(model):
            return eqx.filter_grad(equinox_loss)(model, batch, KEYS[0])

        given = eqx.filter(model, eqx.is_inexact_array)
        extra = {"grad_fn": lambda p: grad_fn(eqx.combine(p, rest))} if exact else {}
        updates, state = tx.update(grad_fn(model), state, given, **extra)
        return eqx.apply_updates(model, updates), state

    state = tx.init(params)
    for batch in BATCHES:
        model, state = step(model, state, batch)
    expected = train(tx, exact, params, None, BATCHES, of_arrays)[0]
    chex.assert_trees_all_close(eqx.filter(model, eqx.is_inexact_array), expected, atol=1e-6)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="b1 must be below 1"):
        jaxvr.mars(0.1, b1=1)
    with pytest.raises(ValueError, match="gamma must be"):
        jaxvr.scale_by_mars(-1)
    with pytest.raises(TypeError, match="storm needs params, and grad_fn"):
        jaxvr.storm().update(START, jaxvr.storm().init(START), START)
