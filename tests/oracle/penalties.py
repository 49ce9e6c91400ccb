"""Penalties and constraints, each with the smooth stand-in that a barrier method minimises.

Coefficients have shape (d, outputs). The stand-in has the barrier parameter μ, and `sizes` holds a
typical magnitude for each coefficient. Its Hessian is given as a root R, with H = RᵀR.
"""

from dataclasses import dataclass

import numpy as np
import optax

import jaxvr

WIDE = np.longdouble


class Penalty:
    """The defaults suit a penalty that allows every point, and is least at zero."""

    def value(self, coef):
        return 0

    def null(self, shape):
        """The feasible point nearest to zero."""
        return np.zeros(shape, WIDE)

    def allows(self, coef, eps):
        """Whether `coef` is feasible, as nearly as a projection in that precision can make it."""
        return True

    def interior(self, coef, sizes, share):
        """A strictly feasible point, reached by moving in by about this share of the way."""
        return coef

    def longest_step(self, coef, step):
        return np.inf


@dataclass
class Groups(Penalty):
    """strength·Σ‖w_g‖, with a label from 0 upwards for each row or for each coefficient.

    Minimising the barrier of the cone ‖u‖ ≤ t over t leaves t − μ·log t, for t = μ + √(μ² + ‖u‖²).
    """

    strength: float
    labels: np.ndarray

    def for_jaxvr(self):
        by_row = np.array_equal(self.labels, np.arange(len(self.labels)))
        return jaxvr.penalties.group_lasso(self.strength, None if by_row else self.labels)

    def value(self, coef):
        return self.strength * self._norms(coef)[0].sum()

    def gradient(self, coef, mu, sizes):
        norms, labels = self._norms(coef)
        t = mu + np.hypot(mu, self.strength * norms)
        return WIDE(self.strength) ** 2 * coef / t[labels].reshape(coef.shape)

    def root(self, coef, mu):
        norms, labels = self._norms(coef)
        t = np.hypot(mu, self.strength * norms)[labels]
        unit = (coef.ravel() / np.where(norms > 0, norms, 1)[labels]).astype(float)
        radial = np.outer(unit, unit) * (labels[:, None] == labels)
        root = np.eye(coef.size) - radial + np.sqrt(mu / t).astype(float) * radial
        return (self.strength / np.sqrt(mu + t)).astype(float) * root

    def _norms(self, coef):
        labels = np.repeat(self.labels, coef.size // len(self.labels))
        squares = np.zeros(labels.max() + 1, WIDE)
        np.add.at(squares, labels, coef.ravel() ** 2)
        return np.sqrt(squares), labels


@dataclass
class Box(Penalty):
    """lower ≤ w ≤ upper, for bounds that differ and have the shape of the coefficients."""

    lower: np.ndarray
    upper: np.ndarray

    def for_jaxvr(self):
        bounds = self.lower, self.upper
        return jaxvr.penalties.box(*(b[:, 0] if b.shape[1] == 1 else b for b in bounds))

    def null(self, shape):
        return np.clip(np.zeros(shape, WIDE), self.lower, self.upper)

    def allows(self, coef, eps):
        return bool(((self.lower <= coef) & (coef <= self.upper)).all())

    def interior(self, coef, sizes, share):
        margin = share * np.minimum(np.maximum(sizes, np.abs(coef)), self.upper - self.lower)
        return np.clip(coef, self.lower + margin, self.upper - margin)

    def longest_step(self, coef, step):
        return _ratio_test(np.where(step < 0, coef - self.lower, self.upper - coef), np.abs(step))

    def gradient(self, coef, mu, sizes):
        # Without this linear term, a bound on one side would push a free coefficient to infinity.
        tilt = (1.0 * np.isfinite(self.lower) - np.isfinite(self.upper)) / sizes
        return mu * (tilt - 1 / (coef - self.lower) + 1 / (self.upper - coef))

    def root(self, coef, mu):
        roots = np.sqrt(mu) * np.hypot(1 / (coef - self.lower), 1 / (self.upper - coef))
        return np.diag(roots.ravel().astype(float))


@dataclass
class Ball(Penalty):
    """‖w‖₂ ≤ radius, with the barrier −μ·log(radius² − ‖w‖²)."""

    radius: float

    def for_jaxvr(self):
        return jaxvr.penalties.constraint(optax.projections.projection_l2_ball, self.radius)

    def allows(self, coef, eps):
        return bool(np.sqrt((coef**2).sum()) <= self.radius * (1 + eps**0.5))

    def interior(self, coef, sizes, share):
        radius = WIDE(self.radius) * (1 - share)
        return coef * radius / max(radius, np.sqrt((coef**2).sum()))

    def longest_step(self, coef, step):
        a, b, slack = (step**2).sum(), (coef * step).sum(), self._slack(coef)
        root = np.sqrt(b**2 + a * slack)
        return np.inf if a == 0 else slack / (b + root) if b > 0 else (root - b) / a

    def gradient(self, coef, mu, sizes):
        return 2 * mu * coef / self._slack(coef)

    def root(self, coef, mu):
        slack = self._slack(coef)
        rows = np.sqrt(2 / slack) * np.eye(coef.size), 2 * coef.ravel() / slack
        return (np.sqrt(mu) * np.vstack(rows)).astype(float)

    def _slack(self, coef):
        return WIDE(self.radius) ** 2 - (coef**2).sum()


@dataclass
class Simplex(Penalty):
    """w ≥ 0 with the barrier −μ·Σ log w, and Σw = total, which Newton's steps must preserve."""

    total: float

    def for_jaxvr(self):
        return jaxvr.penalties.constraint(optax.projections.projection_simplex, self.total)

    def null(self, shape):
        return np.full(shape, WIDE(self.total) / np.prod(shape))

    def allows(self, coef, eps):
        return bool(coef.min() >= 0 and abs(coef.sum() - self.total) <= eps**0.5 * self.total)

    def interior(self, coef, sizes, share):
        coef = np.maximum(coef, share * np.minimum(sizes, self.null(coef.shape)))
        return coef * self.total / coef.sum()

    def longest_step(self, coef, step):
        return _ratio_test(coef, -step)

    def gradient(self, coef, mu, sizes):
        return -mu / coef

    def root(self, coef, mu):
        return np.diag((np.sqrt(mu) / coef).ravel().astype(float))


def _ratio_test(slacks, rates):
    return np.min(slacks[rates > 0] / rates[rates > 0], initial=np.inf)
