import pytest

from llamalab.backends.cuda import availability


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        if availability.is_simulated() and not marker.kwargs.get("simulator"):
            pytest.skip("too large for the simulator")
        if not availability.is_simulated() and (problem := availability.problem()):
            pytest.skip(f"needs a GPU. {problem}")
