"""A method's own passes and seconds, on a clock that the test moves."""

import itertools
import types

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxvr
from jaxvr import staging
from jaxvr.driver import timing
from tests.data import model

OPTIONS = {"tol": 0, "max_epochs": 3}


@pytest.mark.parametrize(
    ("method", "own", "whole"),
    [(jaxvr.saga(0.01), 1, 2), (jaxvr.sgd(0.01), 1, 2), (jaxvr.svrg(0.01), 3, 3)],
    ids=["saga", "sgd", "svrg"],
)
def test_a_snapshot_is_charged_only_to_a_method_that_uses_it(method, own, whole):
    result = jaxvr.solve(model("logistic", intercept=False).problem(), method, **OPTIONS)
    np.testing.assert_allclose(np.diff(result.history.own_passes), own, rtol=0.01)
    np.testing.assert_allclose(np.diff(result.history.passes), whole, rtol=0.01)
    assert result.own_passes == result.history.own_passes[-1]
    assert result.history.seconds is None


def test_seconds_leave_out_compiling_and_the_stopping_test(monkeypatch):
    ticks = itertools.count()
    clock = types.SimpleNamespace(perf_counter=lambda: next(ticks) + 1000 * staging.compilations())
    monkeypatch.setattr(timing, "time", clock)
    problem, method = model("logistic", n=201).problem(), jaxvr.svrg(0.01)
    result = jaxvr.solve(problem, method, timed=True, **OPTIONS)
    assert_array_equal(result.history.seconds, [0, 2, 3, 4])  # The start takes a tick too.
    assert_array_equal(result.params.coef, jaxvr.solve(problem, method, **OPTIONS).params.coef)
    results = jaxvr.sweep(problem, method, step_size=[0.01, 0.02], seeds=2, timed=True, **OPTIONS)
    assert_array_equal(results.history.seconds, np.broadcast_to([0, 2, 3, 4], (2, 2, 4)))
    with pytest.raises(ValueError, match="timed needs a clock"):
        jax.jit(lambda problem: jaxvr.solve(problem, timed=True))(problem)
