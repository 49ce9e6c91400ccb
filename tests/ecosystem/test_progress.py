import io
import signal
import sys

import chex
import jax
import pytest

from jaxvr.driver import progress
from tests.ecosystem.support import EPOCHS, solve, sweep


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


def stderr_of(call, stream=Terminal):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stderr", stream())
        call()
        return sys.stderr.getvalue()


@pytest.fixture
def slow(monkeypatch):
    """As if every epoch took longer than a person will wait."""
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)


@pytest.mark.parametrize("stream", [Terminal, Notebook])
@pytest.mark.parametrize("run", [solve, sweep])
def test_a_long_run_shows_its_epoch_and_residual_to_a_person(run, stream, slow):
    shown = stderr_of(run, stream)
    assert f"{EPOCHS}/{EPOCHS}" in shown
    assert "residual" in shown


def test_a_short_run_is_silent_unless_asked(monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 3600)
    assert not stderr_of(solve)
    assert "residual" in stderr_of(lambda: solve(progress=True), io.StringIO)


def test_a_long_run_is_silent_in_a_log_or_when_asked(slow):
    assert not stderr_of(solve, io.StringIO)
    assert not stderr_of(lambda: solve(progress=False))


def test_under_jit_there_is_no_bar_and_no_callback(slow):
    traced = []
    program = jax.make_jaxpr(lambda step: solve(step, progress=True).value)
    assert not stderr_of(lambda: traced.append(program(0.05)))
    assert "callback" not in str(traced[0])


def test_the_bar_does_not_change_the_result(request):
    quiet = solve(progress=False)
    request.getfixturevalue("slow")
    chex.assert_trees_all_equal(solve(progress=True), quiet)


def test_ctrl_c_stops_after_the_epoch_and_leaves_nothing_broken(slow, monkeypatch):
    expected, epochs = solve(), []

    def interrupted(bar, done, note):
        epochs.append(done)
        if len(epochs) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(progress.Bar, "show", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs lack it
    try:
        with pytest.raises(KeyboardInterrupt):
            solve(progress=True)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert epochs == [1, 2, 3]
    chex.assert_trees_all_equal(solve(), expected)
