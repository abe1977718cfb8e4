import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest

import trtbuild
from tests import models
from tests.conftest import ROOT
from tests.models import noise
from tests.plugins.test_operators import needs_plugins
from trtbuild.artifact.manifest import Compiled
from trtbuild.artifact.storage import read_engine, write_engine
from trtbuild.compiler.unit import Unit
from trtbuild.gpu.devices import Gpu
from trtbuild.project import staleness
from trtbuild.project.cache import Cache
from trtbuild.project.config import read_project

ONE = """
cache = "cache"
[engines.one]
model = "model.onnx"
ranges = "r.pbtxt"
output = "build/one.engine"
precision = "fp16"
"""
COMMAND = [sys.executable, "-m", "trtbuild", "sync"]


def configure(text=ONE):
    Path("trtbuild.toml").write_text(text)


@pytest.fixture
def project(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    trtbuild.collect(models.dense(), [noise(1, 32), noise(8, 32)], "r.pbtxt")
    configure()


@pytest.fixture
def sync(cli):
    def run(flags="", status=0):
        return {r["name"]: r for r in json.loads(cli(f"sync --json {flags}", status=status).stdout)}

    return run


def test_only_what_is_stale_is_built(project, sync):
    assert sync("--check", 1)["one"]["reasons"] == ["it is not built yet"]
    assert not Path("build").exists()
    assert [sync()["one"]["status"] for _ in range(2)] == ["built", "up to date"]
    shutil.rmtree("build")
    assert sync()["one"]["status"] == "from cache"
    sync("--check")


def test_a_plain_build_with_the_same_options_is_up_to_date(project, cli):
    cli("build model.onnx --ranges r.pbtxt --precision fp16 -o build/one.engine")
    assert "up to date" in cli("sync --check").stdout


def test_what_changes_no_content_makes_nothing_stale(project, sync, tmp_path_factory, monkeypatch):
    key = sync()["one"]["key"]
    os.utime("model.onnx", (1, 1))
    Path("r.pbtxt").write_text(
        "# a comment\n" + Path("r.pbtxt").read_text().replace("\n", "\r\n"), "utf-16"
    )
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("clone") / "a b 模型"))
    Path("model.onnx").rename("moved.onnx")
    configure(ONE.replace("model.onnx", "moved.onnx").replace("precision", "Precision"))
    assert sync("--check")["one"]["key"] == key


@pytest.mark.parametrize(
    ("external", "words"), [(False, "the model changed"), (True, "external data w.bin changed")]
)
def test_one_changed_weight(project, sync, external, words):
    onnx.save(
        onnx.load("model.onnx"), "model.onnx", save_as_external_data=external, location="w.bin"
    )
    sync()
    path = Path("w.bin" if external else "model.onnx")
    data, before = path.read_bytes(), path.stat()
    path.write_bytes(data[:1000] + bytes([data[1000] ^ 1]) + data[1001:])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    (reason,) = sync("--check", 1)["one"]["reasons"]
    assert words in reason
    assert sync()["one"]["status"] == "built"
    sync("--check")


def test_other_changes_are_named(project, sync):
    sync()

    def why():
        return "; ".join(sync("--check", 1)["one"]["reasons"])

    configure(ONE.replace("fp16", "bf16") + 'target = "sm89"')
    assert "precision changed from fp16 to bf16" in why()
    assert "sm89" in why()
    configure()
    beside = Path("build/one.engine.json")
    text = beside.read_text()
    beside.write_text(text.replace(json.loads(text)["backend"]["version"], "1.0"))
    assert "the back end changed" in why()
    beside.write_text(text)
    trtbuild.collect("model.onnx", [noise(8, 32, scale=1e6)], "r.pbtxt", append=True)
    assert why() == "the statistics changed"
    trtbuild.collect("model.onnx", [noise(99, 32)], "r.pbtxt", append=True)
    assert "the ranges changed" in why()


