"""Cases that only `make test-full` runs."""

import pytest


def redundant(*values, **options):
    """A slow case of a parametrized test, which its other cases nearly cover."""
    return pytest.param(*values, marks=pytest.mark.redundant, **options)


def grouped(names, *, full_suite):
    """A case for each family, whose tests share a process. The others nearly cover the one named by `full_suite`."""
    extra = {full_suite: [pytest.mark.redundant]}
    return [pytest.param(name, marks=[pytest.mark.xdist_group(name), *extra.get(name, [])]) for name in names]
