"""The driver: status, history, compilation and methods of one's own."""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxvr
from jaxvr import Status
from jaxvr.driver import refining
from tests.data import assert_promise_kept, model
from tests.hard_paths import run


def test_history_starts_at_the_null_model_and_is_nan_after_the_end():
    m = model("logistic")
    result = jaxvr.solve(m.problem())
    end = int(result.epochs)
    assert result.status is Status.converged
    assert_allclose(result.history.value[0], float(m.value(m.minimise(coefficients=False))))
    for series, last in zip(
        result.history[:4],
        (result.value, result.residual, result.passes, result.own_passes),
        strict=True,
    ):
        assert series.shape == (501,)
        assert np.isfinite(series[: end + 1]).all()
        assert np.isnan(series[end + 1 :]).all()
        assert series[end] == last
    assert (np.diff(result.history.value[: end + 1]) <= 1e-15).all()


def test_running_out_of_epochs_warns_and_does_not_understate_the_gap():
    for seed in range(5):
        m = model("logistic", seed=seed, l2=0.0)
        with pytest.warns(jaxvr.ConvergenceWarning, match="Raise max_epochs"):
            result = jaxvr.solve(m.problem(), max_epochs=1)
        assert result.status is Status.max_epochs
        assert m.relative_gap(result.params) <= result.residual < 1


def test_tol_zero_runs_every_epoch_in_silence():
    with warnings.catch_warnings(action="error"):
        result = jaxvr.solve(model("logistic").problem(), tol=0)
    assert (result.epochs, result.status) == (500, Status.max_epochs)
    assert result.residual < 1e-20


def test_no_epochs_certifies_the_start():
    m = model("logistic")
    exact, rough = (
        jaxvr.LinearParams(factor * m.solution()[0], m.solution()[1]) for factor in (1, 0.9)
    )
    assert jaxvr.solve(m.problem(), init=exact, max_epochs=0).converged
    with pytest.warns(jaxvr.ConvergenceWarning):
        result = jaxvr.solve(m.problem(), init=rough, max_epochs=0)
    assert_array_equal(result.params.coef, rough.coef)
    assert 1 <= result.residual / m.relative_gap(rough) < 10


def test_float64_input_with_x64_off_stalls_and_says_why(x64_off):
    problem = model("logistic").problem()
    with pytest.warns(jaxvr.ConvergenceWarning, match="jax_enable_x64"):
        result = jaxvr.solve(problem, tol=1e-20)
    assert result.status is Status.stalled
    assert result.epochs < 60
    assert result.params.coef.dtype == np.float32
    assert "solved in float32" in jaxvr.solve(problem, tol=1e-5).message


@pytest.mark.exhaustive
@pytest.mark.parametrize(("path", "seed"), [("sampled/groups", 14), ("diagonal/smooth", 21)])
def test_a_run_that_float32_stalls_is_finished_in_float64(path, seed, monkeypatch):
    _, _, result, judgement = run(path, seed, np.float32)
    assert (judgement.verdict, judgement.understates) == ("converged", False)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(result)}.isdisjoint({"float64", "int64"})
    assert np.asarray(result.history.residual)[int(result.epochs)] == float(result.residual)
    monkeypatch.setattr(refining, "_can_widen", lambda *_: False)
    assert run(path, seed, np.float32)[3].verdict == "stalled"


def test_new_data_keys_and_strengths_compile_nothing(compilations):
    jaxvr.solve(model("logistic").problem(), key=0, tol=1e-9)
    jax.jit(lambda x: x + 1)(0.0)
    assert compilations
    compilations.clear()
    for seed in range(20):
        m = model("logistic", seed=seed, l2=[0, 1, np.float32(0.1), 0.5][seed % 4])
        assert jaxvr.solve(m.problem(), key=seed, tol=10.0 ** -(seed % 9 + 1)).converged
    assert compilations == []


def test_evaluating_a_problem_compiles_once(compilations):
    problem = model("logistic").problem()
    for w in (np.zeros(6), np.ones(6)):
        compilations.clear()
        problem.value(w), problem.loss(w), problem.grad(w), problem.grad(w, [0, 1])
    assert compilations == []


