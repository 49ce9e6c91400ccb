"""A problem's penalties in flat coordinates, with a class for each structure that they declare."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvr import staging, tree
from jaxvr.newton.coordinates import Coordinates
from jaxvr.newton.regularisers.groups import Groups
from jaxvr.newton.regularisers.piecewise import Piecewise
from jaxvr.newton.regularisers.proximal import Proximal
from jaxvr.newton.regularisers.sets import Ball, Simplex
from jaxvr.newton.regularisers.smooth import Face, Plane, Smooth
from jaxvr.penalties import Pieces
from jaxvr.problems.regulariser import Regulariser
from jaxvr.staging import stage, xp

__all__ = [
    "Ball",
    "Face",
    "Groups",
    "Piecewise",
    "Plane",
    "Proximal",
    "Simplex",
    "Smooth",
    "flatten",
]


def flatten(regulariser: Regulariser, coordinates: Coordinates) -> Smooth:
    """The regulariser in these coordinates. Padding gets an l2 and bounds that keep it at 0."""
    l2, structure = coordinates.spread("l2", regulariser.l2, 0, 1), regulariser.structure
    if structure == "smooth":
        return staging.place(Smooth(l2))
    if structure == "prox":
        return staging.place(Proximal(l2, regulariser.penalty, coordinates))
    if kind := {"ball": Ball, "simplex": Simplex}.get(structure):
        zeros = xp.zeros(coordinates.shape, coordinates.dtype)
        members = Proximal(l2, regulariser.penalty, coordinates).covered(zeros) + zeros
        size = xp.asarray(regulariser.penalty.size, coordinates.dtype)
        return staging.place(kind(l2, regulariser.penalty, coordinates, size, members))
    own, rest = regulariser.declared_pieces(), Pieces(0, -np.inf, np.inf)
    l1, lower, upper = map(coordinates.spread, Pieces._fields, own, rest, Pieces(0, 0, 0))
    if regulariser.l1 is not None:
        l1 = l1 + coordinates.spread("l1", regulariser.l1, 0, 0)
    flat = Piecewise(l2, Pieces(l1, lower, upper))
    if structure == "groups":
        flat = Groups(l2, flat.pieces, *_groups(regulariser.penalty, coordinates))
    unchecked = regulariser.penalty is not None and not hasattr(regulariser.penalty, "built_in")
    if staging.is_eager() and unchecked and not _agree(flat, regulariser, coordinates):
        raise ValueError(
            "penalty's `pieces` or `partition` describes another function than its `value`. "
            "Groups are numbered from 0, and each has its own strength."
        )
    return staging.place(flat)


@stage
def _agree(flat: Piecewise, regulariser: Regulariser, coordinates: Coordinates) -> Array:
    """Whether the declared structure has the penalty's value, at one arbitrary point."""
    probe = jnp.cos(jnp.arange(math.prod(coordinates.shape), dtype=coordinates.dtype))
    w = jnp.clip(probe.reshape(coordinates.shape), flat.pieces.lower, flat.pieces.upper)
    given = tree.replace(regulariser, l2=0.0).value(coordinates.unstack(w))
    return jnp.isclose(flat.value(w), given, rtol=1e-3, atol=0)


@stage
def _groups(penalty: Any, coordinates: Coordinates) -> tuple[Array, Array]:
    places = jnp.full(coordinates.shape, -1.0, coordinates.dtype)
    labels, strengths = penalty.partition(coordinates.penalised(places))
    labels = coordinates.with_penalised(places, jax.tree.map(lambda a: a.astype(float), labels))
    strengths = jnp.append(jnp.asarray(strengths, coordinates.dtype), 0)
    return labels.astype(jnp.int32) % len(strengths), strengths
