// What Linear's kernels are told, and how they start and finish their sums.
// The weights' rows are shuffled in groups of 32, so that the sums which a tensor core gives to one thread are those of
// 8 neighbouring columns. Results thus go straight from registers to memory, 16 bytes at a time. A gated pair has a
// group of gates before each group of values.
#pragma once
#include "activation.cuh"
#include "ampere.cuh"

struct Problem {
  const T *x, *weights, *bias;
  const Out* residual;
  Out* out;
  int rows, depth, columns, width;  // The weights have `columns` rows, and the result has `width` columns.
  int residual_rows;                // It repeats after so many.
  float alpha;
};

// The columns of sums that make 32 of the result. A thread has PIECE / 2 of them, for rows `row` and `row + 8`.
constexpr int PIECE = IS_GATED ? 64 : 32;

__device__ constexpr int place(int half, int i) { return i / 2 * 4 + 2 * half + i % 2; }

template <class X>
__device__ void add_eight(float* sums, int half, const X* source, bool is_wanted) {
  constexpr int N = 16 / sizeof(X);
#pragma unroll
  for (int first = 0; first < 8; first += N) {
    union {
      uint4 bits;
      X at[N];
    } pack = {};
    if (is_wanted) pack.bits = *reinterpret_cast<const uint4*>(source + first);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[place(half, first + i)] += upcast(pack.at[i]);
  }
}

// For 32 columns. Sums can start as the bias and the residual, whose loads then overlap with the first operands'.
__device__ inline void add_bias(float* sums, const Problem& p, int column, bool is_wanted = true) {
  for (int half = 0; half < 2; ++half)
    add_eight(sums, half, p.bias + column + lane() % 4 * 8, is_wanted && column < p.columns);
}

__device__ inline void add_residual(float* sums, const Problem& p, int row, int column, bool is_wanted = true) {
  column += lane() % 4 * 8;
#pragma unroll
  for (int half = 0; HAS_RESIDUAL && half < 2; ++half) {
    const Out* line = p.residual + (long long)(unsigned(row + 8 * half) % p.residual_rows) * p.width;
    add_eight(sums, half, line + column, is_wanted && column < p.width);
  }
}

__device__ inline void store_eight(float* target, const float (&v)[8]) {
  reinterpret_cast<float4*>(target)[0] = {v[0], v[1], v[2], v[3]};
  reinterpret_cast<float4*>(target)[1] = {v[4], v[5], v[6], v[7]};
}
template <class X>
__device__ void store_eight(X* target, const float (&v)[8]) {
#if __CUDA_ARCH__ >= 800
  *reinterpret_cast<uint4*>(target) = {pair<X>(v[0], v[1]), pair<X>(v[2], v[3]), pair<X>(v[4], v[5]),
                                       pair<X>(v[6], v[7])};
#else
  Pack<X, 8> pack;
  for (int i = 0; i < 8; ++i) store(pack.at[i], v[i]);
  *reinterpret_cast<Pack<X, 8>*>(target) = pack;
#endif
}

// Activates and stores one piece.
__device__ __forceinline__ void finish(const float* sums, const Problem& p, int row, int column) {
  column = column / (PIECE / 32) + lane() % 4 * 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float v[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) v[i] = sums[place(half, i)];
    activate(v, ACTIVATION, p.alpha);
    if constexpr (IS_GATED) {
#pragma unroll
      for (int i = 0; i < 8; ++i) v[i] *= sums[16 + place(half, i)];
    }
    Out* target = p.out + (long long)(row + 8 * half) * p.width + column;
    if (row + 8 * half >= p.rows) continue;
    if constexpr (IS_RAGGED) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (column + i < p.width) store(target[i], v[i]);
    } else if (column < p.width) {
      store_eight(target, v);
    }
  }
}

// The same for blocks of rows that are `pitch` apart.
template <int N>
__device__ __forceinline__ void finish_all(const float (&sums)[BLOCKS][N], const Problem& p, int row, int column,
                                           int pitch) {
#pragma unroll
  for (int b = 0; b < BLOCKS; ++b)
#pragma unroll
    for (int n = 0; n < 2 * N; n += PIECE) finish(sums[b] + n / 2, p, row + pitch * b, column + n);
}
