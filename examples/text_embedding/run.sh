#!/bin/sh
# Downloads all-MiniLM-L6-v2, and turns it into an FP16 engine in the folder given.
set -eu
samples=$(dirname "$0")/samples.py
out=${1:-build/text_embedding}
model=$(python -c 'from huggingface_hub import hf_hub_download as download
print(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))')

trtbuild collect "$model" "$samples" -o "$out/shape_range_info.pbtxt"
trtbuild build "$model" --ranges "$out/shape_range_info.pbtxt" --precision fp16 -o "$out/minilm.engine"

if trtbuild doctor --require-gpu >/dev/null; then
  trtbuild verify "$out/minilm.engine" "$samples" --model "$model"
  trtbuild bench "$out/minilm.engine"
else
  echo "Not verified or timed: no GPU here can run it. \`trtbuild doctor\` says why."
fi
