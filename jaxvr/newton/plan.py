"""The choice of algorithm: one function from a problem's shape, penalty and device to a plan."""

import dataclasses
import math
from typing import Any, NamedTuple

PRECONDITIONERS = ("cholesky", "sampled", "woodbury", "nystrom", "diagonal")

_ALWAYS_FACTOR = 1100  # Up to this size a matrix is factored even if it is larger than the data.
_MOST_FACTORED = 4096  # Factoring a matrix costs the cube of its size.
_MOST_BLOCK_ENTRIES = 2**24
_MOST_SAMPLED = 2**22
_SMALL_GRAM = 2**25  # So many multiplications take about a millisecond.
_ACCELERATED_GRAM = 2**35  # A GPU takes about as long for these.
_PRODUCTS_PER_READ = 32  # A matrix product does so many operations while one entry is read.
_CHEAP_PASS = 2**23  # A few passes over so many entries take far less time than compiling does.
_AMPLE_SAMPLE = 64  # With so many rows for each coordinate, an even sample is nearly exact.
_SMALL_SAMPLE = 16  # With fewer, inner steps gain more by correcting P than they cost.
_WORTH_DEFERRING = 16  # A preconditioner that costs more passes waits until a diagonal proves slow.


class Shape(NamedTuple):
    """What the choice depends on. The parameters make up `outputs` vectors of length `dim`."""

    n: int
    dim: int
    outputs: int
    entries: int  # One pass over the data for one output costs as much as reading these.
    layout: str  # "dense", "sparse" or "streamed" for a linear model, and otherwise "general".
    separate: bool = False  # The outputs are separate problems.
    streamed: bool = False  # The rows are read from a stream, in order.
    quadratic: bool = False  # The Hessian is the same everywhere.

    @property
    def is_sparse(self) -> bool:
        return self.layout == "sparse"

    @property
    def has_small_gram(self) -> bool:
        return self.n * (self.outputs * self.dim) ** 2 <= _SMALL_GRAM

    @property
    def is_direct(self) -> bool:
        """Whether one exact Hessian, which lasts to the end, saves more passes than it costs."""
        return self.quadratic and self.layout == "dense" and 200 <= self.dim <= _ALWAYS_FACTOR


@dataclasses.dataclass(frozen=True)
class Plan:
    """How the default method solves one problem.

    Attributes:
      rows: the number of examples.
      preconditioner: the kind of P: one of `PRECONDITIONERS`, or a class of your own.
      step: "smooth", "piecewise", "groups", "ball", "simplex" or "prox", as the penalty declares.
      blocks: P has one "joint" block for all outputs, one for "each", or one that is "shared",
        which for l2 alone is "rescaled" to fit each output.
      sample: the rows from which a "sampled" P is built.
      by_leverage: whether they are drawn by leverage from the start, rather than evenly.
      keeps_sample: whether an even sample is the same each time, so that it is read only once.
      rank: that of a "nystrom" sketch.
      cost: of building P, in passes over the data.
      upkeep: the cost of building it again.
      deferred: whether P starts as the Hessian's diagonal, and is built only if that proves slow.
      batches: the number and size of an epoch's batches, or None for one step on all rows.
      working_sets: the sizes of working set on which a sparse solution is sought.
      awaits_duality_gap: whether a fast run with l2 everywhere goes on until that bound suffices.
    """

    rows: int
    preconditioner: Any
    step: str
    blocks: str
    sample: int | None
    by_leverage: bool
    keeps_sample: bool
    rank: int | None
    cost: float
    upkeep: float
    deferred: bool
    batches: tuple[int, int] | None
    working_sets: tuple[int, ...]
    awaits_duality_gap: bool

    @property
    def has_factors(self) -> bool:
        """Whether P, once it is built, is a matrix in which no two outputs share a block."""
        return self.preconditioner in ("cholesky", "sampled") and self.blocks in ("joint", "each")

    @property
    def is_factored(self) -> bool:
        """Whether it is so from the start."""
        return self.has_factors and not self.deferred

    @property
    def is_whole(self) -> bool:
        """Whether P, once it is built, estimates the whole Hessian with nothing left out."""
        return self.preconditioner in ("cholesky", "sampled", "woodbury") and self.blocks == "joint"

    @property
    def by_prox(self) -> bool:
        """Whether epochs take proximal Newton steps on all rows."""
        return self.step not in ("smooth", "piecewise")

    @property
    def is_newton(self) -> bool:
        """Whether P is the Hessian itself."""
        return self.preconditioner == "cholesky" and self.is_whole


