"""Check where `scale_by_svrg` and `proximal` stand in an optimiser, from its state's shape.

A transformation cannot see what ran before it, and clipping leaves no array in the state. But
`chain` keeps one slot for each link, even an empty one, and each wrapper nests its inner state in a
class of its own. So the containers between the root and our state tell the placement, and being
static they tell it under `jit` too. Clipping's empty state is also that of harmless links, so any
earlier link is refused.
"""

from collections import OrderedDict
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax

from jaxvr.training.proximal import ProximalState
from jaxvr.training.state import ScaleBySvrgState
from jaxvr.tree import PyTree

Route = tuple[tuple[PyTree, int], ...]  # from the root: each container, and the child taken

_CHAINS = (tuple, list, OrderedDict)  # the states of chain and named_chain

AFTER_A_LINK = (
    "scale_by_svrg must come first in its chain. A link before it, such as clipping, changes the "
    "batch's gradient but not the snapshot's, which biases the correction. Write "
    "optax.chain(jaxvr.scale_by_svrg(), optax.clip_by_global_norm(...), optimiser)."
)
INSIDE_MULTI_STEPS = (
    "scale_by_svrg is inside optax.MultiSteps, where it would correct the mean of the "
    "micro-batches with the last one's grad_fn alone. Put it first and accumulate after it: "
    "optax.chain(jaxvr.scale_by_svrg(), optax.MultiSteps(optimiser, k))."
)
INSIDE_A_MASK = (
    "scale_by_svrg is inside a mask (optax.masked, multi_transform or partition), which hides "
    "parameters that grad_fn needs. Put it first and mask after it: "
    "optax.chain(jaxvr.scale_by_svrg(), optax.masked(optimiser, mask))."
)
PROXIMAL_NOT_LAST = (
    "proximal must come last in its chain, since it acts on the finished step. Write "
    "optax.chain(jaxvr.scale_by_svrg(), optax.sgd(rate), jaxvr.proximal(rate, ...))."
)
PROXIMAL_AFTER_MEMORY = (
    "proximal must follow plain optax.sgd. Momentum, Adam or MultiSteps before it rescales the "
    "gradient's step but not the penalty's, which solves for another strength. Drop the momentum, "
    "and to accumulate write optax.chain(jaxvr.scale_by_svrg(), "
    "optax.MultiSteps(optax.chain(optax.sgd(rate), jaxvr.proximal(rate, ...)), k))."
)


def check_placement(opt_state: optax.OptState) -> None:
    """Raise unless there is one `scale_by_svrg`, and it receives each batch's own gradient."""
    routes = list(_routes(opt_state, ScaleBySvrgState))
    if not routes:
        raise ValueError(
            "opt_state holds no state of scale_by_svrg. Build the optimiser as "
            "optax.chain(jaxvr.scale_by_svrg(), optimiser) and pass its state first. If it comes "
            "from a checkpoint, restore it with tx.init(params) as the target."
        )
    containers = [step for route in routes for step in route]
    if any(isinstance(node, optax.MultiStepsState) for node, _ in containers):
        raise ValueError(INSIDE_MULTI_STEPS)
    if any(isinstance(node, optax.MaskedState) for node, _ in containers):
        raise ValueError(INSIDE_A_MASK)
    if len(routes) > 1:
        raise ValueError(
            f"opt_state holds {len(routes)} states of scale_by_svrg. Use it once, first in the "
            "chain, and refresh separate optimisers separately."
        )
    if any(type(node) in _CHAINS and position > 0 for node, position in containers):
        raise ValueError(AFTER_A_LINK)
    for route in _routes(opt_state, ProximalState):
        _check_proximal(route)


def _check_proximal(route: Route) -> None:
    for node, position in route:
        if type(node) in _CHAINS:
            links = _children(node)
            if position < len(links) - 1:
                raise ValueError(PROXIMAL_NOT_LAST)
            if any(map(_has_memory, links[:position])):
                raise ValueError(PROXIMAL_AFTER_MEMORY)


def _has_memory(state: PyTree) -> bool:
    """Whether a link keeps any floats but a snapshot and its settings. Plain SGD only counts."""
    if isinstance(state, ScaleBySvrgState):
        return False
    if hasattr(state, "hyperparams"):
        return _has_memory(state.inner_state)
    if jax.tree_util.all_leaves([state]):
        return jnp.issubdtype(jnp.result_type(state), jnp.inexact)
    return any(map(_has_memory, _children(state)))


def check_unmasked(grads: PyTree) -> None:
    """Raise if a mask has hidden some gradients, before `grad_fn` fails on the holes."""

    def is_hole(node: PyTree) -> bool:
        return isinstance(node, optax.MaskedNode)

    if any(map(is_hole, jax.tree.leaves(grads, is_leaf=is_hole))):
        raise ValueError(INSIDE_A_MASK)


def _routes(node: PyTree, kind: type, route: Route = ()) -> Iterator[Route]:
    if isinstance(node, kind):
        yield route
        return
    for position, child in enumerate(_children(node)):
        if child is not node:
            yield from _routes(child, kind, (*route, (node, position)))


def _children(node: PyTree) -> list:
    # Stopping one level down keeps the children that have no arrays, which flattening would drop.
    return jax.tree.leaves(node, is_leaf=lambda x: x is not node)
