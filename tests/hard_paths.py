"""Hard problems for each path of the default method: one preconditioner with one kind of step.

A path is named like "nystrom/groups". Its problems fall into a few families, whose members share a
compilation, and a seed picks both the family and the data.
"""

import warnings
import zlib
from typing import NamedTuple

import jax
import numpy as np

import jaxvr
from tests.hard_problems import KINDS, draw_model, draw_strength, judge
from tests.oracle import Ball, Box, Groups, Simplex

PRECONDITIONERS = ("cholesky", "sampled", "woodbury", "nystrom", "diagonal")
# The kind of step follows from the penalty, and each path's families take these in turn.
PENALTIES = {
    "smooth": ("l2",),
    "piecewise": ("l1", "box", "l1+box"),
    "groups": ("groups", "groups", "l1+groups"),
    "sets": ("ball", "simplex"),
    "prox": ("opaque ball", "opaque simplex"),  # jaxvr is given only their projections.
}
PATHS = (
    *(
        f"{preconditioner}/{step}"
        for preconditioner in PRECONDITIONERS
        for step in ("smooth", "piecewise", "groups", "prox")
        if preconditioner != "woodbury" or step == "smooth"
    ),
    *(
        f"{preconditioner}/sets"
        for preconditioner in PRECONDITIONERS
        if preconditioner != "woodbury"
    ),
)


class Family(NamedTuple):
    kind: str
    classes: int
    shape: tuple
    form: str
    intercept: bool
    weighted: bool
    minibatches: bool
    penalty: str

    def __str__(self):
        words = [self.kind, *[f"({self.classes} classes)"] * (self.classes > 1)]
        words += [self.form, "{}x{}".format(*self.shape), self.penalty]
        options = "intercept", "weighted", "minibatches"
        return " ".join(words + [name for name in options if getattr(self, name)])


class _Layout(NamedTuple):
    shape: tuple
    tall: tuple  # The shape for "sampled", which needs many rows.
    wide: tuple  # The shape for "woodbury".
    form: str = "dense"
    intercept: bool = True
    weighted: bool = True
    minibatches: bool = False
    classes: int | None = None  # Without it, the layout takes each of the losses in turn.


_LAYOUTS = (
    _Layout((200, 20), (3000, 8), (30, 60)),
    _Layout((16, 30), (3000, 5), (16, 30), weighted=False),
    _Layout((200, 24), (3000, 14), (40, 48), "sparse"),
    _Layout((20, 30), (3000, 10), (8, 40), "sparse", intercept=False),
    _Layout((200, 6), (3000, 8), (30, 60), intercept=False, weighted=False),
    _Layout((200, 20), (3000, 8), (20, 24), "finite_sum"),
    _Layout((600, 20), (3000, 8), (30, 40), minibatches=True),
    _Layout((120, 6), (3000, 4), (12, 14), classes=10),
    _Layout((300, 2), (3000, 2), (4, 5), classes=100),
)
# The last layout is by far the slowest to check, so it gets one seed in 25.
_TURNS = (*range(len(_LAYOUTS)), *range(len(_LAYOUTS) - 1), *range(len(_LAYOUTS) - 1))


