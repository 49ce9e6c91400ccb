"""One algorithm, run in two modes, so that a first call compiles only the work that it needs.

*Eagerly*, the heavy work is a few small programs (`stage`), while scalars and short vectors live in
numpy and `cond` and `while_loop` are Python's own. *Traced*, the same functions use `jax.numpy` and
`lax`, and make up one XLA program. Code runs traced unless it is inside `eagerly()`.
"""

import contextlib
import contextvars
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils

from jaxvr import hardware, lanes

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_SHORT = 2**16  # numpy handles an array of this many entries about as quickly as a program does.
_MOST_PROGRAMS = 600  # Each holds memory mappings, of which a process may have only so many.

_eager = contextvars.ContextVar("eager", default=False)
_by_operation = contextvars.ContextVar("by_operation", default=False)
_programs: list[Any] = []
_compilations = 0


class OnDevice:
    """A pytree that only stages read, so that it is never brought to the host."""


class NeedsHost(TypeError):
    """Traced code has met work that only the host can do."""


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        return getattr(np if _eager.get() else jnp, name)


xp: Any = _Namespace()  # This is numpy in the eager mode, and jax.numpy otherwise.


def is_eager() -> bool:
    return _eager.get()


def is_traced(x: Any) -> bool:
    """Whether any array in the pytree is a tracer, whose value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))


def must_trace(*inputs: Any) -> bool:
    """Whether an input is traced, or the caller is inside `jit` with constant inputs."""
    return is_traced((inputs, jax.device_put(0)))


@contextlib.contextmanager
def eagerly(eager: bool = True) -> Iterator[None]:
    """Choose the mode. As in XLA, overflow and division by zero pass in silence."""
    token = _eager.set(eager)
    try:
        with np.errstate(all="ignore"), without_default_mesh(eager):
            yield
    finally:
        _eager.reset(token)


def without_default_mesh(eager: bool) -> Any:
    """Eager programs take their devices from their inputs, whatever `jax.set_mesh` has said."""
    is_set = eager and not jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(None) if is_set and not must_trace() else contextlib.nullcontext()


def compilations() -> int:
    """How often a program has been traced."""
    return _compilations


def program(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit`, with one limit on how many compiled programs all such functions keep.

    One that turns out to read a stream runs operation by operation instead.
    """

    def traced(*arguments: Any, classes: int, **keywords: Any) -> Any:
        global _compilations
        with eagerly(False), _operation_by_operation(False):
            outputs = function(*arguments, **keywords)
        _compilations += 1
        if _compilations % _MOST_PROGRAMS == 0:
            for known in _programs:
                known.clear_cache()
        return outputs

    traced.__name__, need_host = function.__name__, set()
    names = "classes", *filter(None, [options.pop("static_argnames", None)])

    @functools.cache
    def compiled(*compiler_options: tuple[str, Any]) -> Any:
        settings = {"static_argnums": (), "compiler_options": dict(compiler_options), **options}
        _programs.append(jax.jit(traced, static_argnames=names, **settings))
        return _programs[-1]

    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        # Only the structure's hash tells users' dataclasses apart; see `tree.pytree`.
        if (classes := hash(jax.tree.structure(arguments))) not in need_host:
            flags = hardware.compiler_options()
            try:
                # A program inside another can have no options of its own.
                jitted = compiled(*(() if flags and must_trace(arguments) else flags))
                with _operation_by_operation(False):
                    return jitted(*arguments, classes=classes, **keywords)
            except NeedsHost:
                need_host.add(classes)
        arguments = jax.tree.map(lambda a: jax.device_put(a) if _is_numpy(a) else a, arguments)
        with _operation_by_operation(True), eagerly(False):
            return function(*arguments, **keywords)

    return run


def stage(function: F, *, light: bool = False, **options: Any) -> F:
    """Work that is a program of its own in the eager mode. The options are those of `jax.jit`."""
    compiled = program(function, **options)

    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        if not (_eager.get() or _by_operation.get()) or (light and is_short(arguments)):
            return function(*arguments, **keywords)
        return fetch(compiled(*arguments, **keywords))

    return run  # type: ignore[return-value]


def light(function: F, **options: Any) -> F:
    """Vector algebra in `xp`, which is worth compiling only if the vectors are long."""
    return stage(function, light=True, **options)


def fetch(x: T) -> T:
    """The pytree with its short arrays in numpy, if the mode is eager."""

    def fetched(leaf: Any) -> Any:
        return to_host(leaf)[()] if isinstance(leaf, jax.Array) and _is_short(leaf) else leaf

    return jax.tree.map(fetched, x, is_leaf=_is_on_device) if _eager.get() else x


def place(x: T) -> T:
    """The pytree with its long arrays on the device, so that no stage has to copy them."""
    return jax.tree.map(lambda a: jax.device_put(a) if np.size(a) > _SHORT else a, x)


def to_device(x: T) -> T:
    """The pytree with JAX arrays for all its leaves. Those that are already stay where they are."""
    leaves, structure = jax.tree.flatten(x)
    moved = iter(jax.device_put([leaf for leaf in leaves if not isinstance(leaf, jax.Array)]))
    placed = [a if isinstance(a, jax.Array) else next(moved) for a in leaves]
    return jax.tree.unflatten(structure, placed)


