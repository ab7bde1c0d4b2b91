"""Seeds for the tests that try many random cases."""

import pytest


def seeds(count, *, by_default):
    """`make test` runs the first few, and `make test-long` the rest."""
    return [pytest.param(seed, marks=[pytest.mark.long] * (seed >= by_default)) for seed in range(count)]
