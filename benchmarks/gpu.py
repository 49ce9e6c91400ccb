"""jaxvr beside optax's L-BFGS and plain Newton's method on a GPU: python -m benchmarks.gpu

The data is synthetic, float32 and already on the device. The peers are told when to stop. No case
starts once `--minutes` have passed.
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxvr
from benchmarks.sweeps import timed

SHAPES = (
    (32_768, 128, 1),
    (10_000_000, 100, 1),
    (2_000_000, 784, 1),
    (200_000, 4096, 1),
    (500_000, 512, 10),
    (300_000, 768, 1000),
)
TOL, MOST_STEPS = 1e-5, 2000
PRECISION = None if jax.default_backend() == "cpu" else "highest"
matmul = functools.partial(jnp.matmul, precision=PRECISION)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def synthetic(n, d, classes):
    keys = jax.random.split(jax.random.key(0), 4)
    basis = jnp.linalg.qr(jax.random.normal(keys[0], (d, d)))[0]
    X = matmul(jax.random.normal(keys[1], (n, d)), jnp.geomspace(1, 0.01, d)[:, None] * basis)
    z = matmul(X, jax.random.normal(keys[2], (d, max(2, classes))))
    return X, jax.random.categorical(keys[3], 2 * z / z.std())


def objective(w, X, y):
    z = matmul(X, w)
    losses = (
        optax.sigmoid_binary_cross_entropy
        if w.ndim == 1
        else optax.softmax_cross_entropy_with_integer_labels
    )
    return losses(z, y).mean() + jnp.vdot(w, w) / (2 * len(y))


@jax.jit
def by_lbfgs(w, X, y, enough):
    tx, f = optax.lbfgs(), functools.partial(objective, X=X, y=y)

    def step(carry):
        w, state = carry
        value, grad = optax.value_and_grad_from_state(f)(w, state=state)
        updates, state = tx.update(grad, state, w, value=value, grad=grad, value_fn=f)
        return w + updates, state

    def go_on(carry):
        count, value = (optax.tree.get(carry[1], name) for name in ("count", "value"))
        return (value > enough) & (count < MOST_STEPS)

    return jax.lax.while_loop(go_on, step, (w, tx.init(w)))[0]


@jax.jit
def by_newton(w, X, y, enough):
    def step(carry):
        p = jax.nn.sigmoid(matmul(X, carry[0]))
        hessian = matmul(X.T * (p * (1 - p)), X) + jnp.eye(len(w))
        new = carry[0] - jax.scipy.linalg.solve(
            hessian, matmul(p - y, X) + carry[0], assume_a="pos"
        )
        return new, objective(new, X, y), carry[2] + 1

    return jax.lax.while_loop(lambda c: (c[1] > enough) & (c[2] < 30), step, (w, jnp.inf, 0))[0]


def race(n, d, classes):
    X, y = synthetic(n, d, classes)
    build = (
        jaxvr.logistic if classes == 1 else functools.partial(jaxvr.multinomial, classes=classes)
    )
    result, first, warm = timed(lambda: jaxvr.solve(build(X, y, l2=1 / n)), 2)
    cells = [f"{n:,} × {d}" + f" × {classes}" * (classes > 1), f"{1e3 * warm:.1f} ({first:.1f} s)"]
    cells[1] += "" if result.converged else f", {result.status.name}"
    zeros = jnp.zeros_like(result.params.coef)
    least = objective(result.params.coef, X, y)
    enough = least + TOL * (objective(zeros, X, y) - least)
    for peer in [by_lbfgs, by_newton][: 1 + (classes == 1)]:
        w, first, seconds = timed(functools.partial(peer, zeros, X, y, enough))
        reached = objective(w, X, y) <= enough
        cells.append(
            f"{1e3 * seconds:.1f} ({first:.1f} s), {seconds / warm:.1f}×"
            if reached
            else "unfinished"
        )
    print("|", " | ".join(cells), "|" + " |" * (classes > 1), flush=True)


def cross_validate(n, d):
    problem = jaxvr.logistic(*synthetic(n, d, 1), l2=1e-6)
    single = timed(lambda: jaxvr.solve(problem), 2)[2]
    results, first, warm = timed(
        lambda: jaxvr.sweep(problem, l2=np.geomspace(0.1, 1e-6, 20), folds=5)
    )
    print(f"{results}: {warm:.3f} s (first call {first:.1f} s), or {warm / single:.1f} solves")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="divide the rows by this, for a CPU")
    parser.add_argument("--minutes", type=float, default=6)
    args, began = parser.parse_args(), time.perf_counter()
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    cross_validate(200_000 // args.shrink, 512)
    print("| Shape | jaxvr, ms (first call) | L-BFGS | Newton |\n|---|---|---|---|")
    for n, d, classes in SHAPES:
        if time.perf_counter() - began > 60 * args.minutes:
            print(f"Skipped {n:,} × {d}")
        else:
            race(n // args.shrink, d, classes)


if __name__ == "__main__":
    main()
