import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

from jaxvr import sampling

KEYS = jax.random.split(jax.random.key(0), 4000)


def test_noise_is_uniform_and_unrelated_across_keys_and_streams():
    draws = [sampling.noise(jax.random.key(k), (20_000,), s) for k in (0, 1) for s in (1, 2)]
    assert all(scipy.stats.kstest(draw, "uniform").pvalue > 1e-3 for draw in draws)
    assert np.abs(np.corrcoef([*draws, np.roll(draws[0], 1)]) - np.eye(5)).max() < 0.03


def test_each_stratified_batch_is_unbiased_even_for_periodic_rows():
    values, scores = np.tile([1.0, 0, 0, 0], 8), jnp.tile(jnp.array([1.0, 3, 0.2, 2]), 8)
    batch = jax.vmap(lambda key: sampling.by_score(scores, sampling.stratified(key, 4, 8)))(KEYS)
    assert_allclose((values[batch.rows] * batch.scale).mean(axis=(0, 2)), 0.25, atol=0.015)


def test_rows_of_no_score_are_never_drawn():
    batch = sampling.by_score(jnp.array([0.0, 1, 0, 1e-12, 0]), jnp.linspace(0, 1, 1001))
    assert set(batch.rows.tolist()) == {1, 3}


def test_the_x64_flag_does_not_change_uniform_batches():
    rows = sampling.draw("uniform", jax.random.key(1), 1000, 5, 3).rows
    with jax.enable_x64(False):
        assert_array_equal(rows, sampling.draw("uniform", jax.random.key(1), 1000, 5, 3).rows)


def test_count_repeats():
    for size in (1, 70, 300):
        rows = np.random.default_rng(0).integers(0, 50, size)
        assert_array_equal(sampling.count_repeats(jnp.asarray(rows)), np.bincount(rows)[rows])


def test_importance_sampling_reaches_rows_of_a_single_ticket():
    scores = jnp.r_[1.0, jnp.full(1000, 1e-12)].astype(jnp.float32)
    last = np.arange(2**32 - 5000, 2**32).astype(np.uint32)
    assert set(sampling.by_score(scores, jnp.asarray(last)).rows.tolist()) == set(range(1001))


def test_importance_sampling_is_finer_than_float32():
    # With 2²³ quantiles, the draws could fall on only one in 128 of the light rows.
    scores = jnp.r_[1.0, jnp.full(2**20, 2.0**-31)].astype(jnp.float32)
    rows = sampling.draw("importance", jax.random.key(0), len(scores), 1, 2**20, scores).rows
    assert len(np.unique(np.asarray(rows) % 128)) > 120