def path_families(path):
    """The losses and penalties rotate from path to path, so that each meets every layout."""
    (preconditioner, step), turn = path.split("/"), PATHS.index(path)
    turn += PRECONDITIONERS.index(preconditioner)
    families = []
    for k, layout in enumerate(_LAYOUTS):
        kind = "multinomial" if layout.classes else KINDS[(k + turn) % len(KINDS)]
        classes = layout.classes or (2 + (k + turn) // 4 % 2 if kind == "multinomial" else 1)
        shape = {"sampled": layout.tall, "woodbury": layout.wide}.get(preconditioner, layout.shape)
        form = "dense" if preconditioner == "woodbury" else layout.form
        # In a finite sum, a group lasso or a projection would act on the intercept too.
        spared = form != "finite_sum" or step in ("smooth", "piecewise")
        intercept = layout.intercept and spared and classes < shape[0]
        penalties = PENALTIES[step]
        penalty = penalties[(k + PRECONDITIONERS.index(preconditioner) // 2) % len(penalties)]
        # Groups and projections take their steps on all rows, and refuse a batch size.
        minibatches = layout.minibatches and step in ("smooth", "piecewise")
        options = layout.weighted, minibatches, penalty
        families.append(Family(kind, classes, shape, form, intercept, *options))
    return families


def path_family(path, seed):
    return path_families(path)[_TURNS[seed % len(_TURNS)]]


def path_problem(path, seed, dtype=np.float64, loss=None):
    """A model, and the names of what makes it hard. `loss` takes the place of its family's."""
    kind, classes, shape, form, intercept, weighted, _, penalty = path_family(path, seed)
    if loss:
        kind, classes, form = loss, 1, form.replace("finite_sum", "dense")
    rng, dtype = np.random.default_rng([seed, zlib.crc32(path.encode())]), np.dtype(dtype).type
    model, traits = draw_model(
        rng, kind, shape, intercept, dtype, classes, form == "sparse", weighted
    )
    model.form = form
    if "l1" in penalty:
        model.l1 = draw_strength(rng, model)
    if draw := _DRAW_PENALTY.get(penalty.removeprefix("l1+").removeprefix("opaque ")):
        model.penalty, model.opaque = draw(rng, model), "opaque" in penalty
    return model, traits


def path_method(path, seed):
    minibatches = path_family(path, seed).minibatches
    options = {"batch_size": 64, "inner_steps": 16} if minibatches else {}
    return jaxvr.preconditioned_svrg(preconditioner=path.split("/")[0], **options)


def run(path, seed, dtype=np.float64, loss=None, **options):
    """The model, its traits, the result of `solve` with these options, and the judgement on it."""
    model, traits = path_problem(path, seed, dtype, loss)
    options = options if "method" in options else {"method": path_method(path, seed), **options}
    # Users meet float32 with x64 off, where nothing can be widened.
    with jax.enable_x64(model.X.dtype == np.float64), warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxvr.ConvergenceWarning)
        result = jaxvr.solve(model.problem(), init=model.init(), **options)
    return model, traits, result, judge(model, result)


def _groups(rng, model):
    d = model.X.shape[1]
    labels = np.arange(d) if model.classes > 3 else rng.permutation(d) % -(-d // 3)
    return Groups(draw_strength(rng, model), labels)


def _box(rng, model):
    """Signs alone, the same bounds for all, or bounds for each that may be absent or exclude 0."""
    shape, sizes = (model.X.shape[1], model.classes), model.sizes()
    style = rng.choice(["non-negative", "shared", "separate", "separate"])
    if style == "non-negative":
        lower, upper = np.zeros(shape), np.full(shape, np.inf)
    elif style == "shared":
        upper = np.full(shape, np.median(sizes) * 10 ** rng.uniform(-1, 1))
        lower = -upper
    else:
        widths = sizes * 10 ** rng.uniform(-1, 1, (2, *shape))
        below, upper = widths * rng.choice([1, 1, np.inf], widths.shape)
        lower = np.where(rng.random(shape) < 0.2, 0, -below)
        if rng.random() < 0.3:
            j = rng.integers(len(lower))
            lower[j] = np.minimum(upper[j] / 2, 1 / (np.abs(model.X[:, j]).max() + 1))
    return Box(lower.astype(model.X.dtype), upper.astype(model.X.dtype))


def _ball(rng, model):
    radius = np.median(model.sizes()) * np.sqrt(model.X.shape[1] * model.classes)
    return Ball(float(model.X.dtype.type(radius * 10 ** rng.uniform(-1.5, 1))))


def _simplex(rng, model):
    share = np.median(model.sizes()) * 10 ** rng.uniform(-1.5, 0.5)
    if model.kind != "least_squares":
        # Every coefficient of the null model is `share`, and its loss must not overflow.
        rounding = 100 * np.finfo(model.X.dtype).eps * np.abs(model.X).sum(axis=1).max()
        largest = np.abs((model.X - model.centre()).sum(axis=1)).max() + rounding
        share = min(share, 10 / (largest or 1))
    return Simplex(float(model.X.dtype.type(share * model.X.shape[1] * model.classes)))


_DRAW_PENALTY = {"groups": _groups, "box": _box, "ball": _ball, "simplex": _simplex}
