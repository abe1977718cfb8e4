"""The rapidocr package, unchanged, from `record` to a swapped session class."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.record import READER, pictures
from tests.conftest import ROOT
from trtbuild.artifact.storage import read_manifest
from trtbuild.project.config import read_project

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("rapidocr"), reason="needs rapidocr")


@pytest.fixture
def recorded(cli, capfd, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")

    def run(*arguments, jobs=1):
        cli("record -o out --", *READER, *arguments)
        text = capfd.readouterr().out
        assert "Region-based segmentation" in json.loads(text.splitlines()[0])
        cli(f"sync -c out/trtbuild.toml -j {jobs}")
        return text

    return run


def test_record_and_sync(recorded, cli):
    recorded("--side", "64", *pictures(Path())[:2])
    entries = read_project(Path("out/trtbuild.toml")).entries
    manifests = [read_manifest(entry.output) for entry in entries]
    assert [m.checked.samples >= 2 for m in manifests] == [True] * 3
    assert sum("character" in m.metadata.custom_metadata_map for m in manifests) == 1
    for entry in entries:
        cli("ranges covers", entry.output, *entry.options.data)
    cli("sync --check -c out/trtbuild.toml")


@pytest.mark.gpu
def test_the_swapped_class_reads_the_same_text(recorded):
    given = ["--side", "320", "--threads", "2", *pictures(Path())[:2]]
    expected = recorded(*given, jobs=3)
    done = subprocess.run([*READER, "--swap", *given], capture_output=True, text=True, check=True)
    print(done.stderr, file=sys.stderr)
    assert done.stderr.count(" runs on ") == 3 and "ONNX Runtime answers" not in done.stderr
    assert done.stdout == expected
