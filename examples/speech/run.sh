#!/bin/sh
# Downloads a Piper voice, builds it unchanged as a bundle, and speaks, in the folder given.
set -eu
voice=$(dirname "$0")/voice.py
out=${1:-build/speech}
model=$(python -c 'from huggingface_hub import hf_hub_download as download
print(download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"))')

trtbuild build "$model" --data "$voice" -o "$out/voice.trtb"

engine=$out/voice.trtb
if ! trtbuild doctor --require-gpu >/dev/null; then
  echo "No GPU here can run the bundle, so the model speaks on the CPU."
  engine=$model
fi
python "$voice" "$engine" "$out/hello.wav" "həlˈoʊ, hˌaʊ ɑːɹ juː tədˈeɪ?"
