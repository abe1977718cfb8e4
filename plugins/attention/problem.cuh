// What all three kernels are told. A block takes ROWS queries of one head.
#pragma once
#include "common.cuh"

enum { NO_MASK, ADD, REPLACE };
constexpr float LOG2_E = 1.44269504f;

template <class E>
struct Strided {
  const E* data;
  int batch, head, row, column;

  __device__ const E* of(int b, int h) const { return data + (long long)b * batch + (long long)h * head; }
};

struct Problem {
  Strided<T> q, k, v;
  Strided<BIAS> bias;
  T* out;
  int batches, heads, heads_per_key, queries, keys;
  float scale;
};

struct Place { int batch, head, key_head, row, keys; };

template <int ROWS>
__device__ Place place_of_block(const Problem& p) {
  const int tiles = (p.queries + ROWS - 1) / ROWS, all_heads = p.batches * p.heads, block = blockIdx.x;
  // Causal tiles differ in cost, so the longest start first.
  const int tile = CAUSAL ? tiles - 1 - block / all_heads : block % tiles;
  const int which = CAUSAL ? block % all_heads : block / tiles, head = which % p.heads;
  const int keys = CAUSAL ? min(p.keys, (tile + 1) * ROWS) : p.keys;
  return {which / p.heads, head, head / p.heads_per_key, tile * ROWS, keys};
}

__device__ inline float biased(float score, float bias) {
  if (MASK == REPLACE) return bias != 0 ? bias : score;
  if (sizeof(BIAS) == 4 || fabsf(bias) < 1024) return score + bias;
  BIAS sum;  // A narrow graph's mask swallows its scores, which shows in a fully masked row.
  store(sum, score + bias);
  return widen(sum);
}

__device__ inline float normaliser(float sum) { return ZERO_EMPTY_ROWS && sum == 0 ? 0 : 1 / sum; }
