// Flash attention with mma.sync.
// Tiling: each of four warps takes 16 queries, and walks the keys 64 at a time.
// Pipeline: cp.async loads the values while the scores are made, and the next keys while they are used.
// Requires: sm_80 and a 16-bit T.
#include "rows.cuh"

struct Tile {
  static constexpr int ROWS = 64, COLUMNS = (D + 15) / 16 * 16, PITCH = COLUMNS + 8;  // 8 avoids bank conflicts.
};
using Shared = T[Tile::ROWS][Tile::PITCH];

__device__ void load(Shared& tile, const T* head, long long stride, int first, int rows) {
  constexpr int WIDTH = D % 8 ? 1 : 8;
  for (int i = threadIdx.x; i < Tile::ROWS * Tile::COLUMNS / WIDTH; i += 128) {
    const int row = i / (Tile::COLUMNS / WIDTH), x = i % (Tile::COLUMNS / WIDTH) * WIDTH;
    const bool real = first + row < rows && x < D;
    const T* source = real ? head + (first + row) * stride + x : head;
    if constexpr (WIDTH == 8) cp_async(shared_address(&tile[row][x]), source, real);
    else tile[row][x] = real ? *source : T{};
  }
  cp_async_commit();
}

KERNEL(128) attend(const __grid_constant__ Problem p) {
  extern __shared__ uint4 memory[];
  Shared &keys = reinterpret_cast<Shared*>(memory)[0], &values = reinterpret_cast<Shared*>(memory)[1];
  Place at = place_of<Tile::ROWS>(p, blockIdx.x);
  const T *k = p.k.of(at.batch, at.key_head), *v = p.v.of(at.batch, at.key_head);
  load(values, p.q.of(at.batch, at.head), p.q.row, at.row, p.queries);
  find_lengths<Tile::ROWS, 128>(p, at);
  load(keys, k, p.k.row, at.first, p.keys);
  cp_async_wait<1>();
  __syncthreads();
  unsigned queries[Tile::COLUMNS / 16][4], b[4];
#pragma unroll
  for (int x = 0; x < Tile::COLUMNS; x += 16)
    ldmatrix<false>(queries[x / 16], shared_address(&values[threadIdx.x / 32 * 16 + lane() % 16][x + lane() / 16 * 8]));

  float sums[Tile::COLUMNS / 2] = {};
  Rows softmax(p, at);
  for (int first = at.first; first < at.last; first += Tile::ROWS) {
    cp_async_wait<0>();
    __syncthreads();
    load(values, v, p.v.row, first, p.keys);
    float scores[32] = {};
#pragma unroll
    for (int x = 0; x < Tile::COLUMNS; x += 16)
#pragma unroll
      for (int n = 0; n < Tile::ROWS; n += 16) {
        ldmatrix<false>(b, shared_address(&keys[n + lane() % 8 + lane() / 16 * 8][x + (lane() & 8)]));
        mma<T>(scores + n / 2, queries[x / 16], b);
        mma<T>(scores + n / 2 + 4, queries[x / 16], b + 2);
      }
    cp_async_wait<0>();
    __syncthreads();
    if (first + Tile::ROWS < at.last) load(keys, k, p.k.row, first + Tile::ROWS, p.keys);

    unsigned weights[16];
    softmax.weigh(scores, p, first);
    softmax.rescale(sums);
    downcast(scores, weights);
#pragma unroll
    for (int n = 0; n < Tile::ROWS; n += 16)
#pragma unroll
      for (int x = 0; x < Tile::COLUMNS; x += 16) {
        ldmatrix<true>(b, shared_address(&values[n + lane() % 16][x + lane() / 16 * 8]));
        mma<T>(sums + x / 2, weights + n / 4, b);
        mma<T>(sums + x / 2 + 4, weights + n / 4, b + 2);
      }
  }
  softmax.finish(sums);
  softmax.write(sums, p);
}
