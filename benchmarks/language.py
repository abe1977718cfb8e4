"""Real BERT-base and GPT-2 in FP16, through collect, build, verify and bench.

python -m benchmarks.language prepare bert|gpt2 FOLDER            needs no GPU
python -m benchmarks.language check FOLDER [PLUGINS]
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

import trtbuild
from trtbuild.api.run import run_to_folder

REPOSITORIES = {"bert": "google-bert/bert-base-uncased", "gpt2": "openai-community/gpt2"}
SENTENCES = Path(__file__).parents[1] / "examples" / "text_embedding" / "sentences.txt"
SHAPES = ((4, 24), (8, 64), (3, 200))


def samples(name: str) -> list[dict[str, np.ndarray]]:
    """Each shape padded on the right, and then on the left. Its first text fills it.

    GPT-2 is also given positions that skip the padding, as generation gives them.
    """
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(REPOSITORIES[name])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines, made = SENTENCES.read_text().splitlines(), []
    for batch, length in SHAPES:
        counts = [len(lines), *(1 + n * length // 20 // batch for n in range(batch - 1))]
        texts = [" ".join(lines[n : n + count]) for n, count in enumerate(counts)]
        for side in ("right", "left"):
            tokens = tokenizer(
                texts, padding="max_length", max_length=length, truncation=True, padding_side=side
            )
            made.append({key: np.int64(tokens[key]) for key in ("input_ids", "attention_mask")})
            if name == "gpt2":
                made[-1]["position_ids"] = np.maximum(made[-1]["attention_mask"].cumsum(1) - 1, 0)
    return made


def prepare(name: str, folder: Path) -> None:
    """Write the model, its samples, and ONNX Runtime's answers in FP32."""
    from transformers import AutoModel

    from benchmarks.architectures import ARCHITECTURES, Hidden, export

    feeds, model = samples(name), AutoModel.from_pretrained(REPOSITORIES[name], use_cache=False)
    (folder / "samples").mkdir(parents=True, exist_ok=True)
    for number, feed in enumerate(feeds):
        np.savez(folder / "samples" / f"{number:06}.npz", **feed)
    dynamo = ARCHITECTURES[name].dynamo
    export(Hidden(model, *feeds[0]), feeds[::2], folder / "model.onnx", dynamo=dynamo)
    with trtbuild.load(folder / "model.onnx") as session:
        run_to_folder(session, folder / "samples", folder / "expected")


def lowest_cosine(engine: Path, folder: Path) -> tuple[float, int]:
    """Over every token that is not padding, and how many of those there are."""
    cosines = []
    with trtbuild.load(engine) as session:
        for path in sorted((folder / "samples").iterdir()):
            feed = dict(np.load(path))
            both = session.run(feed)["y"], np.load(folder / "expected" / path.name)["y"]
            a, b = (np.float64(y[feed["attention_mask"] > 0]) for y in both)
            cosines += list((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))
    return float(np.min(cosines)), len(cosines)


def check(folder: Path, plugins: str = "auto") -> bool:
    engine, ranges = f"{plugins}.{'engine' if plugins == 'auto' else 'trtb'}", f"{plugins}.pbtxt"
    for command in (
        f"collect model.onnx samples -o {ranges}",
        f"build model.onnx --ranges {ranges} --precision fp16 --plugins {plugins} -o {engine}",
        f"verify {engine} samples --expected expected",
        f"bench {engine} samples",
    ):
        subprocess.run([sys.executable, "-m", "trtbuild", *command.split()], cwd=folder, check=True)
    cosine, tokens = lowest_cosine(folder / engine, folder)
    print(f"the lowest cosine of {tokens:,} unpadded tokens is {cosine:.6f}")
    return cosine >= 0.999


if __name__ == "__main__":
    if sys.argv[1] == "prepare":
        prepare(sys.argv[2], Path(sys.argv[3]))
    else:
        sys.exit(not check(Path(sys.argv[2]), *sys.argv[3:]))
