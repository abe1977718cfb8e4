// Max or mean pooling. No pipeline.
// Tiling: a thread takes WIDTH channels of one result. Requires: NHWC.
#include "window.cuh"

// A thread takes WIDTH channels of one result.
KERNEL(256)
pool(const Pack<T, WIDTH>* x, Pack<T, WIDTH>* out, int batch, int packs, Axis down, Axis across, int counts_padding) {
  const unsigned index = blockIdx.x * 256 + threadIdx.x, pixel = index / packs, rows = pixel / across.out,
                 image = rows / down.out;
  const int top = rows % down.out * down.stride - down.pad, left = pixel % across.out * across.stride - across.pad;
  pdl_wait();
  if (image >= batch) return;
  float found[WIDTH];
  for (float& v : found) v = IS_MAX ? -infinity() : 0;
  int count = 0;
#pragma unroll 3
  for (int r = 0; r < R; ++r)
#pragma unroll 7
    for (int s = 0; s < S; ++s) {
      const int row = top + r * down.dilation, column = left + s * across.dilation;
      if (row < 0 || row >= down.size || column < 0 || column >= across.size) continue;
      const auto pack = x[(((long long)image * down.size + row) * across.size + column) * packs + index % packs];
      for (int i = 0; i < WIDTH; ++i)
        found[i] = IS_MAX ? fmaxf(found[i], upcast(pack.at[i])) : found[i] + upcast(pack.at[i]);
      ++count;
    }
  Pack<T, WIDTH> result;
  for (int i = 0; i < WIDTH; ++i) store(result.at[i], IS_MAX ? found[i] : found[i] / (counts_padding ? R * S : count));
  out[index] = result;
}
