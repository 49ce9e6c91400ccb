"""A linear model's data, its objective in extended precision, and the gaps of an answer."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxvr
from tests.oracle.newton import Newton
from tests.oracle.penalties import WIDE, Box, Groups, Penalty

_LEAST_CUTOFF = 1e-13
POWER, ALPHA = 1.375, 0.5  # These are Tweedie's power, and the negative binomial's dispersion.


@dataclass
class Model:
    """A linear model's data. Parameters are one (d + 1, outputs) array, the intercept last."""

    kind: str
    X: np.ndarray
    y: np.ndarray
    l2: float = 0.0
    weights: np.ndarray | None = None
    intercept: bool = False
    offset: np.ndarray | None = None
    classes: int = 1
    l1: float = 0.0
    penalty: Penalty | None = None
    form: str = "dense"  # The library is given a "dense" or "sparse" X, or a "finite_sum".
    stored: np.ndarray | None = None  # A sparse X stores these entries, by default the non-zeros.

    opaque: bool = False  # The library is not told which set a projection is onto.

    def problem(self, **options):
        options = {"l2": self.l2, "l1": self.l1, "weights": self.weights} | options
        if self.penalty:
            options["penalty"] = self.penalty.for_jaxvr()
        if self.opaque:
            options["penalty"] = dataclasses.replace(options["penalty"], structure="prox")
        if self.form == "finite_sum":
            return self._finite_sum(**options)
        if self.kind == "multinomial":
            options["classes"] = self.classes
        X = self.X
        if self.form == "sparse":
            where = np.nonzero(X if self.stored is None else self.stored)
            X = scipy.sparse.csr_array((X[where], where), shape=X.shape)
        options |= {"tweedie": {"power": POWER}, "negative_binomial": {"dispersion": ALPHA}}.get(
            self.kind, {}
        )
        build = jaxvr.logistic if self.kind == "binomial" else getattr(jaxvr, self.kind)
        return build(X, self.y, intercept=self.intercept, offset=self.offset, **options)

    def init(self):
        """What `solve` needs as `init`."""
        if self.form != "finite_sum":
            return None
        outputs = (self.classes,) * (self.kind == "multinomial")
        coef = np.zeros(self.X.shape[1:] + outputs, self.X.dtype)
        return {"coef": coef, "intercept": np.zeros_like(coef[0])} if self.intercept else coef

    def _finite_sum(self, l2, l1, weights, penalty=None):
        """The penalties spare the intercept; of those in `penalty`, only a box can."""
        assert self.offset is None
        if self.intercept:
            l2, l1 = {"coef": l2, "intercept": 0.0}, l1 and {"coef": l1, "intercept": 0.0}
            if penalty is not None:
                lower = {"coef": penalty.lower, "intercept": -np.inf}
                penalty = jaxvr.penalties.box(lower, {"coef": penalty.upper, "intercept": np.inf})
        loss = _EXAMPLE_LOSSES[self.kind]
        return jaxvr.finite_sum(loss, (self.X, self.y), l2, l1, penalty, weights)

    def stack(self, params):
        """The library's parameters, of any form, as one array."""
        if not hasattr(params, "coef"):
            params = jaxvr.LinearParams(*_coef_and_intercept(params))
        coef = np.asarray(params.coef).reshape(-1, self.classes)
        intercept = np.broadcast_to(np.ravel(params.intercept), (1, self.classes))
        return np.vstack([coef, intercept]).astype(WIDE)

    def predictions(self, w):
        z = _accurate_product(np.column_stack([self.X, np.ones(len(self.X))]), w)
        return z if self.offset is None else z + self.offset.reshape(len(z), -1)

    def shares(self):
        weights = np.ones(len(self.y), WIDE) if self.weights is None else self.weights.astype(WIDE)
        return weights / weights.sum()

    def centre(self):
        """What the intercept absorbs of each column: the mean, exact if the column is constant."""
        X = self.X.astype(WIDE)
        return (X[0] + self.shares() @ (X - X[0])) * self.intercept

    def sizes(self):
        """For each column, a coefficient that moves the predictions by a typical amount."""
        spans = np.abs(self.X - self.centre()).max(axis=0)
        scale = (self.kind == "least_squares" and self.y.std()) or 1
        return (scale / np.where(spans > 0, spans, 1))[:, None]

    def derivatives(self, z):
        """Each row's loss, its gradient in z and its Hessian's diagonal, in the precision of z."""
        y = self.y.astype(z.dtype)[:, None]
        if self.kind == "least_squares":
            return (z - y)[:, 0] ** 2 / 2, z - y, np.ones_like(z)
        if self.kind == "poisson":
            rate = np.exp(z)
            return (rate - y * z)[:, 0], rate - y, rate
        if self.kind in ("gamma", "tweedie"):
            p = 2 if self.kind == "gamma" else POWER
            falling, rising = y * np.exp(np.where(y > 0, (1 - p) * z, 0)), np.exp((2 - p) * z)
            loss = falling / (p - 1) + (z if p == 2 else rising / (2 - p))
            return loss[:, 0], rising - falling, (p - 1) * falling + (2 - p) * rising
        if self.kind in ("negative_binomial", "binomial"):
            # Both are losses of so many successes and failures, at some log-odds.
            odds, failures = (
                (z, 1 - y) if self.kind == "binomial" else (z + np.log(ALPHA), 1 / ALPHA)
            )
            up, down = np.logaddexp(0, odds), np.logaddexp(0, -odds)
            slope = failures * np.exp(-down) - y * np.exp(-up)
            return (failures * up + y * down)[:, 0], slope, (failures + y) * np.exp(-up - down)
        if self.kind == "logistic":
            sign, odds = 2 * y - 1, np.exp(-np.abs(z))
            loss = np.log1p(odds) + np.maximum(-sign * z, 0)
            error = np.where(sign * z > 0, odds, 1) / (1 + odds)
            return loss[:, 0], -sign * error, odds / (1 + odds) ** 2
        # The likeliest class is kept out of the sum, so that 1 − p keeps its digits.
        label, top = y == np.arange(self.classes), (np.arange(len(z)), z.argmax(axis=1))
        z = z - z[top][:, None]
        odds = np.exp(z)
        odds[top] = 0
        others = odds @ np.ones(self.classes, z.dtype)
        p = odds / (1 + others[:, None])
        rest = 1 - p
        p[top], rest[top] = 1 / (1 + others), others / (1 + others)
        return np.log1p(others) - z[label], np.where(label, -rest, p), p * rest

    def penalties(self, shape):
        """The terms that are not smooth. The l1 norm has each coefficient as a group."""
        lasso = [Groups(self.l1, np.arange(np.prod(shape)))] if self.l1 else []
        return lasso + ([self.penalty] if self.penalty else [])

    def regulariser(self, coef):
        rest = sum(penalty.value(coef) for penalty in self.penalties(coef.shape))
        return (self.l2 / 2 * coef**2).sum() + rest

    def value(self, w):
        """The objective, whether or not w meets the constraint."""
        with np.errstate(all="ignore"):
            losses = self.derivatives(self.predictions(w))[0]
            value = self.shares() @ losses + self.regulariser(w[:-1])
        return WIDE(np.inf) if np.isnan(value) else value

    def saturated_value(self):
        """The loss of a perfect fit, which bounds the objective from below."""
        y = self.y.astype(WIDE)
        if self.kind in ("gamma", "tweedie", "negative_binomial", "binomial"):
            z = np.log(y + 1e-300) - np.log(1 - y + 1e-300 if self.kind == "binomial" else 1)
            return self.shares() @ self.derivatives(z[:, None])[0]
        return self.shares() @ (y - y * np.log(y + (y == 0))) if self.kind == "poisson" else 0

    def origin(self):
        """The feasible parameters nearest to zero."""
        coef = (self.penalty or Penalty()).null((self.X.shape[1], self.classes))
        return np.vstack([coef, np.zeros_like(coef[0])])

    def null(self):
        """The parameters at which the promise takes f₀."""
        return self.origin() if self.form == "finite_sum" else self.minimise(coefficients=False)

    def minimise(self, w=None, coefficients=True, cutoff=None):
        """Descend from w until nothing is gained; without `coefficients`, in the intercept."""
        warm = w is not None
        if not warm and coefficients:
            w = self.minimise(coefficients=False)
        elif not warm:
            w = self.origin()
            w[-1] = -self.centre() @ w[:-1]
        if not (coefficients or self.intercept):
            return w
        with np.errstate(all="ignore"):
            return Newton(self, coefficients, cutoff or self._cutoff()).minimise(w, warm)

    def _cutoff(self):
        """The singular value below which columns count as differing only by their rounding."""
        if self.l1 or not isinstance(self.penalty, Box | None):
            return _LEAST_CUTOFF  # The penalty keeps the coefficients too small to exploit that.
        return 1e-11 if self.intercept else _LEAST_CUTOFF

    def rounding_cost(self, w):
        """The rise in f if each term of each prediction errs by eps, all in one direction."""
        error = np.finfo(self.X.dtype).eps * (np.abs(self.X) @ np.abs(w[:-1]) + np.abs(w[-1]))
        curvatures = self.derivatives(self.predictions(w))[2]
        return self.shares() @ (curvatures * error**2).sum(axis=1) / 2

    def solution(self):
        """The coefficients and the intercept of the minimiser."""
        w = self.minimise().astype(float)
        if self.classes > 1:
            return w[:-1], w[-1] - w[-1].mean()
        return w[:-1, 0], w[-1, 0]

    def minimisers(self, w):
        """The best point found from the null model, and any better ones found from elsewhere."""
        null = self.minimise(coefficients=False)
        best = min(self.minimise(), null, key=self.value)
        # Following a central path is slow, so that is done twice only if w beats the first try.
        rival = best if self.l1 or self.penalty else null
        found = [best, self.minimise(w)] if self.value(w) < self.value(rival) else [best]
        # The cutoff may hide a real direction. It shows by gaining more than its rounding costs.
        for cutoff in (self._cutoff() / 8, self._cutoff() / 1000):
            if cutoff >= _LEAST_CUTOFF:
                finer = self.minimise(best := min(found, key=self.value), cutoff=cutoff)
                cost = self.rounding_cost(finer) - self.rounding_cost(best)
                if self.value(finer) + max(cost, 0) < self.value(best):
                    found.append(finer)
        return found

    def gaps(self, params):
        """f − f* at `params`, and f₀ − f*."""
        w = self.stack(params)
        least = min(map(self.value, [w, *self.minimisers(w)]))
        return float(self.value(w) - least), float(self.value(self.null()) - least)

    def relative_gap(self, params):
        gap, initial = self.gaps(params)
        return gap / initial


