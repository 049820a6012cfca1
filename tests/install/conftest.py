import sys

import pytest

from tests.demo.test_demo import tiny_model  # noqa: F401
from tests.install.environments import ROOT, Environment, pip


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (built,) = folder.iterdir()
    return built


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)
