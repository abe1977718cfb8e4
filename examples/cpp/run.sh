#!/usr/bin/env bash
# run.sh DETECTOR.onnx PHOTOS OUT: builds a plan with native plugins, and runs it from C++ on one photo.
# examples/detector/export.py makes such a model. Set TENSORRT_ROOT unless TensorRT is the system's.
set -euo pipefail
model=$1 photos=$2 out=$3
library=$out/libtrtbuild_plugins.so

trtbuild plugins compile -o "$library"
trtbuild build "$model" --data "$photos" --profiles auto --plugins nms,topk,fpn \
  --plugin-library "$library" -o "$out/detector.engine"

cmake -S "$(dirname "$0")" -B "$out/cmake" -DTensorRT_ROOT="${TENSORRT_ROOT:-}"
cmake --build "$out/cmake"

all=("$photos"/*)
python -c 'import sys, PIL.Image; PIL.Image.open(sys.argv[1]).convert("RGB").save(sys.argv[2])' \
  "${all[0]}" "$out/photo.ppm"
"$out/cmake/detect" "$out/detector.engine" "$out/photo.ppm" "$library"
