"""A setting for each output, and the rule of one standard error."""

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_array_equal

import jaxvr

L2 = np.array([1.0, 0.001, 10.0, 0.1, 0.01])
RNG = np.random.default_rng(0)
X = RNG.standard_normal((60, 8))
YS = [X[:, 0] + noise * RNG.standard_normal(60) for noise in (0.05, 1.0, 10.0)]


def run(**axes):
    return jaxvr.sweep(jaxvr.least_squares(X, YS[0]), jaxvr.gd(), tol=0, max_epochs=30, **axes)


@pytest.fixture(scope="module")
def results():
    return run(l2=L2, folds=4, y=YS)


def one_se(losses):
    means = losses.mean(axis=1)
    return L2[means <= means.min() + scipy.stats.sem(losses[means.argmin()])].max()


def test_a_setting_for_each_output(results):
    places = np.mean(results.validation_loss, axis=1).argmin(axis=0)
    assert len(set(places.tolist())) > 1
    for best in (results.best(per="y"), results.best(over="folds", per=["y"])):
        assert best.names == ("folds", "y") and "l2 in [" in repr(best)
        assert_array_equal(best.point["l2"], np.tile(L2[places], (4, 1)))
        for k, place in enumerate(places):
            assert_array_equal(best.params.coef[:, k], results.params.coef[place, :, k])
    each = results.best(per=("y", "folds"))
    assert_array_equal(each.validation_loss, results.validation_loss.min(axis=0))


def test_one_output_is_never_picked_in_silence(results):
    with pytest.raises(ValueError, match='per="y"'):
        results.best(over="folds")
    assert results.best().names == ("folds", "y") and results.best(over=()).names == ()
    with pytest.raises(ValueError, match="different axes"):
        results.best(over="y", per="y")


def test_one_standard_error(results):
    losses = np.asarray(results.validation_loss)
    expected = [one_se(losses[..., k]) for k in range(3)]
    assert_array_equal(results.best(per="y", rule="one_se").point["l2"][0], expected)
    assert (expected != results.best(per="y").point["l2"][0]).any()
    flipped = results.best(-losses, maximise=True, per="y", rule="one_se")
    assert_array_equal(flipped.point["l2"][0], expected)
    assert results.best(rule="one_se").point["l2"][0, 0] == one_se(losses.mean(axis=2))


def test_one_standard_error_with_two_penalties():
    means = np.array([[1.0, 1.0, 1.0], [0.0, 1.0, 9.0], [0.9, 9.0, 9.0]])
    grid = run(l1=[0.1, 0.2, 0.3], l2=[1.0, 2.0, 3.0], folds=2)
    best = grid.best(means[..., None] + np.array([[[-2, 2]]]), rule="one_se")
    assert (best.point["l1"][0], best.point["l2"][0]) == (0.3, 1.0)


def test_one_standard_error_needs_folds_and_a_penalty(results):
    with pytest.raises(ValueError, match="two or more folds"):
        results[:, 0, 0].best(rule="one_se")
    with pytest.raises(ValueError, match="axis of single numbers"):
        results[0].best(per="y", over="folds", rule="one_se")
    with pytest.raises(ValueError, match="rule must be one of"):
        results.best(rule="1se")
