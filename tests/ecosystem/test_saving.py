"""States on disk: those of this version carry on exactly, and those of every release open."""

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxvr
from tests.ecosystem import saved_states
from tests.ecosystem.saved_states import CASES, EPOCHS, METHODS, problem


def run(case, **options):
    solve = jaxvr.sweep if case.axes else jaxvr.solve
    options = {"tol": 0, "max_epochs": EPOCHS, **options, **(case.axes or {})}
    return solve(case.problem(), case.method, **options)


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_of_format_1_opens_and_carries_on(name, tmp_path):
    case = CASES[name]
    with jax.enable_x64(case.x64):
        folder = saved_states.unpack(name, tmp_path)
        state = jaxvr.load_state(folder, case.problem(), case.method, case.init)
        jax.tree.map(
            assert_array_equal, jax.tree.leaves(state.params), saved_states.saved_params(name)
        )
        result = run(case, state=state)
    assert np.all(result.epochs == 2 * EPOCHS) and np.all(result.passes > state.passes)
    assert_array_equal(result.state.monitor.null_value, state.monitor.null_value)
    if case.method is None:
        assert np.all(result.value <= state.monitor.value)
        assert np.all(result.residual < state.monitor.residual)
    elif name != "svrg_importance":  # It now draws other rows from the same key.
        found, expected = jax.tree.leaves(result.params), saved_states.resumed_params(name)
        chex.assert_trees_all_close(found, expected, rtol=1e-10 if case.x64 else 1e-4)


def test_the_secants_of_format_1_are_kept(tmp_path):
    case = CASES["default_low_rank_unbuilt"]
    state = jaxvr.load_state(
        saved_states.unpack("default_low_rank_unbuilt", tmp_path), case.problem()
    )
    secants = run(case, state=state, max_epochs=0).state.method.secants
    products = np.einsum("ikd,ikd->i", secants.moves, secants.changes)
    assert secants.count == EPOCHS
    assert_allclose(products, np.arange(8) < EPOCHS, atol=1e-12)  # sᵀy = 1 in any coordinates.


@pytest.mark.parametrize("name", METHODS)
def test_the_plain_arrays_of_format_1_open_too(name, tmp_path):
    with np.load(saved_states.path(name)) as saved, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", dict(saved))
    state = jaxvr.load_state(tmp_path / "state", problem(), METHODS[name])
    result = saved_states.run(name, state=state)
    assert result.epochs == 2 * EPOCHS
    assert_allclose(result.history.value[0], problem().value(state.params), rtol=1e-12)
    assert result.value < result.history.value[0]


@pytest.mark.parametrize(
    "name",
    [
        *("svrg", "saga", "katyusha", "saga_finite_sum", "own_method", "svrg_sweep"),
        *("default_cholesky", "default_kernel", "default_low_rank", "default_l1"),
        *("default_finite_sum", "default_multinomial", "default_float32", "default_sweep"),
    ],
)
def test_a_saved_state_carries_on_exactly(name, tmp_path):
    case = CASES[name]
    with jax.enable_x64(case.x64):
        whole, first = (run(case, init=case.init, max_epochs=k * EPOCHS) for k in (2, 1))
        jaxvr.save_state(tmp_path / "state", first.state)
        state = jaxvr.load_state(tmp_path / "state", case.problem(), case.method, case.init)
        chex.assert_trees_all_equal(run(case, state=state).params, whole.params)
    assert np.all(state.format == 2)


@pytest.mark.parametrize("axes", [{}, {"l2": [0.1, 0.01]}])
def test_a_checkpoint_opens_where_the_plan_has_another_preconditioner(axes, tmp_path):
    solve, there = jaxvr.sweep if axes else jaxvr.solve, jaxvr.preconditioned_svrg
    first = solve(problem(), there(preconditioner="diagonal"), tol=0, max_epochs=2, **axes)
    jaxvr.save_state(tmp_path, first.state)
    state = jaxvr.load_state(tmp_path, problem())
    chex.assert_trees_all_equal(state.method.secants, first.state.method.secants)
    result = solve(problem(), state=state, **axes)
    assert np.all(result.converged) and np.all(result.epochs > 2)
    assert_allclose(result.value, solve(problem(), **axes).value, rtol=1e-8)


def test_a_checkpoint_leaves_out_what_can_be_computed_again(tmp_path):
    jaxvr.save_state(tmp_path, saved_states.run("svrg").state)
    state = jaxvr.load_state(tmp_path, problem(), METHODS["svrg"])
    assert not any(problem().n in leaf.shape for leaf in jax.tree.leaves(state))


def test_a_checkpoint_is_replaced_and_other_files_are_not(tmp_path):
    first = saved_states.run("svrg").state
    for state in (first, saved_states.run("svrg", state=first).state):
        jaxvr.save_state(tmp_path / "state", state)
    assert jaxvr.load_state(tmp_path / "state", problem(), METHODS["svrg"]).epoch == 2 * EPOCHS
    with pytest.raises(FileExistsError, match="not a checkpoint"):
        jaxvr.save_state(tmp_path, first)
    assert (tmp_path / "state").exists()


def test_a_checkpoint_from_elsewhere_is_refused_by_name(tmp_path):
    state, svrg = saved_states.run("svrg").state, METHODS["svrg"]
    jaxvr.save_state(tmp_path / "state", state)
    jaxvr.save_state(tmp_path / "later", jaxvr.tree.replace(state, format=np.int32(99)))
    for folder, other, method, message in [
        ("state", problem(), None, "from the method SVRG, not PreconditionedSVRG"),
        ("state", problem(shape=(40, 4)), svrg, "other shapes or dtypes"),
        ("later", problem(), svrg, "format 99, from a later jaxvr"),
        ("nothing", problem(), svrg, "holds no checkpoint"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            jaxvr.load_state(tmp_path / folder, other, method)
