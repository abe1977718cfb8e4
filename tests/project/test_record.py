import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtbuild
from tests import models
from tests.conftest import ROOT
from trtbuild.project.config import read_project
from trtbuild.project.recording.recorded import Recorded

START = """
import os, signal, sys, numpy as np, onnxruntime as ort
def call(session, rows): return session.run(None, {"x": np.full((rows, 32), rows, "f")})
"""


@pytest.fixture(autouse=True)
def this_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.fixture
def record(cli, capfd):
    """Records a script, and returns the program's stdout, and all that was said on stderr."""

    def run(script, flags="", status=0):
        Path("app.py").write_text(START + script)
        result = cli(f"record -o out {flags} --", sys.executable, "app.py", status=status)
        out, err = capfd.readouterr()
        return out, err + result.stderr

    return run


def started(*program, **options):
    command = [sys.executable, "-m", "trtbuild", "record", "-o", "out", *map(str, program)]
    return subprocess.Popen(command, stdout=-1, stderr=-1, text=True, **options)


def rows_seen(name="*"):
    (path,) = Path("out").glob(f"{name}-*/shape_range_info.pbtxt")
    histogram = trtbuild.Collection.read(path).statistics.histogram
    return {entry.shapes["x"][0]: entry.count for entry in histogram}


def test_threads_and_children_with_paths_and_bytes_are_recorded_and_sync_builds_them(record, cli):
    models.dense("a/net.onnx")
    models.dense("b/net.onnx", seed=5)
    models.dense("idle.onnx", seed=6)
    out, err = record(
        """
import multiprocessing as mp, threading
def child(rows): call(ort.InferenceSession(open("a/net.onnx", "rb").read()), rows)
if __name__ == "__main__":
    a, b = ort.InferenceSession("a/net.onnx"), ort.InferenceSession(path_or_bytes="b/net.onnx")
    idle = ort.InferenceSession("idle.onnx")
    os.unlink("b/net.onnx")
    os.chdir("a"), call(b, 3), os.chdir("..")
    children = [mp.get_context(how).Process(target=child, args=[n]) for how, n in (("fork", 7), ("spawn", 9))]
    threads = [threading.Thread(target=lambda n=n: [call(a, n) for _ in range(100)]) for n in (1, 2, 2)]
    for each in children + threads: each.start()
    for each in children + threads: each.join()
    try: a.run(None, {"x": np.ones((99, 5), "f")})
    except Exception: print("refused")
""",
        "--samples 4",
    )
    assert (
        out == "refused\n" and "warning" not in err and "trtbuild sync -c out/trtbuild.toml" in err
    )
    assert not list(Path("out").glob("idle*/*.onnx"))
    cli("sync -c out/trtbuild.toml")
    found = {}
    for entry in read_project(Path("out/trtbuild.toml")).entries:
        manifest = trtbuild.Manifest.from_json(cli("inspect --json", entry.output).stdout, "")
        ranges = Path(entry.options.data[0]).with_name("shape_range_info.pbtxt")
        assert (
            trtbuild.Collection.read(ranges).statistics.model_digest
            == manifest.fingerprint["model"]
        )
        found[manifest.checked.of] = manifest.profiles[0]["x"].max[0], [*manifest.spread.values()]
    assert found == {4: (12, [{1: 100, 2: 200, 7: 1, 9: 1}]), 1: (3, [])}


def test_every_way_to_run_is_recorded(record):
    models.dense()
    _, err = record("""
import threading
options = ort.SessionOptions(); options.intra_op_num_threads = 2
s, x = ort.InferenceSession("model.onnx", options), lambda n: np.full((n, 32), n, "f")
value, done = ort.OrtValue.ortvalue_from_numpy, threading.Event()
s.run(input_feed={"x": x(1).tolist()}, output_names=["y"])
s.run(None, {"x": value(x(2))})
s.run_with_ort_values(None, {"x": value(x(3))})
feed = {"x": x(4)}
s.run_async(None, feed, lambda *_: done.set(), None); done.wait()
b, kept = s.io_binding(), x(7); b.bind_output("y")
for bind in (lambda: b.bind_cpu_input("x", x(5)), lambda: b.bind_ortvalue_input("x", value(x(6))),
             lambda: b.bind_input("x", "cpu", 0, np.float32, shape=[7, 32], buffer_ptr=kept.ctypes.data)):
    bind(); b.bind_output("y"); s.run_with_iobinding(b)
""")
    assert rows_seen() == dict.fromkeys(range(1, 8), 1) and "bound by its address" in err
    kept = [np.load(path)["x"] for path in sorted(Path("out").glob("*/samples/*"))]
    assert [(len(x), x.mean()) for x in kept] == [(n, n) for n in range(1, 7)]


