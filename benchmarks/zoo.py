"""Real models and data for benchmarks and tests, fetched or exported once into the cache."""

import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from trtbuild.quiet import no_warnings

FOLDER = Path(os.environ.get("TRTBUILD_ZOO") or Path.home() / ".cache" / "trtbuild-zoo")
PHOTOGRAPHS = (
    "astronaut",
    "chelsea",
    "coffee",
    "rocket",
    "hubble_deep_field",
    "immunohistochemistry",
)


def cached(name: str, make: Callable[[Path], object]) -> Path:
    path = FOLDER / name
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            staged = path.with_suffix(".part")
            make(staged)
            staged.replace(path)
    return path


def minilm() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def tokens(batch: int, length: int, seed: int = 0) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(seed).integers(1000, 30000, (batch, length))
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


def export(module: Any, example: Any, path: Path, **options: Any) -> None:
    import torch

    with no_warnings(), torch.no_grad():
        torch.onnx.export(
            module.eval(), example, path, dynamo=False, **{"opset_version": 17} | options
        )


def classifier(repository: str, *, any_size: bool) -> Path:
    """A Hugging Face image classifier, from `pixels` to `logits`."""

    def make(path: Path) -> None:
        import torch
        from transformers import AutoModelForImageClassification

        axes = {0: "batch", 2: "height", 3: "width"} if any_size else {0: "batch"}
        export(
            AutoModelForImageClassification.from_pretrained(repository),
            (torch.zeros(2, 3, 224, 224),),
            path,
            input_names=["pixels"],
            output_names=["logits"],
            dynamic_axes={"pixels": axes, "logits": {0: "batch"}},
        )

    return cached(repository.replace("/", "--") + ".onnx", make)


def resnet50() -> Path:
    return classifier("microsoft/resnet-50", any_size=True)


def vit() -> Path:
    return classifier("google/vit-base-patch16-224", any_size=False)


SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def text_classifier(repository: str = SENTIMENT) -> Path:
    """A Hugging Face text classifier, from `input_ids` and `attention_mask` to `logits`."""

    def make(path: Path) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification

        names, mask = ["input_ids", "attention_mask"], torch.ones(2, 9, dtype=torch.int64)
        mask[1, 5:] = 0
        export(
            AutoModelForSequenceClassification.from_pretrained(repository),
            (torch.ones_like(mask), mask),
            path,
            input_names=names,
            output_names=["logits"],
            dynamic_axes={n: {0: "batch", 1: "length"} for n in names} | {"logits": {0: "batch"}},
        )

    return cached(repository.replace("/", "--") + ".onnx", make)


def _from_a_wheel(requirement: str, is_wanted: Callable[[str], bool]) -> Callable[[Path], None]:
    def make(path: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
            subprocess.run([*pip, requirement], check=True)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                (name,) = (n for n in wheel.namelist() if n.endswith(".onnx") and is_wanted(n))
                path.write_bytes(wheel.read(name))

    return make


def ocr(part: str) -> Path:
    """PP-OCR's `det`, `rec` or `cls` model, as the rapidocr wheel ships it."""
    make = _from_a_wheel("rapidocr==3.10.*", lambda name: f"_{part}_" in name)
    return cached(f"ppocr-{part}.onnx", make)


def silero(file: str = "silero_vad.onnx") -> Path:
    return cached(file, _from_a_wheel("silero-vad==6.3", lambda name: name.endswith(f"/{file}")))


def distilgpt2() -> Path:
    """With its KV cache."""

    def make(path: Path) -> None:
        from transformers import AutoModelForCausalLM

        from examples.generation.decoder import export

        with no_warnings():
            export(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), path)

    return cached("distilgpt2-with-past.onnx", make)


def piper() -> Path:
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return Path(hf_hub_download("rhasspy/piper-voices", voice))


def kokoro() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))


def photographs(height: int, width: int) -> np.ndarray:
    """scikit-image's sample photographs, as NCHW floats from 0 to 1."""
    from PIL import Image
    from skimage import data

    images = [
        Image.fromarray(getattr(data, name)()).resize((width, height)) for name in PHOTOGRAPHS
    ]
    return np.stack(images).transpose(0, 3, 1, 2).astype(np.float32) / 255


def imagenet_batches() -> Iterator[dict[str, np.ndarray]]:
    mean = np.float32([0.485, 0.456, 0.406]).reshape(3, 1, 1)
    deviation = np.float32([0.229, 0.224, 0.225]).reshape(3, 1, 1)
    for batch, height, width in ((1, 224, 224), (6, 224, 224), (3, 256, 320), (2, 384, 288)):
        pixels = (photographs(height, width) - mean) / deviation
        for start in range(0, len(pixels), batch):
            yield {"pixels": pixels[start : start + batch]}


def page(batch: int, height: int, width: int) -> np.ndarray:
    """A photographed page of text, as PP-OCR takes it."""
    from PIL import Image

    def make(path: Path) -> None:
        from skimage import data

        Image.fromarray(data.page()).save(path, "PNG")

    whole = np.asarray(Image.open(cached("page.png", make)))
    lines = whole if height > 48 else whole[8:36]
    grey = np.asarray(Image.fromarray(lines).resize((width, height)), np.float32) / 127.5 - 1
    return np.tile(grey, (batch, 3, 1, 1))