def _accurate_product(A, B):
    """A·B to about 90 bits, since a timestamp's term may cancel ten digits of a prediction.

    The leading 26 bits of the factors multiply and add without rounding (Ozaki's splitting).
    """

    def power_of_two(M, axis):
        return np.ldexp(WIDE(1), np.frexp(np.abs(M).max(axis=axis, keepdims=True))[1])

    def leading(M, axis):
        shift = 2.0**38 * power_of_two(M, axis)
        return (M + shift) - shift

    scale = power_of_two(A, 0)
    A, B = A / scale, B * scale.T
    A_high, B_high = leading(A, 1), leading(B, 0)
    return A_high @ B_high + (A_high @ (B - B_high) + (A - A_high) @ B)


def _coef_and_intercept(params):
    return (params["coef"], params["intercept"]) if isinstance(params, dict) else (params, 0.0)


def _of_example(loss):
    def example_loss(params, example):
        (coef, intercept), (x, y) = _coef_and_intercept(params), example
        return loss(x @ coef + intercept, y)

    return example_loss


_EXAMPLE_LOSSES = {
    "least_squares": _of_example(lambda z, y: (z - y) ** 2 / 2),
    "logistic": _of_example(lambda z, y: jnp.logaddexp(0, (1 - 2 * y) * z)),
    "poisson": _of_example(lambda z, y: jnp.exp(z) - y * z),
    "multinomial": _of_example(lambda z, y: -jax.nn.log_softmax(z)[y.astype(int)]),
}
