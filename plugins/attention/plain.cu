// Attention without tensor cores, for FP32 and for sm_75.
// Tiling: a block takes 32 queries, and four lanes share each, a quarter of its columns each.
// Pipeline: none; keys and values pass through shared memory a tile at a time.
#include "problem.cuh"

struct Tile {
  static constexpr int PART = (D + 3) / 4, KEYS = 16;
};

KERNEL(128) attend(const __grid_constant__ Problem p) {
  __shared__ float keys[Tile::KEYS][4 * Tile::PART], values[Tile::KEYS][4 * Tile::PART];
  const Place at = place_of<32>(p, blockIdx.x);
  const int quarter = threadIdx.x % 4;
  const long long row = at.row + threadIdx.x / 4, read = row < p.queries ? row : 0;
  const T* q = p.q.of(at.batch, at.head) + read * p.q.row;
  const T *k = p.k.of(at.batch, at.key_head), *v = p.v.of(at.batch, at.key_head);
  const BIAS* bias = p.bias.of(at.batch, at.head) + read * p.bias.row;

  float query[Tile::PART], sums[Tile::PART] = {}, peak = -infinity(), total = 0;
#pragma unroll
  for (int i = 0; i < Tile::PART; ++i) query[i] = 4 * i + quarter < D ? upcast(q[4 * i + quarter]) : 0;

  for (int first = at.first; first < at.last; first += Tile::KEYS) {
    __syncthreads();
    for (int i = threadIdx.x; i < Tile::KEYS * 4 * Tile::PART; i += 128) {
      const int n = i / (4 * Tile::PART), x = i % (4 * Tile::PART);
      const long long key = first + n;
      keys[n][x] = key < p.keys && x < D ? upcast(k[key * p.k.row + x]) : 0;
      values[n][x] = key < p.keys && x < D ? upcast(v[key * p.v.row + x]) : 0;
    }
    __syncthreads();
    for (int n = 0; n < min(Tile::KEYS, p.keys - first); ++n) {
      float score = 0;
#pragma unroll
      for (int i = 0; i < Tile::PART; ++i) score += query[i] * keys[n][4 * i + quarter];
      score += __shfl_xor_sync(WHOLE_WARP, score, 1);
      score = (score + __shfl_xor_sync(WHOLE_WARP, score, 2)) * p.scale;
      if (MASK != NO_MASK) score = biased(score, upcast(bias[(first + n) * p.bias.column]));
      score = masked(p, p.padding.of(at.batch, at.head), score, row, first + n);
      const float top = fmaxf(peak, score), base = top == -infinity() ? 0 : top;
      const float fade = expf(peak - base), weight = expf(score - base);
      peak = top, total = total * fade + weight;
#pragma unroll
      for (int i = 0; i < Tile::PART; ++i) sums[i] = sums[i] * fade + weight * values[n][4 * i + quarter];
    }
  }
  if (row >= p.queries) return;
#pragma unroll
  for (int i = 0; i < Tile::PART; ++i)
    if (4 * i + quarter < D) write_one(p, at.batch, row, at.head, 4 * i + quarter, sums[i] * normaliser(total));
}
