"""jaxvr beside its fastest peer across losses, penalties, formats, precisions and interfaces.

    python -m benchmarks.suite [CASE ...]

The accuracy is jaxvr's default promise: a gap of 1e-9 of the initial one, or 1e-5 in float32.
"""

import argparse
import functools
import warnings

import numpy as np
import scipy.sparse

from benchmarks.contest import Task, by_solve, contest
from benchmarks.cross_validation import CrossValidation, path_peers
from benchmarks.peers import MINIBATCH, general_peers, linear_peers, minibatch_step


def features(rng, n, d, dtype, per_row):
    """Dense columns that share some factors and a mean, or sparse ones with Zipf's frequencies."""
    if per_row:
        columns = (d ** rng.random((n, per_row))).astype(np.int32).ravel() - 1
        starts = per_row * np.arange(n + 1, dtype=np.int32)
        return scipy.sparse.csr_matrix((np.ones(n * per_row, dtype), columns, starts), (n, d))
    factors = min(d, 50)
    loadings = rng.standard_normal((factors, d)) / np.arange(1, factors + 1)[:, None]
    X = rng.standard_normal((n, factors), dtype) @ loadings.astype(dtype)
    X += 0.3 * rng.standard_normal((n, d), dtype) + dtype(0.2)
    return X


def generate(loss, n, d, dtype=np.float64, per_row=0, l1_share=0.0, classes=1):
    """A task with l2 = 1/n, or with a share of the l1 at which all coefficients vanish."""
    rng = np.random.default_rng([n, d])
    X = features(rng, n, d, dtype, per_row)
    z = X @ rng.standard_normal((d, classes)).astype(dtype)
    z = 2 * (z - z.mean(axis=0)) / z.std(axis=0)
    if loss == "multinomial":
        y = (z + rng.gumbel(size=z.shape)).argmax(axis=1)
        y[:classes] = np.arange(classes)
    elif loss == "logistic":
        y = (z[:, 0] > rng.logistic(size=n)).astype(dtype)
    else:
        y = rng.poisson(np.exp(z[:, 0] / 3)) if loss == "poisson" else z[:, 0] + rng.normal(size=n)
        y = y.astype(dtype)
    l1 = l1_share and l1_share * float(np.abs(X.T @ (y - 0.5 * (loss == "logistic"))).max()) / n
    return Task(loss, X, y, 0.0 if l1 else 1 / n, l1)


def logistic_loss(w, example):
    import jax

    x, y = example
    z = w[x].sum() if x.dtype.kind == "i" else x @ w  # indices look up an embedding table
    return jax.nn.softplus(z) - y * z


def by_finite_sum(task):
    import jaxvr

    problem = jaxvr.finite_sum(logistic_loss, task.examples(), l2=task.l2)
    return jaxvr.solve(problem, init=np.zeros(task.X.shape[1], task.X.dtype)).params


def by_optax(task):
    step_size = minibatch_step(task)
    return optax_loop()(np.zeros(task.X.shape[1]), task.examples(), task.l2, step_size)


@functools.cache
def optax_loop():
    """A user's own loop around `scale_by_svrg`, which stops when strong convexity says so."""
    import jax
    import optax

    import jaxvr

    def minimise(w, data, l2, step_size):
        def loss(w, batch):
            return jax.vmap(logistic_loss, (None, 0))(w, batch).mean() + l2 / 2 * w @ w

        tx = optax.chain(jaxvr.scale_by_svrg(), optax.sgd(step_size))
        batches = jax.tree.map(lambda a: a.reshape(-1, MINIBATCH, *a.shape[1:]), data)

        def step(carry, batch):
            (w, state), grad_fn = carry, lambda w: jax.grad(loss)(w, batch)
            updates, state = tx.update(grad_fn(w), state, w, grad_fn=grad_fn)
            return (optax.apply_updates(w, updates), state), None

        def epoch(carry):
            w, state, (_, grad) = carry
            w, state = jax.lax.scan(step, (w, jaxvr.refresh(state, w, grad)), batches)[0]
            return w, state, jax.value_and_grad(loss)(w, data)

        def go_on(carry):
            value, grad = carry[2]
            return grad @ grad / (2 * l2) > 1e-9 * (first[0] - value)

        first = jax.value_and_grad(loss)(w, data)
        return jax.lax.while_loop(go_on, epoch, (w, tx.init(w), first))[0]

    return jax.jit(minimise)


