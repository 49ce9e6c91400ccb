"""The checks that every method passes. A new method joins them through `support.METHODS`."""

import collections
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from scipy.sparse import csr_array

import jaxvr
from jaxvr import LinearParams, Status
from tests.marks import each
from tests.methods.support import KEY, METHODS, PLAIN, last, model, run

pytestmark = pytest.mark.filterwarnings("ignore::jaxvr.ConvergenceWarning")
every_method = pytest.mark.parametrize("name", METHODS)
every_method_slowly = each("name", METHODS, always=["preconditioned_svrg", "svrg"])


def tolerance(name, tol):
    return 1e-2 if name == "sgd" else tol  # its noise never vanishes


def weighted_logistic(seed=0, l2=0.02):
    weights = np.random.default_rng(seed).integers(0, 4, 96).astype(float)
    return model("logistic", seed, l2=l2, weights=weights, intercept=True)


def keep_params(params, state):
    return params


def solve(name, data, tol, **options):
    """One compiled program for each method, which all the checks on a linear model share."""
    return jaxvr.solve(data.problem(), METHODS[name](), tol=tol, record=keep_params, **options)


@every_method
def test_reaches_the_oracles_answer(name):
    data, tol = weighted_logistic(), tolerance(name, 1e-12)
    result = solve(name, data, tol)
    assert result.status == Status.converged
    assert data.relative_gap(result.params) <= result.residual <= tol


@every_method
def test_records_each_epoch(name):
    data = weighted_logistic()
    result = solve(name, data, tolerance(name, 1e-6))
    (coef, intercept), count = jax.device_get(result.records), int(result.epochs) + 1
    values = [data.value(data.stack(LinearParams(coef[s], intercept[s]))) for s in range(count)]
    np.testing.assert_allclose(np.asarray(result.history.value)[:count], np.float64(values))
    assert np.isnan(coef[count:]).all()


@every_method
def test_new_data_keys_and_penalties_compile_nothing(name, compilations):
    solve(name, weighted_logistic(), 1e-3, key=0)
    compilations.clear()
    values = {float(solve(name, weighted_logistic(s, 0.1 / s), 1e-3, key=s).value) for s in (1, 2)}
    assert len(values) == 2 and not compilations


@every_method_slowly
def test_a_saved_state_resumes_exactly(name):
    data = weighted_logistic()
    whole, part = solve(name, data, 0.0), solve(name, data, 0.05)
    leaves, structure = jax.tree.flatten(jax.device_get(part.state))
    rest = solve(name, data, 0.0, state=structure.unflatten(pickle.loads(pickle.dumps(leaves))))
    done = int(part.epochs)
    assert 0 < done < 400
    np.testing.assert_array_equal(
        np.asarray(rest.records.coef)[:-done], np.asarray(whole.records.coef)[done:]
    )


def nested_loss(params, example):
    z = example["x"][:3] @ params["first"] + example["x"][3] * params["rest"][0]
    return (z - example["y"]) ** 2 / 2


def nested(first, rest):
    return {"first": np.zeros(3, first), "rest": (np.zeros((), rest),)}


@every_method_slowly
def test_a_mixed_precision_pytree_under_jit_and_vmap_with_x64_off(name, x64_off):
    data, tol = model("least_squares"), tolerance(name, 1e-3)
    strengths = np.array([0.01, 0.3, np.nan], np.float32)

    def lane(l2):
        problem = jaxvr.finite_sum(nested_loss, {"x": data.X, "y": data.y}, l2=l2)
        return jaxvr.solve(problem, METHODS[name](), nested(np.float32, jnp.bfloat16), tol=tol)

    results = jax.device_get(jax.jit(jax.vmap(lane))(strengths))
    first, (rest,) = results.params["first"], results.params["rest"]
    assert (first.dtype, rest.dtype, results.value.dtype) == (np.float32, jnp.bfloat16, np.float32)
    assert list(results.status) == [Status.converged, Status.converged, Status.diverged]
    for i in range(2):
        data.l2 = float(strengths[i])
        assert data.relative_gap(LinearParams(np.append(first[i], [float(rest[i])]), 0.0)) <= tol


@every_method
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_narrow_parameters_stay_narrow_with_x64_on(name, dtype):
    data, method = model("least_squares"), METHODS[name](step_size=0.1)
    problem = jaxvr.finite_sum(nested_loss, {"x": data.X, "y": data.y}, l2=0.1)
    before = jax.eval_shape(method.init, problem, nested(dtype, dtype), KEY)
    after = jax.eval_shape(method.epoch, problem, before, KEY)
    assert jax.tree.leaves(after) == jax.tree.leaves(before)
    assert {leaf.dtype for leaf in jax.tree.leaves(after.params)} == {np.dtype(dtype)}
    assert after.snapshot.value.dtype == after.passes.dtype == np.float32


COUNTS = collections.Counter()


