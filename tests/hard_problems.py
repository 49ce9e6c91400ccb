"""A seeded generator of convex problems that are hard in several ways at once."""

from typing import NamedTuple

import numpy as np

from tests.oracle import Ball, Model, Simplex

KINDS = ("least_squares", "logistic", "poisson", "multinomial")
FAMILIES = ("gamma", "tweedie", "negative_binomial", "binomial")
SHAPES = ((1, 3), (12, 30), (200, 6), (5000, 12))
_NUMERIC = 4  # So many dense columns stand beside the one-hot or sparse ones.


def _scaled_columns(X, rng):
    X *= 10 ** rng.uniform(-6, 6, X.shape[1])


def _large_offsets(X, rng):
    X += X.std(axis=0) * 10 ** rng.uniform(0, 4, X.shape[1])


def _duplicate_column(X, rng):
    X[:, 1] = X[:, 0]


def _near_duplicate_column(X, rng):
    X[:, 1] = X[:, 0] + 10 ** rng.uniform(-6, -2) * rng.standard_normal(len(X))


def _constant_column(X, rng):
    X[:, -1] = 0.7


def _empty_column(X, rng):
    X[:, -2] = 0


def _rare_features(X, rng):
    rare = rng.random(X.shape[1]) < 0.5
    X[:, rare] *= rng.random((len(X), rare.sum())) < 4 / len(X)


def _heavy_tailed_rows(X, rng):
    X *= np.abs(rng.standard_cauchy((len(X), 1)))


def _correlated_columns(X, rng):
    d = X.shape[1]
    X[:] = X * np.geomspace(1, 1e-3, d) @ np.linalg.qr(rng.standard_normal((d, d)))[0]


def _periodic_rows(X, rng):
    X *= np.arange(len(X))[:, None] % X.shape[1] == np.arange(X.shape[1])


# The targets are drawn between the two lists, so that they depend on well-scaled columns.
_SHAPING = (
    _correlated_columns,
    _periodic_rows,
    _rare_features,
    _heavy_tailed_rows,
    _near_duplicate_column,
    _duplicate_column,
    _constant_column,
    _empty_column,
)
_RESCALING = (_large_offsets, _scaled_columns)


