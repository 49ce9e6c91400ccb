import subprocess
import sys
from pathlib import Path

import chex
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxvr
from tests.ecosystem.saved_states import EPOCHS, METHODS, problem, run

CARRY_ON = """
import sys
import jax, orbax.checkpoint as ocp
import jaxvr, tests.conftest
from tests.ecosystem.saved_states import METHODS, problem, run

folder = sys.argv[1]
target = jax.eval_shape(lambda: jaxvr.solve(problem(), METHODS["svrg"], max_epochs=1).state)
with ocp.StandardCheckpointer() as checkpointer:
    state = checkpointer.restore(f"{folder}/first", target)
    checkpointer.save(f"{folder}/second", run("svrg", state=state).state)
"""


@pytest.mark.exhaustive
def test_a_new_process_carries_on_exactly_from_an_orbax_checkpoint(tmp_path):
    whole = jaxvr.solve(problem(), METHODS["svrg"], key=7, tol=0, max_epochs=2 * EPOCHS).state
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "first", run("svrg", key=7).state)
        checkpointer.wait_until_finished()
        root = Path(__file__).parents[2]
        subprocess.run([sys.executable, "-c", CARRY_ON, tmp_path], cwd=root, check=True)
        resumed = checkpointer.restore(tmp_path / "second", whole)
    assert resumed.epoch == 2 * EPOCHS
    # Only the monitor may differ: each call certifies its last epoch.
    chex.assert_trees_all_equal(resumed.method, whole.method)


def test_orbax_keeps_every_leaf_of_the_default_methods_state(tmp_path):
    state = run("default").state
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", state)
    chex.assert_trees_all_equal(*(run("default", state=s).state for s in (restored, state)))


def test_a_state_from_elsewhere_is_refused_by_name():
    state, svrg = run("svrg").state, METHODS["svrg"]
    X, y = np.asarray(problem().X.values), np.asarray(problem().y)
    for other, method, message in [
        (problem(), jaxvr.saga(), "from the method SVRG, not SAGA"),
        (jaxvr.least_squares(X, y), svrg, "from the problem logistic, not least_squares"),
        (jaxvr.logistic(X[1:], y[1:], intercept=True), svrg, "other shapes or dtypes"),
        (jaxvr.logistic(X[:, 1:], y, intercept=True), svrg, "state must have coefficients of"),
        (problem(l2=0.02), svrg, "the data or the penalties differ"),
        (jaxvr.logistic(X, 1 - y, 0.01, intercept=True), svrg, "the data or the penalties differ"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxvr.solve(other, method, tol=0, max_epochs=EPOCHS, state=state)
    with pytest.raises(ValueError, match="drop init and key"):
        run("svrg", state=state, key=1)
    with pytest.raises(TypeError, match=r"state must be a result's `\.state`, not dict"):
        run("svrg", state={})
