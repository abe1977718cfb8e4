import functools
import os
from pathlib import Path

import hypothesis
import pytest
from click.testing import CliRunner

from trtbuild.api.doctor import diagnose
from trtbuild.cli.main import main

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]


@functools.cache
def has_gpu():
    return diagnose().can_run


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("no usable GPU")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["TRTBUILD_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def paddle_files():
    folder = ROOT.parent / "shared" / "shape-files"
    if not folder.is_dir():
        pytest.skip("no range files from Paddle")
    return folder


@pytest.fixture
def cli():
    """Runs a command, and checks its exit status. A traceback fails the test."""

    def run(command, *more, status=0):
        result = CliRunner().invoke(
            main, [*command.split(), *map(str, more)], catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return result

    return run
