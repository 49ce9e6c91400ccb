"""What the estimators share: checking input, calling `solve`, and predicting with numpy."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

import jaxvr
from jaxvr import checks, frames, hardware, tree
from jaxvr.driver.result import Result
from jaxvr.driver.stopping import default_tol
from jaxvr.hardware import pad
from jaxvr.problems.linear import LinearModel
from jaxvr.problems.linear_params import LinearParams
from jaxvr.problems.regulariser import as_regulariser

FOLD_TOL = 1e-12  # This is the relative gap of a fit that is only there to be scored.
_DTYPES = [np.float64, np.float32]
# The least relative gap that is worth asking for; below it a certificate is mostly rounding.
_POLISHED = {"float64": 1e-22, "float32": 1e-8}


class LinearEstimator(BaseEstimator):
    """The package's docstring describes these parameters."""

    fit_intercept: bool
    tol: float
    max_iter: int | None
    solver: Any
    random_state: Any
    verbose: int
    n_features_in_: int
    coef_: np.ndarray
    intercept_: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validate(self, X: Any, y: Any, sample_weight: Any, **options: Any) -> tuple:
        """X, y and a weight for each row."""
        checks.require_choice("fit_intercept", self.fit_intercept, (False, True))
        if frames.is_frame(X):
            frames.require_numbers("X", X)
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=_DTYPES, **options)
        weights = checks.as_array("sample_weight", 1 if sample_weight is None else sample_weight)
        weights = np.asarray(weights, float) if weights.ndim else np.full(len(y), float(weights))
        if weights.shape != (len(y),):
            raise ValueError(f"sample_weight must have shape {(len(y),)}, not {weights.shape}")
        sound = np.isfinite(weights) & (weights >= 0)
        checks.require_rows("sample_weight", weights, sound, "be finite and non-negative")
        if not weights.any():
            raise ValueError("sample_weight must not be zero in every row")
        return X, y, weights

    def _options(self, problem: LinearModel) -> dict[str, Any]:
        """The arguments of `solve` that the parameters stand for."""
        seed = self.random_state
        return {
            "method": None if isinstance(self.solver, str) else self.solver,
            "key": None if seed is None else int(check_random_state(seed).randint(2**31 - 1)),
            "tol": max(as_number("tol", self.tol) ** 2, _POLISHED[problem.X.dtype.name]),
            "max_epochs": checks.as_count("max_iter", self.max_iter) or 500,
            "progress": True if self.verbose else None,
        }

    def _solve(
        self, problem: LinearModel, start: LinearParams | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The coefficients, with the features last, the intercept and the number of epochs."""
        if start is not None:
            start = start._replace(coef=pad(start.coef.T, problem.X.shape[1:]))
        return self._unpack(problem, jaxvr.solve(problem, init=start, **self._options(problem)))

    def _unpack(
        self, problem: LinearModel, result: Result
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        coef, intercept = jax.device_get(result.params)
        # Polishing is a courtesy: a fit that `solve` would call converged is no cause for alarm.
        residual = np.asarray(result.residual)
        if not (residual <= np.maximum(np.asarray(result.tol), default_tol(coef))).all():
            warnings.warn(
                f"{type(self).__name__} did not converge: its objective may be above the minimum "
                f"by {residual.max():.1e} of the possible gain. Raise max_iter or the penalty.",
                ConvergenceWarning,
                stacklevel=4,
            )
        if problem.outputs:  # softmax ignores a shift of all intercepts
            coef = coef.swapaxes(-1, -2)
            intercept = intercept - intercept.mean(axis=-1, keepdims=True)
        return coef[..., : self.n_features_in_], intercept, np.array(result.epochs)

    def _last_fit(self, models: int) -> LinearParams | None:
        """With `warm_start`, the last coefficients and intercepts, if they have this many rows."""
        if not (self.warm_start and hasattr(self, "coef_")):
            return None
        coef = np.atleast_2d(self.coef_)
        fits = coef.shape == (models, self.n_features_in_)
        return LinearParams(coef, np.broadcast_to(self.intercept_, models)) if fits else None  # type: ignore[arg-type]

    def _linear_predictions(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse=["csr", "csc"], dtype=_DTYPES, reset=False)
        return X @ self.coef_.T + self.intercept_


@contextlib.contextmanager
def fitting() -> Iterator[None]:
    """Allow float64 where there is any, and leave the warning to the estimator."""
    with (
        jax.enable_x64(hardware.platform() != "tpu"),
        warnings.catch_warnings(action="ignore", category=jaxvr.ConvergenceWarning),
    ):
        yield


def as_number(name: str, x: Any, most: float = np.inf) -> float:
    """A finite number from 0 to `most`."""
    number = checks.as_strength(name, x)
    if number.ndim or number > most:
        raise ValueError(f"{name} must be one number from 0 to {most:g}, not {x!r}")
    return float(number)


def elastic_net(strength: Any, l1_ratio: Any) -> dict[str, Any]:
    """A problem's `l2` and `l1`."""
    return {"l2": strength * (1 - l1_ratio), "l1": strength * l1_ratio}


def penalised(problem: LinearModel, strength: float, l1_ratio: float) -> LinearModel:
    """The problem with this l2 and l1, and the same X."""
    regulariser = as_regulariser(
        **elastic_net(strength, l1_ratio), penalty=problem.regulariser.penalty
    )
    cast = jax.tree.map(lambda leaf: leaf.astype(problem.X.dtype), regulariser)
    return tree.replace(problem, regulariser=jax.device_put(cast))
