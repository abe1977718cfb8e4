#!/bin/sh
# Calibrates all-MiniLM-L6-v2 once, and builds it in INT8 and in FP8 in the folder given.
set -eu
samples=$(dirname "$0")/../text_embedding/samples.py
out=${1:-build/quantisation}
model=$(python -c 'from huggingface_hub import hf_hub_download as download
print(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))')

trtbuild collect "$model" "$samples" --calibrate -o "$out/shape_range_info.pbtxt"
for precision in int8 fp8; do
  # The budget is for the samples together. The default leaves the shortest sentences past `verify`.
  trtbuild build "$model" --ranges "$out/shape_range_info.pbtxt" --precision $precision \
    --error-budget 0.06 -o "$out/$precision.engine" --save-onnx "$out/$precision.onnx"
  trtbuild inspect "$out/$precision.engine" --html "$out/$precision.html" >/dev/null
  # The saved graph runs on the CPU. On a GPU, verify the engine itself.
  trtbuild verify "$out/$precision.onnx" "$samples" --model "$model"
done
