"""A lane is its own solo run, whatever the lanes around it do."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvr
from jaxvr import Status
from tests.sweep.conftest import L2, STEPS, D, N

BRIEFLY = {"tol": 0, "max_epochs": 3}


def assert_same_run(lane, solo):
    assert (lane.status, lane.epochs) == (solo.status, solo.epochs)
    np.testing.assert_allclose(lane.params.coef, solo.params.coef, rtol=1e-10)
    np.testing.assert_allclose(lane.history.value, solo.history.value, rtol=1e-10)
    np.testing.assert_allclose(lane.history.passes, solo.history.passes)


def test_each_lane_equals_its_solo_run_and_stops_when_that_does(data, grid):
    assert len(np.unique(grid.epochs[:2])) > 2
    for i, j, seed in np.ndindex(2, 2, 2):
        solo = jaxvr.solve(jaxvr.logistic(*data, l2=L2[j]), jaxvr.svrg(STEPS[i]), key=seed)
        assert_same_run(grid[i, j, seed], solo)


def test_a_diverging_lane_leaves_finite_parameters(grid):
    assert (grid.status[:2] == Status.converged).all() and (grid.status[2] == Status.diverged).all()
    assert np.isfinite(grid.params.coef).all()


def test_seeds_draw_different_batches(grid):
    assert (grid.history.value[:2, :, 0, 1] != grid.history.value[:2, :, 1, 1]).all()


def test_new_values_and_data_compile_nothing_and_a_key_is_folded_with_each_seed(
    data, grid, compilations
):
    other = jaxvr.logistic(data[0] / 2, 1 - data[1], l2=1)
    axes = {"step_size": [0.1, 0.2, 0.3], "l2": [1, 2], "seeds": [7, 3]}
    jaxvr.sweep(other, jaxvr.svrg(), **axes)[1, 0].best()
    assert not compilations
    results = jaxvr.sweep(other, jaxvr.svrg(), key=5, **axes)
    key = jax.random.key_data(jax.random.fold_in(jax.random.key(5), 3))
    assert_same_run(results[0, 0, 1], jaxvr.solve(other, jaxvr.svrg(0.1), key=key))


def test_a_grid_larger_than_memory_runs_in_blocks_of_one_compilation(
    problem, monkeypatch, compilations, capsys
):
    steps = np.linspace(0.05, 0.3, 23)
    monkeypatch.setattr(jaxvr.hardware, "device_memory", lambda: 1e6)  # a few lanes at a time
    monkeypatch.setattr(jaxvr.sweeps.schedule, "_WORTH_A_THREAD", 1)
    jaxvr.solve(problem, jaxvr.svrg(0.1))  # A lane's certificate is that of a single run.
    compilations.clear()
    results = jaxvr.sweep(problem, jaxvr.svrg(), step_size=steps, progress=True)
    once = ["init", "report", "origin", "epoch"]
    assert "23/23" in capsys.readouterr().err and len(compilations) == len(once)
    for i in (0, 11, 22):
        assert_same_run(results[i], jaxvr.solve(problem, jaxvr.svrg(steps[i])))
    with pytest.raises(MemoryError, match="result of 230 lanes"):
        jaxvr.sweep(problem, jaxvr.svrg(), step_size=steps, seeds=10)


def test_resuming_carries_every_lane_on(problem):
    def run(epochs, **options):
        steps = STEPS[:2]
        return jaxvr.sweep(
            problem, jaxvr.svrg(), step_size=steps, tol=0, max_epochs=epochs, **options
        )

    first = run(3)
    resumed = run(3, state=first.state)
    solo = jaxvr.solve(problem, jaxvr.svrg(STEPS[1]), **BRIEFLY)
    for state in (solo.state, first[1].state):
        expected = jaxvr.solve(problem, jaxvr.svrg(STEPS[1]), state=state, **BRIEFLY)
        assert_same_run(resumed[1], expected)
    with pytest.raises(ValueError, match="keep_state=True"):
        run(3, state=run(3, keep_state=False).state)
    with pytest.raises(ValueError, match=r"sweep of shape \(2,\)"):
        run(3, state=solo.state)


@pytest.mark.parametrize("how", ["vmap", "sweep"])
def test_lanes_share_their_batches_and_no_buffer_holds_the_data_for_each(problem, how):
    lanes, batch = 7, 11

    def by_vmap(problem, steps):
        return jax.vmap(lambda s: jaxvr.solve(problem, jaxvr.svrg(s, batch)).value)(steps)

    def by_sweep(problem, steps):
        task = jaxvr.driver.solve.as_task(problem, jaxvr.svrg(None, batch), None, 9, None, None)
        job = jaxvr.sweeps.blocks.Job(task, {"step_size": steps}, None, None, False, False)
        block = jaxvr.sweeps.blocks.Block(job, job, {"step_size": np.arange(lanes)[None]})
        keys, live = np.zeros((1, lanes, 2), np.uint32), np.ones((1, lanes), bool)
        return block.epoch(block.init(None, keys), keys, None, live)

    text = str(jax.make_jaxpr(by_vmap if how == "vmap" else by_sweep)(problem, np.ones(lanes)))
    shapes = {tuple(sorted(map(int, s.split(",")))) for s in re.findall(r"f64\[([\d,]+)\]", text)}
    assert (D, batch) in shapes and (lanes, batch) in shapes
    assert not any({lanes, D} < set(shape) and {N, batch} & set(shape) for shape in shapes)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("n", "d", "l1", "transform"),
    [
        (4001, 13, 0.0, jax.grad),
        (4001, 13, 0.1, jax.jit),
        (401, 1301, 0.0, jax.jit),
        (401, 1301, 0.1, jax.jit),
    ],
)
def test_no_lane_of_the_default_method_copies_the_data(n, d, l1, transform):
    def total(l2, X, y):
        return jaxvr.solve(jaxvr.logistic(X, y, l2, l1, intercept=True)).params.coef.sum()

    program = jax.vmap(transform(total), (0, None, None))
    text = str(jax.make_jaxpr(program)(np.ones(7), np.ones((n, d)), np.ones(n)))
    assert f"f64[7,{n}]" in text and f"f64[{n},{d}]" in text
    assert f"[7,{n},{d}]" not in text


class Descent(NamedTuple):
    """A user's own method."""

    rate: float

    class State(NamedTuple):
        params: dict

    def init(self, problem, params, key):
        return self.State(params)

    def epoch(self, problem, state, key):
        grad = problem.grad(state.params)
        return self.State(jax.tree.map(lambda w, g: w - self.rate * g, state.params, grad))