def to_host(x: Any) -> np.ndarray:
    """The whole array in numpy. If other processes hold parts of it, all must call this."""
    remote = isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated)
    return multihost_utils.process_allgather(x, tiled=True) if remote else np.asarray(x)


def with_floats(x: T, dtype: Any) -> T:
    """A copy of the pytree on the host, with all its floats in this dtype."""

    def cast(leaf: Any) -> Any:
        leaf = to_host(leaf)
        return leaf.astype(dtype)[()] if leaf.dtype.kind == "f" else leaf

    return jax.tree.map(cast, x)


def cond(due: Any, update: Callable[[], T], otherwise: T) -> T:
    """`update()` if it is due. The lanes of a `vmap` run it together, if any of them is due."""
    if _eager.get():
        return update() if due else otherwise
    return lanes.cond(due, update, otherwise)


def when(due: Any, update: Callable[..., T], value: T, *operands: Any) -> T:
    """`update(value, *operands)` if it is due. The lanes of a `vmap` take turns."""
    if _eager.get():
        return update(value, *operands) if due else value
    return lanes.when(due, update, value, *operands)


def any_lane(flags: Any) -> Any:
    """Whether any flag is set, also in the other lanes of a `vmap`."""
    return flags.any() if _eager.get() else lanes.any_lane(flags.any())


def keep_ended(live: Any, new: T, old: T) -> T:
    """`new`, except in the lanes of a `vmap` that are not live."""
    return new if _eager.get() else lanes.keep_ended(live, new, old)


def while_loop(go_on: Callable[[T], Any], body: Callable[[T], T], carry: T) -> T:
    if not _eager.get():
        return lax.while_loop(go_on, body, carry)
    while go_on(carry):
        carry = body(carry)
    return carry


def repeat(count: int, body: Callable[[T], T], carry: T) -> T:
    if not _eager.get():
        return lax.fori_loop(0, count, lambda _, carry: body(carry), carry)
    for _ in range(count):
        carry = body(carry)
    return carry


def by_size(needed: Any, sizes: Sequence[int], function: Callable[[int], T], otherwise: T) -> T:
    """`function(size)` for the least of the rising `sizes` that is at least `needed`."""
    for smaller, size in itertools.pairwise((-1, *sizes)):
        fits = (smaller < needed) & (needed <= size)
        otherwise = cond(fits, functools.partial(function, size), otherwise)
    return otherwise


def select(condition: Any, x: T, y: T) -> T:
    """x where the condition holds and y elsewhere. The condition has the arrays' first axes."""
    if _eager.get() and np.ndim(condition) == 0:
        return x if condition else y

    def choose(a: Any, b: Any) -> Any:
        if a is b:  # A leaf that both share stays unbatched under vmap.
            return a
        padding = (1,) * (np.ndim(b) - np.ndim(condition))
        return xp.where(xp.reshape(condition, np.shape(condition) + padding), a, b)

    return jax.tree.map(choose, x, y)


def each(function: Callable[[Any], T], inputs: Any) -> T:
    """`lax.map`: the function of each entry along the inputs' first axis, stacked."""
    count = len(jax.tree.leaves(inputs)[0])
    if count > 1 and not _eager.get():
        return lax.map(function, inputs)
    outputs = [function(jax.tree.map(operator.itemgetter(k), inputs)) for k in range(count)]
    return jax.tree.map(
        lambda *parts: xp.stack(parts) if count > 1 else xp.asarray(parts[0])[None], *outputs
    )


def zeros(shape: tuple[int, ...], dtype: Any) -> Any:
    """Zeros that take no memory until they are written, and that XLA adopts without a copy."""
    if not _eager.get():
        return jnp.zeros(shape, dtype)
    return zeros_on_host(shape, dtype)


def zeros_on_host(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return hardware.aligned_array(shape, np.dtype(dtype), np.zeros)


def write(array: Any, index: Any, entry: Any) -> Any:
    """The array with `entry` at `index`. In the eager mode it is changed in place."""
    if not _eager.get():
        return jnp.asarray(array).at[index].set(entry)
    array[index] = entry
    return array


def _operation_by_operation(wanted: bool) -> Any:
    """In this mode loops are Python's own, and any stage that can be compiled still is."""
    return contextlib.nullcontext() if wanted == _by_operation.get() else _switched(wanted)


@contextlib.contextmanager
def _switched(by_operation: bool) -> Iterator[None]:
    token = _by_operation.set(by_operation)
    try:
        with jax.disable_jit(by_operation):
            yield
    finally:
        _by_operation.reset(token)


def _is_numpy(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic)


def _is_on_device(node: Any) -> bool:
    return isinstance(node, OnDevice)


def is_short(x: Any) -> bool:
    """Whether numpy is as quick as a program on all of these arrays that the host may hold."""
    return all(map(_is_short, jax.tree.leaves(x, _is_on_device)))


def _is_short(leaf: Any) -> bool:
    # Only stacks of matrices have three axes, and an accelerator keeps those.
    size = getattr(leaf, "size", 1)
    return size == 1 or (size <= _SHORT and not (leaf.ndim > 2 and hardware.on_accelerator()))
