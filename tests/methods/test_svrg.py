"""SVRG's snapshot rules and steps, and the self-tuning that all plain methods share."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

import jaxvr
from jaxvr import Status, sampling
from tests.methods.support import KEY, last, model, run


@pytest.mark.parametrize(
    ("rule", "expected"), [("random", 0.578425), ("mean", 0.3491340625), ("last", 0.171165)]
)
def test_expected_gap_of_each_snapshot_rule_by_enumeration(rule, expected):
    """fᵢ = hᵢx²/2 for h = (1, 3). Keys are tried until every outcome has come up."""
    problem, method = jaxvr.least_squares([[1], [3**0.5]], [0, 0]), jaxvr.svrg(0.1, 1, 4, rule)

    def outcome(key):
        state = method.epoch(problem, method.init(problem, np.ones(1), key), key)
        return sampling.draw("uniform", key, 2, 4, 1).rows[:, 0], state.passes, state.snapshot.value

    rows, passes, values = jax.device_get(jax.jit(jax.vmap(outcome))(jax.random.split(KEY, 2000)))
    gaps = {(tuple(r), 2 * (p - 2)): v for r, p, v in zip(rows, passes, values, strict=True)}
    lengths = range(4) if rule == "random" else [4]
    assert set(gaps) == set(itertools.product(itertools.product((0, 1), repeat=4), lengths))
    assert np.mean(list(gaps.values())) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("batch_size", [1, 32, 96])
def test_the_automatic_step_converges_at_any_scale(batch_size):
    for scale in 1e-3, 1, 1e3:
        data = model("logistic")
        data.X *= scale
        states = run(jaxvr.svrg(batch_size=batch_size), data.problem(), epochs=50)
        assert data.relative_gap(last(states).params) < 1e-10


def steepening():
    """The curvature at the start is a three-hundredth of that at the minimum."""
    return jaxvr.poisson(np.ones((8, 1)), np.full(8, 300.0))


def test_an_automatic_step_that_proves_too_long_is_cut_and_the_epoch_redone():
    states = jax.device_get(run(jaxvr.svrg(), steepening(), epochs=20))
    assert states.cut[0] < 0.1
    one_attempt = 32 / 8 + 1
    assert states.passes[0] >= 1 + 3 * one_attempt
    assert (np.diff(states.snapshot.value, prepend=1) < 1e-10).all()
    assert states.params.coef[-1, 0] == pytest.approx(np.log(300))
    assert states.cut[-1] == pytest.approx(1)  # once the curvature is known, the cut is undone


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gd", "sgd", "free_svrg", "loopless_svrg", "saga", "katyusha"])
def test_a_method_with_a_memory_survives_cuts_too(name):
    states = jax.device_get(run(getattr(jaxvr, name)(), steepening(), epochs=200))
    assert states.cut.min() < 0.2
    assert states.params.coef[-1, 0] == pytest.approx(np.log(300))


@pytest.mark.exhaustive
def test_a_given_step_is_obeyed_and_a_diverging_lane_harms_no_other():
    data = model("least_squares")
    L = (data.X**2).sum(axis=1).max()

    def solve(step_size):
        return jaxvr.solve(data.problem(), jaxvr.svrg(step_size), max_epochs=60)

    steps = np.array([0.1 / L, 100 / L, 1e-12])
    lanes, alone = jax.device_get((jax.vmap(solve)(steps), solve(steps[0])))
    assert list(lanes.status[:2]) == [Status.converged, Status.diverged]
    np.testing.assert_array_equal(lanes.state.method.step_size, steps)
    np.testing.assert_allclose(lanes.history.value[0], alone.history.value, rtol=1e-12)
    assert np.isfinite(lanes.params.coef).all()

    with pytest.warns(jaxvr.ConvergenceWarning):
        tiny = solve(1e-12)
    assert not tiny.converged and not lanes.converged[2]
    assert tiny.residual >= data.relative_gap(tiny.params) * (1 - 1e-12) > 0.999


def test_record_every_shows_the_variance_inside_an_epoch():
    data = model("least_squares")
    problem, variance = data.problem(), jaxvr.theory.gradient_variance

    def record(x, state):
        return x.coef, variance(problem, x), variance(problem, x, state.params)

    method = jaxvr.svrg(0.02, 1, 100)
    result = jaxvr.solve(problem, method, tol=0, max_epochs=8, record=record, record_every=30)
    points, sgd, svrg = jax.device_get(result.records)
    assert points.shape == (8, 4, 4)
    grads = (points @ data.X.T - data.y)[..., None] * data.X
    np.testing.assert_allclose(sgd, grads.var(axis=2).sum(axis=-1))
    np.testing.assert_allclose(svrg, (grads - grads[:, :1]).var(axis=2).sum(axis=-1), atol=1e-25)
    assert svrg[-1].max() < 1e-6 * svrg[0].max() and sgd[-1].min() > 0.1
    values = ((points[:, 0] @ data.X.T - data.y) ** 2).mean(axis=1) / 2
    np.testing.assert_allclose(values, np.asarray(result.history.value)[:-1])


def test_katyusha_is_far_ahead_when_the_problem_is_ill_conditioned():
    data = model("least_squares")
    data = dataclasses.replace(data, X=data.X * [1, 0.3, 0.03, 0.01])
    svrg, katyusha = (
        data.relative_gap(last(run(method, data.problem(), epochs=300)).params)
        for method in (jaxvr.svrg(), jaxvr.katyusha())
    )
    assert katyusha < 1e-9 and svrg > 1e-3


def test_sarah_fits_a_network():
    def loss(params, example):
        return (jax.numpy.tanh(example[0] @ params[0]) @ params[1] - example[1]) ** 2

    rng, X = np.random.default_rng(0), model("least_squares").X
    y = np.tanh(X @ rng.normal(size=(4, 2)) / 2) @ [1, -1]
    problem = jaxvr.finite_sum(loss, (X, y), l2=1e-3)
    init = 0.3 * rng.normal(size=(4, 3)), 0.3 * rng.normal(size=3)
    end = last(run(jaxvr.sarah(), problem, init, epochs=1000)).snapshot
    assert end.value < 0.01 * y.var()
    assert max(np.abs(leaf).max() for leaf in end.grad) < 1e-4


def test_saga_refuses_a_table_that_cannot_fit():
    problem = jaxvr.finite_sum(lambda w, x: (w**2).sum() * x, np.ones(10**6))
    with pytest.raises(MemoryError, match=r"1,000,000 gradients of 1,000,000 parameters.* GB"):
        jax.eval_shape(jaxvr.saga(0.1).init, problem, np.zeros(10**6), KEY)


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (jaxvr.svrg, {"snapshot": "random", "inner_steps": 1}, "inner_steps must be at least 2"),
        (jaxvr.svrg, {"snapshot": "first"}, "snapshot must be one of"),
        (jaxvr.svrg, {"step_size": lambda t: 0.1}, "step_size must be a number.*only sgd"),
        (jaxvr.gd, {"step_size": -1}, "step_size"),
        (jaxvr.saga, {"batch_size": 0}, "batch_size"),
        (jaxvr.sarah, {"sampling": "cyclic"}, "sampling must be one of"),
        (jaxvr.sgd, {"average": "mean"}, "average must be one of"),
        (jaxvr.sgd, {"step_size": lambda t: np.ones(2)}, "step_size must map"),
        (jaxvr.loopless_svrg, {"probability": 1.5}, "probability"),
        (jaxvr.katyusha, {"alpha": 0}, "alpha"),
        (jaxvr.free_svrg, {"inner_steps": 2.5}, "inner_steps"),
    ],
)
def test_bad_arguments_are_named(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(**arguments)
