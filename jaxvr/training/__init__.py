"""Variance reduction for your own training loop, as optax transformations."""

from jaxvr.training.full_pass import full_gradient
from jaxvr.training.mars import mars, scale_by_mars
from jaxvr.training.proximal import proximal
from jaxvr.training.state import ScaleByMarsState, ScaleBySvrgState, Snapshot, StormState
from jaxvr.training.storm import storm
from jaxvr.training.transformation import refresh, scale_by_svrg
from jaxvr.training.value_and_grad import svrg_value_and_grad

__all__ = [
    "ScaleByMarsState",
    "ScaleBySvrgState",
    "Snapshot",
    "StormState",
    "full_gradient",
    "mars",
    "proximal",
    "refresh",
    "scale_by_mars",
    "scale_by_svrg",
    "storm",
    "svrg_value_and_grad",
]
