import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Lasso

import jaxvr
from tests.data import model

SGD, PROX = optax.sgd(0.1), jaxvr.proximal(0.1, l1=0.2)


@pytest.mark.parametrize(
    ("links", "epochs"),
    [((SGD, PROX), 40), ((optax.MultiSteps(optax.chain(SGD, PROX), 2),), 80)],
    ids=["plain", "accumulated"],
)
def test_a_lasso_from_a_file_read_in_batches(tmp_path, links, epochs):
    m = model("least_squares")
    np.save(tmp_path / "table.npy", np.column_stack([m.X, m.y]))
    table = np.load(tmp_path / "table.npy", mmap_mode="r")

    def batches():
        return (np.array(table[start : start + 30]) for start in range(0, 200, 30))

    def loss(w, batch):
        return jnp.mean((batch[:, :-1] @ w - batch[:, -1]) ** 2) / 2

    tx = optax.chain(jaxvr.scale_by_svrg(), *links)

    @jax.jit
    def step(w, state, batch):
        updates, state = tx.update(
            jax.grad(loss)(w, batch), state, w, grad_fn=lambda w: jax.grad(loss)(w, batch)
        )
        return optax.apply_updates(w, updates), state

    w = jnp.zeros(6)
    state = tx.init(w)
    for _ in range(epochs):
        state = jaxvr.refresh(state, w, jaxvr.full_gradient(loss, w, batches()))
        for batch in batches():
            w, state = step(w, state, batch)
    expected = Lasso(0.2, fit_intercept=False, tol=1e-12).fit(m.X, m.y).coef_
    assert 0 < np.count_nonzero(expected) < 6
    assert_array_equal(w == 0, expected == 0)
    assert_allclose(w, expected, atol=1e-7)


def refreshed(*links):
    w = jnp.ones(2)
    return jaxvr.refresh(optax.chain(jaxvr.scale_by_svrg(), *links).init(w), w, w)


@pytest.mark.parametrize(
    "links",
    [
        (optax.sgd(0.1, momentum=0.9), PROX),
        (optax.sgd(0.1, momentum=0.9, nesterov=True), optax.chain(PROX)),
        (optax.adam(0.1), PROX),
        (optax.inject_hyperparams(optax.rmsprop)(0.1), PROX),
        (optax.MultiSteps(SGD, 4), PROX),
        (optax.apply_every(4), SGD, PROX),
        (optax.MultiSteps(optax.chain(optax.sgd(0.1, momentum=0.9), PROX), 4),),
        (optax.named_chain(("z", optax.sgd(0.1, momentum=0.9)), ("a", PROX)),),
        (PROX, SGD),
    ],
)
def test_links_that_would_change_the_strength_are_refused(links):
    with pytest.raises(ValueError, match="proximal must"):
        refreshed(*links)


def test_links_that_only_count_are_allowed():
    rate = optax.linear_schedule(0.1, 0.01, 10)
    refreshed(optax.add_decayed_weights(0.1), optax.sgd(rate), PROX)
    refreshed(optax.inject_hyperparams(optax.sgd)(rate), PROX)
    refreshed(optax.apply_if_finite(optax.chain(SGD, PROX), 3))


def test_schedules_prefixes_and_constraints():
    params = {"a": jnp.array([3.0, -3.0]), "b": jnp.array(3.0, jnp.bfloat16)}
    tx = jaxvr.proximal(lambda t: 1.0 + t, l1={"a": 0.5, "b": 0}, penalty=jaxvr.penalties.box(-1))
    state = tx.init(params)
    for _ in range(2):
        updates, state = tx.update(jax.tree.map(jnp.zeros_like, params), state, params)
        params = optax.apply_updates(params, updates)
    assert_array_equal(params["a"], [1.5, 0])
    assert (params["b"], params["b"].dtype) == (3, jnp.bfloat16)
    with pytest.raises(ValueError, match="needs params"):
        tx.update(params, state)
