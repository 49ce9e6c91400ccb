"""What jaxvr does on a GPU or TPU, forced on a CPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxvr
from jaxvr import hardware
from jaxvr import sklearn as estimators
from tests.data import assert_promise_kept, model


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(hardware, "platform", lambda: "gpu")


@pytest.fixture
def fetched(monkeypatch):
    """The shapes of the device arrays that numpy reads."""
    shapes = []

    def spy(function):
        def read(x, *arguments, **options):
            shapes.extend([x.shape] * isinstance(x, jax.Array) if hasattr(x, "shape") else [])
            return function(x, *arguments, **options)

        return read

    for name in ("asarray", "array"):
        monkeypatch.setattr(np, name, spy(getattr(np, name)))
    array = type(jnp.zeros(1))
    monkeypatch.setattr(array, "__array__", spy(array.__array__))
    return shapes


@pytest.mark.parametrize("kind", ["logistic", "multinomial", "poisson", "finite_sum"])
def test_device_input_is_checked_where_it_is(kind, fetched):
    m = model(kind.replace("finite_sum", "logistic"))
    m.form = "finite_sum" if kind == "finite_sum" else "dense"
    m.weights[3], m.offset = 0, np.ones(200) if kind == "poisson" else None
    arrays = {name: getattr(m, name) for name in ("X", "y", "weights", "offset")}
    given = dataclasses.replace(m, **jax.device_put(arrays))
    problem = (
        jaxvr.multinomial(given.X, given.y, weights=given.weights)
        if m.classes > 1
        else given.problem()
    )
    assert not [shape for shape in fetched if 200 in shape]
    assert_allclose(problem.weights, m.problem().weights)
    assert_array_equal(getattr(problem, "y", m.y), m.y)


def test_bad_device_input_gets_the_same_errors():
    X, y = jnp.eye(3), jnp.array([0.0, 1.0, 1.0])
    with pytest.raises(ValueError, match="X has NaN or infinity in row 1"):
        jaxvr.logistic(X.at[1, 1].set(np.nan), y)
    with pytest.raises(ValueError, match="non-negative counts, but row 1"):
        jaxvr.poisson(X, -y)
    with pytest.raises(ValueError, match="only one class"):
        jaxvr.logistic(X, y, weights=y, intercept=True)
    with pytest.raises(ValueError, match="weights must be finite and non-negative, but row 1"):
        jaxvr.finite_sum(jnp.vdot, X, weights=-y)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("l1", "preconditioner"),
    [
        (0.0, None),
        pytest.param(0.01, None, marks=pytest.mark.exhaustive),
        pytest.param(0.0, "sampled", marks=pytest.mark.exhaustive),
    ],
)
def test_an_accelerators_plans_keep_the_promise_and_their_matrices(l1, preconditioner, fetched):
    m, method = (
        model("logistic", n=70_000, d=24),
        jaxvr.preconditioned_svrg(preconditioner=preconditioner),
    )
    m.l1, plan = l1, method.plan(dataclasses.replace(m, l1=l1).problem())
    assert plan.is_newton if preconditioner is None else plan.batches
    result = jaxvr.solve(m.problem(), method)
    assert not [shape for shape in fetched if shape.count(25) > 1]
    assert_promise_kept(m, result)


@pytest.mark.usefixtures("gpu")
def test_triton_is_off_in_top_level_programs_alone(monkeypatch):
    options, jit = [], jax.jit
    assert dict(hardware.compiler_options()) == {"xla_gpu_enable_triton_gemm": False}
    monkeypatch.setattr(
        jax, "jit", lambda f, **given: options.append(given["compiler_options"]) or jit(f, **given)
    )
    double = jaxvr.staging.program(lambda x: 2 * x)
    assert double(1) == jit(double)(1) == 2
    assert options == [{"xla_gpu_enable_triton_gemm": False}, {}]
    monkeypatch.undo()
    assert hardware._known(("xla_no_such_option", False)) == ()


def test_a_plain_methods_batch_is_the_same_on_every_device(monkeypatch):
    problems = [jaxvr.least_squares(np.ones((n, 1)), np.ones(n)) for n in (50, 40_000, 2**21)]
    for platform in ("cpu", "gpu"):
        monkeypatch.setattr(hardware, "platform", lambda platform=platform: platform)
        assert [jaxvr.svrg().batch(problem) for problem in problems] == [1, 32, 1024]


def test_estimators_keep_to_float32_on_a_tpu(monkeypatch):
    monkeypatch.setattr(hardware, "platform", lambda: "tpu")
    with estimators.base.fitting():
        assert jaxvr.least_squares(np.eye(2), np.ones(2)).X.dtype == np.float32


@pytest.mark.usefixtures("x64_off")
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_users_loss_and_penalty_are_exported_at_full_precision(platform):
    class Quadratic:
        def value(self, w):
            return w @ w / 2

        def prox(self, w, step):
            return jnp.eye(len(w)) / (1 + step) @ w

    def fit(X):
        problem = jaxvr.finite_sum(lambda w, x: (x @ w - 1) ** 2, X, penalty=Quadratic())
        return jaxvr.solve(problem, init=jnp.zeros(3)).params

    text = jax.export.export(jax.jit(fit), platforms=[platform])(
        np.ones((9, 3), "f4")
    ).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
    assert not any(word in text for word in ("xf64>", "getrf", "LuDecomposition", "callback"))