@pytest.mark.parametrize("shape", [(200, 6), (5000, 130)], ids=["padded", "sampled"])
def test_calls_of_any_length_give_the_same_bits(shape):
    problem = model("logistic", *shape).problem()
    whole, part = jaxvr.solve(problem, tol=0, max_epochs=4), None
    for epochs in (1, 2, 1):
        part = jaxvr.solve(problem, tol=0, max_epochs=epochs, state=part and part.state)
    assert part.epochs == 4 and whole.value < whole.history.value[2]
    jax.tree.map(assert_array_equal, whole.state.method, part.state.method)


@pytest.mark.exhaustive
def test_under_jit_bad_values_never_converge():
    m = model("logistic")

    @jax.jit
    def fit(X, y, weights, l2):
        return jaxvr.solve(jaxvr.logistic(X, y, l2=l2, weights=weights, intercept=True))

    def spoilt(array, value):
        array = array.copy()
        array[3] = value
        return array

    assert_promise_kept(m, fit(m.X, m.y, m.weights, m.l2))
    assert fit(spoilt(m.X, np.nan), spoilt(m.y, 7), spoilt(m.weights, 0), m.l2).converged
    for arguments in (
        (spoilt(m.X, np.nan), m.y, m.weights, m.l2),
        (spoilt(m.X, np.inf), m.y, m.weights, m.l2),
        (m.X, spoilt(m.y, 2), m.weights, m.l2),
        (m.X, spoilt(m.y, np.nan), m.weights, m.l2),
        (m.X, m.y, spoilt(m.weights, -1), m.l2),
        (m.X, m.y, m.weights, -1.0),
    ):
        result = fit(*arguments)
        assert result.status is Status.diverged
        assert all(np.isfinite(leaf).all() for leaf in result.params)


def test_each_epoch_and_each_seed_gets_its_own_batches():
    class State(NamedTuple):
        params: jaxvr.LinearParams
        rows: jax.Array

    class Draw:
        def init(self, problem, params, key):
            return State(params, jaxvr.sampling.draw("uniform", key, problem.n, 1, 8).rows[0])

        def epoch(self, problem, state, key):
            return self.init(problem, state.params, key)

    problem, method = model("logistic").problem(), Draw()
    options = {"tol": 0, "max_epochs": 3, "record": lambda _, state: state.rows}
    drawn = [jaxvr.solve(problem, method, key=seed, **options).records for seed in range(4)]
    assert len(np.unique(np.concatenate(drawn), axis=0)) == 16


def test_a_method_of_ones_own():
    class State(NamedTuple):
        params: jaxvr.LinearParams

    class Descent:
        def init(self, problem, params, key):
            return State(params)

        def epoch(self, problem, state, key):
            return State(jax.tree.map(lambda w, g: w - g, state.params, problem.grad(state.params)))

    m = model("logistic")
    assert_promise_kept(m, jaxvr.solve(m.problem(), Descent()))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "shape", [(400_000, 50), (300, 100_000), (6000, 50_000)], ids=["tall", "wide", "large"]
)
def test_working_memory_is_a_small_part_of_the_data(shape):
    def fit(X, y):
        return jaxvr.solve(jaxvr.logistic(X, y, l2=1e-3, intercept=True)).params

    X, y = (jax.ShapeDtypeStruct(s, jnp.float64) for s in (shape, shape[:1]))
    used = jax.jit(fit).lower(X, y).compile().memory_analysis().temp_size_in_bytes
    assert used < 8 * 200 * sum(shape)
    assert used < 0.6 * 8 * np.prod(shape)


def test_a_run_that_creeps_up_by_less_than_rounding_could_explain_stalls():
    class State(NamedTuple):
        params: object

    class Creeping:
        def init(self, problem, params, key):
            return State(params)

        def epoch(self, problem, state, key):
            return State(state.params - 5e-9)

    problem = jaxvr.finite_sum(lambda w, x: (w - x) ** 2, np.array([1.0, 3.0]))
    with pytest.warns(jaxvr.ConvergenceWarning, match="Stalled"):
        result = jaxvr.solve(problem, Creeping(), init=np.zeros(()), max_epochs=50)
    assert result.epochs < 15
