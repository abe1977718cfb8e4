// What a warpgroup does with its 64 queries on Hopper: both products, and storing the result.
#pragma once
#include "../gemm.cuh"
#include "rows.cuh"

// A tile is stored as PANELS swizzled panels of COLUMNS each. TMA pads with zeros.
struct Tile {
  static constexpr int QUERIES = 64, ROW = 2 * COLUMNS, PANELS = (D + COLUMNS - 1) / COLUMNS, WIDTH = PANELS * COLUMNS;
  static constexpr int QUERY_BYTES = QUERIES * ROW * PANELS, BYTES = KEYS * ROW * PANELS;
};
using Scores = float[KEYS / 2];
using Weights = unsigned[KEYS / 4];
using Output = float[Tile::WIDTH / 2];

// A block's warpgroups take the same rows of HEADS heads that share their keys, or else rows of one head.
constexpr int BLOCK_ROWS = Tile::QUERIES * GROUPS / HEADS;

__device__ inline Place place_of_group(Place at, int group) {
  at.head += group % HEADS, at.row += group / HEADS * Tile::QUERIES;
  return at;
}

// The first tile of keys is loaded before the padding has been read. The others skip what it hides.
constexpr bool FIRST_TILE_IS_KNOWN = !(PADDED && WINDOWED);

struct Walk {
  int first, second, tiles;

  Walk() = default;
  __device__ explicit Walk(const Place& at)
      : first(PADDED && FIRST_TILE_IS_KNOWN ? 0 : at.first),
        second(max(first + KEYS, at.first)),
        tiles(1 + max(at.last - second + KEYS - 1, 0) / KEYS) {}
  __device__ int key(int tile) const { return tile ? second + (tile - 1) * KEYS : first; }
};

template <int ROWS>
__device__ void load_tile(unsigned target, const TensorMap& map, unsigned barrier, int row, int head, int batch) {
#pragma unroll
  for (int panel = 0; panel < Tile::PANELS; ++panel)
    tma_load(target + panel * ROWS * Tile::ROW, map, barrier, panel * COLUMNS, row, head, batch);
}

__device__ inline void load_queries(unsigned target, const TensorMap& q, unsigned barrier, const Place& at) {
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    const Place own = place_of_group(at, group);
    load_tile<Tile::QUERIES>(target + group * Tile::QUERY_BYTES, q, barrier, own.row, own.head, own.batch);
  }
}

__device__ inline void start_scores(Scores& scores, unsigned queries, unsigned keys) {
  const auto a = wgmma_descriptor<Tile::ROW>(queries), b = wgmma_descriptor<Tile::ROW>(keys);
  wgmma_fence();
  wgmma_ss<T, false>(scores, a, b);
#pragma unroll
  for (int x = 16; x < D; x += 16) {
    const int panel = x / COLUMNS, within = x % COLUMNS * 2;
    wgmma_ss<T, true>(scores, a + (panel * Tile::QUERIES * Tile::ROW + within) / 16,
                      b + (panel * KEYS * Tile::ROW + within) / 16);
  }
  wgmma_commit();
}

// One instruction takes at most 128 columns.
template <int FROM = 0>
__device__ void add_values(Output& sums, const unsigned* weights, unsigned long long values) {
  constexpr int WIDTH = Tile::WIDTH - FROM < 128 ? Tile::WIDTH - FROM : 128;
  wgmma_rs<T>(reinterpret_cast<float (&)[WIDTH / 2]>(sums[FROM / 2]), weights, values + FROM * 2 * KEYS / 16);
  if constexpr (FROM + WIDTH < Tile::WIDTH) add_values<FROM + WIDTH>(sums, weights, values);
}

__device__ inline void start_sums(Output& sums, const Weights& weights, unsigned values) {
  const auto b = wgmma_descriptor<Tile::ROW>(values, KEYS * Tile::ROW);
  pin(sums);
  wgmma_fence();
#pragma unroll
  for (int n = 0; n < KEYS / 16; ++n) add_values(sums, weights + 4 * n, b + n * Tile::ROW);
  wgmma_commit();
}

// A warp gathers its levels in its part of `tile`, so as to store 16 bytes at a time.
__device__ inline void store_levels(const Rows& rows, const Output& sums, const Problem& p, unsigned tile) {
  const auto place = [&](int row, int x) {
    row += threadIdx.x % 128 / 32 * 16;
    return tile + x / COLUMNS * Tile::QUERIES * Tile::ROW + swizzled<Tile::ROW>(row * Tile::ROW + x % COLUMNS);
  };
#pragma unroll
  for (int x = 0; x < D; x += 8) {
    const float2 held = rows.factors[x / 64];
    const int holder = x % 64 / 2 + lane() % 4;
    const float a = __shfl_sync(WHOLE_WARP, held.x, holder), b = __shfl_sync(WHOLE_WARP, held.y, holder);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const unsigned short two = to_levels<LEVELS>(sums[x / 2 + 2 * r] * a, sums[x / 2 + 2 * r + 1] * b);
      asm volatile("st.shared.u16 [%0], %1;" ::"r"(place(lane() / 4 + 8 * r, x) + lane() % 4 * 2), "h"(two) : "memory");
    }
  }
  __syncwarp();
#pragma unroll
  for (int first = 0; first < D; first += 32) {
    const int row = (first + lane()) / (D / 16), x = (first + lane()) % (D / 16) * 16;
    if (row >= 16 || rows.first_row + row >= p.queries) continue;
    uint4 v;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z),
                                                              "=r"(v.w) : "r"(place(row, x)) : "memory");
    static_cast<uint4*>(p.out)[index_of(p, rows.at.batch, rows.first_row + row, rows.at.head, x) / 16] = v;
  }
}

// Each warp stores its 16 rows through its part of `tile`. Its first lane must call `tma_store_wait` later.
__device__ inline void store_rows(const Rows& rows, const Output& sums, const Problem& p, unsigned tile,
                                  const TensorMap& out) {
  if constexpr (LEVELS && D % 16 == 0) return store_levels(rows, sums, p, tile);
  if constexpr (LEVELS) return rows.write(sums, p);
  const Place& at = rows.at;
  unsigned results[Tile::WIDTH / 4];
  downcast(sums, results);
  const int first = threadIdx.x % 128 / 32 * 16, row = first + lane() % 16;
#pragma unroll
  for (int x = 0; x < D; x += 16) {
    const unsigned within = swizzled<Tile::ROW>(row * Tile::ROW + x % COLUMNS * 2 + lane() / 16 * 16),
                   *r = results + x / 4;
    stmatrix(tile + x / COLUMNS * Tile::QUERIES * Tile::ROW + within, r[0], r[1], r[2], r[3]);
  }
  fence_async_proxy();
  __syncwarp();
  if (lane() == 0)
    for (int panel = 0; panel < Tile::PANELS; ++panel)
      tma_store(tile + (panel * Tile::QUERIES + first) * Tile::ROW, out, panel * COLUMNS, at.row + first, at.head,
                at.batch);
}