def choose(
    shape: Shape,
    step: str,
    accelerator: bool,
    preconditioner: Any = None,
    batch_size: int | None = None,
    inner_steps: int | None = None,
) -> Plan:
    """The plan. The last three arguments override it."""
    n, dim, outputs, entries, layout, separate, streamed, quadratic = shape
    # A larger sample makes a better P, as long as it costs no more than about an epoch.
    affordable = min(n // 4, 96 * dim, 32 * entries // dim**2)
    ample = min(n // 16, 8 * entries // dim**2, _MOST_SAMPLED // dim)
    for_all = min(n // 2, 16 * outputs * entries // dim**2) * (separate and step == "smooth")
    sample = min(n, max(8 * dim, 2000, affordable, ample, for_all))
    if quadratic and layout == "dense":  # One P lasts to the end, so it may cost more.
        rows = (24 if step == "smooth" else _SMALL_SAMPLE) * dim
        sample = max(sample, min(n // 3, rows, 320 * entries // dim**2))
    if streamed:  # Readings are dear, so the sample is as large as is fair to hold.
        sample = min(n, max(8 * dim, 2000, min(n // 4, 1024 * dim, 2 * _MOST_SAMPLED // dim)))
    rank = min(16, dim, max(4, entries // (4 * dim)))  # The sketch is no larger than the data.
    kind = preconditioner or _preconditioner(shape, step, accelerator)
    if kind == "woodbury" and (step != "smooth" or layout != "dense"):
        raise ValueError('preconditioner="woodbury" needs a dense X and no penalty but l2')

    blocks = _blocks(shape, step, kind)
    count = {"joint": outputs**2, "each": outputs}.get(blocks, 1)
    work = {
        "cholesky": count * (n + 2 * dim) * dim**2 / _PRODUCTS_PER_READ,
        "sampled": count * (sample + 2 * dim) * dim**2 / _PRODUCTS_PER_READ,
        "woodbury": 2 * n**2 * (dim + n) / _PRODUCTS_PER_READ,
        "nystrom": 16 * entries + 1e4 * dim,
    }.get(kind, 0)
    cost = 1 + work / (entries * outputs**0.5 + 2e5)
    can_wait = step == "piecewise" and not (batch_size or inner_steps)
    can_wait &= layout == "sparse" or (layout == "dense" and not accelerator)
    deferred = cost > _WORTH_DEFERRING and (step == "smooth" or kind == "nystrom" or can_wait)
    deferred &= preconditioner is None and not separate and (blocks != "joint" or outputs == 1)
    deferred &= not shape.is_direct

    size = batch_size or max(256, n // (16 if accelerator else 1024), dim * max(3, outputs // 4))
    pays = kind == "sampled" and not deferred and layout != "sparse" and n >= max(4 * size, 4000)
    pays &= (accelerator or sample < _SMALL_SAMPLE * dim) and not (separate or streamed)
    batches = None
    if (pays and step in ("smooth", "piecewise")) or batch_size or inner_steps:
        batches = inner_steps or int(min(max(0.6 * n / size, 8), 128)), size

    plan = Plan(
        rows=n,
        preconditioner=kind,
        step=step,
        blocks=blocks,
        sample=sample if kind == "sampled" else None,
        by_leverage=kind == "sampled"
        and not streamed
        and (sample < _AMPLE_SAMPLE * dim or layout == "sparse" or batches is not None),
        keeps_sample=streamed,
        rank=rank if kind == "nystrom" else None,
        cost=round(cost, 1),
        upkeep=round(cost * n / (n + dim) if kind == "woodbury" else cost, 1),
        deferred=deferred,
        batches=batches,
        working_sets=(),
        awaits_duality_gap=layout == "general" and n * dim <= _CHEAP_PASS and not streamed,
    )
    if step == "piecewise" and layout == "dense" and not (plan.is_factored or batches):
        plan = dataclasses.replace(plan, working_sets=_working_sets(shape))
    return plan


def _preconditioner(shape: Shape, step: str, accelerator: bool) -> str:
    n, dim, outputs, entries, layout, separate, streamed, _ = shape
    is_wide = layout == "dense" and max(200, 2 * n) < dim and n <= _MOST_FACTORED
    if step == "smooth" and is_wide and not separate:
        return "woodbury"
    most = _MOST_FACTORED if step == "smooth" else _MOST_FACTORED // 2
    if dim > _ALWAYS_FACTOR and not (dim <= most and dim**2 <= 4 * entries):
        return "diagonal" if separate else "nystrom"
    small = layout != "general" and shape.has_small_gram
    small |= (
        accelerator and layout == "dense" and n * outputs * dim * max(dim, 256) <= _ACCELERATED_GRAM
    )
    small |= shape.is_direct
    small &= not streamed
    return "cholesky" if n <= 2 * max(8 * dim, 2000) or small else "sampled"


def _blocks(shape: Shape, step: str, kind: Any) -> str:
    n, dim, outputs, _, _, separate, *_ = shape
    is_small = max(n, 2 * outputs * dim) * (outputs * dim) ** 2 <= 8 * _SMALL_GRAM
    if outputs == 1 or (kind == "cholesky" and is_small and not separate):
        return "joint"
    if kind not in ("cholesky", "sampled"):
        return "each" if separate else "shared"
    affordable = outputs <= 64 and outputs * dim**2 <= _MOST_BLOCK_ENTRIES
    if step == "smooth" and (separate or not affordable):
        return "rescaled"
    return "each" if affordable else "shared"


def _working_sets(shape: Shape) -> tuple[int, ...]:
    """The largest set's Hessian costs about as much as twenty epochs."""
    count = shape.outputs * shape.dim
    most = int(min(2048, count / 2, math.sqrt(500 * shape.dim), 1.5 * shape.n * shape.outputs + 8))
    return (*(size for size in (most // 9, most // 3) if size >= 64), max(1, most))
