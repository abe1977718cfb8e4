#!/bin/sh
# From torchvision's Mask R-CNN to a picture of its detections: run.sh PHOTOGRAPHS [FOLDER]
# It needs torch, torchvision and pillow. A FOLDER/maskrcnn.onnx that exists is used as it is.
set -eu
here=$(dirname "$0")
photographs=$1
out=${2:-build/detector}

mkdir -p "$out"
[ -f "$out/maskrcnn.onnx" ] || python "$here/export.py" "$out/maskrcnn.onnx"
trtbuild collect "$out/maskrcnn.onnx" "$photographs" -o "$out/shape_range_info.pbtxt"
trtbuild build "$out/maskrcnn.onnx" --ranges "$out/shape_range_info.pbtxt" --precision fp16 \
  -o "$out/maskrcnn.trtb" --save-onnx "$out/rewritten.onnx"

engine=$out/maskrcnn.trtb
if ! trtbuild doctor --require-gpu >/dev/null; then
  echo "No GPU here can run the bundle, so its graph runs on the CPU."
  engine=$out/rewritten.onnx
fi
for photograph in "$photographs"/*; do
  python "$here/draw.py" "$engine" "$photograph" "$out/$(basename "$photograph").png"
done
