"""Speak with a Piper voice, which predicts how long its own output is.

python voice.py ENGINE OUTPUT.wav PHONEMES
"""

import json
import sys
import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import trtbuild

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SETTINGS = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_bytes())


def inputs(phonemes: str) -> dict[str, np.ndarray]:
    """`phonemes` are IPA, as `espeak-ng -q --ipa` prints it. Piper puts a pad after each."""
    ids = [
        n for mark in f"^{'_'.join(['', *phonemes, ''])}$" for n in SETTINGS["phoneme_id_map"][mark]
    ]
    scales = [SETTINGS["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
    return {"input": np.array([ids]), "input_lengths": [len(ids)], "scales": np.float32(scales)}


def load_data() -> Iterator[dict[str, np.ndarray]]:
    lines = Path(__file__).with_name("phonemes.txt").read_text("utf-8").splitlines()
    yield from map(inputs, lines)


if __name__ == "__main__":
    engine, output, phonemes = sys.argv[1:]
    with trtbuild.load(engine) as session:
        sound = session.run(inputs(phonemes))["output"].ravel()
    rate = SETTINGS["audio"]["sample_rate"]
    with wave.open(output, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((32767 * sound.clip(-1, 1)).astype("<i2").tobytes())
    print(f"{output}: {len(sound) / rate:.1f} s of speech")
