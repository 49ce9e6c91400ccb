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
    if staging.is_eager() and unchecked:
        _require_agreement(flat, regulariser, coordinates)
    return staging.place(flat)


def _require_agreement(flat: Piecewise, regulariser: Regulariser, coordinates: Coordinates) -> None:
    declared, given = _at_probes(flat, regulariser, coordinates)
    if (differs := ~np.isclose(declared, given, rtol=1e-3, atol=0)).any():
        method = "`partition`" if flat.structure == "groups" else "`pieces`"
        raise ValueError(
            f"penalty's {method} describes another function than its `value` and `prox`: at one "
            f"point it gives {declared[differs][0]:.3g}, and `value` {given[differs][0]:.3g}."
            + " Groups are numbered from 0."
            * (flat.structure == "groups")
        )


@stage
def _at_probes(flat: Piecewise, regulariser: Regulariser, coordinates: Coordinates) -> tuple:
    """The declared and the given value at arbitrary points, some beyond any bound."""
    regulariser, (_, lower, upper) = tree.replace(regulariser, l2=0.0), flat.pieces
    unit = jnp.cos(jnp.arange(math.prod(coordinates.shape), dtype=coordinates.dtype))

    def values(scale: Array) -> tuple[Array, Array]:
        probe = scale * unit.reshape(coordinates.shape)
        w = jnp.clip(probe, lower, upper)
        landed = coordinates.stack(regulariser.feasible(coordinates.unstack(probe)))
        is_allowed = jnp.allclose(landed, jnp.clip(landed, lower, upper), rtol=1e-3, atol=1e-20)
        return jnp.where(is_allowed, flat.value(w), jnp.inf), regulariser.value(
            coordinates.unstack(w)
        )

    return jax.lax.map(values, jnp.array([1, 1e12, -1e12], coordinates.dtype))


@stage
def _groups(penalty: Any, coordinates: Coordinates) -> tuple[Array, Array]:
    places = jnp.full(coordinates.shape, -1.0, coordinates.dtype)
    labels, strengths = penalty.partition(coordinates.penalised(places))
    labels = coordinates.with_penalised(places, jax.tree.map(lambda a: a.astype(float), labels))
    strengths = jnp.asarray(strengths, coordinates.dtype)
    strengths = jnp.append(strengths if strengths.ndim else jnp.full(places.size, strengths), 0)
    return labels.astype(jnp.int32) % len(strengths), strengths
