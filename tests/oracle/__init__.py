"""An independent solver for linear models, in numpy and extended precision."""

from tests.oracle.model import Model
from tests.oracle.penalties import Ball, Box, Groups, Simplex

__all__ = ["Ball", "Box", "Groups", "Model", "Simplex"]
