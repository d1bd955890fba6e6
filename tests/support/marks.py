"""Cases that only `make test-full` runs."""

import pytest


def redundant(*values, **options):
    """A slow case of a parametrized test, which its other cases nearly cover."""
    return pytest.param(*values, marks=pytest.mark.redundant, **options)
