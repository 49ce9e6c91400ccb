"""Penalties and constraints as the last link of an optax chain."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxvr import checks, tree
from jaxvr.problems.regulariser import as_regulariser
from jaxvr.tree import PyTree


class ProximalState(NamedTuple):
    steps: jax.Array


def proximal(
    learning_rate: optax.ScalarOrSchedule, l1: Any = 0.0, penalty: Any = None
) -> optax.GradientTransformation:
    """Turn the update u into prox(w + u) − w, which leaves exact zeros.

    After `scale_by_svrg` and `optax.sgd` this is Prox-SVRG (Xiao and Zhang, 2014). It must stand
    last in the chain, after plain `optax.sgd`: momentum, Adam or `MultiSteps` before it would
    change the penalty's strength, and `refresh` refuses them. To accumulate, put both links
    inside `MultiSteps`. An l2 term belongs in the loss.

    Args:
      learning_rate: that of the `optax.sgd` before it, a number or a schedule.
      l1: the strength of l1‖w‖₁: a number or a prefix of the parameters' pytree.
      penalty: one of `jaxvr.penalties`, or your own.

    Examples:
      >>> tx = optax.chain(optax.sgd(0.5), jaxvr.proximal(0.5, l1=1.0))
      >>> w = jnp.array([2.0, 0.25])
      >>> print(optax.apply_updates(w, tx.update(jnp.zeros(2), tx.init(w), w)[0]))
      [1.5 0. ]
    """
    regulariser = as_regulariser(0.0, l1, penalty)
    if not callable(learning_rate):
        learning_rate = checks.as_positive("learning_rate", learning_rate, zero=True)

    def init(params: PyTree) -> ProximalState:
        return ProximalState(jnp.zeros((), jnp.int32))

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, ProximalState]:
        if params is None:
            raise ValueError("proximal needs params: call tx.update(grads, state, params)")
        step = learning_rate(state.steps) if callable(learning_rate) else learning_rate
        landed = regulariser.prox(tree.add(params, updates), step)
        return tree.add(landed, params, -1), ProximalState(optax.safe_increment(state.steps))

    return optax.GradientTransformation(init, update)
