import json
from pathlib import Path

import numpy as np
import pytest

import trtbuild
from tests import dynamic_models, models
from tests.cut_models import CASES
from tests.models import noise, relative_error

pytestmark = pytest.mark.gpu
BRIEF = "--warmUp=20 --duration=0.05"


@pytest.mark.parametrize(("output", "plugins"), [("m.engine", "none"), ("m.trtb", "all")])
def test_a_profile_names_the_models_nodes(cli, output, plugins):
    models.samples([{"x": noise(4, 3, 64, 64)}])
    trtbuild.build(models.convnet(), output, data="data", precision="fp16", plugins=plugins)
    Path("b.json").write_text(
        cli(f"bench {output} data --profile --streams 1,3 --iterations 20 --json").stdout
    )
    (timing,) = json.loads(Path("b.json").read_text())["timings"]
    rows = timing["profile"]["rows"]
    assert {"node_of_a", "node_of_c", "node_of_y"} <= {n for row in rows for n in row["nodes"]}
    assert all(row["precision"] and row["nodes"] for row in rows if row["kind"] == "kernel")
    assert (rows[0]["name"], rows[-1]["kind"]) == ("host to device, 196,608 bytes", "gaps")
    assert [each["streams"] for each in timing["throughput"]] == [1, 3]
    cli(f"inspect {output} --html page.html --benchmark b.json")
    assert "node_of_c" in Path("page.html").read_text()
    assert (
        "The rows add up to" in cli(f"bench {output} --profile --iterations 5 --no-graphs").stdout
    )


@pytest.mark.parametrize(
    "case",
    [
        CASES["an operator of onnx runtime's own"],
        CASES["a filter"],
        dynamic_models.CASES["a counted loop that slices by its counter"],
    ],
)
def test_a_profile_of_an_engine_that_waits_for_the_host(case):
    manifest = trtbuild.build(case.save(), "m.trtb", data=case.feeds, no_check=True)
    (timing,) = trtbuild.bench(
        "m.trtb", case.feeds[:1], profile=True, streams=[2], iterations=4
    ).timings
    rows, kinds = timing.profile.rows, {segment.kind for segment in manifest.segments}
    assert any(row.kind == "host" and row.nodes for row in rows) == ("host" in kinds)
    assert any(row.launches > 1 and row.kind == "kernel" for row in rows) == ("loop" in kinds)
    assert all(row.segment is not None for row in rows if row.kind == "kernel")


@pytest.mark.parametrize("engine", ["m.plan", "bare.plan", "m.trtb"])
def test_trtexec_loads_runs_and_exports(cli, engine):
    models.dense()
    cli(
        f"trtexec --onnx=model.onnx --saveEngine={engine} --minShapes=x:1x32 --maxShapes=x:8x32 --skipInference"
    )
    Path("bare.plan.json").unlink(missing_ok=True)
    (x := noise(3, 32)).tofile("x.bin")
    text = cli(
        f"trtexec --loadEngine={engine} --shapes=x:3x32 --loadInputs=x:x.bin {BRIEF} --iterations=30 "
        "--infStreams=2 --useCudaGraph --dumpProfile --dumpLayerInfo --exportTimes=t.json "
        "--exportProfile=p.json --exportLayerInfo=l.json --exportOutput=o.json"
    ).stdout
    times, profile, layers, (y,) = (json.loads(Path(f"{n}.json").read_text()) for n in "tplo")
    assert len(times) >= 60 and f"Timing trace has {len(times)} queries" in text
    assert times[0]["startComputeMs"] >= 20 and max(t["endD2hMs"] for t in times) >= 70
    assert all(t["h2dMs"] > 0 and t["endH2dMs"] <= t["startComputeMs"] + 0.01 for t in times)
    assert sum(row["percentage"] for row in profile[1:]) == pytest.approx(100)
    assert {row["name"] for row in profile[1:]} & {layer["Name"] for layer in layers["Layers"]}
    expected = trtbuild.load("model.onnx").run(x)["y"]
    assert y["dimensions"] == "3x16" and relative_error(y["values"], np.ravel(expected)) < 5e-3
    cli(
        f"trtexec --loadEngine={engine} {BRIEF} --noDataTransfers --threads --infStreams=2 --exportTimes=t.json"
    )
    assert {t["h2dMs"] + t["d2hMs"] for t in json.loads(Path("t.json").read_text())} == {0}


def test_trtexec_refuses_what_is_no_plan(cli):
    Path("m.plan").write_bytes(b"not a plan" * 100)
    assert "is no plan that" in cli("trtexec --loadEngine=m.plan", status=2).stderr
