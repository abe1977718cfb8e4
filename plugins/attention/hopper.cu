// Flash attention with wgmma and TMA.
// Tiling: each of GROUPS warpgroups takes 64 queries, and walks the keys KEYS at a time.
// Pipeline: TMA fills a ring of STAGES. Step n multiplies by key tile n and by value tile n - 1, so that one tile's
//   softmax hides the other product, and the warpgroups take the tensor cores in turn.
// Requires: sm_90a, a 16-bit T, and D a multiple of 8.
#include "../hopper.cuh"
#include "softmax.cuh"

// A tile is stored as PANELS swizzled panels of COLUMNS each. TMA pads with zeros.
struct Tile {
  static constexpr int QUERIES = 64, ROW = 2 * COLUMNS, PANELS = (D + COLUMNS - 1) / COLUMNS;
  static constexpr int QUERY_BYTES = QUERIES * ROW * PANELS, BYTES = KEYS * ROW * PANELS;
};
enum NamedBarrier { TENSOR_CORE_TURN = 1, EPILOGUE = 4 };  // Plus the warpgroup's number.

extern "C" __global__ void __launch_bounds__(128 * GROUPS, BLOCKS)
    attend(const __grid_constant__ Problem p, MAP q, MAP k, MAP v, MAP out) {
  __shared__ unsigned long long barriers[2 * STAGES];
  const int group = __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0);
  const unsigned queries = shared_tiles(), stages = queries + GROUPS * Tile::QUERY_BYTES;
  const unsigned own = queries + group * Tile::QUERY_BYTES;
  Place at = place_of_block<Tile::QUERIES * GROUPS>(p);
  const bool is_loader = threadIdx.x == 128 * (GROUPS - 1);
  const int key_batch = p.k.batch ? at.batch : 0;
  int tiles;

  const auto full = [&](int step) { return shared_address(barriers + step % STAGES); };
  const auto empty = [&](int step) { return full(step) + 8 * STAGES; };
  const auto stage = [&](int step) { return stages + step % STAGES * 2 * Tile::BYTES; };
  const auto load = [&](int step) {
    const int bytes = (step < tiles ? Tile::BYTES : 0) + (step ? Tile::BYTES : GROUPS * Tile::QUERY_BYTES);
    mbarrier_expect_tx(full(step), bytes);
    for (int panel = 0; panel < Tile::PANELS; ++panel) {
      const unsigned target = stage(step) + panel * KEYS * Tile::ROW, barrier = full(step);
      const int x = panel * COLUMNS;
      if (step < tiles) tma_load(target, k, barrier, x, at.first + step * KEYS, at.key_head, key_batch);
      if (step) tma_load(target + Tile::BYTES, v, barrier, x, at.first + (step - 1) * KEYS, at.key_head, key_batch);
      else
        for (int g = 0; g < GROUPS; ++g)
          tma_load(queries + g * Tile::QUERY_BYTES + panel * Tile::QUERIES * Tile::ROW, q, barrier, x,
                   at.row + Tile::QUERIES * g, at.head, at.batch);
    }
  };

  if (is_loader) {
    prefetch(q), prefetch(k), prefetch(v), prefetch(out);
    for (int s = 0; s < STAGES; ++s) mbarrier_init(full(s), 1), mbarrier_init(empty(s), 4 * GROUPS);
    fence_async_proxy();
  }
  __syncthreads();
  asm volatile("griddepcontrol.wait;" ::: "memory");
  find_lengths<Tile::QUERIES * GROUPS, 128 * GROUPS>(p, at);
  tiles = (at.last - at.first + KEYS - 1) / KEYS;
  if (is_loader)
    for (int step = 0; step < STAGES && step <= tiles; ++step) load(step);

  float scores[KEYS / 2], sums[Tile::PANELS * COLUMNS / 2] = {};
  unsigned weights[KEYS / 4];
  Softmax softmax(p, at);

  const auto start_scores = [&](int step) {
    const auto a = wgmma_descriptor<Tile::ROW>(own), b = wgmma_descriptor<Tile::ROW>(stage(step));
    wgmma_fence();
    wgmma_ss<T, false>(scores, a, b);
#pragma unroll
    for (int x = 16; x < D; x += 16) {
      const int panel = x / COLUMNS, within = x % COLUMNS * 2;
      wgmma_ss<T, true>(scores, a + (panel * Tile::QUERIES * Tile::ROW + within) / 16,
                        b + (panel * KEYS * Tile::ROW + within) / 16);
    }
    wgmma_commit();
  };
  const auto start_sums = [&](int step) {
    const auto b = wgmma_descriptor<Tile::ROW>(stage(step) + Tile::BYTES, KEYS * Tile::ROW);
    pin(sums);
    wgmma_fence();
#pragma unroll
    for (int n = 0; n < KEYS / 16; ++n) wgmma_rs<T>(sums, weights + 4 * n, b + n * Tile::ROW);
    wgmma_commit();
  };

  mbarrier_wait(full(0), 0);
  start_scores(0);
  wgmma_wait<0>(), pin(scores);
  if (lane() == 0) mbarrier_arrive(empty(0));
  softmax.weigh(scores, p, at.first);
  downcast(scores, weights);

  // The groups take the tensor cores in turn, so that some multiply while others exponentiate.
  constexpr bool TURNS = GROUPS > 1;
  if (TURNS && group == GROUPS - 1 && tiles > 1) barrier_arrive(TENSOR_CORE_TURN, 256);
  for (int step = 1; step < tiles; ++step) {
    mbarrier_wait(full(step), step / STAGES);
    if (TURNS) barrier_sync(TENSOR_CORE_TURN + group, 256);
    start_scores(step);
    start_sums(step);
    if (TURNS && (group < GROUPS - 1 || step < tiles - 1)) barrier_arrive(TENSOR_CORE_TURN + (group + 1) % GROUPS, 256);
    if (is_loader && step - 1 + STAGES <= tiles) {
      mbarrier_wait(empty(step - 1), (step - 1) / STAGES);
      load(step - 1 + STAGES);
    }
    __syncwarp();
    wgmma_wait<1>(), pin(scores);
    softmax.weigh(scores, p, at.first + step * KEYS);
    pin(scores);
    wgmma_wait<0>(), pin(sums);
    if (lane() == 0) mbarrier_arrive(empty(step));
    softmax.rescale(sums);
    downcast(scores, weights);
  }
  mbarrier_wait(full(tiles), tiles / STAGES);
  start_sums(tiles);
  wgmma_wait<0>(), pin(sums);
  // Not sooner: the next kernel's blocks would crowd onto the few processors that have room.
  asm volatile("griddepcontrol.launch_dependents;");
  softmax.finish(sums);

  unsigned results[Tile::PANELS * COLUMNS / 4];  // They leave through the place where the queries were.
  downcast(sums, results);
  barrier_sync(EPILOGUE + group, 128);
  const int row = threadIdx.x % 128 / 32 * 16 + lane() % 16;
#pragma unroll
  for (int x = 0; x < D; x += 16) {
    const unsigned within = swizzled<Tile::ROW>(row * Tile::ROW + x % COLUMNS * 2 + lane() / 16 * 16),
                   *r = results + x / 4;
    stmatrix(own + x / COLUMNS * Tile::QUERIES * Tile::ROW + within, r[0], r[1], r[2], r[3]);
  }
  fence_async_proxy();
  barrier_sync(EPILOGUE + group, 128);
  if (threadIdx.x % 128 == 0) {
    for (int panel = 0; panel < Tile::PANELS; ++panel)
      tma_store(own + panel * Tile::QUERIES * Tile::ROW, out, panel * COLUMNS, at.row + Tile::QUERIES * group, at.head,
                at.batch);
    tma_store_wait();
  }
}
