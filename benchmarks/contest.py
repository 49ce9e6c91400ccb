"""Timing jaxvr and its peers to one accuracy, each in a process of its own (Linux only)."""

import multiprocessing
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.sparse
import scipy.special

TOLERANCES = 10.0 ** -np.arange(13)


@dataclass
class Task:
    """A linear model without an intercept."""

    loss: str
    X: object
    y: np.ndarray
    l2: float
    l1: float = 0.0

    loosest = 1.0  # the first tolerance that a peer tries

    def problem(self):
        import jaxvr

        return getattr(jaxvr, self.loss)(self.X, self.y, l2=self.l2, l1=self.l1)

    def solve(self, tol=None):
        import jaxvr

        return jaxvr.solve(self.problem(), tol=tol).params.coef

    def examples(self):
        """The data of `finite_sum`. Rows of one-hot columns are given by their indices."""
        sparse = scipy.sparse.issparse(self.X)
        return self.X.indices.reshape(len(self.y), -1) if sparse else self.X, self.y

    def objective(self, w):
        w, y = np.asarray(w, float), self.y
        blocks = range(0, len(y), 50_000)  # so that float32 data is not widened all at once
        z = np.concatenate([self.X[i : i + 50_000] @ w for i in blocks])
        if self.loss == "multinomial":
            losses = scipy.special.logsumexp(z, axis=1) - z[np.arange(len(y)), y]
        elif self.loss == "poisson":  # half the deviance, since the loss's own zero is arbitrary
            losses = scipy.special.kl_div(y, np.exp(z))
        else:
            losses = np.logaddexp(0, z) - y * z if self.loss == "logistic" else (z - y) ** 2 / 2
        return losses.mean() + self.l2 / 2 * np.sum(w**2) + self.l1 * np.abs(w).sum()

    def __str__(self):
        X = self.X
        size = X.data.nbytes + X.indices.nbytes if scipy.sparse.issparse(X) else X.nbytes
        return f"{X.shape[0]:,} × {X.shape[1]:,}, {X.dtype}, {size / 1e6:.0f} MB"


def by_solve(task):
    return task.solve()


def contest(name, task, contestant, peers, allowed, patience, most):
    """Print the times, and return jaxvr's and the best peer's (its time limit if none finished).

    Args:
      contestant: from the task to coefficients, with jaxvr's defaults and its own stopping test.
      peers: for each name, a function from a tolerance to coefficients.
      allowed: from f* and f(0), the gap that counts as solved.
      patience: a peer's fit is stopped after so many times jaxvr's, unless it may be the fastest.
      most: and in any case after so many seconds.
    """
    first, warm, peak, w, polished = isolated(_run_jaxvr, task, contestant)
    least = np.minimum(task.objective(polished), task.objective(w))
    gap = allowed(least, task.objective(0 * w))

    def error(w):
        return np.max((task.objective(w) - least) / gap)

    print(f"\n{name}: {task}, {np.mean(w != 0):.0%} of the coefficients non-zero")
    print(f"  {'jaxvr':34}{warm:8.3f} s   first call {first:.2f} s, peak {peak / 1e6:.0f} MB")
    assert error(w) <= 1, "jaxvr's own stopping test missed the accuracy of the contest"
    best = np.inf
    for peer, fit in peers.items():
        limit = min(most, max(1.2 * best, patience * warm) + 0.1)
        outcome = isolated(run_peer, fit, error, task.loosest, limit=limit)
        if isinstance(outcome, tuple):
            seconds, tol, missed = outcome
            assert missed > -0.5, f"{peer} got clearly below jaxvr's polished value"
            best = min(best, seconds)
            outcome = f"{seconds:8.3f} s   {seconds / warm:.1f}× at tol {tol:.0e}"
        print(f"  {peer:34}{outcome or f'unfinished in {limit:.1f} s'}", flush=True)
    return warm, min(best, most)


def timed(function, *arguments):
    began = time.perf_counter()
    return np.asarray(function(*arguments)), time.perf_counter() - began


def repeats(seconds):
    """Further runs, of which the fastest counts; the same rule for all."""
    return range(4 if seconds < 0.3 else 2 if seconds < 1.5 else 0)


def memory(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def _run_jaxvr(report, task, contestant):
    import jax

    jax.config.update("jax_enable_x64", True)
    _, first = timed(contestant, task)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory("VmRSS")
    w, warm = timed(contestant, task)
    peak = memory("VmHWM") - before
    warm = min([warm, *(timed(contestant, task)[1] for _ in repeats(warm))])
    tol = 1e-12 if task.X.dtype == np.float64 else 1e-7
    report((first, warm, peak, w, np.asarray(task.solve(tol))))


def run_peer(report, fit, error, loosest):
    """Tighten the tolerance until the answer is accurate, reporting after each fit."""
    for stream in (1, 2):  # some print warnings from C++
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    if warm_up := getattr(fit, "warm_up", None):
        warm_up()
    report(None)
    for tol in TOLERANCES[loosest >= TOLERANCES]:
        w, seconds = timed(fit, tol)
        report(None)
        if (missed := error(w)) <= 1:
            for _ in repeats(seconds):
                report(None)
                seconds = min(seconds, timed(fit, tol)[1])
            return report((seconds, tol, missed))
        report(None)
    report("never accurate enough")


def isolated(function, *arguments, limit=None):
    """What `function` reports in a forked process, or None if it is silent for `limit` seconds."""
    sys.stdout.flush()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=function, args=(sender.send, *arguments))
    process.start()
    os.setpgid(process.pid, 0)  # so that its own workers end with it
    sender.close()
    try:
        wait = None  # a peer's own compilation is not charged to it
        while receiver.poll(wait):
            if (message := receiver.recv()) is not None:
                return message
            wait = limit
    except EOFError:
        return "failed"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
