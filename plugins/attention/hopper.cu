// Flash attention with wgmma and TMA, in small blocks of which BLOCKS share a processor.
// Tiling: a block is one warpgroup, which takes 64 queries, and walks the keys KEYS at a time.
// Pipeline: TMA fills a ring of STAGES. Step n multiplies by key tile n and by value tile n - 1. One block's softmax
//   runs while the others multiply.
// Requires: sm_90a, a 16-bit T, and D a multiple of 8.
#include "warpgroup.cuh"

extern "C" __global__ void __launch_bounds__(128, BLOCKS)
    attend(const __grid_constant__ Problem p, MAP q, MAP k, MAP v, MAP out) {
  __shared__ unsigned long long barriers[2 * STAGES];
  const unsigned queries = shared_tiles();
  const bool loads = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0) == 0;
  Place at = place_of<Tile::QUERIES>(p, blockIdx.x);
  const int key_batch = p.k.batch ? at.batch : 0;
  Walk walk(at);

  const auto full = [&](int step) { return shared_address(barriers + step % STAGES); };
  const auto empty = [&](int step) { return full(step) + 8 * STAGES; };
  const auto stage = [&](int step) { return queries + Tile::QUERY_BYTES + step % STAGES * 2 * Tile::BYTES; };
  const auto load = [&](int step) {
    const bool has_keys = !step || step < walk.tiles;
    mbarrier_expect_tx(full(step), has_keys * Tile::BYTES + (step ? Tile::BYTES : Tile::QUERY_BYTES));
    if (has_keys) load_tile<KEYS>(stage(step), k, full(step), walk.key(step), at.key_head, key_batch);
    if (step) load_tile<KEYS>(stage(step) + Tile::BYTES, v, full(step), walk.key(step - 1), at.key_head, key_batch);
    else load_queries(queries, q, full(0), at);
  };

  if (threadIdx.x == 0) {
    prefetch(q), prefetch(k), prefetch(v), prefetch(out);
    for (int s = 0; s < STAGES; ++s) mbarrier_init(full(s), 1), mbarrier_init(empty(s), 4);
    fence_async_proxy();
  }
  __syncthreads();
  asm volatile("griddepcontrol.wait;" ::: "memory");
  Rows softmax(p, at);
  Bias<KEYS / 2> bias;
  const auto start = [&] {
    if (loads && elect_one()) load(0);
    bias = softmax.fetch_bias<KEYS / 2>(p, walk.first);
  };
  if (FIRST_TILE_IS_KNOWN) start();
  find_lengths<Tile::QUERIES, 128>(p, at);
  walk = Walk(at);
  if (!FIRST_TILE_IS_KNOWN) start();
  const int tiles = walk.tiles;
  if (loads && elect_one())
    for (int step = 1; step < STAGES && step <= tiles; ++step) load(step);
  __syncwarp();

  Scores scores;
  Weights weights;
  Output sums = {};
  mbarrier_wait(full(0), 0);
  start_scores(scores, queries, stage(0));
  wgmma_wait<0>(), pin(scores);
  if (lane() == 0) mbarrier_arrive(empty(0));
  softmax.weigh(scores, p, walk.first, bias);
  downcast(scores, weights);
  for (int step = 1; step < tiles; ++step) {
    mbarrier_wait(full(step), step / STAGES);
    start_scores(scores, queries, stage(step));
    start_sums(sums, weights, stage(step) + Tile::BYTES);
    if (loads && step - 1 + STAGES <= tiles) {
      mbarrier_wait(empty(step - 1), (step - 1) / STAGES);
      if (elect_one()) load(step - 1 + STAGES);
    }
    __syncwarp();
    wgmma_wait<1>(), pin(scores);
    softmax.weigh(scores, p, walk.key(step));
    pin(scores);
    wgmma_wait<0>(), pin(sums);
    if (lane() == 0) mbarrier_arrive(empty(step));
    softmax.rescale(sums);
    downcast(scores, weights);
  }
  mbarrier_wait(full(tiles), tiles / STAGES);
  start_sums(sums, weights, stage(tiles) + Tile::BYTES);
  wgmma_wait<0>(), pin(sums);
  // Not sooner: the next kernel's blocks would crowd onto the few processors that have room.
  asm volatile("griddepcontrol.launch_dependents;");
  softmax.finish(sums);

  __syncthreads();  // The results leave through the place where the queries were.
  store_rows(softmax, sums, p, queries, out);
  if (lane() == 0) tma_store_wait();
}
