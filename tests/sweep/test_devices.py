import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxvr

CHECKS = [
    "passed lanes",
    "passed rows",
    "passed sparse_rows",
    "passed a_finite_sum",
    "passed explicit_axes",
    "passed given_in_pieces",
]


def run_processes(root, *argument_lists):
    command = [sys.executable, "-m", "tests.sweep.on_devices"]
    options = {"cwd": root, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen(command + arguments, **options) for arguments in argument_lists]
    try:
        for process in processes:
            output = process.communicate(timeout=900)[0]
            assert process.returncode == 0, output
            yield [line for line in output.splitlines() if line.startswith("passed")]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.exhaustive
def test_four_devices(pytestconfig):
    assert list(run_processes(pytestconfig.rootpath, [])) == [CHECKS]


@pytest.mark.exhaustive
def test_two_processes_on_loopback(pytestconfig):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    passed = run_processes(pytestconfig.rootpath, ["0", port], ["1", port])
    assert list(passed) == [["passed lanes", "passed own_streams", "passed given_in_pieces"]] * 2


def test_bad_devices_are_refused():
    problem = jaxvr.least_squares(np.eye(3), np.ones(3))
    for devices in ([], 4, "gpu", jax.devices()[:1] * 2):
        with pytest.raises(ValueError, match="devices must be"):
            jaxvr.sweep(problem, l2=[1.0], devices=devices)


@pytest.mark.usefixtures("x64_off")
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_solve_and_a_sweep_lower_for_accelerators(platform):
    rng = np.random.default_rng(0)
    problem = jaxvr.logistic(rng.random((5000, 6)), rng.random(5000) < 0.5, l2=0.1, intercept=True)
    steps = np.float32([0.1, 0.2, 0.3])

    for program, inputs in ((a_solve, (problem,)), (a_sweep, (problem, steps))):
        leaves, structure = jax.tree.flatten(inputs)
        flat = jax.jit(lambda *leaves, f=program, s=structure: f(*s.unflatten(leaves)))
        text = jax.export.export(flat, platforms=[platform])(*leaves).mlir_module()
        assert "stablehlo.while" in text
        assert "callback" not in text and "xf64>" not in text
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert products and all("HIGHEST" in line for line in products)


@jax.jit
def a_solve(problem):
    return jaxvr.solve(problem).value


@jax.jit
def a_sweep(problem, steps):
    return jaxvr.sweep(problem, jaxvr.svrg(), step_size=steps, seeds=2).value