def test_shapes_only_keeps_shape_tensors_and_no_data(record, cli):
    models.save(
        "(int64[1,3] x, int64[2] size) => (float[A,B] y) { f = Cast<to=1>(x)  y = Expand(f, size) }"
    )
    record(
        """
s = ort.InferenceSession("model.onnx")
for n in (2, 5, 5): s.run(None, {"x": np.array([[424242, 1, n]]), "size": np.array([n, 3])})
""",
        "--shapes-only",
    )
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert not any(path.suffix == ".npz" or b"424242" in path.read_bytes() for path in files)
    cli("sync -c out/trtbuild.toml")
    values = json.loads(cli("inspect --json out/model.trtb").stdout)["profiles"][0]["size"][
        "values"
    ]
    assert values["opt"] == [5, 3] and values["min"][0] <= 2


def test_a_killed_program_keeps_what_it_did_and_its_signal():
    models.dense()
    script = (
        's = ort.InferenceSession("model.onnx"); call(s, 2); call(s, 4); os.kill(os.getpid(), 9)'
    )
    process = started(sys.executable, "-c", START + script)
    process.communicate()
    assert (process.returncode, rows_seen()) == (-9, {2: 1, 4: 1})


def test_streams_arguments_and_status_pass_through_and_no_session_is_said():
    read, write = os.pipe()
    script = f'cat; echo "$@" >&2; echo more >/dev/fd/{write}; exit 7'
    process = started("sh", "-c", script, "-", "-o", "--help", "$x", stdin=-1, pass_fds=[write])
    out, err = process.communicate("typed")
    assert (out, process.returncode, os.read(read, 9)) == ("typed", 7, b"more\n")
    assert err.startswith("-o --help $x\nwarning: no ONNX Runtime session ran")
    assert not Path("out/trtbuild.toml").exists()


def test_a_signal_arrives_once_whether_sent_to_the_command_or_to_its_group():
    script = """
import signal
wanted = {signal.SIGINT, signal.SIGUSR1, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGTERM: print(number.name, flush=True)
"""
    process = started(sys.executable, "-c", script, start_new_session=True)
    assert process.stdout.readline() == "ready\n"
    for send, number in (
        (os.kill, signal.SIGUSR1),
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGINT),
    ):
        send(process.pid, number)
        assert process.stdout.readline() == f"{number.name}\n"
        time.sleep(0.2)
    process.terminate()
    assert (process.communicate()[0], process.returncode) == ("", 0)


def test_the_program_goes_on_when_recording_fails(record, monkeypatch):
    models.dense()
    models.save("(seq(float) x) => (int64 y) { y = SequenceLength(x) }", "list.onnx")
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("MARK = 'its own'")
    monkeypatch.setenv("PYTHONPATH", "own")
    out, err = record("""
import shutil, sitecustomize
print(ort.InferenceSession("list.onnx").run(None, {"x": [np.ones(1, "f")]})[0])
s = ort.InferenceSession("model.onnx"); call(s, 1); shutil.rmtree("out")
print(len(call(s, 2)[0]), len(call(s, 3)[0]), sitecustomize.MARK, "trtbuild" in sys.modules)
""")
    assert out == "1\n2 3 its own False\n"
    assert err.count("model.onnx is no longer recorded") == err.count("x is not a tensor") == 1


def test_recording_again_adds_and_keeps_edits(record):
    odd = 'we"ird \\ {name} 模型\x7f\n.onnx'
    onnx.save(
        onnx.load(models.dense()), odd, save_as_external_data=True, location="w", size_threshold=0
    )
    record(f"call(ort.InferenceSession({odd!r}), 2)")
    config = Path("out/trtbuild.toml")
    config.write_text(edited := config.read_text().replace("fp32", "fp16") + "# mine")
    record(f'call(ort.InferenceSession({odd!r}), 5); call(ort.InferenceSession("model.onnx"), 1)')
    first, second = read_project(config).entries
    assert config.read_text().startswith(edited) and first.model.samefile(odd)
    assert (rows_seen(first.name), rows_seen(second.name)) == ({2: 1, 5: 1}, {1: 1})
    assert "no ONNX Runtime session ran" in record("")[1]
    assert [each.calls().counts.total() for each in Recorded.under(Path("out"))] == [1, 2]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-o file", "not a writable folder"),
        ("-o broken", "not valid TOML"),
        ("-o inline", "not valid TOML"),
        ("-o damaged", "calls.txt is damaged"),
        ("-o out --shapes-only --samples 3", "keeps no samples"),
        ("-o out --max-size lots", "not a size"),
        ("-o out no-such-program", "cannot run no-such-program"),
    ],
)
def test_bad_input_is_refused_before_the_program_runs(cli, flags, words):
    own = f"damaged/m-{'0' * 16}"
    texts = {"file": "", "broken/trtbuild.toml": "[", "inline/trtbuild.toml": "engines = {}"}
    for name, text in (texts | {f"{own}/model.json": "{}", f"{own}/calls.txt": "x\n" * 50}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert words in cli(f"record {flags} touch ran", status=2).stderr
    assert not Path("ran").exists()
