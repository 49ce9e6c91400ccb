"""A problem's snapshot."""

import numpy as np
from jax import Array

from jaxvr.tree import PyTree, pytree


class Rounded:
    """A value, with the magnitude of the terms that add up to it."""

    value: Array
    magnitude: Array

    @property
    def noise(self) -> Array:
        """The rounding error of `value`."""
        return 4 * float(np.finfo(self.value.dtype).eps) * self.magnitude

    @property
    def margin(self) -> Array:
        """A change in `value` that rounding cannot explain, even where predictions cancel."""
        return float(np.finfo(self.value.dtype).eps) ** 0.5 * self.magnitude


@pytree
class Evaluation(Rounded):
    """All that one pass over the data finds out about a point."""

    params: PyTree
    value: Array
    grad: PyTree  # This is the gradient of the loss and the l2 term.
    magnitude: Array
    memory: PyTree  # Only the problem reads this memory of the examples.
