"""What release 0.1.0 (commit 71a901f) promised. Add to these tests, but never change one."""

import dataclasses
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import trtbuild
from tests.release import surface
from trtbuild.project.config import read_project

PINNED = Path(__file__).parent / "v0_1_0"
SURFACE = json.loads((PINNED / "surface.json").read_text())


@pytest.fixture(autouse=True)
def stored(own_folder):
    shutil.copytree(PINNED, ".", dirs_exist_ok=True)


def takes_every_old_call(new, old):
    """Old parameters keep their places and defaults, and a new one has a default."""
    positional = [p for p in old if p.startswith("positional")]
    added = [p for p in new if p not in old]
    return (
        new[: len(positional)] == positional
        and set(old) <= set(new)
        and all("=" in p or p.startswith("var_") for p in added)
    )


def test_every_command_and_flag():
    today = surface.commands()
    for name, old in SURFACE["commands"].items():
        new = today[name]
        assert (new["values"], new["default"]) == (old["values"], old["default"]), name
        assert new["required"] <= old["required"], name
        assert not new["choices"] or set(new["choices"]) >= set(old["choices"]), name
    old_commands = {
        name.partition(" -")[0].partition(" argument")[0] for name in SURFACE["commands"]
    }
    for name in today.keys() - SURFACE["commands"].keys():
        assert not (today[name]["required"] and name.partition(" -")[0] in old_commands), name


def test_every_function_and_member():
    today = surface.interface([*SURFACE["homes"].values(), *surface.OPERATOR_API])
    for name, old in SURFACE["python"].items():
        assert name in today
        assert old is None or takes_every_old_call(today[name], old), name
    assert set(SURFACE["homes"].values()) <= {f"trtbuild:{name}" for name in trtbuild.__all__}


def test_public_names_are_still_in_their_modules():
    for home, public in SURFACE["homes"].items():
        assert surface.find(home) is surface.find(public)


def test_every_operator_and_attribute():
    today = surface.operators()
    for name, old in SURFACE["operators"].items():
        assert takes_every_old_call(today[name], old), name


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("ranges covers dense.engine dense-0.npz", 0),
        ("ranges diff dense.pbtxt overflow.pbtxt", 1),
        ("ranges covers overflow.pbtxt dense-0.npz", 1),
        ("inspect missing.engine", 2),
        ("build dense.onnx -o m.engine --precision fp64", 2),
        ("build dense.onnx -o m.engine --optimization-level 6", 2),
        ("build cut.onnx --data cut-0.npz -o m.engine --backend rtx", 3),
        (
            "trtexec --onnx=dense.onnx --saveEngine=m.trt --minShapes=x:1x8 --optShapes=x:2x8 "
            "--maxShapes=x:4x8 --shapes=x:3x8 --fp16 --noTF32 --explicitBatch --workspace=64 "
            "--memPoolSize=workspace:64M --builderOptimizationLevel=1 --device=0 --skipInference",
            0,
        ),
    ],
)
def test_exit_statuses(cli, command, status):
    cli(command, status=status)


def test_an_interruption_exits_130(cli):
    Path("stop.py").write_text("def load_data():\n    raise KeyboardInterrupt\n    yield\n")
    cli("collect dense.onnx stop.py", status=130)


def test_every_toml_key_means_what_it_meant():
    entries = read_project(Path("every-key.toml")).entries
    old = [json.loads(line) for line in Path("every-key.jsonl").read_text().splitlines()]
    assert [[e.name, str(e.output), e.options.recorded()] for e in entries] == old
    collected, ranged = entries[1].options, entries[-1].options
    assert (collected.backend, collected.device, str(collected.timing_cache)) == (
        "tensorrt",
        1,
        "timing",
    )
    assert (collected.data, collected.verify_data) == (
        ("dense-0.npz", "dense-1.npz"),
        ("dense-0.npz",),
    )
    assert (str(ranged.ranges), str(ranged.save_onnx)) == ("dense.pbtxt", "ranged-fp16.onnx")


@pytest.mark.parametrize("name", ["dense", "overflow"])
def test_range_files_and_statistics_are_read_whole(name):
    trtbuild.Collection.read(Path(f"{name}.pbtxt")).write(Path("again.pbtxt"))
    for suffix in (".pbtxt", ".pbtxt.json"):
        assert Path(f"again{suffix}").read_text() == Path(name + suffix).read_text()


