// Attention of a few queries to many keys, as after a cache. Its time is that of reading the keys and values once.
// Tiling: a block takes 16 rows, which are the queries of all the heads that share a key head, and one of `splits`
//   parts of the keys. Its WARPS warps take 16 keys at a time in turn. With several parts, `combine` adds them up.
// Pipeline: each warp has a ring of STAGES, which it fills with cp.async.
// Requires: sm_80, a 16-bit T, and D a multiple of 8.
#include "softmax.cuh"

constexpr int WIDTH = (D + 15) / 16 * 16, PITCH = WIDTH + 8;  // 8 avoids bank conflicts.
constexpr int LONGEST_SCAN = 8192;  // Beyond so many keys, each block's reading all the padding costs too much.
using Tile = T[16][PITCH];

// A row's weighted values over some of the keys.
struct alignas(16) Part {
  float sums[WIDTH], peak, total, unused[2];
};

// A block's rows, and where each belongs.
struct Group {
  int batch, key_head, first, count;

  __device__ Group(const Problem& p, int number) {
    const int rows = p.heads_per_key * p.queries, tiles = (rows + 15) / 16, key_heads = p.heads / p.heads_per_key;
    batch = number / tiles / key_heads, key_head = number / tiles % key_heads;
    first = number % tiles * 16, count = min(rows - first, 16);
  }
  __device__ int head(const Problem& p, int row) const {
    return key_head * p.heads_per_key + (first + row) / p.queries;
  }
  __device__ int query(const Problem& p, int row) const { return (first + row) % p.queries; }
};

// Columns `x` and the next of the sum of `count` parts, which lie `step` apart, and its peak and total.
__device__ inline float4 merged(const Part* parts, int step, int count, int x) {
  float4 sum{0, 0, -infinity(), 0};
#pragma unroll 8
  for (int n = 0; n < count; ++n) {
    const Part& part = parts[n * step];
    const float2 two = *reinterpret_cast<const float2*>(part.sums + x);
    const float top = fmaxf(sum.z, part.peak), base = top == -infinity() ? 0 : top;
    const float fade = power_of_two((sum.z - base) * LOG2_E), weight = power_of_two((part.peak - base) * LOG2_E);
    sum = {sum.x * fade + two.x * weight, sum.y * fade + two.y * weight, top, sum.w * fade + part.total * weight};
  }
  return sum;
}

__device__ inline void keep(Part& part, int x, float4 sum) {
  *reinterpret_cast<float2*>(part.sums + x) = {sum.x, sum.y};
  if (x == 0) part.peak = sum.z, part.total = sum.w;
}

__device__ inline void finish(const Problem& p, const Group& group, int row, int x, float4 sum) {
  const float factor = normaliser(sum.w);
  write_two(p, group.batch, group.query(p, row), group.head(p, row), x, sum.x * factor, sum.y * factor);
}

__device__ inline void load(Tile& tile, const T* head, long long stride, int first, int last) {
#pragma unroll
  for (int n = 0; n < WIDTH / 16; ++n) {
    const int i = 32 * n + lane(), row = i / (WIDTH / 8), x = i % (WIDTH / 8) * 8;
    const bool real = first + row < last && x < D;
    cp_async(shared_address(&tile[row][x]), real ? head + (first + row) * stride + x : head, real);
  }
}