@needs_plugins
def test_an_operators_source_counts_only_where_it_is_used(project, sync, monkeypatch):
    from trtbuild.artifact import fingerprint

    models.save(
        "(float[99] x) => (float[9] v, int64[9] i) { v, i = TopK(x, k) }", "top.onnx", k=[9]
    )
    configure(ONE + '[engines.top]\nmodel = "top.onnx"\noutput = "top.engine"\nplugins = "topk"')
    sync()
    monkeypatch.setattr(fingerprint, "FOLDER", Path(shutil.copytree(fingerprint.FOLDER, "plugins")))
    Path("plugins/nms/greedy.cuh").write_text("")
    sync("--check")
    Path("plugins/topk/topk.cu").write_text("")
    found = sync("--check", 1)
    assert (found["one"]["reasons"], found["top"]["reasons"]) == (
        [],
        ["the source of the operator topk changed"],
    )
    assert sync()["top"]["status"] == "built"


@pytest.mark.parametrize("name", ["one.engine", "one.trtb"])
def test_a_damaged_engine_or_cache_entry_is_made_again(project, sync, name):
    configure(ONE.replace("one.engine", name))
    sync()
    path = Path("build", name)
    whole = path.read_bytes()
    for data in (whole[:-9], whole + b"!", whole[:10] + b"!" + whole[11:]):
        path.write_bytes(data)
        sync("--check", 1)
        assert sync()["one"]["status"] == "from cache"
    (kept,) = Path("cache/engines").glob("*.trtb")
    kept.write_bytes(kept.read_bytes().replace(b"float32", b"float16"))
    path.unlink()
    assert sync()["one"]["status"] == "built"


@pytest.mark.parametrize("on_hopper", [False, True])
def test_a_bundle_is_stale_on_a_gpu_that_would_choose_other_kernels(project, sync, monkeypatch, on_hopper):  # fmt: skip
    configure(ONE.replace('.engine"', '.trtb"'))
    monkeypatch.setattr(Unit, "is_estimable", on_hopper)
    trtbuild.build("model.onnx", "build/one.trtb", ranges="r.pbtxt", precision="fp16")
    (entry,) = read_project(Path("trtbuild.toml")).entries
    found = {}
    for capability in (None, (8, 0), (9, 0)):
        gpu = capability and Gpu(0, "a GPU", capability)
        monkeypatch.setattr(staleness, "find_gpu", lambda _, gpu=gpu: gpu)
        found[capability] = staleness.assess(entry, to_build=True)
        assert not staleness.assess(entry, to_build=False).changes
    same, other = ((9, 0), (8, 0)) if on_hopper else ((8, 0), (9, 0))
    assert not found[None].changes and not found[same].changes
    assert found[other].changes == [f"its kernels were{' not' * (not on_hopper)} chosen for Hopper"]
    assert found[other].wanted.key != found[same].wanted.key


def test_a_bundle_that_lost_a_cubin_is_stale_and_not_taken_from_the_cache(project, sync):
    configure(ONE.replace('.engine"', '.trtb"'))
    key = sync()["one"]["key"]
    manifest, contents = read_engine(path := Path("build/one.trtb"))
    lost = replace(manifest, compiled=[Compiled("a-sm90.cubin.z", "0" * 64, 9)]), [*contents, b""]
    write_engine(path, *lost)
    Cache(Path("cache")).put(key, *lost)
    assert sync()["one"]["status"] == "built"


def test_a_matrix_goes_on_past_a_failure(project, sync, cli):
    configure("""
        cache = "cache"
        [defaults]
        ranges = "r.pbtxt"
        backend = "rtx"
        [engines."a|<b>"]
        model = "absent.onnx"
        output = "bad.engine"
        [engines.net]
        model = "model.onnx"
        output = "build/{target}/net.engine"
        matrix = { precision = ["fp32", "fp16"], target = ["sm86", "sm89"] }
    """)
    found = sync("--jobs 2 --junit r.xml --markdown r.md", 2)
    assert [r["status"] for r in found.values()] == ["failed", *["built"] * 4]
    assert read_engine(Path("build/sm89/net-fp16.engine"))[0].targets == ("sm89",)
    cases = ElementTree.parse("r.xml").findall(".//testcase")
    assert [case.get("name") for case in cases if case.find("failure") is not None] == ["a|<b>"]
    assert r"| a\|&lt;b&gt; | failed |" in Path("r.md").read_text()
    listed = json.loads(cli("sync --list net").stdout)
    assert [entry["key"] for entry in listed] == [found[entry["name"]]["key"] for entry in listed]
    assert len({entry["key"] for entry in listed}) == 4
    assert list(sync("net-fp16-sm86")) == ["net-fp16-sm86"]
    assert "\x1b" not in cli("sync net").output

    assert json.loads(cli("cache info --json").stdout)["engines"]["files"] == 4
    assert "0 files" in cli("cache prune").stdout
    assert "4 files" in cli("cache prune --max-size 0").stdout


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ONE.replace("precision", "precison"), "did you mean 'precision'"),
        (ONE.replace("engines.", "engine."), "did you mean 'engines'"),
        (ONE + "tf32 = 'no'", "true or false"),
        (ONE + "matrix = {targets = ['sm89']}", "did you mean 'target'"),
        (ONE.replace("fp16", "fp61"), "did you mean 'fp16'"),
        (ONE.replace("output", "# output"), "has no output"),
        (ONE + ONE.partition('"cache"')[2].replace(".one", ".two"), "have one output"),
        (ONE + "= 3", "line 8"),
    ],
)
def test_a_bad_file(project, cli, text, words):
    configure(text)
    assert words in cli("sync --check", status=2).stderr


