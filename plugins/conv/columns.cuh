// A block's sums, or maxima, down the columns of a matrix: over an image's pixels, or in a product with a vector.
#pragma once
#include "common.cuh"

constexpr int THREADS = 512;

template <bool IS_MAX>
__device__ float combined(float a, float b) {
  return !IS_MAX ? a + b : a > b || a != a ? a : b;
}

// How the block's threads share out a slab of up to 32 packs: each keeps to one pack, and takes every `step`th row.
struct Slab {
  int span, pack, row, step;
  __device__ explicit Slab(int packs) {
    const int bits = 32 - __clz(min(packs, 32) - 1);
    span = 1 << bits, pack = threadIdx.x & (span - 1), row = threadIdx.x >> bits, step = THREADS >> bits;
  }
};

// Calls `take(column, total)` once for each column, with each row first multiplied by `weight(row)`.
// The whole block calls it, and sees afterwards what `take` wrote.
template <bool IS_MAX, class E, int WIDTH, class Weight, class Take>
__device__ __forceinline__ void reduce_columns(const Pack<E, WIDTH>* matrix, int pitch, int rows, int packs,
                                               float* of_warps, Weight weight, Take take) {
  const Slab slab(packs);
  for (int first = 0; first < packs; first += 32) {
    float totals[WIDTH];
    for (float& total : totals) total = IS_MAX ? -infinity() : 0;
    const Pack<E, WIDTH>* column = matrix + min(first + slab.pack, packs - 1);
    for (int row = slab.row; row < rows; row += 4 * slab.step) {
      Pack<E, WIDTH> held[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) held[j] = column[(long long)min(row + j * slab.step, rows - 1) * pitch];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (row + j * slab.step >= rows) break;
        const float by = weight(row + j * slab.step);
        for (int i = 0; i < WIDTH; ++i) totals[i] = combined<IS_MAX>(totals[i], by * upcast(held[j].at[i]));
      }
    }
    for (int mask = 16; mask >= slab.span; mask /= 2)
      for (float& total : totals) total = combined<IS_MAX>(total, __shfl_xor_sync(WHOLE_WARP, total, mask));
    if (lane() < slab.span)
      for (int i = 0; i < WIDTH; ++i) of_warps[(threadIdx.x / 32 * WIDTH + i) * 36 + lane()] = totals[i];
    __syncthreads();
    if (threadIdx.x < min(packs - first, 32) * WIDTH) {
      const float* own = of_warps + threadIdx.x % WIDTH * 36 + threadIdx.x / WIDTH;
      float total = *own;
#pragma unroll
      for (int warp = 1; warp < THREADS / 32; ++warp) total = combined<IS_MAX>(total, own[warp * WIDTH * 36]);
      take(first * WIDTH + threadIdx.x, total);
    }
    __syncthreads();
  }
}

// The floats of shared memory that it needs as `of_warps`.
constexpr int OF_WARPS = THREADS / 32 * 8 * 36;
