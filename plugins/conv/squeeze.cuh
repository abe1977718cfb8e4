// The mean or the maximum of each channel over an image, or over each of its parts.
#pragma once
#include "columns.cuh"

// A block takes up to 8 packs of one part of an image. The grid is (slices of channels, parts, images), folded into x.
// Each part's sums are multiplied by `scale`.
template <bool IS_MAX, class In, int WIDTH, class Out>
__device__ void squeeze_parts(const Pack<In, WIDTH>* x, Out* out, int pixels, int packs, int parts, float scale) {
  __shared__ float of_warps[OF_WARPS];
  const unsigned slices = (packs + 7) / 8, pack = blockIdx.x % slices * 8, line = blockIdx.x / slices;
  const long long first = (long long)pixels * line / parts, end = (long long)pixels * (line + 1) / parts;
  Out* own = out + ((long long)line * packs + pack) * WIDTH;
  pdl_wait();
  reduce_columns<IS_MAX>(
      x + first * packs + pack, packs, end - first, min(8, packs - int(pack)), of_warps, [](int) { return 1.f; },
      [&](int channel, float total) { store(own[channel], total * scale); });
}
