"""Each preconditioner with each kind of step: a slice of `python -m benchmarks.hard`."""

import jax
import numpy as np
import pytest
import scipy.signal
import scipy.sparse
from sklearn.linear_model import Lasso

import jaxvr
from tests import data
from tests.hard_paths import PATHS, path_method, path_problem, run
from tests.marks import each
from tests.oracle import Ball, Groups, Simplex

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


# These have each preconditioner and each kind of step once. The rest combine them in other ways.
SPANNING = {"woodbury/smooth", "sampled/smooth", "cholesky/piecewise", "nystrom/groups"}
SPANNING |= {"diagonal/prox", "cholesky/sets"}


@each("path", PATHS, always=SPANNING)
def test_hard_problems_keep_the_promise(path):
    # With only a proximal step to go by, a run may honestly fail on such columns.
    by_prox = path.endswith("prox")
    for seed in (0, 9) if by_prox else (0, 9, 17):  # These share a compilation.
        judgement = run(path, seed, max_epochs=8 if by_prox else 500)[3]
        assert not judgement.understates, seed
        assert judgement.verdict != "wrong", seed
        assert judgement.verdict == "converged" or by_prox, seed


@each("path", PATHS, always=["sampled/smooth", "cholesky/piecewise"])
def test_eager_and_traced_solves_agree(path):
    hard, method = path_problem(path, 0)[0], path_method(path, 0)
    model = data.model("logistic", *hard.X.shape)
    model.l1, model.penalty = {
        "smooth": (None, None),
        "piecewise": (0.02, None),
        "groups": (None, Groups(0.02, np.arange(hard.X.shape[1]) // 2)),
        "sets": (None, Simplex(0.5) if path.startswith("s") else Ball(0.5)),
        "prox": (None, Ball(0.5)),
    }[path.split("/")[1]]
    model.opaque = hard.opaque

    def solve(problem):
        return jaxvr.solve(problem, method, tol=1e-13)

    eager, traced = solve(model.problem()), jax.jit(solve)(model.problem())
    assert eager.converged
    assert traced.converged
    assert jax.tree.structure(eager) == jax.tree.structure(traced)
    assert [*map(jax.typeof, jax.tree.leaves(eager))] == [*map(jax.typeof, jax.tree.leaves(traced))]
    assert float(eager.value) == pytest.approx(float(traced.value), rel=1e-12)
    np.testing.assert_allclose(eager.params.coef, traced.params.coef, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "options", "preconditioner", "step"),
    [
        ((300, 10), {}, "cholesky", "smooth"),
        ((60_000, 40), {"l1": 0.1}, "sampled", "piecewise"),
        ((100, 1000), {}, "woodbury", "smooth"),
        ((100, 5000), {"penalty": jaxvr.penalties.group_lasso(1.0)}, "nystrom", "groups"),
    ],
)
def test_the_plan_follows_the_shape_and_the_penalty(shape, options, preconditioner, step):
    problem = jaxvr.least_squares(np.ones(shape), np.ones(shape[0]), **options)
    plan = jaxvr.preconditioned_svrg().plan(problem)
    assert (plan.preconditioner, plan.step, plan.rows) == (preconditioner, step, shape[0])
    assert f"preconditioner='{preconditioner}'" in repr(plan)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("form", "d"), [(np.asarray, 1200), (scipy.sparse.csr_array, 600)])
@pytest.mark.parametrize("correlation", [0, 0.999])
def test_with_l1_a_costly_matrix_is_built_only_if_progress_is_slow(form, d, correlation):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((2000, d)) * (rng.random((2000, d)) < 0.05)
    X = scipy.signal.lfilter([1], [1, -correlation], X.reshape(2000, -1, 3)).reshape(X.shape)
    y = X @ rng.standard_normal(d) + rng.standard_normal(2000)
    problem = jaxvr.least_squares(form(X), y, l1=1e-5 if correlation else 0.05)
    exact = Lasso(float(problem.regulariser.l1), fit_intercept=False, precompute=True, tol=1e-12)
    least = problem.value(exact.set_params(max_iter=10**5).fit(X, y).coef_)
    for result in jaxvr.solve(problem), jax.jit(jaxvr.solve)(problem):
        assert result.converged
        assert result.state.method.preconditioner.is_built == bool(correlation)
        assert float(result.value) == pytest.approx(float(least), rel=1e-8)


def test_a_preconditioner_that_cannot_serve_is_refused():
    problem = jaxvr.least_squares(scipy.sparse.eye_array(3), np.ones(3))
    with pytest.raises(ValueError, match="needs a dense X"):
        jaxvr.solve(problem, jaxvr.preconditioned_svrg(preconditioner="woodbury"))
    with pytest.raises(ValueError, match="preconditioner must be"):
        jaxvr.preconditioned_svrg(preconditioner="jacobi")


