"""Models that went through ONNX Runtime's optimisers and quantisers, as stock plans.

python -m benchmarks.optimised prepare NAME FOLDER                needs no GPU
python -m benchmarks.optimised check FOLDER PRECISION
"""

import json
import shutil
import statistics
import sys
import timeit
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import trtbuild
from benchmarks import zoo
from benchmarks.language import SENTENCES
from trtbuild.verification.compare import compare

Feed = dict[str, np.ndarray]
MINILM = "Xenova/all-MiniLM-L6-v2"


def _texts(shapes: list[tuple[int, int]]) -> Iterator[Feed]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    lines = SENTENCES.read_text().splitlines()
    for batch, length in shapes:
        tokenizer.enable_truncation(length)
        tokenizer.enable_padding(length=length)
        texts = [" ".join(lines[n : n + 1 + length // 8 // (n + 1)]) for n in range(batch)]
        rows = tokenizer.encode_batch(texts)
        fields = {
            "input_ids": "ids",
            "attention_mask": "attention_mask",
            "token_type_ids": "type_ids",
        }
        yield {name: np.int64([getattr(row, key) for row in rows]) for name, key in fields.items()}


def _minilm_feeds() -> tuple[list[Feed], list[Feed]]:
    return [*_texts([(1, 8), (8, 128), (8, 128), (16, 256)])], [*_texts([(1, 23), (7, 111)])]


def _saved_by_a_session(model: Path, path: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(model, options)


def minilm_quantised(path: Path) -> tuple[list[Feed], list[Feed]]:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(MINILM, "onnx/model_quantized.onnx"), path)
    return _minilm_feeds()


def minilm_optimised(path: Path) -> tuple[list[Feed], list[Feed]]:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(zoo.minilm()), "bert", 12, 384).save_model_to_file(str(path))
    return _minilm_feeds()


def minilm_both(path: Path) -> tuple[list[Feed], list[Feed]]:
    """Optimised, then quantised, and then saved by a session."""
    from onnxruntime.quantization import quantize_dynamic

    feeds = minilm_optimised(path)
    quantize_dynamic(path, path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    _saved_by_a_session(path, path)
    return feeds


def _export_resnet(path: Path) -> None:
    import torch
    import torchvision
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = torchvision.models.resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    axes = {"pixels": {0: "batch", 2: "height", 3: "width"}}
    zoo.export(
        model, (torch.zeros(2, 3, 224, 224),), path, input_names=["pixels"], dynamic_axes=axes
    )


def _resnet(path: Path, form: str) -> tuple[list[Feed], list[Feed]]:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = zoo.imagenet_batches()

        def get_next(self) -> Feed | None:
            return next(self.batches, None)

    quantization.quantize_static(
        zoo.cached("resnet18.onnx", _export_resnet),
        path,
        Reader(),
        quantization.QuantFormat[form],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    feeds = list(zoo.imagenet_batches())
    return [feeds[0], feeds[6], feeds[9]], [{"pixels": feeds[6]["pixels"][:4]}]


MODELS = {
    "minilm-quantised": minilm_quantised,
    "minilm-optimised": minilm_optimised,
    "minilm-both": minilm_both,
    "resnet-qoperator": lambda path: _resnet(path, "QOperator"),
    "resnet-qdq": lambda path: _resnet(path, "QDQ"),
}
"""Each writes a model, and returns the samples that the build is shown, and others."""


def prepare(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for part, feeds in zip(("shown", "unseen"), MODELS[name](folder / "model.onnx"), strict=True):
        (folder / part).mkdir(exist_ok=True)
        for number, feed in enumerate(feeds):
            np.savez(folder / part / f"{number:06}.npz", **feed)


def build(folder: Path, precision: str, **options: object) -> trtbuild.Manifest:
    return trtbuild.build(
        folder / "model.onnx",
        folder / f"{precision}.engine",
        data=folder / "shown",
        precision=precision,
        plugins="none",
        **options,
    )


def unseen(folder: Path) -> list[Feed]:
    return [dict(np.load(path)) for path in sorted((folder / "unseen").iterdir())]


def _milliseconds(call: object) -> float:
    return round(1e3 * statistics.median(timeit.repeat(call, number=1, repeat=25)[5:]), 3)


def check(folder: Path, precision: str) -> Iterator[dict[str, object]]:
    """Yield the error and the times at each unseen size. A time is a whole call's, from NumPy."""
    if not (engine := folder / f"{precision}.engine").exists():
        build(folder, precision)
    peer = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    with trtbuild.load(engine, specialization="eager") as session:
        feeds = unseen(folder)
        results = [next(iter(session.run(feed).values())) for feed in feeds]
        for feed, result in zip(feeds, results, strict=True):
            difference = compare(result, peer.run(None, feed)[0], np.inf)
            yield {
                "shape": next(iter(feed.values())).shape,
                "error": float(f"{difference.error:.2g}"),
                "cosine": round(difference.cosine, 6),
                "ms": _milliseconds(lambda feed=feed: session.run(feed)),
                "ONNX Runtime's ms": _milliseconds(lambda feed=feed: peer.run(None, feed)),
            }


if __name__ == "__main__":
    if sys.argv[1] == "prepare":
        prepare(sys.argv[2], Path(sys.argv[3]))
    else:
        for row in check(Path(sys.argv[2]), sys.argv[3]):
            print(*sys.argv[2:], json.dumps(row))
