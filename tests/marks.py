"""Which cases the README's test command runs, and which wait for `pytest -m exhaustive`."""

import pytest


def each(argument, values, always):
    """Run a test for each of the values. All but those in `always` are marked as exhaustive."""
    assert set(always) <= set(values)
    cases = [pytest.param(v, marks=[pytest.mark.exhaustive] * (v not in always)) for v in values]
    return pytest.mark.parametrize(argument, cases)
