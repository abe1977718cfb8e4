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

// A thread's 8 neighbouring columns of one row, or zeros.
template <class X>
struct Eight {
  union {
    uint4 bits[sizeof(X) / 2];
    X at[8];
  };

  __device__ void load(const X* source, bool is_wanted) {
#pragma unroll
    for (int i = 0; i < sizeof(X) / 2; ++i) bits[i] = is_wanted ? reinterpret_cast<const uint4*>(source)[i] : uint4{};
  }
  __device__ void add_to(float* sums, int half) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[place(half, i)] += upcast(at[i]);
  }
};

// For 32 columns.
__device__ inline void add_bias(float* sums, const Problem& p, int column, bool is_wanted = true) {
  Eight<T> bias;
  bias.load(p.bias + column + lane() % 4 * 8, is_wanted && column < p.columns);
  bias.add_to(sums, 0), bias.add_to(sums, 1);
}

// The residual of 32 columns, which can wait in registers for as long as the main loop takes.
struct Residual {
  Eight<Out> halves[2];

  __device__ void load(const Problem& p, int row, int column, bool is_wanted = true) {
    column += lane() % 4 * 8;
#pragma unroll
    for (int half = 0; HAS_RESIDUAL && half < 2; ++half) {
      const Out* line = p.residual + (long long)(unsigned(row + 8 * half) % p.residual_rows) * p.width;
      halves[half].load(line + column, is_wanted && column < p.width);
    }
  }
};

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
__device__ __forceinline__ void finish(float* sums, const Residual& residual, const Problem& p, int row, int column) {
  column = column / (PIECE / 32) + lane() % 4 * 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (HAS_RESIDUAL) residual.halves[half].add_to(sums, half);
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
