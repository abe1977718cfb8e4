// The sum or the maximum of each channel over an image, or over each of its parts.
#pragma once
#include "common.cuh"

constexpr int THREADS = 512;
constexpr int OF_WARPS = THREADS / 32 * 64;  // The floats of shared memory that `reduce_columns` needs.

template <bool IS_MAX>
__device__ float combined(float a, float b) {
  return !IS_MAX ? a + b : a > b || a != a ? a : b;
}

// Calls `take(column, total)` once for each column of up to 8 packs. The whole block calls it.
template <bool IS_MAX, class E, int WIDTH, class Take>
__device__ __forceinline__ void reduce_columns(const Pack<E, WIDTH>* matrix, int pitch, int rows, int packs,
                                               float* of_warps, Take take) {
  const int bits = 32 - __clz(packs - 1), step = THREADS >> bits, pack = threadIdx.x & ((1 << bits) - 1);
  const Pack<E, WIDTH>* column = matrix + min(pack, packs - 1);
  float totals[WIDTH];
  for (float& total : totals) total = IS_MAX ? -infinity() : 0;
#pragma unroll 1
  for (int row = threadIdx.x >> bits; row < rows; row += 4 * step) {
    Pack<E, WIDTH> held[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) held[j] = column[(long long)min(row + j * step, rows - 1) * pitch];
#pragma unroll
    for (int j = 0; j < 4; ++j)
      if (row + j * step < rows)
        for (int i = 0; i < WIDTH; ++i) totals[i] = combined<IS_MAX>(totals[i], upcast(held[j].at[i]));
  }
#pragma unroll 1
  for (int mask = 16; mask >> bits; mask /= 2)
    for (float& total : totals) total = combined<IS_MAX>(total, __shfl_xor_sync(WHOLE_WARP, total, mask));
  if (lane() < packs)
    for (int i = 0; i < WIDTH; ++i) of_warps[threadIdx.x / 32 * 64 + lane() * WIDTH + i] = totals[i];
  __syncthreads();
  if (threadIdx.x >= packs * WIDTH) return;
  float total = of_warps[threadIdx.x];
#pragma unroll
  for (int warp = 1; warp < THREADS / 32; ++warp) total = combined<IS_MAX>(total, of_warps[warp * 64 + threadIdx.x]);
  take(threadIdx.x, total);
}

// A block takes up to 8 packs of one part of an image. The grid is (slices of channels, parts, images), folded into x.
// Each part's sums are multiplied by `scale`.
template <bool IS_MAX, class In, int WIDTH, class Out>
__device__ void squeeze_parts(const Pack<In, WIDTH>* x, Out* out, int pixels, int packs, int parts, float scale) {
  __shared__ float of_warps[OF_WARPS];
  const unsigned slices = (packs + 7) / 8, pack = blockIdx.x % slices * 8, line = blockIdx.x / slices;
  const long long first = (long long)pixels * line / parts, end = (long long)pixels * (line + 1) / parts;
  Out* own = out + ((long long)line * packs + pack) * WIDTH;
  pdl_wait();
  reduce_columns<IS_MAX>(x + first * packs + pack, packs, end - first, min(8, packs - int(pack)), of_warps,
                         [&](int channel, float total) { store(own[channel], total * scale); });
}
