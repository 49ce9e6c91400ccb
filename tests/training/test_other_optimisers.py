"""What the manual says of optimisers that evaluate the loss themselves."""

import jax.numpy as jnp
import optax
from numpy.testing import assert_allclose

import jaxvr


def test_sam_in_its_default_mode_sees_the_corrected_gradient():
    sam = optax.contrib.sam(optax.sgd(0.3), optax.sgd(0.1))
    tx = optax.chain(jaxvr.scale_by_svrg(), sam)
    w = expected = jnp.zeros(2)
    state, plain = jaxvr.refresh(tx.init(w), w, w - 4), sam.init(w)
    for centre in (1.0, 7.0, 7.0, 1.0):
        updates, state = tx.update(w - centre, state, w, grad_fn=lambda p, c=centre: p - c)
        exact, plain = sam.update(expected - 4, plain, expected)
        w, expected = w + updates, expected + exact
    assert_allclose(w, expected)
