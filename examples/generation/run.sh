#!/bin/sh
# Exports a language model with its KV cache, builds one engine for all its steps, and generates.
# It needs torch and transformers. Usage: run.sh [FOLDER [REPOSITORY]]
set -eu
decoder=$(dirname "$0")/decoder.py
out=${1:-build/generation}
repository=${2:-distilbert/distilgpt2}

python "$decoder" prepare "$repository" "$out"
trtbuild build "$out/decoder.onnx" --data "$out/samples" --precision fp16 -o "$out/decoder.engine"

engine=$out/decoder.engine
if ! trtbuild doctor --require-gpu >/dev/null; then
  echo "No GPU here can run the engine, so the model generates on the CPU."
  engine=$out/decoder.onnx
fi
python "$decoder" generate "$repository" "$engine" "The best way to run a model on a GPU is"
