import os

import pytest

from tests.plugins.native.nodes import compiled


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    return compiled(own.parent if "PYTEST_XDIST_WORKER" in os.environ else own)
