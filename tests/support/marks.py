"""Keeps `make test` short."""

import pytest


def quick(values, chosen):
    """`values` as parameters, of which all but the `chosen` are long runs."""
    return [pytest.param(value, marks=[] if value in chosen else pytest.mark.long) for value in values]


def long_runs(*cases):
    """Each case is a tuple of parameters."""
    return [pytest.param(*case, marks=pytest.mark.long) for case in cases]
