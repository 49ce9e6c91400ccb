"""What a sweep returns: a `Result` whose fields have named axes."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxvr import checks, frames, staging, tree
from jaxvr.driver.result import Result
from jaxvr.driver.stopping import Status
from jaxvr.problems.base import Problem
from jaxvr.sweeps.selection import choose
from jaxvr.tree import PyTree, pytree, static

REPLICATES = ("y", "weights", "folds", "seeds")  # axes that nobody tunes
FOLDS: tuple[str, ...] = ("folds", "weights")  # a standard error is over the first one present
STRENGTHS = ("l2", "l1", "scale", "strength")
SCORED_AT_ONCE = 32


@pytree
class Sweep(Result):
    """Every field of a `Result`, with the sweep's axes in front. Index it as you would an array."""

    point: dict[str, Any]  # each lane's value on each axis, even those that were indexed away
    validation_loss: Array | None  # the mean loss on the rows that the lane left out
    names: tuple[str, ...] = static()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.code.shape

    @property
    def axes(self) -> dict[str, Any]:
        """Each axis's values, in order. Values that are not single numbers go by position."""
        point = self.point if staging.is_traced(self.point) else jax.device_get(self.point)
        return {
            name: point[name][tuple(slice(None) if other == name else 0 for other in self.names)]
            for name in self.names
        }

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a single run has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator["Sweep"]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> "Sweep":
        """Lanes by position. Each axis takes an integer, a slice, a list or a mask."""
        parts = list(index) if isinstance(index, tuple) else [index]
        for at in [at for at, part in enumerate(parts) if part is Ellipsis][:1]:
            parts[at : at + 1] = [slice(None)] * (len(self.names) + 1 - len(parts))
        if len(parts) > len(self.names):
            raise IndexError(f"too many indices for the axes {self.names}")
        if any(part is None or isinstance(part, str) or np.ndim(part) > 1 for part in parts):
            raise IndexError("index each axis by position, or use .sel(name=value)")
        parts += [slice(None)] * (len(self.names) - len(parts))
        steps = [(slice(None),) * axis + (part,) for axis, part in enumerate(parts)]
        kept = [isinstance(part, slice) or np.ndim(part) == 1 for part in parts]
        names = tuple(name for name, keep in zip(self.names, kept, strict=True) if keep)
        return self._take(steps[::-1], names)

    def _take(self, indices: list[tuple], names: tuple[str, ...]) -> "Sweep":
        """Every field indexed by each of `indices` in turn, which leaves the axes `names`."""
        traced = staging.is_traced((self, indices))

        def take(leaf: Any) -> Any:
            taken = (jax.numpy if traced else np).asarray(leaf)  # numpy compiles nothing
            for index in indices:
                taken = taken[index]
            return jax.device_put(taken) if isinstance(leaf, jax.Array) else taken

        return tree.replace(jax.tree.map(take, self), names=names)

    def sel(self, **values: float) -> "Sweep":
        """Lanes by value, such as `sel(l2=0.01, seeds=3)`."""
        self._require_axes(values)
        index: list[Any] = [slice(None)] * len(self.names)
        for name, value in values.items():
            labels = self.axes[name]
            if not np.isclose(labels, value, rtol=1e-6, atol=0).any():
                raise KeyError(f"{name} has no value {value}; it has {_show(labels)}")
            index[self.names.index(name)] = int(np.abs(labels - value).argmin())
        return self[tuple(index)]

    def score(self, by: Problem | Callable[[PyTree], Any]) -> Array:
        """For each lane, a problem's loss at its parameters, or any JAX function of them."""
        flat = jax.tree.map(lambda a: a.reshape(-1, *a.shape[len(self.shape) :]), self.params)
        columns = frames.columns_of(self.params)
        if isinstance(by, Problem):
            flat = flat if columns is None else flat.in_order_of("by", frames.columns_of(by))
            return _losses(by, flat).reshape(self.shape)
        # Tracing drops the column names, which `predict` needs.
        named = by if columns is None else lambda params: by(frames.with_columns(params, columns))
        scores = lax.map(named, flat, batch_size=SCORED_AT_ONCE)
        if getattr(scores, "ndim", None) != 1:
            raise ValueError("a score must be one number for each set of parameters")
        return scores.reshape(self.shape)

    def best(
        self,
        by: Any = None,
        over: str | Sequence[str] | None = None,
        maximise: bool = False,
        *,
        per: str | Sequence[str] = (),
        rule: str = "min",
    ) -> "Sweep":
        """The lanes of the best setting; their `point` says which. None of them has diverged.

        Args:
          by: what to compare: a validation problem or a function of the parameters, as `score`
            takes, or an array with the sweep's shape. By default `validation_loss` if every lane
            has one, and else the objective.
          over: the axes to average over, which the result keeps. By default those of `y`,
            `weights`, `folds` and `seeds`. With `over=()` the result is always a single run.
          maximise: whether higher is better.
          per: axes whose every value gets a setting of its own, such as "y". The result keeps them.
          rule: "min" for the best score, or "one_se" for the strongest penalty whose score is
            within one standard error of that, over the folds.
        """
        checks.require_choice("rule", rule, ("min", "one_se"))
        per, over = self._kept_axes(per, over)
        tuned = [name for name in self.names if name not in (*per, *over)]
        folds = [name for name in FOLDS if name in over][:1]
        strengths = self._strengths(tuned, folds) if rule == "one_se" else None

        order = [*per, *tuned, *folds, *(name for name in over if name not in folds)]
        losses = self._scores(by).transpose([self.names.index(name) for name in order])
        groups, settings = self._sizes(per), self._sizes(tuned)
        losses = losses.reshape(*groups, math.prod(settings), math.prod(self._sizes(folds)), -1)
        losses = (-losses if maximise else losses).mean(axis=-1)
        chosen = np.array([choose(losses[at], strengths) for at in np.ndindex(groups)])

        kept = tuple(name for name in self.names if name not in tuned)
        index: dict[str, Any] = dict(zip(kept, np.indices(self._sizes(kept)), strict=True))
        chosen = chosen.reshape(groups)[tuple(index[name] for name in per)]
        index |= zip(tuned, np.unravel_index(chosen, settings) if tuned else (), strict=True)
        return self._take([tuple(index[name] for name in self.names)], kept)

    def _kept_axes(self, per: Any, over: Any) -> tuple[list[str], list[str]]:
        """The checked `per` and `over` of `best`, as lists."""
        per = [per] if isinstance(per, str) else list(per)
        single_run = over is not None and not len(over) and not per
        if over is None:
            over = [name for name in self.names if name in REPLICATES and name not in per]
            over = over if len(over) + len(per) < len(self.names) else []
        over = [over] if isinstance(over, str) else list(over)
        self._require_axes([*per, *over])
        if len({*per, *over}) < len(per) + len(over):
            raise ValueError(f"per and over must name different axes, not {per} and {over}")
        if "y" in self.names and "y" not in (*per, *over) and not single_run:
            raise ValueError(
                'best would pick one output of the axis y. Give per="y" for a setting for each '
                'output, or put "y" in over for one setting that suits them all.'
            )
        return per, over

    def _strengths(self, tuned: list[str], folds: list[str]) -> list[np.ndarray]:
        """Each setting's value on each axis of penalties."""
        if math.prod(self._sizes(folds)) < 2:
            raise ValueError('rule="one_se" needs two or more folds to average over')
        grids = np.meshgrid(*(np.asarray(self.axes[name]) for name in tuned), indexing="ij")
        strengths = [g.ravel() for name, g in zip(tuned, grids, strict=True) if name in STRENGTHS]
        # The labels of values that are not single numbers are their positions, in integers.
        if not strengths or any(values.dtype.kind != "f" for values in strengths):
            raise ValueError(
                f'rule="one_se" needs an axis of single numbers among {", ".join(STRENGTHS)}'
            )
        return strengths

    def _sizes(self, names: Sequence[str]) -> tuple[int, ...]:
        return tuple(self.shape[self.names.index(name)] for name in names)

    def _scores(self, by: Any) -> np.ndarray:
        """What `best` compares, with NaN for the lanes that diverged."""
        if by is None:
            validated = self.validation_loss is not None and not np.any(
                np.isnan(np.asarray(self.validation_loss))
                & (np.asarray(self.code) != Status.diverged)
            )
            by = self.validation_loss if validated else self.value
        scores = np.asarray(
            self.score(by) if isinstance(by, Problem) or callable(by) else by, float
        )
        if scores.shape != self.shape:
            raise ValueError(f"by must have the sweep's shape {self.shape}, not {scores.shape}")
        return np.where(np.asarray(self.code) == Status.diverged, np.nan, scores)

    def to_pandas(self) -> Any:
        """A data frame with a row for each lane: its place on the axes, and how it ended."""
        import pandas as pd

        fixed = [name for name in self.point if name not in self.names]
        columns = {name: self.point[name] for name in (*self.names, *fixed)}
        columns["status"] = np.array([status.name for status in Status])[np.asarray(self.code)]
        for name in ("value", "validation_loss", "residual", "epochs", "passes"):
            if (column := getattr(self, name)) is not None:
                columns[name] = column
        return pd.DataFrame({name: np.ravel(np.asarray(x)) for name, x in columns.items()})

    def __repr__(self) -> str:
        if staging.is_traced(self) or not hasattr(self.code, "ndim"):
            return "Sweep(<traced>)"
        fixed = [name for name in self.point if name not in self.names]
        values = {name: np.unique(np.asarray(self.point[name])) for name in fixed if self.code.size}
        parts = [
            f"{k}={v[0]:.3g}" if len(v) == 1 else f"{k} in {_show(v)}" for k, v in values.items()
        ]
        if self.names and self.code.size and len(self.names) == len(self.shape):
            parts.append(" × ".join(f"{name} {_show(x)}" for name, x in self.axes.items()))
        outcome = super().__repr__().removeprefix("Result(").split(": ")[-1]
        return f"Sweep({', '.join(parts)}: {outcome}"

    def _require_axes(self, names: Any) -> None:
        for name in names:
            if name not in self.names:
                raise ValueError(f"there is no axis {name!r}; the axes are {self.names}")


@jax.jit
def _losses(problem: Problem, params: PyTree) -> Array:
    return lax.map(problem.loss, params, batch_size=SCORED_AT_ONCE)


def _show(labels: Any) -> str:
    shown = [f"{label:.3g}" for label in labels]
    return (
        f"[{', '.join(shown)}]"
        if len(shown) <= 3
        else f"[{shown[0]} … {shown[-1]}, {len(shown)} values]"
    )