def half_square(params, x):
    return (params["w"] - x) ** 2 / 2


def test_a_warm_lane_of_a_general_loss_measures_progress_from_init():
    problem, l2 = jaxvr.finite_sum(half_square, [1.0, 2.0, 6.0]), np.array([1.0, 2.0])
    options = {"init": {"w": 0.0}, "warm_start": True, "record": lambda params, _: params["w"]}
    results = jaxvr.sweep(problem, Descent(0.3), l2=l2, **options)
    np.testing.assert_allclose(results.records[:, 0], [1, 0], atol=1e-4)
    np.testing.assert_allclose(results.params["w"], 3 / (1 + l2), rtol=1e-4)
    np.testing.assert_allclose(results.state.monitor.null_value, 41 / 6)


@pytest.mark.exhaustive
def test_a_users_method_and_loss_under_jit():
    problem = jaxvr.finite_sum(half_square, [1.0, 2.0, 6.0])

    @jax.jit
    def run(rates):
        options = {"init": {"w": 0.0}, "record": lambda params, _: params["w"], **BRIEFLY}
        return jaxvr.sweep(problem, Descent(0.1), rate=rates, l2=[0.0, 1.0, 2.0], **options)

    rates, l2 = np.array([0.1, 0.25]), np.arange(3.0)[None, :, None]
    results = run(jnp.asarray(rates))
    expected = 3 / (1 + l2) * (1 - (1 - rates[:, None, None] * (1 + l2)) ** np.arange(4))
    np.testing.assert_allclose(results.records, expected)
    np.testing.assert_array_equal(results.axes["rate"], rates)