def test_every_long_option_of_build_is_a_key():
    from trtbuild.cli.build import command
    from trtbuild.project.config import _READERS

    flags = {flag[2:] for param in command.params for flag in param.opts if flag.startswith("--")}
    assert flags - {"verbose"} <= _READERS.keys()


def is_whole_or_refused(plans):
    """The engine is one that was built whole, and passes only with its own manifest."""
    engine = Path("build/one.engine")
    assert engine.read_bytes() in plans.values()
    try:
        manifest, (plan,) = read_engine(engine)
    except trtbuild.InputError:
        return
    assert plans[manifest.precision] == plan


def test_fifty_kills(project, sync):
    """Most restore from the cache, so that the kills fall near the writes."""
    plans, chance = {}, random.Random(0)
    for precision in ("fp32", "fp16"):
        configure(ONE.replace("fp16", precision))
        sync()
        plans[precision] = Path("build/one.engine").read_bytes()
    for number in range(50):
        precision = ("fp32", "fp16")[number % 2]
        configure(ONE.replace("fp16", precision))
        builds = number % 10 == 9
        with subprocess.Popen(
            [*COMMAND, *["--force"] * builds], stderr=subprocess.PIPE, start_new_session=True
        ) as child:
            child.stderr.readline()  # It has found the engine stale.
            time.sleep(chance.uniform(0, 2 if builds else 0.012))
            os.killpg(child.pid, signal.SIGKILL)
        if not builds:
            is_whole_or_refused(plans)
        sync()
        sync("--check")
        plans[precision] = Path("build/one.engine").read_bytes()


def test_a_full_disk(project, sync):
    """A limit on the size of files fails writes part-way, as a full disk does."""
    sync()
    configure(ONE.replace("fp16", "fp32"))
    sync()
    before = {path: path.read_bytes() for path in Path("build").iterdir()}
    configure()
    for flags in ([], ["--force"]):
        done = subprocess.run(
            [*COMMAND, *flags],
            capture_output=True,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500)),
        )
        assert (done.returncode, "Traceback" in done.stderr) == (3, False)
        assert {path: path.read_bytes() for path in Path("build").iterdir()} == before
    assert sync()["one"]["status"] == "from cache"


def test_four_processes_build_once(project, sync):
    children = [subprocess.Popen([*COMMAND, "--json"], stdout=subprocess.PIPE) for _ in range(4)]
    results = [json.loads(child.communicate()[0])[0]["status"] for child in children]
    assert results.count("built") == 1
    assert "failed" not in results
    sync("--check")


def test_a_range_file_is_parsed_only_if_its_bytes_changed(cli, monkeypatch):
    trtbuild.collect(models.dense(), [models.noise(n, 32) for n in (1, 4)], "r.pbtxt")
    Path("trtbuild.toml").write_text(
        '[engines.m]\nmodel="model.onnx"\nranges="r.pbtxt"\noutput="m.engine"'
    )
    cli("sync")
    with monkeypatch.context() as patched:
        patched.delattr(trtbuild.Collection, "read")
        cli("sync --check")
    text = Path("r.pbtxt").read_text()
    Path("r.pbtxt").write_text(f"# A comment\n{text}")
    cli("sync --check")
    Path("r.pbtxt").write_text(text.replace("max_shape: 4", "max_shape: 5"))
    assert "the ranges changed" in cli("sync --check", status=1).stdout
