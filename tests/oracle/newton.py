"""Newton's method, which follows the central path of a barrier where f is not smooth.

Whatever can cancel is kept in extended precision: the parameters, the predictions and the products
with X. The losses' derivatives and the factorisations need only float64, because their errors
change the step, and so reach the value only to second order.
"""

import numpy as np
from scipy.linalg import lapack, qr, solve_triangular, svd

from tests.oracle.penalties import WIDE, Ball, Simplex


class Newton:
    """Steps are taken in centred coordinates: the coefficients, and then any intercept."""

    def __init__(self, model, coefficients, cutoff):
        (n, d), classes = model.X.shape, model.classes
        self.model, self.shares = model, model.shares().astype(float)[:, None]
        self.free = d if coefficients else 0
        self.centre = model.centre()[: self.free]
        centred = model.X[:, : self.free] - self.centre
        self.design = np.column_stack([centred, np.ones((n, int(model.intercept)), WIDE)])
        self.rounded_design = np.asfortranarray(self.design, float)
        self.penalties = model.penalties((d, classes)) if coefficients else []
        self.l2 = np.broadcast_to(model.l2, (d, classes))[: self.free]
        self.sizes, self.cutoff = model.sizes(), cutoff

    def minimise(self, w, warm):
        """The minimiser, from a w that is `warm` if it is thought to be close already."""
        model = self.model
        start, bound = model.value(w), model.saturated_value()
        # Gains this small are lost in the rounding of f, or in that of the residuals.
        at_zero = np.abs(model.derivatives(np.zeros((len(model.y), model.classes)))[0]).mean()
        noise = 1e-20 * abs(bound) + 1e-26 * at_zero + 1e-40
        if not self.penalties:
            noise += 1e-20 * min(start - bound, at_zero)
            return self._descend(w, model.predictions(w), 0, noise, steps=200)[0]

        w, count = w.copy(), 1 if isinstance(model.penalty, Ball) else w[:-1].size
        for penalty in self.penalties:
            w[:-1] = penalty.interior(coef := w[:-1].copy(), self.sizes, 1e-8 if warm else 1e-3)
            w[-1] -= self.centre @ (w[:-1] - coef)
        mu = ((1e-8 if warm else 1) * (start - bound) + noise) / count
        z, solve = model.predictions(w), None
        while True:
            self.sizes = np.maximum(self.sizes, np.abs(w[:-1]))
            if solve:  # The last Hessian gives the tangent of the path.
                w, z, _ = self._step(w, z, mu, solve)
            w, z, solve = self._descend(w, z, mu, 0.1 * mu, steps=300)
            # On the central path, f − f* is at most about μ for each term of the barrier.
            value = self.shares[:, 0] @ self._derivatives(z)[0] + model.regulariser(w[:-1])
            if not count * mu > 1e-16 * max(value - bound, 1e-6 * (start - bound)) + noise:
                return w
            mu /= 30

    def _descend(self, w, z, mu, enough, steps):
        for _ in range(steps):
            solve = self._factor(w[: self.free], z, mu)
            w, z, gain = self._step(w, z, mu, solve)
            if not gain > enough:
                break
        return w, z, solve

    def _derivatives(self, z):
        return self.model.derivatives(z.astype(float))

    def _penalty_gradient(self, coef, mu):
        return self.l2 * coef + sum(p.gradient(coef, mu, self.sizes) for p in self.penalties)

    def _step(self, w, z, mu, solve):
        """One step with a line search, and the decrease that its slope promised."""
        coef, slopes = w[: self.free], self.shares * self._derivatives(z)[1]
        grad = self.design.T @ slopes
        grad[: self.free] += self._penalty_gradient(coef, mu)
        step = -solve(grad.ravel()).reshape(grad.shape)
        move, dz = step[: self.free], self.design @ step
        rounded_z, rounded_dz = z.astype(float), dz.astype(float)

        def slope(t):
            slopes = self.shares * self.model.derivatives(rounded_z + t * rounded_dz)[1]
            of_penalty = self._penalty_gradient(coef + t * move, mu)
            return float((slopes * rounded_dz).sum() + (of_penalty * move).sum())

        first = float((grad * step).sum())
        longest = min([1e3, *(0.99 * p.longest_step(coef, move) for p in self.penalties)])
        if not (first < 0 < longest and (t := _line_search(slope, first, float(longest)))):
            return w, z, 0
        w = w.copy()
        w[: self.free] += t * move
        if self.model.intercept:
            w[-1] += t * (step[-1] - self.centre @ move)
        return w, z + t * dz, -first * max(t, 1)

    def _factor(self, coef, z, mu):
        """A function that applies the inverse Hessian, on the simplex's plane if there is one."""
        loss_root = self._loss_root(z)
        roots = [np.diag(np.sqrt(self.l2.ravel())), *(p.root(coef, mu) for p in self.penalties)]
        padding = (0, 0), (0, loss_root.shape[1] - coef.size)
        root = np.vstack([loss_root, np.pad(np.vstack(roots), padding)])
        if not any(isinstance(penalty, Simplex) for penalty in self.penalties):
            return _pseudo_inverse(root, self.cutoff)

        # The coefficient of least curvature makes up the sum, as that swamps no other column.
        pivot = np.linalg.norm(root[:, : coef.size], axis=0).argmin()
        summed = np.arange(root.shape[1]) < coef.size
        others = np.arange(root.shape[1]) != pivot
        reduced = _pseudo_inverse((root - summed * root[:, [pivot]])[:, others], self.cutoff)

        def solve(grad):
            step = np.zeros_like(grad)
            step[others] = reduced((grad - summed * grad[pivot])[others])
            step[pivot] = -step[summed].sum()
            return step

        return solve

    def _loss_root(self, z):
        """R with RᵀR the Hessian of the mean loss, found without squaring X's condition number."""
        classes, (_, slopes, curvatures) = self.model.classes, self._derivatives(z)
        # Where a loss is all but linear, the floor keeps the step finite.
        curvatures = np.maximum(curvatures, 1e-20 * np.abs(slopes)) + 1e-300
        traces = curvatures.sum(axis=1, keepdims=True)
        weighted = np.sqrt(self.shares * traces) * self.rounded_design
        if classes == 1:
            return np.linalg.qr(weighted, mode="r")

        Q, R = qr(weighted, mode="economic", check_finite=False)
        p = (slopes + (self.model.y[:, None] == np.arange(classes))) / np.sqrt(traces)
        rows = (Q[:, :, None] * p[:, None]).reshape(len(Q), -1)
        gram = -(rows.T @ rows)
        for k in range(classes):
            gram[k::classes, k::classes] = Q.T @ (Q * (curvatures[:, [k]] / traces))
        scale = np.sqrt(np.diag(gram)) + 1e-150
        for ridge in 10.0 ** np.arange(-14, 3):
            scaled = gram / scale / scale[:, None] + ridge * np.eye(len(gram))
            factor, failed = lapack.dpotrf(scaled)
            if not failed:
                break
        return (factor * scale) @ np.kron(R, np.eye(classes))


