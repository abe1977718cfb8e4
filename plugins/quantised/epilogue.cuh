// The epilogue on Hopper. Each warp has its own panels of 16 rows in shared memory: TMA puts the residual there, and
// takes the results from there. So no warp waits for another.
#pragma once
#include "gemm.cuh"
#include "problem.cuh"

constexpr int WIDTH = COLUMNS >> IS_GATED;

// A warp's BLOCKS x 16 x WIDTH elements of SIZE bytes, in swizzled panels.
template <int SIZE, bool IS_USED>
struct Panels {
  static constexpr int ROW = WIDTH * SIZE % 128 == 0 ? 128 : WIDTH * SIZE % 64 == 0 ? 64 : 32, WIDE = ROW / SIZE;
  static constexpr int BYTES = IS_USED * BLOCKS * 16 * WIDTH * SIZE;
  unsigned start;

  __device__ unsigned panel(int block, int n) const { return start + 16 * SIZE * (block * WIDTH + n / WIDE * WIDE); }
  // `n` is a constant, and a multiple of 16 bytes.
  __device__ unsigned at(int block, int n, int row, int byte) const {
    return panel(block, n) + (swizzled<ROW>(row * ROW + byte) ^ n % WIDE * SIZE);
  }
  __device__ void load(const TensorMap& map, unsigned barrier, int row, int column) const {
    mbarrier_expect_tx(barrier, BYTES);
#pragma unroll
    for (int b = 0; b < BLOCKS; ++b)
#pragma unroll
      for (int n = 0; n < WIDTH; n += WIDE) tma_load(panel(b, n), map, barrier, (column + n) * SIZE / 2, row + 64 * b);
  }
  // Stores the panels that end at column `end` of the tile, if there are such.
  __device__ void store(const TensorMap& map, int end, int row, int column) const {
    if (end % WIDE) return;
    fence_async_proxy();
    __syncwarp();
    if (!elect_one()) return;
#pragma unroll
    for (int b = 0; b < BLOCKS; ++b)
      asm volatile(
          "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];" ::"r"(panel(b, end - WIDE)),
          "l"(&map), "r"((column + end - WIDE) * SIZE / 2), "r"(row + 64 * b) : "memory");
  }
};
using Floats = Panels<2, HAS_FLOATS || (RESIDUAL && !ADDED)>;
using Bytes = Panels<1, LEVELS || ADDED>;

// A tile's numbers for each column.
struct alignas(16) Vectors {
  float4 affine[COLUMNS / 2];  // Two scales, and their biases.
  float2 factors[LEVELS ? WIDTH / 2 : 1];

  // For the thread of a warpgroup. They are constants, so it need not wait for the kernel before.
  __device__ void load(const Problem& p, int column) {
    const int n = threadIdx.x % 128 * 2, own = min(column + n % WIDTH, p.width - 2);
    if (n >= COLUMNS) return;
    const auto two = [&](const float* vector) { return load_constant<float2>(vector + own + n / WIDTH * p.width); };
    const float2 scales = two(p.scales), bias = two(p.bias);
    if (LEVELS && n < WIDTH) factors[n / 2] = load_factors(p, own);
    affine[n / 2] = {scales.x, scales.y, bias.x, bias.y};
  }
};

__device__ __forceinline__ void finish_tile(const Sum (&sums)[BLOCKS][COLUMNS / 2], const Vectors& vectors,
                                            Floats floats, Bytes bytes, const TensorMap& float_map,
                                            const TensorMap& level_map, const Problem& p, int row, int column) {
  const auto of_halves = [&](int b, int n) { return floats.at(b, n, lane() % 16, lane() / 16 * 16); };
  const auto of_levels = [&](int b, int n, int i) {
    return bytes.at(b, n, lane() / 4, lane() % 4 * 2) + i % 2 * 8 * Bytes::ROW + i / 2 * 8;
  };
  // 32 columns at a time, with all loads before the first store, as the compiler will not move one past the other.
#pragma unroll
  for (int first = 0; first < WIDTH; first += 32) {
    float4 affine[1 + IS_GATED][4];
    float2 factors[4];
    unsigned added[2][BLOCKS][4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = first / 2 + 4 * i + lane() % 4;
      for (int half = 0; half <= IS_GATED; ++half) affine[half][i] = vectors.affine[at + half * WIDTH / 2];
      if (LEVELS) factors[i] = vectors.factors[at];
    }
#pragma unroll
    for (int part = 0; RESIDUAL && part < 2 * BLOCKS; ++part) {
      const int b = part / 2, n = first + part % 2 * 16;
      if (!ADDED) ldmatrix<false>(added[part % 2][b], of_halves(b, n));
#pragma unroll
      for (int i = 0; ADDED && i < 4; ++i)
        asm volatile("ld.shared.u16 %0, [%1];" : "=r"(added[part % 2][b][i]) : "r"(of_levels(b, n, i)) : "memory");
    }
#pragma unroll
    for (int part = 0; part < 2 * BLOCKS; ++part) {
      const int b = part / 2, n = first + part % 2 * 16;
      float v[2][8];
#pragma unroll
      for (int half = 0; half <= IS_GATED; ++half)
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float4 by = affine[half][part % 2 * 2 + i / 4];
          v[half][i] = fmaf(float(sums[b][(half * WIDTH + n) / 2 + i]), i % 2 ? by.y : by.x, i % 2 ? by.w : by.z);
        }
      float (&y)[8] = v[0];
      finish(y, v[IS_GATED], added[part % 2][b], p);
      if (HAS_FLOATS)
        stmatrix(of_halves(b, n), pair<Half>(y[0], y[1]), pair<Half>(y[2], y[3]), pair<Half>(y[4], y[5]),
                 pair<Half>(y[6], y[7]));
#pragma unroll
      for (int i = 0; LEVELS && i < 4; ++i)
        asm volatile("st.shared.u16 [%0], %1;" ::"r"(of_levels(b, n, i)),
                     "h"(rounded(y[2 * i], y[2 * i + 1], factors[part % 2 * 2 + i / 2], p)) : "memory");
    }
    if (HAS_FLOATS) floats.store(float_map, first + 32, row, column);
    if (LEVELS) bytes.store(level_map, first + 32, row, column);
  }
}
