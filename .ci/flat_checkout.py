"""A pytest plugin. Seeing __init__.py, pytest would put the checkout's parent folder first on sys.path."""

from pathlib import Path

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collect_directory(path: Path, parent: pytest.Collector) -> pytest.Dir:
    return pytest.Dir.from_parent(parent, path=path)
