"""`python -m jaxvr`: every method, untuned, on one seeded logistic regression."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import jaxvr

_METHODS = (
    *("gd", "sgd", "svrg", "free_svrg", "loopless_svrg"),
    *("saga", "sarah", "katyusha", "preconditioned_svrg"),
)
_EPOCHS = (1, 2, 4, 8, 16, 32)


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)  # The runs are too short to gain.
    rng = np.random.default_rng(0)
    n, d = 4000, 20
    X = rng.standard_normal((n, d)) * np.geomspace(1, 0.03, d)
    problem = jaxvr.logistic(X, X @ rng.normal(0, 3, d) > rng.logistic(size=n), l2=1 / n)
    print(f"{problem}\nRelative gap (f - f*)/(f0 - f*) after so many epochs:\n")
    print(f"{'':20}" + "".join(f"{k:>8}" for k in _EPOCHS) + "  passes an epoch", flush=True)

    def run(name: str) -> jaxvr.Result:
        tol = 1e-15 if name == "preconditioned_svrg" else 0
        return jaxvr.solve(
            problem, getattr(jaxvr, name)(), tol=tol, max_epochs=_EPOCHS[-1], progress=False
        )

    with ThreadPoolExecutor() as pool:  # Nearly all the time goes to compiling.
        results = jax.device_get(list(pool.map(run, _METHODS)))
    least, null = results[-1].value, results[-1].history.value[0]
    for name, result in zip(_METHODS, results, strict=True):
        values = np.asarray(result.history.value)[np.minimum(_EPOCHS, result.epochs)]
        row = "".join(f"{gap:8.0e}" for gap in np.maximum((values - least) / (null - least), 1e-16))
        print(f"{name:20}{row}{(result.passes - 1) / result.epochs:10.1f}")
    print(f"\njaxvr.solve(problem, tol=1e-15): {results[-1].message}")


if __name__ == "__main__":
    main()
