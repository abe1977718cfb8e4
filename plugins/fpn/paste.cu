// Resize each mask into its box in an image. No pipeline.
// Tiling: the blocks of one mask share the rows of its box. Requires: `out` starts as zeros; T.
#include "common.cuh"

struct Taps {
  int low, high;
  float part;
};

// Bilinear resizing, with pixel centres at halves.
__device__ Taps taps(long long pixel, long long length, int size, bool single_takes_first) {
  const float at = length == 1 && single_takes_first ? 0 : (pixel + 0.5f) / (float(length) / size) - 0.5f;
  const float clamped = fminf(fmaxf(at, 0), size - 1);
  const int low = clamped;
  return {low, min(low + 1, size - 1), clamped - low};
}

KERNEL(256)
paste(const T* masks, const long long* boxes, T* out, int rows, int columns, int height, int width,
      int single_takes_first) {
  const long long number = blockIdx.x, far = 1ll << 40;
  const auto edge = [&](int i) { return max(-far, min(boxes[number * 4 + i], far)); };
  const long long left = edge(0), top = edge(1), right = edge(2) + 1, bottom = edge(3) + 1;
  masks += number * rows * columns, out += number * height * width;
  for (long long x = max(left, 0ll) + threadIdx.x % 64; x < min(right, (long long)width); x += 64) {
    const Taps across = taps(x - left, right - left, columns, single_takes_first);
    for (long long y = max(top, 0ll) + blockIdx.y * 4 + threadIdx.x / 64; y < min(bottom, (long long)height);
         y += gridDim.y * 4) {
      const Taps down = taps(y - top, bottom - top, rows, single_takes_first);
      const auto line = [&](int row) {
        return upcast(masks[row * columns + across.low]) * (1 - across.part) +
               upcast(masks[row * columns + across.high]) * across.part;
      };
      store(out[y * width + x], line(down.low) * (1 - down.part) + line(down.high) * down.part);
    }
  }
}