def test_collecting_goes_on_from_them():
    collection = trtbuild.collect("dense.onnx", [np.ones((30, 8), "f")], "dense.pbtxt", append=True)
    assert (collection.ranges["h"].min, collection.ranges["h"].max) == ((5, 8), (30, 8))
    assert collection.statistics.samples == 3


def test_manifests_are_read_whole(cli):
    bundled = zipfile.ZipFile("cut.trtb").read("manifest.json")
    for engine, text in (
        ("dense.engine", Path("dense.engine.json").read_bytes()),
        ("cut.trtb", bundled),
    ):
        assert json.loads(cli("inspect --json", engine).stdout) == json.loads(text)
        cli("inspect --html page.html --verification verified.json", engine)
        assert "cases within" in Path("page.html").read_text()
    manifest = trtbuild.Manifest.from_json(bundled, "cut.trtb")
    assert [(s.kind, s.operator, bool(s.reasons), bool(s.carriers)) for s in manifest.segments] == [
        ("tensorrt", None, False, False),
        ("kernel", "TrtbuildNms", False, False),
        ("host", None, True, False),
        ("tensorrt", None, False, True),
    ]
    assert json.loads(json.dumps(dataclasses.asdict(manifest)))["segments"][1]["kind"] == "kernel"


def test_engines_are_stale_only_for_what_built_them(cli):
    result = cli("sync --list")
    assert [row["name"] for row in json.loads(result.stdout)] == ["dense", "cut"]
    is_stale = any(row["stale"] for row in json.loads(result.stdout))
    for row in json.loads(cli("sync --check --json", status=int(is_stale)).stdout):
        ours = ("the back end changed", "trtbuild changed", "the source of the operator")
        assert all(reason.startswith(ours) for reason in row["reasons"]), row
    cli("sync")
    cli("sync --check")


@pytest.mark.parametrize("name", ["dense", "cut"])
def test_saved_graphs_run_and_build(name):
    assert trtbuild.verify(f"{name}-saved.onnx", f"{name}-*.npz", model=f"{name}.onnx")
    built = trtbuild.build(f"{name}-saved.onnx", "again.trtb", data=f"{name}-*.npz")
    assert built.fusions["nms"] == (name == "cut")


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["dense.engine", "cut.trtb"])
def test_engines_run(engine):
    name = Path(engine).stem
    try:
        assert trtbuild.verify(engine, f"{name}-*.npz", model=f"{name}.onnx", corners=False)
    except trtbuild.MachineError as error:
        if "TensorRT-RTX 1.6.1" not in error.message or "the engine" not in error.message[:10]:
            raise
        pytest.skip(error.message)


def with_the_scale_operator(script):
    """Run a script in a copy of the package that has the manual's operator in it."""
    shutil.copytree(Path(trtbuild.__file__).parent, "trtbuild")
    shutil.copytree("scale", "trtbuild/plugins/scale")
    start = """
import numpy as np, onnx.parser, trtbuild
onnx.save(onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 17, "trtbuild": 1]>
    m (float[N,111] x) => (float[N,111] y) { y = trtbuild.TrtbuildScale<factor=0.5>(x) }'''), "m.onnx")
xs = [np.random.default_rng(n).random((n, 111), np.float32) for n in (1, 19, 7)]
manifest = trtbuild.build("m.onnx", "m.trtb", data=xs)
"""
    done = subprocess.run([sys.executable, "-c", start + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_manuals_operator():
    script = """
from trtbuild.plugins.compiler import Program, cubin
assert cubin(Program.of("scale/scale.cu", T=np.dtype("float16")), 89)
assert np.array_equal(trtbuild.load("m.onnx").run(xs[1])["y"], xs[1] / 2)
print(manifest.segments[0].operator)
"""
    assert with_the_scale_operator(script) == "TrtbuildScale\n"


@pytest.mark.gpu
def test_the_manuals_operator_on_a_gpu():
    script = """
with trtbuild.load("m.trtb") as session:
    print(all(np.array_equal(session.run(x)["y"], x / 2) for x in xs * 3))
"""
    assert with_the_scale_operator(script) == "True\n"
