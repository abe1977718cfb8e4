"""Real models that generate, speak and listen, on the GPU beside ONNX Runtime on the CPU.

python -m benchmarks.dynamic prepare NAME FOLDER [MEGABYTES]      needs no GPU
python -m benchmarks.dynamic check NAME FOLDER [PRECISION]
python -m benchmarks.dynamic parts kokoro FOLDER [PRECISION]
python -m benchmarks.dynamic spread kokoro FOLDER                 needs no GPU

With MEGABYTES, only that much of the weights is kept, and `check` seeds the rest.
"""

import functools
import json
import shutil
import statistics
import sys
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import trtbuild
from benchmarks import seeded, zoo
from examples.generation import decoder
from trtbuild.verification.compare import compare
from trtbuild.verification.sensitivity import nudged

PROMPT = np.array([464, 1266, 835, 284, 1057, 257, 2746, 319, 257, 11362, 318])
"""In GPT-2's tokens: The best way to run a model on a GPU is"""
TOKENS = 64
KOKORO_JOINTS = {
    "durations": "/encoder/Div_output_0",
    "pitch": "/encoder/F0_proj/Conv_output_0",
    "energy": "/encoder/N_proj/Conv_output_0",
    "source": "/decoder/decoder/generator/m_source/l_tanh/Tanh_output_0",
}
"""The tensors between its parts."""


def _phonemes(count: int) -> np.ndarray:
    return np.random.default_rng(count).integers(14, 120, (1, count))


def _piper(count: int, pace: float = 1.0) -> dict:
    """With both its noises at zero."""
    scales = np.float32([0, pace, 0])
    return {"input": _phonemes(count), "input_lengths": np.array([count]), "scales": scales}


def _kokoro(model: Path, count: int, speed: float = 1.0) -> dict:
    speed *= 8 if model.stem.endswith("seeded") else 1  # Seeded weights speak that slowly.
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    return {"input_ids": _phonemes(count), "style": style, "speed": np.float32([speed])}


