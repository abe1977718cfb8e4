// Convolution as an implicit GEMM with mma.sync, for any GPU, channel count and number of groups.
// Tiling: a block takes PIXELS pixels and 64 filters of one group, in 2x2 warps, and 32 terms of the sums a step.
// Pipeline: three stages of cp.async, if a group's channels come in multiples of 8 (IS_PACKED).
// Requires: FP16 or BF16, and NHWC.
#include "problem.cuh"
#include "staging.cuh"

constexpr int STAGES = 3, DEPTH = 32, FILTERS = 64, OWN = PIXELS / 32;

// The grid is (filter tiles, groups, pixel tiles), folded into x.
KERNEL(128) convolve(const __grid_constant__ Problem p) {
  __shared__ alignas(16) T tiles[STAGES][PIXELS + FILTERS][DEPTH + 8];
  const Axis &y = p.y_axis, &x = p.x_axis;
  const int filters = p.filters / p.groups, channels = p.channels / p.groups,
            across = (filters + FILTERS - 1) / FILTERS;
  const int group = blockIdx.x / across % p.groups, first_pixel = blockIdx.x / across / p.groups * PIXELS;
  const int first_filter = group * filters + blockIdx.x % across * FILTERS, end = (group + 1) * filters;
  const int terms = y.filter * x.filter * channels, row = threadIdx.x / 4, column = threadIdx.x % 4 * 8;

  int top[OWN], left[OWN];
  const T* images[OWN];
  for (int i = 0; i < OWN; ++i) {
    const int pixel = min(first_pixel + row + 32 * i, p.pixels() - 1);
    left[i] = pixel % x.out * x.stride - x.pad, top[i] = pixel / x.out % y.out * y.stride - y.pad;
    images[i] = static_cast<const T*>(p.x) + (long long)(pixel / x.out / y.out) * y.size * x.size * p.channels +
                group * channels;
  }
  const auto copy = [](T* target, const T* base, long long offset, bool real) {
    if (IS_PACKED) stage(target, base + (real ? offset : 0), real);
    else *target = real ? base[offset] : T{};
  };
  const auto load = [&](int step) {
#pragma unroll 2
    for (int j = column; j < column + (IS_PACKED ? 1 : 8); ++j) {
      const unsigned term = step * DEPTH + j, tap = term / channels, r = tap / x.filter;
#pragma unroll
      for (int i = 0; i < OWN; ++i) {
        const int down = top[i] + r * y.dilation, along = left[i] + (tap - r * x.filter) * x.dilation;
        copy(&tiles[step % STAGES][row + 32 * i][j], images[i],
             (long long)(down * x.size + along) * p.channels + (term - tap * channels),
             term < terms && unsigned(down) < y.size && unsigned(along) < x.size);
      }
      for (int n = row; n < FILTERS; n += 32)
        copy(&tiles[step % STAGES][PIXELS + row_of(n)][j], p.weights, (long long)(first_filter + n) * terms + term,
             term < terms && first_filter + n < end);
    }
  };

  const int m = threadIdx.x / 64 * (PIXELS / 2), n = threadIdx.x / 32 % 2 * 32, steps = (terms + DEPTH - 1) / DEPTH;
  float sums[OWN][16] = {};
  pdl_wait();
  for (int step = 1 - STAGES; step < steps; ++step) {
    if (step + STAGES - 1 < steps) load(step + STAGES - 1);
#pragma unroll
    for (int k = 0; k < DEPTH && step >= 0; k += 16) {
      unsigned a[4], b[2][4];
      for (int j = 0; j < 2; ++j)
        ldmatrix<false>(
            b[j], shared_address(
                      &tiles[step % STAGES][PIXELS + n + 16 * j + lane() % 8 + lane() / 16 * 8][k + (lane() & 8)]));
#pragma unroll
      for (int i = 0; i < OWN; ++i) {
        ldmatrix<false>(a, shared_address(&tiles[step % STAGES][m + 16 * i + lane() % 16][k + lane() / 16 * 8]));
        for (int j = 0; j < 4; ++j) mma<T>(sums[i] + 4 * j, a, b[j / 2] + j % 2 * 2);
      }
    }
    await_staged<STAGES - 2>();
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 2 * OWN; ++i) {
    const int pixel = first_pixel + m + 8 * i + lane() / 4;
    float v[8];
    for (int j = 0; j < 8; ++j) v[j] = sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
    const int filter = first_filter + n + lane() % 4 * 8;
    if (pixel < p.pixels()) emit(v, p, pixel, filter, end, p.bias + filter);
  }
}