def _one_hot_blocks(X, rng):
    X[:] = 0
    for block in np.array_split(np.arange(X.shape[1]), 1 + X.shape[1] // 12):
        X[np.arange(len(X)), block[(rng.zipf(1.3, len(X)) - 1) % len(block)]] = 1


def _mostly_zeros(X, rng):
    X[:] = rng.standard_normal(X.shape) * (rng.random(X.shape) < 3 / X.shape[1])


# Each of these turns well-scaled columns, on which the targets depend, into those of a raw table.
def _start_and_end(X, rng, dtype):
    X[:, 0] *= 10 ** rng.uniform(2, 7 if dtype == np.float64 else 4)
    X[:, 1] += X[:, 0]


def _identifier(X, rng, dtype):
    X[:, 0] = rng.choice([1e6, 1e7, 1e8, 1e9, 1e10, 1.7e12]) + np.arange(len(X))


def _timestamp(X, rng, dtype):
    X[:, 0] = rng.choice([1, 1, 1000]) * (1.7e9 + 10 ** rng.uniform(1, 6.5) * X[:, 0])


_RAW_COLUMNS = ((_start_and_end, [0, 1]), (_identifier, [2]), (_timestamp, [3]))


def hard_problem(seed, kind, shape, intercept, dtype=np.float64, with_l1=False):
    """A model, and the names of what makes it hard. Models of one shape share a compilation."""
    rng = np.random.default_rng([seed, KINDS.index(kind), *shape, intercept])
    model, traits = draw_model(rng, kind, shape, intercept, dtype, raw=False)
    if with_l1:
        model.l1 = draw_strength(rng, model)
    return model, traits


def draw_model(
    rng, kind, shape, intercept, dtype, classes=3, sparse=False, weighted=True, raw=True
):
    """A model with l2 alone, and its traits.

    `raw` adds the traits of raw tables and of very good fits. Without it they take nothing from
    the generator, so that the seeds which tests name keep their data.
    """
    (n, d), traits = shape, []

    def sometimes(name, chance=0.2):
        if happens := rng.random() < chance:
            traits.append(name.strip("_"))
        return happens

    X = numeric = rng.standard_normal(shape)
    for spoil in _SHAPING:
        if sometimes(spoil.__name__):
            spoil(X, rng)
    if raw and d > _NUMERIC + 1:
        one_hot = sometimes("one_hot_blocks", 0.7 if sparse else 0.2)
        if one_hot or sparse:
            # The pattern of a sparse matrix sets its compiled shapes, so all seeds share it.
            pattern = np.random.default_rng(shape) if sparse else rng
            numeric = X[:, :_NUMERIC]
            (_one_hot_blocks if one_hot else _mostly_zeros)(X[:, _NUMERIC:], pattern)

    classes = classes if kind == "multinomial" else 1
    coef, raw_columns = rng.standard_normal((d, classes)), {}
    for spoil, columns in _RAW_COLUMNS if raw else ():
        columns = [column % d for column in columns]
        taken = any(column in others for others in raw_columns.values() for column in columns)
        if not taken and sometimes(spoil.__name__, 0.25):
            raw_columns[spoil] = columns
            X[:, columns] = rng.standard_normal((n, len(columns)))
            if spoil is _identifier:
                X[:, columns[0]] = np.linspace(-1, 1, n)
            # The difference of a pair always matters much, and a lone column either much or not.
            coef[columns[-1]] *= np.sqrt(d) * (len(columns) > 1 or rng.random() < 0.7)
    y = _targets(rng, kind, X @ coef / np.sqrt(d), intercept, sometimes, raw)

    unspoilt = X.copy()
    for spoil in _RESCALING:
        if sometimes(spoil.__name__, 0.3):
            spoil(numeric, rng)
    for spoil, columns in raw_columns.items():
        spoil(part := unspoilt[:, columns], rng, dtype)
        X[:, columns] = part

    extreme = weighted and sometimes("extreme_weights")
    weights = 10 ** rng.uniform(-6, 6, n) if extreme else np.ones(n)
    order = np.argsort(y) if sometimes("sorted_rows") else np.arange(n)
    most = -5 if "nearly_perfect_fit" in traits else 3
    l2 = 0.0 if sometimes("no_l2", 0.3) else float(dtype(10 ** rng.uniform(-10, most)))
    X, y, weights = (a[order].astype(dtype) for a in (X, y, weights))
    model = Model(kind, X, y, l2, weights if weighted else None, intercept, classes=classes)
    if sparse:
        model.form, model.stored = "sparse", (X != 0) | (np.arange(d) < _NUMERIC)
    return model, traits


def _targets(rng, kind, z, intercept, sometimes, raw):
    n = len(z)
    if sometimes("nearly_separable"):
        z *= 100
    imbalance = np.log(1000) * sometimes("imbalance")
    noise = 10 ** rng.uniform(-8, -2) if raw and sometimes("nearly_perfect_fit", 0.15) else 1
    if kind == "least_squares":
        return z[:, 0] + noise * rng.standard_normal(n) + 1e4 * bool(imbalance)

    if kind == "binomial":
        chance = 1 / (1 + np.exp(-np.clip(z[:, 0] - imbalance, -500, 500)))
        trials = rng.choice([3, 1000]) if noise == 1 else 10**6
        return np.r_[0.5, rng.binomial(trials, chance[1:]) / trials]
    if kind in FAMILIES:
        mean = np.exp(np.clip(z[:, 0], -5, 5) + (14 if sometimes("huge_amounts") else -imbalance))
        shape = min(rng.choice([0.3, 5]) / noise**2, 1e12)
        y = mean * rng.gamma(shape, 1 / shape, n)
        y = rng.poisson(y) if kind == "negative_binomial" else y
        y = y * (kind != "tweedie" or noise < 1 or rng.random(n) < rng.choice([0.1, 0.9]))
        return np.r_[y[0] or 1, y[1:]].astype(float)

    if kind == "poisson":
        level = 14 if sometimes("huge_counts") else -imbalance
        log_rate = np.clip(z[:, 0], -5, 5) + level
        if raw and level < 14 and sometimes("large_counts", 0.3):
            log_rate = z[:, 0] * rng.uniform(8, 15.5) / (np.abs(z).max() or 1)
        if noise < 1:
            return np.exp(log_rate + noise * rng.standard_normal(n))
        y = rng.poisson(np.exp(log_rate)).astype(float)
        y[0] = max(y[0], intercept)
        return y

    scores = np.column_stack([np.zeros(n), z]) if kind == "logistic" else z
    scores[:, -1] -= imbalance
    y = (scores + noise * rng.gumbel(size=scores.shape)).argmax(axis=1)
    if intercept and raw:  # The null model exists only if every class occurs.
        for missing in np.setdiff1d(np.arange(scores.shape[1]), y):
            y[np.argmax(y == np.bincount(y).argmax())] = missing
    elif intercept:
        y[:2] = 0, 1
    return y.astype(float)


def draw_strength(rng, model):
    """From far below to a little above a typical coefficient's gradient at the null model."""
    slopes = model.derivatives(model.predictions(model.minimise(coefficients=False)))[1]
    grad = np.abs(model.X.T @ (model.shares()[:, None] * slopes))
    typical = np.median(grad[grad >= 1e-9 * grad.max()])
    return float(model.X.dtype.type(typical * 10 ** rng.uniform(-3, 0.5)))


def families():
    """Each (kind, shape, intercept) that is a valid problem."""
    return [
        (kind, shape, intercept)
        for kind in KINDS
        for shape in SHAPES
        for intercept in (False, True)
        if not (intercept and shape[0] == 1 and kind in ("logistic", "multinomial"))
    ]


class Judgement(NamedTuple):
    verdict: str  # It is "wrong" if the result breaks the promise, and else its status's name.
    understates: bool  # The residual is below the true relative gap.
    representable: bool  # Rounded to the data's precision, the minimiser is within tol/4.
    gap: float  # f − f*
    initial: float  # f₀ − f*
    floor: float  # This much of the gap is put down to rounding.


def judge(model, result):
    """Hold a result against the oracle, whatever its status."""
    w, dtype, tol = model.stack(result.params), model.X.dtype, float(result.tol)
    sound = np.isfinite(w).all() and np.isfinite(result.value)
    sound = sound and (not model.penalty or model.penalty.allows(w[:-1], np.finfo(dtype).eps))
    w = w if sound else model.null()
    minimisers = model.minimisers(w)
    value = model.value(w)
    least = min(value, *map(model.value, minimisers))
    gap, initial = float(value - least), float(model.value(model.null()) - least)
    with np.errstate(over="ignore"):
        rounded = min(model.value(best.astype(dtype).astype(w.dtype)) for best in minimisers)
    representable = bool(rounded - least <= tol / 4 * initial)
    if not sound:
        return Judgement("wrong", False, representable, np.nan, initial, np.nan)

    floor = _rounding_floor(model, w)

    def within(bound):
        return bound == np.inf or gap <= bound * initial + floor

    name = "wrong" if result.converged and not within(tol) else result.status.name
    return Judgement(name, not within(float(result.residual)), representable, gap, initial, floor)


def verdict(model, result):
    """ "wrong" if the result breaks the promise, else the name of its status."""
    return judge(model, result).verdict


def _rounding_floor(model, w):
    """The error in f, and what rounding each term of a prediction costs."""
    eps, shares, coef = np.finfo(model.X.dtype).eps, model.shares(), w[:-1]
    losses, slopes, _ = model.derivatives(model.predictions(w))
    floor = eps * (shares @ np.abs(losses) + model.regulariser(coef))
    floor += 2 * 4**2 * model.rounding_cost(w)  # Each term may err by 4·eps.
    if isinstance(model.penalty, Ball | Simplex):
        # Rounding moves a point off these boundaries, across which the gradient does not vanish.
        grad = (model.X - model.centre()).T @ (shares[:, None] * slopes) + model.l2 * coef
        floor += eps * abs((grad * coef).sum())
    return float(floor) + 1e-18
