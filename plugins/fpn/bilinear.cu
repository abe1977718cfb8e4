// Bilinear resizing, which rounds as ONNX Runtime does. No pipeline.
// Tiling: a thread takes one result. Requires: FP32 and NCHW.
#include "common.cuh"

struct Between {
  int low, high;
  float part;
};

__device__ Between locate(int index, int given, int made) {
  const float place = fminf(fmaxf(__fdiv_rn(index + 0.5f, __fdiv_rn(made, given)) - 0.5f, 0), given - 1);
  return {int(place), min(int(place) + 1, given - 1), place - int(place)};
}

KERNEL(256) resize(const float* x, float* y, int size, int height, int width, int new_height, int new_width) {
  const unsigned index = blockIdx.x * 256 + threadIdx.x, line = index / new_width;
  if (index >= size) return;
  const Between row = locate(line % new_height, height, new_height),
                column = locate(index % new_width, width, new_width);
  const float* plane = x + (long long)(line / new_height) * height * width;
  const auto across = [&](int r) {
    return plane[r * width + column.low] * (1 - column.part) + plane[r * width + column.high] * column.part;
  };
  y[index] = across(row.low) * (1 - row.part) + across(row.high) * row.part;
}
