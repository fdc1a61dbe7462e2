import pytest


def slow_except(cases, *quick):
    """Parameters of which `make test` runs only `quick`. `make test-slow` runs the others."""
    assert set(quick) <= set(cases)
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]
