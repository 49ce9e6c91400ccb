"""Telling a scorer about the classes, which it cannot learn from a fold that lacks some."""

import copy
import inspect
from typing import Any

from sklearn.metrics import get_scorer


def as_scorer(scoring: Any) -> Any:
    return get_scorer("accuracy" if scoring is None else scoring)


def names_classes(scorer: Any) -> bool:
    """Whether the scorer was made with labels of its own, so that it needs y as it was given."""
    options = getattr(scorer, "_kwargs", {})
    return any(options.get(name) is not None for name in ("labels", "pos_label"))


def with_defaults(scorer: Any, **defaults: Any) -> Any:
    """The scorer, with those of these arguments that its metric takes and has not been given."""
    # scikit-learn has no public way to read a scorer's metric. A plain function has none.
    if not hasattr(scorer, "_score_func"):
        return scorer
    taken = inspect.signature(scorer._score_func).parameters
    told = copy.copy(scorer)
    told._kwargs = {name: x for name, x in defaults.items() if name in taken} | scorer._kwargs
    return told
