"""Each kind of axis against an independent solver, and the errors for bad ones."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import ElasticNet
from sklearn.model_selection import TimeSeriesSplit

import jaxvr
from jaxvr.sweeps import path, rows, schedule
from tests.oracle import Model
from tests.sweep.conftest import N

PATH = np.random.default_rng(0).permutation(np.geomspace(1e-5, 1, 20))


def test_every_lane_of_a_warm_started_cross_validation_keeps_its_own_promise(data):
    (X, y), labels = data, np.array(list("abc"))[np.arange(N) % 3]
    weights = np.random.default_rng(1).integers(0, 4, N).astype(float)
    problem = jaxvr.logistic(X, y, weights=weights, intercept=True)
    results = jaxvr.sweep(problem, folds=labels, l2=PATH)
    assert results.names == ("folds", "l2") and results.converged.all()
    for fold, k in np.ndindex(results.shape):
        lane, out = results[fold, k], np.arange(N) % 3 == fold
        model = Model("logistic", X, y, PATH[k], weights * ~out, intercept=True)
        # The oracle's own rounding is about 1e-18 of the gap.
        assert model.relative_gap(lane.params) - 1e-17 <= lane.residual <= 1e-9
        null = model.value(model.minimise(coefficients=False))
        np.testing.assert_allclose(lane.state.monitor.null_value, float(null))
        held_out = Model("logistic", X, y, 0, weights * out)
        np.testing.assert_allclose(
            lane.validation_loss, float(held_out.value(model.stack(lane.params)))
        )

    # All but the strongest penalty start far nearer to their answers than the null model is.
    start, null = results.history.value[..., 0], results.state.monitor.null_value
    nearness = np.asarray((start - results.value) / (null - results.value))[:, np.argsort(PATH)]
    assert np.allclose(nearness[:, -1], 1, rtol=1e-12, atol=0) and (nearness[:, :-3] < 1e-3).all()
    assert results.best().point["l2"][0] == PATH[np.mean(results.validation_loss, axis=0).argmin()]


def test_an_elastic_net_path_over_targets_and_splits_matches_scikit_learn(data):
    X, rng = data[0], np.random.default_rng(2)
    Y = rng.standard_normal((2, X.shape[1])) @ X.T + rng.standard_normal((2, N))
    pairs, scales = list(TimeSeriesSplit(2).split(X)), [0.01, 0.1, 1.0, 10.0]
    problem = jaxvr.least_squares(X, 0 * Y[0], l2=0.25, l1=0.75)
    results = jaxvr.sweep(
        problem, y=pd.DataFrame(Y), scale=scales, folds=iter(pairs), summed_loss=True, tol=1e-13
    )
    for target, k, fold in np.ndindex(results.shape):
        (train, test), lane = pairs[fold], results[target, k, fold]
        peer = ElasticNet(scales[k] * N / len(train), l1_ratio=0.75, fit_intercept=False, tol=1e-14)
        peer.fit(X[train], Y[target, train])
        np.testing.assert_allclose(lane.params.coef, peer.coef_, atol=1e-6)
        np.testing.assert_array_equal(lane.params.coef == 0, peer.coef_ == 0)
        error = np.mean((peer.predict(X[test]) - Y[target, test]) ** 2) / 2
        np.testing.assert_allclose(lane.validation_loss, error, rtol=1e-5)


def test_bootstrap_counts_labels_and_a_penaltys_bound_as_axes(data):
    X, y = data
    counts = np.random.default_rng(3).multinomial(N, np.full(N, 1 / N), 2)
    problem = jaxvr.logistic(X, y, l2=0.1, penalty=jaxvr.penalties.box(upper=1.0))
    results = jaxvr.sweep(
        problem,
        jaxvr.gd(1.0),
        weights=counts,
        y=[y > 0, 1 - 2 * y],
        upper=[0.0, 0.3],
        tol=0,
        max_epochs=4,
    )
    for draw, flipped, k in np.ndindex(results.shape):
        drawn, w = np.repeat(np.arange(N), counts[draw]), np.zeros(X.shape[1])
        for _ in range(4):
            errors = 1 / (1 + np.exp(-X[drawn] @ w)) - np.abs(flipped - y[drawn])
            w = np.minimum(w - X[drawn].T @ errors / N - 0.1 * w, 0.3 * k)
        np.testing.assert_allclose(results[draw, flipped, k].params.coef, w, atol=1e-13)


@pytest.mark.parametrize(
    ("axes", "error", "text"),
    [
        ({}, TypeError, "needs an axis"),
        ({"batch_size": [1, 2]}, TypeError, "'batch_size'.*fixed.*step_size, l2, l1, scale, y"),
        ({"learning_rate": [1]}, TypeError, "'learning_rate'.*unknown.*weights, folds, seeds"),
        ({"l2": 0.1}, TypeError, "l2 must be a list"),
        ({"l2": []}, ValueError, "l2 must have at least one"),
        ({"l2": [1, -1]}, ValueError, "l2 must be finite and non-negative"),
        ({"l2": [1, [1, 2]]}, ValueError, "values of l2 must all have one shape"),
        ({"l2": np.ones((2, 3))}, ValueError, "l2 has shape"),
        ({"step_size": [0.1, np.nan]}, ValueError, "step_size must be finite"),
        ({"step_size": [None]}, ValueError, "step_size cannot hold None"),
        ({"seeds": 0}, ValueError, "seeds must be a whole number"),
        ({"seeds": [0.5]}, ValueError, "seeds must be a whole number"),
        ({"y": np.ones((N, 2))}, ValueError, "entry 0 of the axis y.*Transpose"),
        ({"y": [np.ones(N), np.arange(N)]}, ValueError, "entry 1 of the axis y.*labels"),
        ({"weights": np.ones(N)}, ValueError, "weights must have one entry for each"),
        ({"weights": [-np.ones(N)]}, ValueError, "weights must be finite and non-negative"),
        ({"weights": [np.zeros(N)]}, ValueError, "weights must not all be 0"),
        ({"folds": 1}, ValueError, "folds must be a whole number of at least 2"),
        ({"folds": N + 1}, ValueError, "folds must be at most"),
        ({"folds": np.zeros(N)}, ValueError, "two different labels"),
        ({"folds": TimeSeriesSplit}, TypeError, "splitter"),
        ({"folds": [([0], [N])]}, ValueError, "folds must hold"),
        ({"seeds": 2, "warm_start": True}, ValueError, "warm_start needs an axis"),
        ({"seeds": 2, "max_lanes": 0}, ValueError, "max_lanes"),
    ],
)
def test_a_bad_axis_is_named(problem, axes, error, text):
    with pytest.raises(error, match=text):
        jaxvr.sweep(problem, jaxvr.svrg(), **axes)


def test_a_scale_needs_something_to_multiply(data):
    with pytest.raises(ValueError, match="both are 0"):
        jaxvr.sweep(jaxvr.logistic(*data), scale=[1, 2])


@given(st.integers(2, 12))
def test_counted_folds_split_each_class_evenly(data, problem, count):
    fitted, held_out = rows.as_folds(problem, count)
    assert (held_out.sum(axis=0) == 1).all() and (fitted != held_out).all()
    for members in (data[1] == 0, data[1] == 1, data[1] < 2):
        assert np.ptp(held_out[:, members].sum(axis=1)) <= 1


@given(*[st.integers(1, most) for most in (9, 40, 3, 50, 4)])
def test_blocks_cover_the_grid_within_their_limit(seeds, others, length, most, devices):
    lanes = np.arange(seeds * others * length).reshape(seeds, others, length)
    paths = schedule.cut(lanes, most, devices)
    assert set(paths.ravel()) == set(lanes.ravel())
    assert paths.shape[2] % devices == 0 and paths[0, 0].size <= most * devices
    assert (np.diff(paths, axis=1) == 1).all()
    assert (np.ptp(paths // (others * length), axis=3) == 0).all()  # a group has one seed


def test_extrapolation_is_exact_for_a_parabola_and_survives_zeros_and_repeats():
    strengths = np.array([1, 0.6, 0.3, 0.2, 0.2, 0.1, 0])
    shares, logs = path.extrapolations(strengths, smooth=True), np.log(strengths[:4])
    np.testing.assert_allclose(shares[3, 3] @ logs[2::-1] ** 2, logs[3] ** 2)
    np.testing.assert_allclose(shares.sum(axis=2), 1)
