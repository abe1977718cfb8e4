"""Batches of sentences for all-MiniLM-L6-v2: `trtbuild collect model.onnx samples.py`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = Path(__file__).with_name("sentences.txt").read_text().splitlines()


def load_data() -> Iterator[dict[str, np.ndarray]]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_truncation(128)
    tokenizer.enable_padding(pad_to_multiple_of=8)
    for size in (1, 4, 8):
        for start in range(0, len(SENTENCES), size):
            batch = tokenizer.encode_batch(SENTENCES[start : start + size])
            yield {
                "input_ids": np.array([text.ids for text in batch]),
                "attention_mask": np.array([text.attention_mask for text in batch]),
                "token_type_ids": np.array([text.type_ids for text in batch]),
            }