@pytest.mark.exhaustive
def test_a_null_model_with_a_huge_intercept_excuses_no_gap():
    judgement = run("diagonal/prox", 7010, np.float32, max_epochs=8)[3]
    assert judgement.verdict != "wrong"
    assert not judgement.understates


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("path", "seed", "dtype"),
    [
        pytest.param(
            "sampled/groups", 20015, "float32", id="columns that differ in their last bits"
        ),
        pytest.param("sampled/groups", 40006, "float32", id="a time that varies in few rows"),
        pytest.param("nystrom/smooth", 30038, "float32", id="an identifier beside one-hot columns"),
        pytest.param(
            "nystrom/piecewise", 30036, "float32", id="an l1 below the gradient's rounding"
        ),
        pytest.param(
            "cholesky/piecewise", 30046, "float32", id="a loss that falls until it underflows"
        ),
        pytest.param(
            "cholesky/piecewise", 40032, "float32", id="columns that differ only by rounding"
        ),
        pytest.param("nystrom/smooth", 80009, "float32", id="a flat direction that goes unnoticed"),
        pytest.param("sampled/piecewise", 50039, "float32", id="rounding that looks concave"),
        pytest.param("nystrom/smooth", 40089, "float32", id="offsets that blur the value"),
        pytest.param("diagonal/smooth", 40074, "float32", id="an l2 below the gradient's rounding"),
        pytest.param("sampled/piecewise", 220072, "float64", id="a direction that only l2 curves"),
        pytest.param("diagonal/piecewise", 250030, "float64", id="a time that shifts all classes"),
        pytest.param("nystrom/smooth", 100089, "float64", id="an old diagonal"),
        pytest.param("diagonal/piecewise", 100039, "float64", id="rounding that looks concave"),
        pytest.param("sampled/piecewise", 120164, "float64", id="the same beside a larger penalty"),
        pytest.param("diagonal/piecewise", 130014, "float64", id="the same in one class"),
    ],
)
def test_what_rounding_hides_is_not_misjudged(path, seed, dtype):
    judgement = run(path, seed, dtype)[3]
    assert judgement.verdict in ("converged", "stalled")
    assert not judgement.understates


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("path", "seed", "dtype"),
    [
        pytest.param("nystrom/smooth", 50037, "float64", id="a column whose curvature vanishes"),
        pytest.param("cholesky/smooth", 50030, "float64", id="an identifier in a finite sum"),
        pytest.param("nystrom/smooth", 61020, "float64", id="a step that is far too long"),
        pytest.param("nystrom/groups", 61016, "float64", id="groups that block Newton's step"),
        pytest.param("sampled/smooth", 70074, "float64", id="a step into a plateau"),
        pytest.param("sampled/smooth", 70010, "float32", id="a constant column's inexact mean"),
        pytest.param("cholesky/smooth", 70057, "float64", id="classes that are far out already"),
        pytest.param("nystrom/smooth", 200078, "float64", id="a shift that all classes share"),
        pytest.param("diagonal/smooth", 230022, "float64", id="an identifier of 13 digits"),
        pytest.param("diagonal/smooth", 230014, "float64", id="steady progress above a large gap"),
        pytest.param("nystrom/smooth", 230005, "float64", id="a null direction beside a flat one"),
        pytest.param("nystrom/sets", 230018, "float64", id="classes that separate in a ball"),
        pytest.param("diagonal/piecewise", 230022, "float64", id="a softmax of the user's own"),
        pytest.param(
            "nystrom/piecewise", 240092, "float64", id="a constant column in a working set"
        ),
        pytest.param("diagonal/smooth", 240001, "float64", id="an intercept of 13 digits"),
        pytest.param("nystrom/piecewise", 240051, "float64", id="the same with bounds"),
        pytest.param("nystrom/sets", 50040, "float64", id="a pivot that runs out"),
        pytest.param("nystrom/sets", 90073, "float32", id="rounding off a simplex"),
        pytest.param("diagonal/sets", 90092, "float64", id="a singular Hessian in a ball"),
        pytest.param("diagonal/sets", 90048, "float64", id="a multiplier that is nearly right"),
        pytest.param("diagonal/sets", 90037, "float64", id="a simplex far smaller than a step"),
        pytest.param("diagonal/sets", 50045, "float32", id="a simplex that is tiny"),
        pytest.param("sampled/sets", 100003, "float32", id="a gradient whose square overflows"),
        pytest.param("nystrom/sets", 50039, "float32", id="rounding off the edge of a ball"),
    ],
)
def test_rare_kinds_of_hard_problem_converge(path, seed, dtype):
    judgement = run(path, seed, dtype)[3]
    assert judgement.verdict == "converged"
    assert not judgement.understates
