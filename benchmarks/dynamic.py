"""Real models that generate, speak and listen, on the GPU beside ONNX Runtime on the CPU.

python -m benchmarks.dynamic prepare NAME FOLDER [MEGABYTES]      needs no GPU
python -m benchmarks.dynamic check NAME FOLDER [PRECISION]

With MEGABYTES, only that much of the weights is kept, and `check` seeds the rest.
"""

import json
import shutil
import statistics
import sys
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime

import trtbuild
from benchmarks import seeded, zoo
from examples.generation import decoder
from trtbuild.verification.compare import compare
from trtbuild.verification.sensitivity import nudged

PROMPT = np.array([464, 1266, 835, 284, 1057, 257, 2746, 319, 257, 11362, 318])
"""In GPT-2's tokens: The best way to run a model on a GPU is"""
TOKENS = 64


def _phonemes(count: int) -> np.ndarray:
    return np.random.default_rng(count).integers(14, 120, (1, count))


def _piper(count: int, pace: float = 1.0) -> dict:
    """With both its noises at zero."""
    scales = np.float32([0, pace, 0])
    return {"input": _phonemes(count), "input_lengths": np.array([count]), "scales": scales}


def _kokoro(count: int, speed: float = 1.0) -> dict:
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
        lambda _: [*map(_kokoro, (8, 20, 40))],
        lambda _: [_kokoro(37, 0.8), _kokoro(29)],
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


def build(name: str, model: Path, precision: str = "fp32", **options) -> trtbuild.Manifest:
    engine = Path(f"{name}.engine" if name == "distilgpt2" else f"{name}.trtb")
    options = {"precision": precision, "tf32": precision != "fp32"} | options
    return trtbuild.build(model, engine, data=MODELS[name].shown(model), **options)


def worst_error(results: dict, expected: dict) -> float:
    return max(compare(results[name], want, np.inf).error for name, want in expected.items())


def _spectra(results: dict) -> dict:
    """The magnitudes in each half-overlapping window of 512 samples."""
    frames = np.lib.stride_tricks.sliding_window_view(results["waveform"][0], 512)[::256]
    return {"spectra": np.abs(np.fft.rfft(frames * np.hanning(512)))}


def _milliseconds(call, repeats: int = 7) -> float:
    return round(1e3 * statistics.median(timeit.repeat(call, number=1, repeat=repeats + 2)[2:]), 3)


def check(name: str, folder: Path, precision: str = "fp32") -> dict:
    model = Path(f"{name}.whole.onnx")
    is_seeded = seeded.fill(folder / f"{name}.onnx", model)
    manifest = build(name, model, precision, no_check=True)
    reference, peer = trtbuild.load(model), onnxruntime.InferenceSession(model)
    feeds = MODELS[name].unseen(model)
    with trtbuild.load(
        next(p for s in (".engine", ".trtb") if (p := Path(name + s)).exists())
    ) as session:
        found = {
            "weights": "seeded" if is_seeded else "real",
            "segments": "".join(segment.kind[0] for segment in manifest.segments),
            "share on the GPU": 1 - (manifest.host_cost.share if manifest.host_cost else 0),
            "errors": [worst_error(session.run(feed), reference.run(feed)) for feed in feeds],
            "ms": _milliseconds(lambda: session.run(feeds[-1])),
            "ONNX Runtime's ms": _milliseconds(lambda: peer.run(None, feeds[-1]), 3),
        }
        if (
            name == "kokoro"
        ):  # The last bit of its inputs moves its phases, so spectra are compared.
            pairs = [
                (reference.run(feed), session.run(feed), reference.run(nudged(feed)))
                for feed in feeds
            ]
            found["ONNX Runtime's own errors"] = [worst_error(own, want) for want, _, own in pairs]
            spectra = [[*map(_spectra, each)] for each in pairs]
            found["spectra's errors, and its own"] = [
                [worst_error(x, want) for x in rest] for want, *rest in spectra
            ]
        if name == "distilgpt2":
            ours, theirs = ([*decoder.greedy(s, PROMPT, TOKENS)] for s in (session, reference))
            found |= {
                "tokens equal": int(np.cumprod(np.equal(ours, theirs)).sum()),
                "distinct": len({*ours}),
            }
            for key, each in (("ms", session), ("ONNX Runtime's ms", reference)):
                found[key] = _milliseconds(lambda s=each: [*decoder.greedy(s, PROMPT, TOKENS)], 3)
    return found


if __name__ == "__main__":
    command, name, folder, *rest = sys.argv[1:]
    if command == "prepare":
        prepare(name, Path(folder), *map(int, rest))
    else:
        print(name, *rest, json.dumps(check(name, Path(folder), *rest)))