def _pseudo_inverse(root, cutoff):
    """g ↦ (RᵀR)⁺g, without the singular values below `cutoff` once R's columns have norm 1."""
    norms = np.linalg.norm(root, axis=0)
    norms[norms < 1e-140] = np.inf
    R = np.linalg.qr(np.nan_to_num(root / norms), mode="r")
    if len(R) == len(norms) and lapack.dtrcon(R)[0] > 10 * cutoff:

        def solve(g):
            half = solve_triangular(R, g.astype(float), trans="T", check_finite=False)
            return solve_triangular(R, half, check_finite=False)
    else:
        _, singular, vectors = svd(R, full_matrices=False, lapack_driver="gesvd")
        half = vectors[singular > cutoff] / singular[singular > cutoff, None]

        def solve(g):
            return half.T @ (half @ g.astype(float))

    return lambda grad: solve(grad / norms).astype(WIDE) / norms


def _line_search(slope, first, longest):
    """A step near the minimum of a convex function, judged by slopes since values cancel."""
    low, at_low, high, at_high, t = 0.0, first, np.inf, np.inf, min(1.0, longest)
    for attempt in range(100):
        at_t = slope(t)
        if at_t <= 0:
            low, at_low = t, at_t
            if at_t > 0.1 * first or t == longest:
                break
        else:
            high, at_high = t, at_t
        if low > 0.999 * high:
            break
        if high == np.inf:
            t = min(4 * t, longest)
        elif attempt % 2 == 0 and at_high < -100 * at_low:
            # The secant aims a little short, because only a negative slope proves a descent.
            t = low + (high - low) * (at_low - 1e-6 * first) / (at_low - at_high)
        else:
            t = np.sqrt(low * high) if low else high / 2 ** (1 + attempt // 2)
    return low
