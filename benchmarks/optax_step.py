"""What scale_by_svrg and mars add to a jitted training step, in time and in state.

python -m benchmarks.optax_step
"""

import time

import jax
import numpy as np
import optax

import jaxvr
from benchmarks.optax_models import init, loss

WIDTHS = (784, 128, 64, 10)
ROUNDS, STEPS = 25, 20


class Trainer:
    """A loop as users write it: one jitted, donating call for each batch."""

    def __init__(self, tx, svrg, batch):
        def step(params, opt_state, batch):
            def grad_fn(p):
                return jax.grad(loss)(p, batch)

            extra = {"grad_fn": grad_fn} if svrg else {}
            updates, opt_state = tx.update(grad_fn(params), opt_state, params, **extra)
            return optax.apply_updates(params, updates), opt_state

        params = init(jax.random.key(0), WIDTHS)
        opt_state = tx.init(params)
        if svrg:
            opt_state = jaxvr.refresh(opt_state, params, jaxvr.full_gradient(loss, params, [batch]))
        self.carry, self.batch = (params, opt_state), batch
        self.copies = size(opt_state) / size(params)
        self.step = jax.jit(step, donate_argnums=(0, 1))
        self.first_call = self.seconds_per_step(1)

    def seconds_per_step(self, steps):
        start = time.perf_counter()
        for _ in range(steps):
            self.carry = self.step(*self.carry, self.batch)
        jax.block_until_ready(self.carry)
        return (time.perf_counter() - start) / steps


def size(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def main():
    print(f"jax {jax.__version__}, network {WIDTHS}, float32, medians of {ROUNDS} rounds")
    print("| Optimiser | Batch | Plain, µs | SVRG | α-SVRG | Warm-up | Added copies | Compile, s |")
    print("|---|---|---|---|---|---|---|---|")
    warm_up = optax.linear_schedule(0.0, 1.0, 1, transition_begin=10**6)
    coefficients = 1.0, optax.linear_schedule(0.75, 0.0, 10**6), warm_up
    rng = np.random.default_rng(0)
    for name, base in {"SGD": optax.sgd(1e-4), "Adam": optax.adam(1e-6)}.items():
        for b in (32, 128, 512):
            batch = jax.device_put((rng.random((b, 784), np.float32), rng.integers(10, size=b)))
            trainers = [Trainer(base, False, batch)] + [
                Trainer(optax.chain(jaxvr.scale_by_svrg(c), base), True, batch)
                for c in coefficients
            ]
            # Taking turns within each round cancels the machine's drift from the ratios.
            times = np.array([[t.seconds_per_step(STEPS) for t in trainers] for _ in range(ROUNDS)])
            ratios = " | ".join(f"{r:.2f}×" for r in np.median(times[:, 1:] / times[:, :1], axis=0))
            plain, svrg = trainers[:2]
            print(
                f"| {name} | {b} | {np.median(times[:, 0]) * 1e6:.0f} | {ratios} "
                f"| {svrg.copies - plain.copies:.2f} "
                f"| {plain.first_call:.2f} → {svrg.first_call:.2f} |"
            )

    print("\n| Batch | AdamW, µs | MARS |\n|---|---|---|")
    for b in (32, 128, 512):
        batch = jax.device_put((rng.random((b, 784), np.float32), rng.integers(10, size=b)))
        trainers = [Trainer(make(1e-6), False, batch) for make in (optax.adamw, jaxvr.mars)]
        plain, mars = np.array(
            [[t.seconds_per_step(STEPS) for t in trainers] for _ in range(ROUNDS)]
        ).T
        print(f"| {b} | {np.median(plain) * 1e6:.0f} | {np.median(mars / plain):.2f}× |")


if __name__ == "__main__":
    main()
