from pathlib import Path

import pytest

# These judge real runs by the clock, and other work on the machine can change a verdict.
BY_THE_CLOCK = {"monitor", "cases", "cli", "dashboard", "test_notebooks.py"}


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.relative_to(Path(__file__).parent).parts[0] in BY_THE_CLOCK:
            item.add_marker(pytest.mark.flaky(reruns=2))
