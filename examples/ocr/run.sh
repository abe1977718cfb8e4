#!/bin/sh
# A text recogniser whose lines vary in width, from a log of production shapes: run.sh MODEL [FOLDER]
# MODEL takes x as [N,3,48,W], as PP-OCR's recognisers do.
set -eu
here=$(dirname "$0")
model=$1
out=${2:-build/ocr}

trtbuild collect "$model" "$here/traffic.csv" -o "$out/shape_range_info.pbtxt"
trtbuild build "$model" --ranges "$out/shape_range_info.pbtxt" --profiles 2 --headroom 25% \
  -o "$out/recogniser.engine"
trtbuild ranges covers "$out/recogniser.engine" "$here/later.jsonl"
trtbuild inspect "$out/recogniser.engine" --html "$out/report.html" >/dev/null
echo "The report is $out/report.html"
