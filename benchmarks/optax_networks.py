"""AdamW, MARS and STORM on three models, at equal numbers of gradients.

    python -m benchmarks.optax_networks [MODEL ...]

Each optimiser gets six runs on seed 0 to choose its rate, in factors of 2, and the best must have a
worse one on each side. The loss is on 2,048 training examples after the last step, for three fresh
seeds. All rates warm up for a twentieth of the steps and then follow a cosine to 0.
"""

import argparse
import functools
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen

import jaxvr
from benchmarks import datasets

TRIALS, SEEDS, CONTEXT, WIDTH = 6, (1, 2, 3), 32, 32


class Convolutional(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.relu(linen.Conv(16, (4, 4), 4)(x.reshape(-1, 28, 28, 1)))
        x = linen.relu(linen.Conv(32, (3, 3), 2, "VALID")(x))
        return linen.Dense(10)(x.reshape(len(x), -1))


class Transformer(linen.Module):
    @linen.compact
    def __call__(self, text):
        x = linen.Embed(128, WIDTH)(text) + linen.Embed(CONTEXT, WIDTH)(jnp.arange(CONTEXT))
        for _ in range(2):
            x += linen.SelfAttention(2)(linen.LayerNorm()(x), mask=linen.make_causal_mask(text))
            x += linen.Dense(WIDTH)(linen.relu(linen.Dense(4 * WIDTH)(linen.LayerNorm()(x))))
        return linen.Dense(128)(linen.LayerNorm()(x))


def images():
    X, y = datasets.fashion_mnist()
    return np.float32(X - X.mean(axis=0)), y


def characters():
    """WordNet's definitions, as pieces of text and the character after each place."""
    text = np.frombuffer("\n".join(datasets.definitions()[0]).encode("ascii", "ignore"), np.uint8)
    pieces = text[: -(len(text) % (CONTEXT + 1)) or None].reshape(-1, CONTEXT + 1).astype(np.int32)
    return pieces[:, :-1], pieces[:, 1:]


class Model(NamedTuple):
    network: linen.Module
    load: object
    batch: int
    gradients: int


MODELS = {
    "linear": Model(linen.Dense(10), images, 128, 4000),
    "convolutional": Model(Convolutional(), images, 64, 1500),
    "transformer": Model(Transformer(), characters, 8, 1000),
}


class Optimiser(NamedTuple):
    make: object
    exact: bool = False  # If so, a step takes two gradients.
    power: int = -7  # The search starts at this power of 2.
    budget: float = 1.0


OPTIMISERS = {
    "AdamW": Optimiser(functools.partial(optax.adamw, b2=0.99, weight_decay=0.01)),
    "MARS": Optimiser(functools.partial(jaxvr.mars, weight_decay=0.01)),
    "MARS, 80% of the gradients": Optimiser(
        functools.partial(jaxvr.mars, weight_decay=0.01), budget=0.8
    ),
    "MARS, exact": Optimiser(functools.partial(jaxvr.mars, weight_decay=0.01), exact=True),
    "STORM": Optimiser(jaxvr.storm, exact=True, power=0),
}


def loss(network, params, batch):
    return optax.softmax_cross_entropy_with_integer_labels(
        network.apply(params, batch[0]), batch[1]
    ).mean()


@functools.partial(jax.jit, static_argnums=(0, 1))
def train(model, optimiser, data, rate, seed):
    steps = round(model.gradients * optimiser.budget / (1 + optimiser.exact))
    decay = optax.warmup_cosine_decay_schedule(0, 1, steps // 20, steps)
    tx = optax.chain(optimiser.make(rate), optax.scale_by_schedule(decay))

    def step(carry, rows):
        def grad_fn(params):
            return jax.grad(loss, 1)(model.network, params, (data[0][rows], data[1][rows]))

        (params, opt_state), extra = carry, {"grad_fn": grad_fn} if optimiser.exact else {}
        updates, opt_state = tx.update(grad_fn(params), opt_state, params, **extra)
        return (optax.apply_updates(params, updates), opt_state), None

    keys = jax.random.split(jax.random.key(seed))
    params = model.network.init(keys[0], data[0][:1])
    rows = jax.random.randint(keys[1], (steps, model.batch), 0, len(data[0]))
    params = jax.lax.scan(step, (params, tx.init(params)), rows)[0][0]
    return loss(model.network, params, jax.tree.map(lambda a: a[:: len(a) // 2048][:2048], data))


def tune(run, power):
    """The best power of 2, and whether both its neighbours were tried."""
    scores = {}
    for _ in range(TRIALS):
        scores[power] = np.nan_to_num(float(run(2.0**power, 0)), nan=np.inf)
        best, low, high = min(scores, key=scores.get), min(scores), max(scores)
        power = high + 1 if high - best <= best - low else low - 1
    return best, low < best < high


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    print(
        "| Model | Optimiser | Gradients | Rate | Loss (range) | Seconds |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for name in parser.parse_args().names or MODELS:
        model, data = MODELS[name], jax.device_put(MODELS[name].load())
        for label, optimiser in OPTIMISERS.items():
            run = functools.partial(train, model, optimiser, data)
            (power, is_inside), began = tune(run, optimiser.power), time.perf_counter()
            low, middle, high = sorted(float(run(2.0**power, seed)) for seed in SEEDS)
            seconds, rate = (
                (time.perf_counter() - began) / len(SEEDS),
                f"2^{power}" + " (edge)" * (not is_inside),
            )
            cells = name, label, f"{model.gradients * optimiser.budget:,.0f}", rate
            print(
                "|",
                " | ".join([*cells, f"{middle:.4f} ({low:.4f} to {high:.4f})", f"{seconds:.1f}"]),
                "|",
                flush=True,
            )


if __name__ == "__main__":
    main()
