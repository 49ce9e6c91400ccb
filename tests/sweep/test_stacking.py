"""Lanes that are solved as one problem, each against the oracle; and the grid of a path."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold, StratifiedKFold

import jaxvr
from jaxvr.sweeps import stacking
from tests.data import assert_promise_kept, model
from tests.hard_problems import hard_problem, judge

FOLDS = np.arange(200) % 2


@pytest.fixture
def stacked(monkeypatch):
    """Lanes are stacked however small they are. This lists which a stack has finished."""
    done, by_lane = [], stacking._by_lane

    def spy(*arguments):
        done.extend((solved := by_lane(*arguments)).done)
        return solved

    monkeypatch.setattr(stacking, "_MANY", 0)
    monkeypatch.setattr(stacking, "_by_lane", spy)
    return done


def lane(m, fold, **changes):
    return dataclasses.replace(m, weights=m.weights * (fold != FOLDS), **changes)


@pytest.mark.parametrize(("penalty", "form"), [("l2", "dense"), ("l1", "dense"), ("l2", "sparse")])
def test_each_lane_keeps_its_promise(stacked, penalty, form):
    m, strengths = model("logistic"), np.geomspace(0.05, 1e-4, 8)
    m.form, m.offset = form, np.cos(np.arange(200)) if form == "sparse" else None
    results = jaxvr.sweep(m.problem(), **{penalty: strengths}, folds=FOLDS)
    assert sum(stacked) == 16
    for k, fold in (0, 0), (3, 1), (4, 0), (7, 1):
        own, result = lane(m, fold, **{penalty: strengths[k]}), results[k, fold]
        assert_promise_kept(own, result)
        assert_allclose(result.value, float(own.value(own.stack(result.params))), rtol=1e-12)
        assert np.asarray(result.history.value)[int(result.epochs)] == float(result.value)
    resumed = jaxvr.solve(own.problem(), state=result.state, tol=1e-16)
    assert_promise_kept(own, resumed)
    assert resumed.own_passes > result.own_passes
    assert resumed.passes > result.passes


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::jaxvr.ConvergenceWarning")
def test_hard_lanes_are_right_together_or_else_alone(stacked):
    for seed in range(12):
        m, strengths = hard_problem(seed, "logistic", (200, 6), True)[0], [1e-7, 1e-4, 0.1, 10]
        results = jaxvr.sweep(m.problem(), l2=strengths, folds=FOLDS)
        for k in (0, 3):
            judgement = judge(lane(m, k % 2, l2=strengths[k]), results[k, k % 2])
            assert (judgement.verdict, judgement.understates) == ("converged", False), (seed, k)
    assert 0 < sum(stacked) < 12 * 8


@pytest.mark.parametrize("together", [True, False])
def test_an_output_with_no_finite_fit_spoils_no_other(stacked, together):
    m = model("poisson")
    ys = [m.y, 0 * m.y, 1e6 * m.y, m.y[::-1]]
    with pytest.warns(jaxvr.ConvergenceWarning, match="2 of 8 lanes.*No finite fit"):
        results = jaxvr.sweep(
            m.problem(), y=ys, folds=FOLDS, warm_start=None if together else False
        )
    assert sum(stacked) == 6 * together
    assert_array_equal(results.status[1], jaxvr.Status.unbounded)
    assert not np.any(results.converged[1])
    for k in (0, 2, 3):
        assert_promise_kept(lane(m, 1, y=ys[k]), results[k, 1])


def test_lanes_that_end_short_take_their_bounds_from_the_best():
    m = model("logistic")
    with pytest.warns(jaxvr.ConvergenceWarning):
        results = jaxvr.sweep(m.problem(), jaxvr.svrg(), step_size=[1e-4, 1e-3, 0.01], max_epochs=3)
    for result in results:
        assert 1 <= result.residual / m.relative_gap(result.params) < 4


def test_one_lane_at_a_time_takes_only_its_own_branch():
    taken = []

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Branching:
        step_size: float

        def init(self, problem, params, key):
            return jaxvr.gd(0.1).init(problem, params, key)

        def epoch(self, problem, state, key):
            def costly():
                jax.debug.callback(lambda: taken.append(1))
                return jaxvr.gd(0.1).epoch(problem, state, key)

            return jax.lax.cond(self.step_size > 5, costly, lambda: state)

    options = {"step_size": [1, 2, 3], "tol": 0, "max_epochs": 1, "max_lanes": 1}
    jaxvr.sweep(model("logistic").problem(), Branching(1.0), **options)
    assert not taken
    jaxvr.sweep(model("logistic").problem(), Branching(1.0), **options | {"step_size": [1, 2, 9]})
    assert taken == [1]


@pytest.mark.parametrize("kind", ["logistic", "multinomial"])
def test_the_grid_starts_at_the_least_strength_that_gives_zeros(kind):
    m = model(kind, l2=0.0)
    grid = jaxvr.penalty_grid(m.problem(), size=5)
    assert_allclose(grid / grid[0], [1, 0.1, 0.01, 1e-3, 1e-4])
    coef = jaxvr.sweep(m.problem(), l1=[grid[0], 0.999 * grid[0]]).params.coef
    assert [np.count_nonzero(c) for c in coef] == [0, 1]


def test_a_splitter_gives_its_own_folds():
    m, splitter = model("logistic"), StratifiedKFold(2, shuffle=True, random_state=0)
    by_pairs = jaxvr.sweep(m.problem(), folds=splitter.split(m.X, m.y))
    assert_array_equal(jaxvr.sweep(m.problem(), folds=splitter).value, by_pairs.value)


def test_a_splitter_that_needs_groups_is_told_how_to_get_them():
    with pytest.raises(ValueError, match=r"folds=list\(splitter.split"):
        jaxvr.sweep(model("logistic").problem(), folds=GroupKFold(3))
