// Each of four warps takes 16 queries. Values load while scores are made, and keys while they are used.
#include "softmax.cuh"

constexpr int COLUMNS = (D + 15) / 16 * 16, PITCH = COLUMNS + 8;  // The 8 spreads rows over the banks.
using Tile = T[64][PITCH];

__device__ void load(Tile& tile, const T* head, long long stride, int first, int rows) {
  constexpr int WIDTH = D % 8 ? 1 : 8;
  for (int i = threadIdx.x; i < 64 * COLUMNS / WIDTH; i += 128) {
    const int row = i / (COLUMNS / WIDTH), x = i % (COLUMNS / WIDTH) * WIDTH;
    const bool real = first + row < rows && x < D;
    const T* source = real ? head + (first + row) * stride + x : head;
    if constexpr (WIDTH == 8) copy_async(shared_address(&tile[row][x]), source, real);
    else tile[row][x] = real ? *source : T{};
  }
  commit_copies();
}

KERNEL(128) attend(const __grid_constant__ Problem p) {
  __shared__ alignas(16) Tile keys, values;
  Place at = place_of_block<64>(p);
  const T *k = p.k.of(at.batch, at.key_head), *v = p.v.of(at.batch, at.key_head);
  load(values, p.q.of(at.batch, at.head), p.q.row, at.row, p.queries);
  find_lengths<64, 128>(p, at);
  load(keys, k, p.k.row, at.first, p.keys);
  await_copies<1>();
  __syncthreads();
  unsigned queries[COLUMNS / 16][4], b[4];
#pragma unroll
  for (int x = 0; x < COLUMNS; x += 16)
    load_matrices<false>(queries[x / 16], shared_address(&values[threadIdx.x / 32 * 16 + lane() % 16][x + lane() / 16 * 8]));

  float sums[COLUMNS / 2] = {};
  Softmax softmax(p, at);
  for (int first = at.first; first < at.last; first += 64) {
    await_copies<0>();
    __syncthreads();
    load(values, v, p.v.row, first, p.keys);
    float scores[32] = {};
#pragma unroll
    for (int x = 0; x < COLUMNS; x += 16)
#pragma unroll
      for (int n = 0; n < 64; n += 16) {
        load_matrices<false>(b, shared_address(&keys[n + lane() % 8 + lane() / 16 * 8][x + (lane() & 8)]));
        multiply<T>(scores + n / 2, queries[x / 16], b);
        multiply<T>(scores + n / 2 + 4, queries[x / 16], b + 2);
      }
    await_copies<0>();
    __syncthreads();
    if (first + 64 < at.last) load(keys, k, p.k.row, first + 64, p.keys);

    unsigned weights[16];
    softmax.weigh(scores, p, first);
    softmax.rescale(sums);
    narrow(scores, weights);
#pragma unroll
    for (int n = 0; n < 64; n += 16)
#pragma unroll
      for (int x = 0; x < COLUMNS; x += 16) {
        load_matrices<true>(b, shared_address(&values[n + lane() % 16][x + lane() / 16 * 8]));
        multiply<T>(sums + x / 2, weights + n / 4, b);
        multiply<T>(sums + x / 2 + 4, weights + n / 4, b + 2);
      }
  }
  softmax.finish(sums);

#pragma unroll
  for (int i = 0; i < COLUMNS / 2; i += 2) {
    const int row = softmax.row(i / 2 % 2), x = i / 4 * 8 + lane() % 4 * 2;
    if (row >= p.queries || x >= D) continue;
    T* target = p.out + (((long long)at.batch * p.queries + row) * p.heads + at.head) * D + x;
    if constexpr (D % 2 == 0) {
      *reinterpret_cast<unsigned*>(target) = pair<T>(sums[i], sums[i + 1]);
    } else {
      store(target[0], sums[i]);
      if (x + 1 < D) store(target[1], sums[i + 1]);
    }
  }
}
