"""What a training loop carries between steps, and so what its checkpoints hold.

These classes are a file format. orbax and flax store the fields by name, equinox by position, and
pickle by this module's path: changing any of them makes users' checkpoints unreadable.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxvr.tree import PyTree


class ScaleBySvrgState(NamedTuple):
    """The state of `scale_by_svrg`. Its structure and dtypes are fixed from `init` onwards.

    Attributes:
        steps: the number of updates so far, int32. It is not named `count`, so that
            `optax.tree.get(opt_state, "count")` still finds the optimiser's.
        has_snapshot: whether `refresh` has been called, bool.
        snapshot_params: the parameters at the last `refresh`.
        full_grad: the gradient there of the mean loss over all the data.
    """

    steps: jax.Array
    has_snapshot: jax.Array
    snapshot_params: PyTree
    full_grad: PyTree


class ScaleByMarsState(NamedTuple):
    """The state of `scale_by_mars`.

    Attributes:
        holds: what `previous` is, int32: nothing yet (0), the last gradient (1), or the last
            parameters (2).
        previous: arrays like the parameters.
    """

    holds: jax.Array
    previous: PyTree


class StormState(NamedTuple):
    """The state of `storm`.

    Attributes:
        squares: the sum of the gradients' squared norms so far, in at least float32.
        estimate: the last estimate of the gradient.
        previous_params: the parameters at which it was made.
    """

    squares: jax.Array
    estimate: PyTree
    previous_params: PyTree


class _SnapshotFields(NamedTuple):
    params: PyTree
    full_grad: PyTree


class Snapshot(_SnapshotFields):
    """Parameters w̃ and the full gradient ∇f(w̃), for `svrg_value_and_grad`.

    It is a pytree. It copies its arrays, so it outlives a step that donates the parameters.

    >>> import jax.numpy as jnp, jaxvr
    >>> params = jnp.ones(2)
    >>> snapshot = jaxvr.Snapshot(params, full_grad=jnp.zeros(2))
    >>> params.delete()
    >>> print(snapshot.params)
    [1. 1.]
    """

    __slots__ = ()

    def __new__(cls, params: PyTree, full_grad: PyTree) -> Self:
        def copy(leaf: object) -> object:
            return jnp.copy(leaf) if isinstance(leaf, jax.Array | np.ndarray) else leaf

        return cls._make(jax.tree.map(copy, (params, full_grad)))


# JAX rebuilds a named tuple through its constructor, which would copy at every jit boundary.
jax.tree_util.register_pytree_with_keys(
    Snapshot,
    lambda s: ([(jax.tree_util.GetAttrKey(name), x) for name, x in s._asdict().items()], None),
    lambda _, fields: Snapshot._make(fields),
)
