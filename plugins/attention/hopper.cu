// Flash attention with wgmma and TMA, in small blocks of which several share a processor.
// Tiling: each of GROUPS warpgroups takes 64 queries, and walks the keys KEYS at a time.
// Pipeline: TMA fills a ring of STAGES. Step n multiplies by key tile n and by value tile n - 1, so that one tile's
//   softmax hides the other product, and the warpgroups take the tensor cores in turn.
// Requires: sm_90a, a 16-bit T, and D a multiple of 8.
#include "warpgroup.cuh"

enum NamedBarrier { TENSOR_CORE_TURN = 2, EPILOGUE = 6 };  // Plus the warpgroup's number.

extern "C" __global__ void __launch_bounds__(128 * GROUPS, BLOCKS)
    attend(const __grid_constant__ Problem p, MAP q, MAP k, MAP v, MAP out) {
  __shared__ unsigned long long barriers[2 * STAGES];
  const int group = __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0);
  const unsigned queries = shared_tiles(), stages = queries + GROUPS * Tile::QUERY_BYTES;
  const unsigned own = queries + group * Tile::QUERY_BYTES;
  Place block = place_of<BLOCK_ROWS, HEADS>(p, blockIdx.x);
  const bool is_loader = threadIdx.x == 128 * (GROUPS - 1);
  const int key_batch = p.k.batch ? block.batch : 0;
  Walk walk(block);

  const auto full = [&](int step) { return shared_address(barriers + step % STAGES); };
  const auto empty = [&](int step) { return full(step) + 8 * STAGES; };
  const auto stage = [&](int step) { return stages + step % STAGES * 2 * Tile::BYTES; };
  const auto load = [&](int step) {
    const int bytes = (step < walk.tiles ? Tile::BYTES : 0) + (step ? Tile::BYTES : GROUPS * Tile::QUERY_BYTES);
    mbarrier_expect_tx(full(step), bytes);
    if (step < walk.tiles) load_tile<KEYS>(stage(step), k, full(step), walk.key(step), block.key_head, key_batch);
    if (step) load_tile<KEYS>(stage(step) + Tile::BYTES, v, full(step), walk.key(step - 1), block.key_head, key_batch);
    else load_queries(queries, q, full(0), block);
  };

  if (is_loader) {
    prefetch(q), prefetch(k), prefetch(v), prefetch(out);
    for (int s = 0; s < STAGES; ++s) mbarrier_init(full(s), 1), mbarrier_init(empty(s), 4 * GROUPS);
    fence_async_proxy();
  }
  __syncthreads();
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (EARLY) asm volatile("griddepcontrol.launch_dependents;");
  if (FIRST_TILE_IS_KNOWN && is_loader) load(0);
  Bias<KEYS / 2> bias;
  if (FIRST_TILE_IS_KNOWN) bias = Rows(p, place_of_group(block, group)).fetch_bias<KEYS / 2>(p, walk.first);
  find_lengths<BLOCK_ROWS, 128 * GROUPS>(p, block);
  walk = Walk(block);
  const int tiles = walk.tiles;
  if (is_loader)
    for (int step = FIRST_TILE_IS_KNOWN; step < STAGES && step <= tiles; ++step) load(step);
  __syncwarp();

  Scores scores;
  Weights weights;
  Output sums = {};
  const Place at = place_of_group(block, group);
  Rows softmax(p, at);

  if (!FIRST_TILE_IS_KNOWN) bias = softmax.fetch_bias<KEYS / 2>(p, walk.first);
  mbarrier_wait(full(0), 0);
  start_scores(scores, own, stage(0));
  wgmma_wait<0>(), pin(scores);
  if (lane() == 0) mbarrier_arrive(empty(0));
  softmax.weigh(scores, p, walk.first, bias);
  downcast(scores, weights);
  mbarrier_wait(full(1), 0);

  // The groups take the tensor cores in turn, so that some multiply while others exponentiate.
  constexpr bool TURNS = ::TURNS && GROUPS > 1;
  if (TURNS && group == GROUPS - 1 && tiles > 1) barrier_arrive(TENSOR_CORE_TURN, 256);
  for (int step = 1; step < tiles; ++step) {
    const int first = walk.second + (step - 1) * KEYS;
    if (!OVERLAP) mbarrier_wait(full(step), step / STAGES);
    if (TURNS) barrier_sync(TENSOR_CORE_TURN + group, 256);
    start_scores(scores, own, stage(step));
    start_sums(sums, weights, stage(step) + Tile::BYTES);
    if (TURNS && (group < GROUPS - 1 || step < tiles - 1)) barrier_arrive(TENSOR_CORE_TURN + (group + 1) % GROUPS, 256);
    if (is_loader && step - 1 + STAGES <= tiles) {
      mbarrier_wait(empty(step - 1), (step - 1) / STAGES);
      load(step - 1 + STAGES);
    }
    __syncwarp();
    wgmma_wait<1>(), pin(scores);
    softmax.weigh(scores, p, first);
    pin(scores);
    // This wait's loop keeps ptxas from hoisting the next one above the softmax.
    if (OVERLAP) mbarrier_wait(full(step + 1), (step + 1) / STAGES);
    wgmma_wait<0>(), pin(sums);
    if (lane() == 0) mbarrier_arrive(empty(step));
    softmax.rescale(sums);
    downcast(scores, weights);
  }
  if (!OVERLAP) mbarrier_wait(full(tiles), tiles / STAGES);
  start_sums(sums, weights, stage(tiles) + Tile::BYTES);
  wgmma_wait<0>(), pin(sums);
  // Not sooner: the next kernel's blocks would crowd onto the few processors that have room.
  asm volatile("griddepcontrol.launch_dependents;");
  softmax.finish(sums);

  barrier_sync(EPILOGUE + group, 128);  // The results leave through the place where the queries were.
  store_rows(softmax, sums, p, own, out);
  if (lane() == 0) tma_store_wait();
}
