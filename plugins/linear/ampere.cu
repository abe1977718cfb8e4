// A linear layer with mma.sync, for any GPU.
// Tiling: a block takes 32 * BLOCKS rows and 128 columns, 32 deep a step, in 2 x 2 warps. With split-K, the grid's y
// shares
//   out the steps, and `join` then adds up what they have left in `parts`.
// Pipeline: three stages of cp.async. Requires: a depth in multiples of 8.
#include "problem.cuh"

constexpr int ROWS = 32 * BLOCKS, STAGES = 3, STAGE = (ROWS + 128) * 64;

// Where a stage has 8 elements of a row, so that ldmatrix meets no bank twice.
__device__ unsigned offset_of(int row, int chunk) { return row * 64 + (chunk ^ (row >> 1 & 3)) * 16; }

__device__ void copy(char* target, const T* matrix, int row, int rows, int k, int depth) {
  const bool is_real = row < rows && k < depth;
  const T* source = matrix + (is_real ? (long long)row * depth + k : 0);
#if __CUDA_ARCH__ >= 800
  cp_async(shared_address(target), source, is_real);
#else
  *reinterpret_cast<uint4*>(target) = is_real ? *reinterpret_cast<const uint4*>(source) : uint4{};
#endif
}

__device__ int2 corner(const Problem& p) {
  const int across = (p.columns + 127) / 128;
  return {int(blockIdx.x) / across * ROWS, int(blockIdx.x) % across * 128};
}

__device__ int2 own_corner(const Problem& p) {
  return {corner(p).x + int(threadIdx.x) / 64 * 16 * BLOCKS + lane() / 4, corner(p).y + int(threadIdx.x) / 32 % 2 * 64};
}

__device__ float* part_of(float* parts, int split, int i) {
  return parts + ((split * gridDim.x + blockIdx.x) * BLOCKS * 32 + i) * 128 + threadIdx.x;
}

__device__ __forceinline__ void epilogue(float (&sums)[BLOCKS][32], const Problem& p) {
  const int2 at = own_corner(p);
#pragma unroll
  for (int b = 0; b < BLOCKS; ++b) {
    Residual residual[2];
#pragma unroll
    for (int n = 0; n < 2; ++n)
      add_bias(sums[b] + 16 * n, p, at.y + 32 * n), residual[n].load(p, at.x + 16 * b, at.y + 32 * n);
#pragma unroll
    for (int n = 0; n < 64; n += PIECE) finish(sums[b] + n / 2, residual[n / 32], p, at.x + 16 * b, at.y + n);
  }
}

KERNEL(128) linear(const __grid_constant__ Problem p, float* parts) {
  extern __shared__ __align__(128) char memory[];
  const int2 at = corner(p);
  const int steps = (p.depth + 31) / 32, first = steps * blockIdx.y / gridDim.y,
            end = steps * (blockIdx.y + 1) / gridDim.y;
  const auto load = [&](int step) {
    char* stage = memory + step % STAGES * STAGE;
    const int chunk = threadIdx.x % 4, k = 32 * step + 8 * chunk;
#pragma unroll
    for (int top = 0; top < ROWS + 128; top += 32) {
      const int row = top + threadIdx.x / 4;
      if (step >= end) break;
      if (top < ROWS) copy(stage + offset_of(row, chunk), p.x, at.x + row, p.rows, k, p.depth);
      else copy(stage + offset_of(row, chunk), p.weights, at.y + row - ROWS, p.columns, k, p.depth);
    }
#if __CUDA_ARCH__ >= 800
    cp_async_commit();
#endif
  };
  pdl_wait();
  load(first), load(first + 1);
  float sums[BLOCKS][32] = {};
  const int top = threadIdx.x / 64 * 16 * BLOCKS, left = ROWS + threadIdx.x / 32 % 2 * 64;
  for (int step = first; step < end; ++step) {
#if __CUDA_ARCH__ >= 800
    cp_async_wait<1>();
#endif
    __syncthreads();
    load(step + 2);
    const unsigned stage = shared_address(memory) + step % STAGES * STAGE;
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
      unsigned a[BLOCKS][4], w[4];
#pragma unroll
      for (int b = 0; b < BLOCKS; ++b)
        ldmatrix<false>(a[b], stage + offset_of(top + 16 * b + lane() % 16, k + lane() / 16));
#pragma unroll
      for (int n = 0; n < 64; n += 16) {
        ldmatrix<false>(w, stage + offset_of(left + n + lane() / 16 * 8 + lane() % 8, k + lane() / 8 % 2));
#pragma unroll
        for (int b = 0; b < BLOCKS; ++b) mma<T>(sums[b] + n / 2, a[b], w), mma<T>(sums[b] + n / 2 + 4, a[b], w + 2);
      }
    }
  }
  if (gridDim.y == 1) return epilogue(sums, p);
#pragma unroll
  for (int i = 0; i < 32; ++i) *part_of(parts, blockIdx.y, i) = sums[0][i];
}

KERNEL(128) join(const __grid_constant__ Problem p, float* parts, int split_k) {
  if constexpr (BLOCKS == 1) {
    float sums[BLOCKS][32] = {};
    pdl_wait();
    for (int split = 0; split < split_k; ++split)
#pragma unroll
      for (int i = 0; i < 32; ++i) sums[0][i] += *part_of(parts, split, i);
    epilogue(sums, p);
  }
}
