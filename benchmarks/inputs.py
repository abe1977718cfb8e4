"""Real pictures and sentences as batches, for the quantisation benchmark."""

from pathlib import Path

import numpy as np
from PIL import Image

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def picture(path: Path, *, centred: bool) -> np.ndarray:
    """As ImageNet's classifiers take it: the middle 224x224 of 256. ViT's are `centred` on 0.5."""
    image = Image.open(path).convert("RGB")
    side, (width, height) = min(image.size) * 224 / 256, image.size
    box = (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2
    pixels = np.asarray(image.resize((224, 224), Image.Resampling.BICUBIC, box), np.float32) / 255
    return (pixels * 2 - 1 if centred else (pixels - MEAN) / DEVIATION).transpose(2, 0, 1)


def pictures(paths: list[Path], batch: int, *, centred: bool = False) -> list[dict]:
    arrays = [picture(path, centred=centred) for path in paths]
    return [{"pixels": np.stack(arrays[n : n + batch])} for n in range(0, len(arrays), batch)]


def sentences(texts: list[str], batch: int, names: list[str], length: int = 64) -> list[dict]:
    """In BERT's uncased vocabulary, padded to one length."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    groups = (tokenizer.encode_batch(texts[n : n + batch]) for n in range(0, len(texts), batch))
    return [
        {n: np.array([getattr(t, fields[n]) for t in group]) for n in names} for group in groups
    ]
