"""No command loses a file of the user's."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtbuild
from tests import models
from tests.models import noise


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def project():
    model = onnx.load(models.dense())
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    models.samples({"x": noise(n, 32)} for n in (2, 5))
    trtbuild.collect("model.onnx", "data", "r.pbtxt")
    Path("load.py").write_text("import numpy\ndef load_data(): yield numpy.ones((1, 32))")
    Path("trtbuild.toml").write_text('[engines.a]\nmodel = "model.onnx"\noutput = "a.engine"')
    Path("link").symlink_to("model.onnx")
    os.link("data/0.npz", "hard")
    for name in ("mine.engine.json", "mine.pbtxt.json"):
        Path(name).write_text('{"layers": []}')


@pytest.mark.parametrize(
    "command",
    [
        *(f"collect model.onnx data -o {name}" for name in ("data/0.npz", "hard", "link", "weights")),
        "collect model.onnx load.py -o load.py",
        "collect model.onnx data -o mine.pbtxt",
        *(f"build model.onnx --ranges r.pbtxt -o m.engine --save-onnx {name}" for name in ("r.pbtxt", "r.pbtxt.json", "weights", "m.engine.json")),
        "build model.onnx --data data -o mine.engine",
        "trtexec --onnx=model.onnx --saveEngine=weights",
        *(f"ranges merge r.pbtxt r.pbtxt -o {name}" for name in ("model.onnx", ".", "r.pbtxt.json")),
        "ranges covers r.pbtxt data --junit r.pbtxt.json",
        "ranges covers r.pbtxt data --junit report --markdown report",
        "inspect model.onnx --html link",
        "inspect r.pbtxt --html model.onnx",
        "verify model.onnx data --model model.onnx --markdown hard",
        "sync --check --junit trtbuild.toml",
        "run model.onnx data -o data",
        "run model.onnx data -o out --record weights",
    ],
)  # fmt: skip
def test_an_output_that_would_cost_a_file_is_refused_at_once(project, cli, command):
    before = files()
    assert "hint:" in cli(command, status=2).stderr
    assert files() == before


def test_run_replaces_and_deletes_only_its_own_results(project, cli):
    cli("run model.onnx data -o out")
    np.savez("out/20261225.npz", y=noise(2, 16))
    Path("out/000007.npz").write_bytes(Path("out/000001.npz").read_bytes())
    assert "left 2" in cli("run model.onnx data/0.npz -o out").stderr
    assert sorted(os.listdir("out")) == ["000000.npz", "000007.npz", "20261225.npz"]
    np.savez("out/000000.npz", y=noise(2, 16))  # As release 0.1.0 wrote them.
    cli("run model.onnx data/0.npz -o out")
    np.savez("out/000001.npz", notes=noise(2))
    before = files()
    assert "did not write it" in cli("run model.onnx data -o out", status=2).stderr
    assert files() == before


def test_prune_leaves_what_it_did_not_write(cli):
    mine = ["engines/model.trtb", "kernels/attention.cu", f"tiles/{'a' * 32}", "timing/staged.part"]
    for name in (*mine, f"engines/{'0' * 64}.trtb"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("mine")
        os.utime(name, (0, 0))
    result = cli("cache prune --all --cache .")
    assert ("removed 1 file" in result.stdout, "left 4" in result.stderr) == (True, True)
    assert sorted(map(str, files())) == mine


def test_export_replaces_only_an_unedited_export(project, cli):
    trtbuild.build("model.onnx", "m.engine", ranges="r.pbtxt")
    cli("export triton m.engine -o repo --python")
    assert "also an input" in cli("export triton repo/m/1/engine.plan --name m -o repo --python", status=2).stderr  # fmt: skip
    for name in ("config.pbtxt", "1/model.py"):
        path = Path("repo/m", name)
        path.write_text((text := path.read_text()) + "# mine\n")
        before = files()
        assert name in cli("export triton m.engine -o repo --python", status=2).stderr
        assert files() == before
        path.write_text(text)
    cli("export triton m.engine -o repo")
    assert os.listdir("repo/m/1") == ["model.plan"]
    config = Path("repo/m/config.pbtxt")
    config.write_text(config.read_text().partition("#")[0])  # As release 0.1.0 wrote it.
    cli("export triton m.engine -o repo")


def test_a_checkpoint_takes_a_name_that_is_free():
    def feeds():
        yield noise(3, 32)
        raise KeyboardInterrupt

    trtbuild.collect(models.dense(), [noise(1, 32)], "r.pbtxt")
    Path("r.partial.pbtxt").write_text("mine")
    with pytest.raises(KeyboardInterrupt):
        trtbuild.collect("model.onnx", feeds(), "r.pbtxt")
    assert Path("r.partial.pbtxt").read_text() == "mine"
    assert trtbuild.Collection.read(Path("r.partial-2.pbtxt")).ranges["x"].max == (3, 32)


def test_appends_at_once_keep_all_their_samples():
    together, path = threading.Barrier(4), models.dense()

    def append(rows):
        feeds = (noise(rows, 32) for _ in [1] if together.wait(60) >= 0)
        trtbuild.collect(path, feeds, "r.pbtxt", append=True)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, (2, 5, 30, 40)))
    histogram = trtbuild.Collection.read(Path("r.pbtxt")).statistics.histogram
    assert [(row.shapes["x"][0], row.count) for row in histogram] == [
        (2, 1),
        (5, 1),
        (30, 1),
        (40, 1),
    ]


@pytest.mark.parametrize("handler", ["raise", "pass", "raise ValueError"])
def test_sigterm_interrupts_a_loader_whatever_it_catches(handler):
    Path("slow.py").write_text(
        "import numpy, time\ndef load_data():\n    yield numpy.ones((3, 32))\n    try:\n"
        f"        open('waiting', 'w').close(); time.sleep(60)\n    except BaseException: {handler}\n"
        "    yield numpy.ones((7, 32))"
    )
    command = [
        sys.executable,
        "-m",
        "trtbuild",
        "collect",
        models.dense(),
        "slow.py",
        "-o",
        "r.pbtxt",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        while not Path("waiting").exists() and child.poll() is None:
            time.sleep(0.05)
        child.send_signal(signal.SIGTERM)
        assert (child.wait(), child.stderr.read().split()[-1]) == (130, "interrupted")
    assert trtbuild.Collection.read(Path("r.pbtxt")).ranges["x"].max == (3, 32)
