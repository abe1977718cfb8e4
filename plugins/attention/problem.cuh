// What all the kernels are told, and which keys a block of ROWS queries of one head has to visit.
//
// A score is scale * q.k, with the bias added or put in its place (MASK). With BANDED, a query sees
// only the keys whose index less its own is from `low` to `high`. With PADDED, row 0 of `padding` is
// added to the scores inside that band, and row 1 replaces those outside it.
#pragma once
#include "ampere.cuh"
#include "levels.cuh"

enum { NO_MASK, ADD, REPLACE };
constexpr int LENGTHS_BARRIER = 1;
constexpr float LOG2_E = 1.44269504f;
constexpr float SWALLOWS = -5e8f;  // As in attention.py.

template <class E>
struct Strided {
  const E* data;
  int batch, head, row, column;

  __device__ const E* of(int b, int h) const { return data + (long long)b * batch + (long long)h * head; }
};

struct Problem {
  Strided<T> q, k, v;
  Strided<BIAS> bias;
  Strided<float> padding;
  const float* factors;  // With LEVELS, each column of `out` is multiplied by its own, and rounded to 8 bits.
  void* out;
  int batches, heads, heads_per_key, queries, keys, low, high;
  float scale;
};

struct Place {
  int batch, head, key_head, row;
  int begin, end;   // The keys that are not padding.
  int first, last;  // The keys to visit, `last` excluded. There is at least one.
  bool is_literal;  // Whether every key is visited, with `padding` applied as it is.
};

__device__ inline void narrow_to_band(const Problem& p, Place& at, int rows) {
  const int last_row = min(at.row + rows, p.queries) - 1;
  at.first = BANDED ? max(at.begin, at.row + p.low) : at.begin;
  at.last = BANDED ? min(at.end, last_row + p.high + 1) : at.end;
  at.first = min(at.first, p.keys - 1) & ~7;  // Which keeps loads of the bias aligned.
  at.last = max(at.last, at.first + 1);
}

// The place of a block that takes ROWS queries of each of HEADS heads. `head` is the first.
template <int ROWS, int HEADS = 1>
__device__ Place place_of(const Problem& p, int block) {
  const int tiles = (p.queries + ROWS - 1) / ROWS, all_heads = p.batches * p.heads / HEADS;
  // Causal tiles differ in cost, so the longest start first.
  const int tile = BANDED ? tiles - 1 - block / all_heads : block % tiles;
  const int which = (BANDED ? block % all_heads : block / tiles) * HEADS, head = which % p.heads;
  Place at{which / p.heads, head, head / p.heads_per_key, tile * ROWS, 0, p.keys, 0, p.keys, PADDED};
  if (BANDED && !PADDED) narrow_to_band(p, at, ROWS);
  return at;
}

// Turns `padding` into lengths, if it is 0 on one run of keys and swallows all other scores, and
// each of the block's queries sees a key of that run. The block's first THREADS threads call it.
template <int ROWS, int THREADS>
__device__ void find_lengths(const Problem& p, Place& at) {
#if __CUDA_ARCH__ >= 800
  if constexpr (PADDED) {
    __shared__ int3 of_warp[THREADS / 32];
    const float* padding = p.padding.of(at.batch, at.head);
    int begin = p.keys, end = 0, zeros = 0;
    bool is_odd = false;
#pragma unroll 4
    for (int key = threadIdx.x; key < p.keys; key += THREADS) {
      const float inside = padding[key * p.padding.column];
      const float outside = BANDED ? padding[p.padding.row + key * p.padding.column] : SWALLOWS;
      if (inside == 0) begin = min(begin, key), end = key + 1, ++zeros;
      is_odd |= !((inside == 0 || inside <= SWALLOWS) && outside <= SWALLOWS);
    }
    begin = __reduce_min_sync(WHOLE_WARP, begin), end = __reduce_max_sync(WHOLE_WARP, end);
    zeros = __reduce_add_sync(WHOLE_WARP, zeros);
    if (__any_sync(WHOLE_WARP, is_odd)) begin = -1;
    if (lane() == 0) of_warp[threadIdx.x / 32] = {begin, end, zeros};
    asm volatile("bar.sync %0, %1;" ::"n"(LENGTHS_BARRIER), "n"(THREADS) : "memory");
    zeros = 0;
    for (const int3 warp : of_warp) begin = min(begin, warp.x), end = max(end, warp.y), zeros += warp.z;
    const int last_row = min(at.row + ROWS, p.queries) - 1;
    const bool all_see = !BANDED || (at.row + p.high >= begin && last_row + p.low < end);
    if (begin < 0 || !zeros || zeros != end - begin || !all_see) return;
    at.begin = begin, at.end = end, at.is_literal = false;
    narrow_to_band(p, at, ROWS);
  }
#endif
}

__device__ inline float biased(float score, float bias) {
  if (MASK == REPLACE) return bias != 0 ? bias : score;
  if (sizeof(BIAS) == 4 || fabsf(bias) < 1024) return score + bias;
  BIAS sum;  // A downcast graph's mask swallows its scores, which shows in a fully masked row.
  store(sum, score + bias);
  return upcast(sum);
}

__device__ inline bool is_in_band(const Problem& p, int row, int key) {
  return !BANDED || (key - row >= p.low && key - row <= p.high);
}

// A score with the band and the padding applied, for a key below `p.keys`.
__device__ inline float masked(const Problem& p, const float* padding, float score, int row, int key) {
  const bool is_inside = is_in_band(p, row, key);
  if (!PADDED) return is_inside ? score : -infinity();
  const float given = padding[(is_inside ? 0 : p.padding.row) + key * p.padding.column];
  return is_inside ? score + given : given;
}

__device__ inline float normaliser(float sum) { return ZERO_EMPTY_ROWS && sum == 0 ? 0 : __fdividef(1, sum); }

__device__ inline long long index_of(const Problem& p, int batch, int row, int head, int x) {
  return (((long long)batch * p.queries + row) * p.heads + head) * D + x;
}

__device__ inline void write_one(const Problem& p, int batch, int row, int head, int x, float y) {
  const long long at = index_of(p, batch, row, head, x);
  if constexpr (LEVELS) static_cast<unsigned char*>(p.out)[at] = to_levels<LEVELS>(y * p.factors[head * D + x], 0);
  else store(static_cast<T*>(p.out)[at], y);
}

// Column `x`, which is even, and the next if there is one.
__device__ inline void write_two(const Problem& p, int batch, int row, int head, int x, float a, float b) {
  const long long at = index_of(p, batch, row, head, x) / 2;
  if constexpr (D % 2) {
    write_one(p, batch, row, head, x, a);
    if (x + 1 < D) write_one(p, batch, row, head, x + 1, b);
  } else if constexpr (LEVELS) {
    const float2 by = __ldg(reinterpret_cast<const float2*>(p.factors + head * D + x));
    static_cast<unsigned short*>(p.out)[at] = to_levels<LEVELS>(a * by.x, b * by.y);
  } else {
    static_cast<unsigned*>(p.out)[at] = pair<T>(a, b);
  }
}
