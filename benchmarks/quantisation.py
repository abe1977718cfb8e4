"""INT8 and FP8 builds of real models beside NVIDIA's ModelOpt, with no GPU.

python -m benchmarks.quantisation [NAME...] --pictures FOLDER --sentences FILE [--modelopt PYTHON]

The first inputs, in a seeded order, are given to each tool. Its quantised graph is then run on the
CPU on others, with each node rounded to its type. Our time and memory include building the plan.
`--modelopt` is the interpreter of an environment with `nvidia-modelopt[onnx]`, as that pins ONNX.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import trtbuild
from benchmarks import inputs, zoo
from benchmarks.accuracy import embeddings
from tests.models import relative_error, samples
from trtbuild.artifact.storage import read_manifest

MODELS = {
    "resnet50": zoo.resnet50,
    "vit": zoo.vit,
    "distilbert": zoo.text_classifier,
    "minilm": zoo.minilm,
}
PICTURES, SENTENCES = (128, 4), (256, 8)
"""How many each tool is given, and in batches of how many."""
MODELOPT = """
import pathlib, sys, numpy as np
from modelopt.onnx.quantization import quantize
model, folder, precision, output = sys.argv[1:]
feeds = [dict(np.load(path)) for path in sorted(pathlib.Path(folder).iterdir())]
shapes = ",".join(f"{name}:{'x'.join(map(str, x.shape))}" for name, x in feeds[0].items())
data = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
quantize(model, precision, calibration_data=data, calibration_shapes=shapes, output_path=output)
"""


def feeds_for(name: str, options: argparse.Namespace) -> tuple[list[dict], list[dict]]:
    """Return the samples that the tools are given, and the held-out ones."""
    if name in ("resnet50", "vit"):
        found = sorted(
            p for p in options.pictures.iterdir() if p.suffix.lower() in (".jpg", ".jpeg")
        )
        given, batch = PICTURES
    else:
        found = [line.split("\t")[0] for line in options.sentences.read_text().splitlines()]
        given, batch = SENTENCES
    random.Random(0).shuffle(found)
    found = found[: given + options.held_out]
    if name in ("resnet50", "vit"):
        feeds = inputs.pictures(found, batch, centred=name == "vit")
    else:
        names = ["input_ids", "attention_mask", "token_type_ids"][: 2 + (name == "minilm")]
        feeds = inputs.sentences(found, batch, names)
    return feeds[: given // batch], feeds[given // batch :]


def resident(pid: int) -> int:
    """Return the bytes that a process and its descendants hold in memory."""
    with suppress(OSError):
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        return own + sum(
            resident(int(child)) for path in lists for child in path.read_text().split()
        )
    return 0


def cost_of(command: list, log: Path) -> dict:
    start, peak = time.monotonic(), 0
    with log.open("w") as file:
        child = subprocess.Popen([*map(str, command)], stdout=file, stderr=file, cwd=log.parent)
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        peak = max(peak, resident(child.pid))
        time.sleep(0.05)
    if ended[1]:
        return {"fault": log.read_text()[-300:]}
    seconds = {"wall s": time.monotonic() - start, "CPU s": ended[2].ru_utime + ended[2].ru_stime}
    return {name: round(value) for name, value in seconds.items()} | {"MiB": peak >> 20}


def answers(model: Path, feeds: list[dict]) -> np.ndarray:
    with trtbuild.load(model) as session:
        return np.concatenate([next(iter(session.run(feed).values())) for feed in feeds])


def quality(got: np.ndarray, wanted: np.ndarray, feeds: list[dict]) -> dict:
    found = {"inputs": len(got), "error": round(relative_error(got, wanted), 4)}
    if got.ndim == 2:
        return found | {"same top class": round(np.mean(got.argmax(1) == wanted.argmax(1)), 4)}
    mask = np.concatenate([feed["attention_mask"] for feed in feeds])
    cosines = (embeddings(got, mask) * embeddings(wanted, mask)).sum(1)
    return found | {"mean cosine": round(cosines.mean(), 4), "least": round(cosines.min(), 4)}


def measure(name: str, folder: Path, options: argparse.Namespace) -> None:
    (model := folder / "model.onnx").write_bytes(MODELS[name]().read_bytes())
    given, held_out = feeds_for(name, options)
    data, wanted, graph = (
        samples(given, folder / "data"),
        answers(model, held_out),
        folder / "q.onnx",
    )
    for precision in options.precisions:
        ours = ["build", model, "--data", data, "--precision", precision, "--save-onnx", graph]
        tools = {
            "trtbuild": [sys.executable, "-m", "trtbuild", *ours, "-o", folder / "model.engine"],
            "modelopt": [options.modelopt, "-c", MODELOPT, model, data, precision, graph],
        }
        for tool in options.tools if options.modelopt else ["trtbuild"]:
            row = cost_of(tools[tool], folder / "log.txt")
            if tool == "trtbuild" and "fault" not in row:
                row["quantised"] = round(
                    read_manifest(folder / "model.engine").quantisation.share, 3
                )
            if "fault" not in row:
                row |= quality(answers(graph, held_out), wanted, held_out)
            print(name, precision, tool, json.dumps(row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    words = {"type": lambda text: text.split(",")}
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--pictures", type=Path, help="a folder of JPEG photographs")
    parser.add_argument("--sentences", type=Path, help="one a line, up to any tab")
    parser.add_argument("--held-out", type=int, default=1000, help="the most inputs to judge on")
    parser.add_argument("--modelopt", metavar="PYTHON")
    parser.add_argument("--precisions", default="int8,fp8", **words)
    parser.add_argument("--tools", default="trtbuild,modelopt", **words)
    options = parser.parse_args()
    for name in options.names or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder), options)


if __name__ == "__main__":
    main()