def _silero(batch: int, rate: int) -> dict:
    """A chunk with its context, of vowel-like tones."""
    time, random = np.arange(576 * rate // 16000) / rate, np.random.default_rng(batch)
    pitch = random.uniform(90, 250, (batch, 1))
    sound = sum(np.sin(2 * np.pi * pitch * k * time) / k for k in range(1, 9)) / 5
    state = random.normal(0, 0.3, (2, batch, 128))
    return {"input": np.float32(sound), "state": np.float32(state), "sr": np.array(rate)}


@dataclass(frozen=True)
class Model:
    fetch: Callable[[], Path]
    shown: Callable[[Path], list[dict]]
    unseen: Callable[[Path], list[dict]]


MODELS = {
    "distilgpt2": Model(
        zoo.distilgpt2,
        lambda model: decoder.samples(model, ((8, 0), (40, 0), (1, 12), (1, 60), (1, 120))),
        lambda model: decoder.samples(model, ((23, 0), (7, 30), (1, 97))),
    ),
    "piper": Model(
        zoo.piper,
        lambda _: [*map(_piper, (15, 40, 120))],
        lambda _: [_piper(27), _piper(111, 1.4), _piper(77)],
    ),
    "kokoro": Model(
        zoo.kokoro,
        lambda model: [_kokoro(model, count) for count in (8, 20, 40)],
        lambda model: [_kokoro(model, 13, 0.9), _kokoro(model, 29)],
    ),
    "silero": Model(
        zoo.silero,
        lambda _: [_silero(1, 16000), _silero(8, 16000), _silero(1, 8000)],
        lambda _: [_silero(5, 8000), _silero(3, 16000)],
    ),
}


def prepare(name: str, folder: Path, megabytes: int | None = None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if megabytes is None:
        shutil.copyfile(MODELS[name].fetch(), folder / f"{name}.onnx")
    else:
        seeded.hollow(MODELS[name].fetch(), folder / f"{name}.onnx", megabytes << 20)


def engine_of(name: str) -> Path:
    return Path(f"{name}.engine" if name == "distilgpt2" else f"{name}.trtb")


def build(name: str, model: Path, precision: str = "fp32", **options) -> trtbuild.Manifest:
    """FP32 is without TF32."""
    options = {"precision": precision, "tf32": precision != "fp32"} | options
    return trtbuild.build(model, engine_of(name), data=MODELS[name].shown(model), **options)


def worst_error(results: dict, expected: dict) -> float:
    return max(compare(results[name], want, np.inf).error for name, want in expected.items())


def _spectra(results: dict) -> dict:
    """The magnitudes in each half-overlapping window of 512 samples."""
    frames = np.lib.stride_tricks.sliding_window_view(results["waveform"][0], 512)[::256]
    return {"spectra": np.abs(np.fft.rfft(frames * np.hanning(512)))}


def _milliseconds(call, repeats: int = 7) -> float:
    return round(1e3 * statistics.median(timeit.repeat(call, number=1, repeat=repeats + 2)[2:]), 3)


def _tokens(session: trtbuild.Session) -> list[int]:
    return [*decoder.greedy(session, PROMPT, TOKENS)]


def accuracy(name: str, session: trtbuild.Session, model: Path) -> dict:
    """At sizes that the build was not shown."""
    reference, feeds = trtbuild.load(model), MODELS[name].unseen(model)
    pairs = [(session.run(feed), reference.run(feed)) for feed in feeds]
    found = {"errors": [worst_error(*pair) for pair in pairs]}
    if name == "distilgpt2":
        found["tokens equal"] = int(
            np.cumprod(np.equal(_tokens(session), _tokens(reference))).sum()
        )
    if (
        name == "kokoro"
    ):  # The last bit of its inputs moves its phases, so spectra are compared too.
        own = [(reference.run(nudged(f)), want) for f, (_, want) in zip(feeds, pairs, strict=True)]
        found["its own errors"] = [worst_error(*pair) for pair in own]
        for key, each in (("spectra's errors", pairs), ("its own spectra's", own)):
            found[key] = [worst_error(*map(_spectra, pair)) for pair in each]
    return found


def times(name: str, session: trtbuild.Session, model: Path) -> dict:
    """Of a whole call from NumPy at an unseen size, or of generating all the tokens."""
    feed, peer = MODELS[name].unseen(model)[-1], onnxruntime.InferenceSession(model)
    calls = [lambda: session.run(feed), lambda: peer.run(None, feed)]
    if name == "distilgpt2":
        calls = [functools.partial(_tokens, each) for each in (session, _Peer(peer, session))]
    return {"ms": _milliseconds(calls[0]), "ONNX Runtime's ms": _milliseconds(calls[1], 3)}


class _Peer(trtbuild.Session):
    """ONNX Runtime with its own defaults."""

    def __init__(self, peer: onnxruntime.InferenceSession, like: trtbuild.Session) -> None:
        self._peer, self.inputs, self.outputs = peer, like.inputs, like.outputs

    def run(self, inputs: dict) -> dict:
        return dict(zip((s.name for s in self.outputs), self._peer.run(None, inputs), strict=True))

    def close(self) -> None:
        del self._peer


def check(name: str, folder: Path, precision: str = "fp32") -> Iterator[dict]:
    model = seeded.filled(folder / f"{name}.onnx")
    manifest = build(name, model, precision, no_check=True)
    with trtbuild.load(engine_of(name)) as session:
        yield {
            "weights": "seeded" if model.stem.endswith("seeded") else "real",
            "segments": "".join(segment.kind[0] for segment in manifest.segments),
            "share on the GPU": 1 - (manifest.host_cost.share if manifest.host_cost else 0),
        } | accuracy(name, session, model)
        yield times(name, session, model)


def _opened(source: Path, joints: list[str]) -> tuple[Path, Path]:
    """Write the model with those tensors as outputs, and a twin that also takes them as inputs."""
    model, paths = onnx.load(source), (Path("opened.onnx"), Path("cut.onnx"))
    specs = [onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in joints]
    model.graph.output.extend(specs)
    onnx.save(model, paths[0])
    for node in model.graph.node:
        node.input[:] = [f"{name}/given" if name in joints else name for name in node.input]
    for spec in specs:
        spec.name += "/given"
    model.graph.input.extend(specs)
    onnx.save(model, paths[1])
    return paths


def parts(name: str, folder: Path, precision: str = "fp32") -> Iterator[dict]:
    """Each part's error, when ONNX Runtime is given the GPU's results of the parts before it."""
    model, joints = seeded.filled(folder / f"{name}.onnx"), [*KOKORO_JOINTS.values()]
    opened, cut = _opened(model, joints)
    options = {"precision": precision, "tf32": precision != "fp32", "no_check": True}
    trtbuild.build(opened, "opened.trtb", data=MODELS[name].shown(model), **options)
    peer, tensors = onnxruntime.InferenceSession(cut), KOKORO_JOINTS | {"waveform": "waveform"}
    with trtbuild.load("opened.trtb") as session:
        for feed in MODELS[name].unseen(model):
            results = session.run(feed)
            given = feed | {f"{joint}/given": results[joint] for joint in joints}
            pairs = zip(tensors.items(), peer.run([*tensors.values()], given), strict=True)
            yield {part: compare(results[key], want, np.inf).error for (part, key), want in pairs}


def spread(name: str, folder: Path) -> Iterator[dict]:
    """How far ONNX Runtime's own answers move, at eight random changes of the style's last bits."""
    model, random = seeded.filled(folder / f"{name}.onnx"), np.random.default_rng(0)
    reference = trtbuild.load(model)
    for feed in MODELS[name].unseen(model):
        ways = random.choice(np.float32([-np.inf, np.inf]), (8, *feed["style"].shape))
        want = reference.run(feed)
        moved = [reference.run(feed | {"style": np.nextafter(feed["style"], way)}) for way in ways]
        yield {
            "errors": sorted(worst_error(each, want) for each in moved),
            "spectra's": sorted(worst_error(_spectra(each), _spectra(want)) for each in moved),
        }


if __name__ == "__main__":
    command, name, folder, *rest = sys.argv[1:]
    if command == "prepare":
        prepare(name, Path(folder), *map(int, rest))
    else:
        for row in {"check": check, "parts": parts, "spread": spread}[command](
            name, Path(folder), *rest
        ):
            print(name, *rest, json.dumps(row), flush=True)