def by_estimator(task):
    from jaxvr.sklearn import LogisticRegression

    model = LogisticRegression(C=1 / (task.l2 * len(task.y)), fit_intercept=False)
    return np.squeeze(model.fit(task.X, task.y).coef_.T)


F32 = np.float32
CASES = {
    "tiny": (by_solve, "logistic", 100, 2),
    "five-million": (by_solve, "logistic", 5_000_000, 8),
    "float32": (by_solve, "logistic", 300_000, 200, F32),
    "square": (by_solve, "logistic", 8000, 1500),
    "wide": (by_solve, "logistic", 400, 100_000),
    "wide-ridge": (by_solve, "least_squares", 1000, 20_000),
    "poisson": (by_solve, "poisson", 200_000, 60),
    "poisson-sparse": (by_solve, "poisson", 200_000, 5000, np.float64, 10),
    "ridge-sparse": (by_solve, "least_squares", 200_000, 100_000, np.float64, 20),
    "sparse-float32": (by_solve, "logistic", 300_000, 100_000, F32, 30),
    "multinomial": (by_solve, "multinomial", 50_000, 80, np.float64, 0, 0.0, 7),
    "multinomial-sparse": (by_solve, "multinomial", 30_000, 20_000, np.float64, 20, 0.0, 5),
    "probe": (by_solve, "multinomial", 10_000, 768, F32, 0, 0.0, 1000),
    "l1": (by_solve, "logistic", 100_000, 150, np.float64, 0, 0.01),
    "l1-sparse": (by_solve, "logistic", 100_000, 50_000, np.float64, 20, 0.003),
    "lasso-wide": (by_solve, "least_squares", 1000, 10_000, np.float64, 0, 0.02),
    "l1-wide": (by_solve, "logistic", 600, 30_000, F32, 0, 0.03),
    "sweep": (by_solve, "logistic", 40_000, 70),
    "optax": (by_optax, "logistic", 160_000, 40),
    "finite-sum": (by_finite_sum, "logistic", 200_000, 50),
    "embedding-table": (by_finite_sum, "logistic", 200_000, 1_000_000, np.float64, 5),
    "estimator": (by_estimator, "logistic", 150_000, 120),
}


def task(name):
    made = generate(*CASES[name][1:])
    if name == "sweep":
        return CrossValidation(made.loss, made.X, made.y, np.geomspace(1e-1, 1e-6, 12))
    return made


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--limit", type=float, default=30, help="seconds for any one peer's fit")
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    times = {}
    for name in args.names or CASES:
        contestant, made = CASES[name][0], task(name)
        if name == "sweep":
            peers = path_peers(made)
        elif contestant in (by_finite_sum, by_optax):
            peers = general_peers(made, logistic_loss, made.X.shape[1])
        else:
            peers = linear_peers(made)
        tol = 1e-9 if made.X.dtype == np.float64 else 1e-5
        times[name] = contest(
            name,
            made,
            contestant,
            peers,
            lambda least, null, tol=tol: tol * (null - least),
            0,
            args.limit,
        )

    print(f"\n{'':20}{'jaxvr':>9}{'best peer':>11}{'ratio':>7}")
    for name, (own, peer) in sorted(times.items(), key=lambda item: item[1][1] / item[1][0]):
        print(f"{name:20}{own:9.3f}{peer:11.3f}{peer / own:7.1f}")
    if ratios := [peer / own for own, peer in times.values() if peer >= 0.1]:
        print(f"Geometric mean where the peer takes 0.1 s: {np.exp(np.mean(np.log(ratios))):.2f}")


if __name__ == "__main__":
    main()