def counted(kind, x):
    def count(x):
        COUNTS[kind] += x.size
        return x

    return jax.pure_callback(count, jax.typeof(x), x, vmap_method="expand_dims")


@jax.custom_jvp
def half_square(r):
    """r²/2, which counts the first and the second derivatives that are really evaluated."""
    return r**2 / 2


@jax.custom_jvp
def slope(r):
    return counted("gradients", r)


half_square.defjvps(lambda dr, _, r: slope(r) * dr)
slope.defjvps(lambda dr, _, r: counted("products", dr))


def counting_loss(w, example):
    return half_square(example[0] @ w - example[1])


def counting_row_loss(z, y):
    return half_square(z - y)


def count_passes(function, problem):
    COUNTS.clear()
    # A compiler may run a pure callback twice. The CPU's does not, so its counts are exact.
    with jax.default_device(cpu := jax.devices("cpu")[0]):
        reported = float(function(jax.device_put(problem, cpu)))
    return reported, {kind: COUNTS[kind] / problem.n for kind in ("gradients", "products")}


@every_method_slowly
def test_passes_are_the_gradients_really_evaluated(name):
    data, method = (
        model("least_squares"),
        METHODS[name](**({} if name == "gd" else {"batch_size": 5})),
    )
    reported, counts = count_passes(
        lambda problem: last(run(method, problem, np.zeros(4), epochs=5)).passes,
        jaxvr.finite_sum(counting_loss, (data.X, data.y)),
    )
    assert reported == pytest.approx(counts["gradients"] + counts["products"])


@pytest.mark.parametrize("name", ["svrg", "saga"])
def test_a_linear_model_stores_its_derivatives_and_counts_accordingly(name):
    data, method = model("least_squares"), METHODS[name](0.01, 4, 12)
    reported, counts = count_passes(
        lambda problem: last(run(method, problem, epochs=2)).passes,
        jaxvr.linear_model(counting_row_loss, data.X, data.y),
    )
    assert reported == pytest.approx(counts["gradients"]) == 1 + 2 * (0.5 + 1)


@pytest.mark.parametrize("name", ["svrg", "preconditioned_svrg"])
def test_a_solves_passes_include_its_certificates(name):
    data = model("least_squares")
    reported, counts = count_passes(
        lambda problem: jaxvr.solve(problem, METHODS[name](), np.zeros(4)).passes,
        jaxvr.finite_sum(counting_loss, (data.X, data.y)),
    )
    assert reported == pytest.approx(counts["gradients"] + counts["products"])


@each("name", [*PLAIN, "svrg_mean"], always=["svrg"])
def test_l1_on_sparse_data_gives_the_closed_form_with_exact_zeros(name):
    make = PLAIN.get(name, functools.partial(jaxvr.svrg, snapshot="mean"))
    method = make() if name == "gd" else make(sampling="importance")
    X, y = csr_array([[-1, 0.1], [0, -0.2], [1, 0.1]]), [-1, 0, 1]
    problem = jaxvr.least_squares(X, y, l1=0.15, l2=0.35)
    coef = last(run(method, problem, np.array([-1, 0.7]), epochs=200)).params.coef
    assert coef[0] == pytest.approx(31 / 61, abs=0.03 if name == "sgd" else 1e-7)
    assert coef[1] == 0


@pytest.mark.parametrize("name", [name for name in PLAIN if name != "gd"])
def test_lanes_share_their_batches(name):
    problem = model("least_squares", d=5).problem()

    def lane(step_size):
        return run(PLAIN[name](step_size, batch_size=7), problem, epochs=2).params

    program = str(jax.make_jaxpr(jax.vmap(lane))(np.full(3, 0.1)))
    assert "f64[7,5]" in program
    assert "f64[3,7,5]" not in program


@pytest.mark.parametrize("name", ["svrg", "free_svrg", "loopless_svrg", "sarah", "katyusha"])
def test_under_vmap_no_step_does_work_of_size_n(name):
    problem = model("least_squares", n=101, d=5).problem()

    def lane(step_size):
        return jaxvr.solve(problem, PLAIN[name](step_size, batch_size=7)).params

    def shapes(jaxpr):
        inner = (shapes(part) for step in jaxpr.eqns for part in jaxprs_in_params(step.params))
        return {x.aval.shape for step in jaxpr.eqns for x in step.outvars}.union(*inner)

    def loop_bodies(jaxpr):
        for step in jaxpr.eqns:
            for part in jaxprs_in_params(step.params):
                yield from [shapes(part)] * (step.primitive.name in ("scan", "while"))
                yield from loop_bodies(part)

    program = jax.make_jaxpr(jax.vmap(lane))(np.full(3, 0.1)).jaxpr
    innermost = [made for made in loop_bodies(program) if (7, 5) in made][-1]
    assert not any(101 in shape for shape in innermost)
