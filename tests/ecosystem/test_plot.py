import matplotlib
import numpy as np
import pytest
import scipy.stats
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jaxvr
from tests.ecosystem.support import EPOCHS, problem, solve, swept

matplotlib.use("agg")


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()


def crosses(ax):
    return [line.get_xydata() for line in ax.lines if line.get_marker() == "x"]


def test_several_results_and_a_bound(ax):
    slow, fast = solve(0.001), solve()
    assert jaxvr.plot.convergence({"slow": slow, "fast": fast}, ax, bound=lambda k: 0.5**k) is ax
    assert [text.get_text() for text in ax.get_legend().texts] == ["slow", "fast", "bound"]
    heights = slow.history.residual, fast.history.residual, 0.5 ** np.arange(EPOCHS + 1)
    for line, result, height in zip(ax.lines, (slow, fast, slow), heights, strict=True):
        assert_allclose(line.get_xydata(), np.c_[result.history.own_passes, height])
    assert ax.get_yscale() == "log"


def test_without_axes_each_call_makes_its_own():
    first, second = (jaxvr.plot.convergence(solve()) for _ in range(2))
    assert first is not second
    assert first.lines[0].get_label() == "SVRG"
    matplotlib.pyplot.close("all")


def test_seeds_make_a_band_around_their_median(ax):
    results = swept()[2, 0]
    jaxvr.plot.convergence(results, ax, minimum=0.1)
    gaps = np.asarray(results.history.value) - 0.1
    assert_allclose(ax.lines[0].get_ydata(), np.median(gaps, axis=0))
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert set(band) == {*gaps.min(axis=0), *gaps.max(axis=0)}


def test_a_sweep_has_a_curve_for_each_setting_and_divergence_does_not_flatten_them(ax):
    jaxvr.plot.convergence(swept()[:, 0], ax, minimum=0.0)
    assert ax.get_legend_handles_labels()[1] == ["0.001", "0.05", "30"]
    assert ax.get_legend().get_title().get_text() == "SVRG, step_size"
    lightness = [sum(line.get_color()[:2]) for line in ax.get_legend().legend_handles]
    assert lightness == sorted(lightness)
    ax.figure.draw_without_rendering()
    assert ax.get_legend().get_window_extent().x0 > ax.get_window_extent().x1
    assert len(crosses(ax)) == 1
    assert ax.get_ylim()[1] < 1e5


def test_one_setting_is_a_curve_in_rising_order(ax):
    results = swept()[:, 0]
    assert jaxvr.plot.sweep(results, ax) is ax
    means = np.asarray(results.residual)[1:].mean(axis=1)
    assert_allclose(ax.lines[0].get_xydata(), np.c_[[0.001, 0.05, 30], [*means, np.nan]])
    assert_array_equal(crosses(ax)[0][:, 0], [30])
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_xscale()) == ("step_size", "residual", "log")


def test_two_settings_are_a_heat_map(ax):
    jaxvr.plot.sweep(swept(), ax, by=problem())
    cells = ax.collections[0].get_array()
    losses = np.asarray(swept().score(problem()))[1:].mean(axis=-1)
    assert_allclose(cells[:, :2], losses.T)
    assert cells.mask[:, 2].all()
    assert_array_equal(crosses(ax)[0], [[2, 0], [2, 1]])
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0.001", "0.05", "30"]


def test_a_mean_with_its_error_against_seconds(ax):
    results = jaxvr.sweep(problem(), jaxvr.svrg(0.01), seeds=3, tol=0, max_epochs=2, timed=True)
    jaxvr.plot.convergence(results, ax, x="seconds", band="error", minimum=0.0)
    values, seconds = np.asarray(results.history.value), np.asarray(results.history.seconds)
    assert_allclose(ax.lines[0].get_ydata(), values.mean(axis=0))
    assert_allclose(ax.lines[0].get_xdata()[:2], np.median(seconds, axis=0)[:2])
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose(band.min(), values[:, -1].mean() - scipy.stats.sem(values[:, -1]))
    with pytest.raises(ValueError, match="timed=True"):
        jaxvr.plot.convergence(solve(), x="seconds")


def test_a_path_and_its_validation_curve(ax):
    results = jaxvr.sweep(problem(), l1=jaxvr.penalty_grid(problem(), 4), folds=2)
    jaxvr.plot.sweep(results, ax)
    losses = np.asarray(results.validation_loss)[::-1]
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose(band.max(), (losses.mean(axis=1) + scipy.stats.sem(losses, axis=1)).max())
    assert ax.lines[2].get_xdata()[0] == results.best(rule="one_se").point["l1"][0]

    ax.clear()
    coef = np.asarray(results.params.coef).mean(axis=1)[::-1]
    for line in jaxvr.plot.path(results, ax).lines:
        assert_allclose(line.get_ydata(), coef[:, int(line.get_label()[1:])])
    assert len(ax.lines) == coef.shape[1]


def test_a_sweep_in_which_everything_diverged(ax):
    jaxvr.plot.sweep(swept()[0], ax)
    assert len(crosses(ax)[0]) == 2


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"must come from jaxvr\.sweep, not Result"):
        jaxvr.plot.sweep(solve())
    with pytest.raises(ValueError, match="by must be one of 'value', 'residual'"):
        jaxvr.plot.sweep(swept(), by="validation_loss")
    with pytest.raises(ValueError, match="must vary one or two settings"):
        jaxvr.plot.sweep(swept()[0, 0, 0])
    with pytest.raises(TypeError, match="one or more results"):
        jaxvr.plot.convergence([problem()])
