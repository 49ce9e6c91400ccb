"""What a first call compiles."""

import dataclasses
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxvr
from jaxvr import staging

# A process of its own has XLA's optimisations on, as users do.
SCRIPT = """
import jax, numpy as np, jaxvr
from sklearn.linear_model import LogisticRegression

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
X = rng.standard_normal((41_000, 73))
y = X[:, :5].sum(axis=1) > rng.logistic(size=len(X))
result = jaxvr.solve(jaxvr.logistic(X, y, l2=1e-3, intercept=True, l1={l1}), {method})
peer = LogisticRegression(C=1 / 41, solver="newton-cholesky", tol=1e-10).fit(X, y)
assert result.converged and np.allclose(result.params.coef, peer.coef_[0], atol={atol})
"""


@pytest.mark.parametrize(
    ("l1", "method", "atol", "most_programs", "most_kernels"),
    [(None, None, 1e-4, 14, 45), (1e-5, None, 1e-3, 15, 50), (None, "jaxvr.svrg()", 1e-4, 15, 125)],
)
def test_a_first_call_stays_small(l1, method, atol, most_programs, most_kernels, tmp_path):
    script = SCRIPT.format(l1=l1, method=method, atol=atol)
    environment = os.environ | {"XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    programs = [path.read_text() for path in tmp_path.glob("*after_optimizations.txt")]
    kernels = sum(len(re.findall(r"kind=k(?:Loop|Input|Output)", text)) for text in programs)
    assert 3 <= len(programs) <= most_programs
    assert 3 <= kernels <= most_kernels


def test_small_problems_of_other_shapes_compile_nothing(compilations):
    rng = np.random.default_rng(0)

    def solve(n, d):
        X = rng.standard_normal((n, d))
        y = X[:, 0] > rng.logistic(size=n)
        assert jaxvr.solve(jaxvr.logistic(X, y, l2=0.1, intercept=True), max_epochs=n).converged

    for _ in range(3):
        solve(1000, 12)
    compilations.clear()
    for _ in range(20):
        solve(rng.integers(50, 1000), rng.integers(5, 13))
    assert len(compilations) <= 2  # A run may be the first to need a certificate.


def test_the_programs_that_are_kept_are_bounded(monkeypatch):
    monkeypatch.setattr(staging, "_MOST_PROGRAMS", 5)
    monkeypatch.setattr(staging, "_programs", [])
    traces = []
    double = staging.program(lambda x: traces.append(len(x)) or 2 * x)
    for length in [*range(1, 12), 1]:
        assert (double(np.ones(length)) == 2).all()
    assert traces.count(1) == 2


def test_under_jit_a_solve_is_one_program(compilations):
    problem = jaxvr.logistic([[1.0], [2.0], [-1.0]], [1, 0, 0], l2=0.1)
    compilations.clear()
    lowered = jax.jit(lambda problem: jaxvr.solve(problem).params).lower(problem)
    assert len(compilations) == 1
    assert "callback" not in lowered.as_text()


def test_problems_that_differ_only_in_their_loss_have_unequal_structures():
    X, y = np.eye(2), np.array([0.0, 1.0])
    kinds = jaxvr.least_squares, jaxvr.logistic, jaxvr.poisson
    structures = [jax.tree.structure(kind(X, y)) for kind in kinds]
    assert [structures.count(structure) for structure in structures] == [1, 1, 1]


def test_a_program_tells_apart_dataclasses_with_the_same_fields():
    def scaling(factor):
        kind = dataclasses.make_dataclass("Scaled", ["x"], namespace={"factor": factor})
        return jax.tree_util.register_dataclass(kind)

    # Among so many, some meet in one bucket of JAX's cache.
    apply = staging.program(lambda scaled: scaled.factor)
    kinds = [scaling(factor) for factor in range(150)]
    assert [int(apply(kind(None))) for kind in kinds] == list(range(150))