KERNEL(32 * WARPS) attend(const __grid_constant__ Problem p, Part* parts, int splits) {
  extern __shared__ uint4 memory[];
  const int warp = threadIdx.x / 32;
  const Group group(p, blockIdx.x / splits);
  Tile(&ring)[STAGES][2] = reinterpret_cast<Tile(*)[STAGES][2]>(memory)[warp];
  const int rows[] = {min(lane() / 4, group.count - 1), min(lane() / 4 + 8, group.count - 1)};
  const int heads[] = {group.head(p, rows[0]), group.head(p, rows[1])};
  const int queries[] = {group.query(p, rows[0]), group.query(p, rows[1])};
  pdl_wait();

  unsigned q[WIDTH / 4], b[4];
#pragma unroll
  for (int i = 0; i < WIDTH / 4; ++i) {
    const T* own = p.q.of(group.batch, heads[i % 2]) + (long long)queries[i % 2] * p.q.row;
    q[i] = i / 2 * 8 < D ? *reinterpret_cast<const unsigned*>(own + i / 2 * 8 + lane() % 4 * 2) : 0;
  }
  Place at{group.batch, 0, group.key_head, 0, 0, p.keys, 0, p.keys, PADDED};
  if (BANDED && !PADDED) narrow_to_band(p, at, p.queries);
  if (PADDED && !p.padding.head && (WINDOWED || p.keys <= LONGEST_SCAN)) find_lengths<1 << 20, 32 * WARPS>(p, at);
  const int each = (at.last - at.first + 16 * splits - 1) / (16 * splits) * 16;
  const int start = at.first + blockIdx.x % splits * each, last = min(start + each, at.last);
  const auto fetch = [&](int step) {
    if (const int first = start + 16 * (step * WARPS + warp); first < last) {
      load(ring[step % STAGES][0], p.k.of(at.batch, at.key_head), p.k.row, first, last);
      load(ring[step % STAGES][1], p.v.of(at.batch, at.key_head), p.v.row, first, last);
    }
    cp_async_commit();
  };

  float sums[WIDTH / 2] = {};
  Softmax softmax;
  for (int step = 0; step < STAGES - 1; ++step) fetch(step);
  for (int step = 0, first = start + 16 * warp; first < last; ++step, first += 16 * WARPS) {
    __syncwarp();
    fetch(step + STAGES - 1);
    cp_async_wait<STAGES - 1>();
    __syncwarp();
    const Tile &keys = ring[step % STAGES][0], &values = ring[step % STAGES][1];
    float scores[8] = {};
#pragma unroll
    for (int x = 0; x < WIDTH; x += 16) {
      ldmatrix<false>(b, shared_address(&keys[lane() % 8 + lane() / 16 * 8][x + (lane() & 8)]));
      mma<T>(scores, q + x / 4, b), mma<T>(scores + 4, q + x / 4, b + 2);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int key = first + i / 4 * 8 + lane() % 4 * 2 + i % 2, held = min(key, p.keys - 1);
      const int head = heads[i / 2 % 2], query = queries[i / 2 % 2];
      float score = scores[i] * p.scale;
      if (MASK != NO_MASK)
        score = biased(score, upcast(p.bias.of(at.batch, head)[(long long)query * p.bias.row + held * p.bias.column]));
      if (at.is_literal) score = masked(p, p.padding.of(at.batch, head), score, query, held);
      else if (key < at.begin || !is_in_band(p, query, key)) score = -infinity();
      scores[i] = key < last ? score : -infinity();
    }
    unsigned weights[4];
    softmax.exponentiate(scores, p, true);
    softmax.rescale(sums);
    downcast(scores, weights);
#pragma unroll
    for (int x = 0; x < WIDTH; x += 16) {
      ldmatrix<true>(b, shared_address(&values[lane() % 16][x + lane() / 16 * 8]));
      mma<T>(sums + x / 2, weights, b), mma<T>(sums + x / 2 + 4, weights, b + 2);
    }
  }

  __syncthreads();
  Part* of_warps = reinterpret_cast<Part*>(memory);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    Part& own = of_warps[16 * warp + lane() / 4 + 8 * r];
    const float total = softmax.total(r);
    if (lane() % 4 == 0) own.peak = softmax.peak[r], own.total = total;
#pragma unroll
    for (int i = 2 * r; i < WIDTH / 2; i += 4)
      *reinterpret_cast<float2*>(own.sums + i / 4 * 8 + lane() % 4 * 2) = {sums[i], sums[i + 1]};
  }
  __syncthreads();
  for (int i = 2 * threadIdx.x; i < group.count * D; i += 64 * WARPS) {
    const int row = i / D, x = i % D;
    const float4 sum = merged(of_warps + row, 16, WARPS, x);
    if (splits == 1) finish(p, group, row, x, sum);
    else keep(parts[16 * blockIdx.x + row], x, sum);
  }
}

// A block takes one row of one group. Each quarter of it first adds up every fourth part.
KERNEL(512) combine(const __grid_constant__ Problem p, const Part* parts, int splits) {
  __shared__ Part quarters[4];
  const Group group(p, blockIdx.x);
  const int row = blockIdx.y, quarter = threadIdx.x / 128, x = threadIdx.x % 128 * 2;
  const bool is_real = row < group.count && x < D;
  pdl_wait();
  parts += 16 * (blockIdx.x * splits + quarter) + row;
  if (is_real) keep(quarters[quarter], x, merged(parts, 64, (splits + 3 - quarter) / 4, x));
  __syncthreads();
  if (is_real && !quarter) finish(p, group, row, x, merged(quarters, 1, 4, x));
}
