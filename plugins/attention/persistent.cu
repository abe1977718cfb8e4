// Flash attention with wgmma and TMA, in one block for each processor, which takes one tile of queries after another.
// Tiling: each of GROUPS warpgroups takes 64 queries, and walks the keys KEYS at a time.
// Pipeline: a further warpgroup reads the padding and loads, so the next tile's queries and keys arrive during this
//   one's last steps. Keys and values each have a ring of STAGES. One tile's softmax runs during the last one's
//   second product, and the warpgroups take the tensor cores in turn.
// Requires: sm_90a, a 16-bit T, D a multiple of 8, and GROUPS of 2 or 3. PAIRED takes no mask, band or padding.
#include "schedule.cuh"

constexpr int TENSOR_CORE_TURN = 2;  // A named barrier, plus the warpgroup's number.

// Buffers that the loader fills and the other warps empty. Uses are counted from the kernel's start.
// LANES of each warp release one: all, if they read it themselves and not only through wgmma.
template <int SLOTS, int BYTES, int LANES = 1>
struct Slots {
  unsigned memory, barriers;

  __device__ unsigned slot(unsigned use) const { return memory + use % SLOTS * BYTES; }
  __device__ unsigned full(unsigned use) const { return barriers + use % SLOTS * 16; }
  __device__ void init(int writers) const {
    for (int n = 0; n < SLOTS; ++n) mbarrier_init(full(n), writers), mbarrier_init(full(n) + 8, 4 * GROUPS * LANES);
  }
  __device__ void acquire(unsigned use) const {
    mbarrier_wait(full(use) + 8, use / SLOTS + 1);
    mbarrier_expect_tx(full(use), BYTES);
  }
  __device__ void wait(unsigned use) const { mbarrier_wait(full(use), use / SLOTS); }
  __device__ void release(unsigned use) const {
    if (lane() < LANES) mbarrier_arrive(full(use) + 8);
  }
};

extern "C" __global__ void __launch_bounds__(128 * (GROUPS + 1), 1)
    attend(const __grid_constant__ Problem p, MAP q, MAP k, MAP v, MAP out) {
  __shared__ unsigned long long barriers[3 + 4 * STAGES];
  __shared__ Place next;  // It is filled and emptied along with the queries.
  const int group = __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0) - 1;
  const Schedule schedule(p);
  const Slots<1, GROUPS * Tile::QUERY_BYTES, 32> queries{shared_tiles(), shared_address(barriers)};
  const unsigned results = queries.memory + GROUPS * Tile::QUERY_BYTES;
  const Slots<STAGES, Tile::BYTES> keys{results + GROUPS * Tile::QUERY_BYTES, queries.barriers + 16};
  const Slots<STAGES, Tile::BYTES> values{keys.memory + STAGES * Tile::BYTES, keys.barriers + 16 * STAGES};
  const Handover handover{values.memory + STAGES * Tile::BYTES + 16 * (threadIdx.x - 128),
                          values.barriers + 16 * STAGES};
  if (threadIdx.x == 0) {
    prefetch(q), prefetch(k), prefetch(v), prefetch(out);
    queries.init(2), keys.init(1), values.init(1);
    if (PAIRED) mbarrier_init(handover.barrier, 1), mbarrier_expect_tx(handover.barrier, Handover::BYTES);
    fence_async_proxy();
  }
  __syncthreads();
  if (PAIRED) cluster_arrive(), cluster_wait();

  unsigned used = 0;  // Tiles of keys, in earlier rounds.
  if (group < 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 56 : 32));
    for (int round = 0; round < schedule.rounds; ++round) {
      Place at = schedule.place(p, round);
      Walk walk(at);
      const auto load = [&](const Slots<STAGES, Tile::BYTES>& ring, const TensorMap& map, int tile) {
        ring.acquire(used + tile);
        load_tile<KEYS>(ring.slot(used + tile), map, ring.full(used + tile), walk.key(tile), at.key_head,
                        p.k.batch ? at.batch : 0);
      };
      const auto start = [&] {
        load(keys, k, 0);
        queries.acquire(round);
        load_queries(queries.memory, q, queries.full(round), at);
      };
      const bool starts_early = FIRST_TILE_IS_KNOWN && round == 0;
      if (round == 0) pdl_wait();
      if (starts_early && threadIdx.x == 0) start();
      find_lengths<BLOCK_ROWS, 128>(p, at);
      walk = Walk(at);
      if (threadIdx.x == 0) {
        if (!starts_early) start();
        next = at;
        mbarrier_arrive(queries.full(round));
        for (int tile = 1; tile < walk.tiles; ++tile) load(keys, k, tile), load(values, v, tile - 1);
        load(values, v, walk.tiles - 1);
      }
      used += walk.tiles;
      barrier_sync(LENGTHS_BARRIER, 128);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 224 : 160));
    const unsigned own = queries.memory + group * Tile::QUERY_BYTES;
    const auto take_turn = [&] { barrier_sync(TENSOR_CORE_TURN + group, 256); };
    const auto end_turn = [&] { barrier_arrive(TENSOR_CORE_TURN + (group + 1) % GROUPS, 256); };
    if (group == GROUPS - 1) end_turn();
    pdl_wait();
    for (int round = 0; round < schedule.rounds; ++round) {
      queries.wait(round);
      const Place at = place_of_group(next, group);
      const Walk walk(at);
      const int tiles = __shfl_sync(WHOLE_WARP, walk.tiles, 0);
      Scores scores;
      Weights weights;
      Output sums = {};
      Rows softmax(p, at);

      const auto bias = softmax.fetch_bias<KEYS / 2>(p, walk.first);
      keys.wait(used);
      take_turn();
      start_scores(scores, own, keys.slot(used));
      end_turn();
      wgmma_wait<0>(), pin(scores);
      keys.release(used);
      if (tiles == 1) queries.release(round);
      softmax.weigh(scores, p, walk.first, bias);
      downcast(scores, weights);
      values.wait(used);
      for (int tile = 1; tile < tiles; ++tile, ++used) {
        const int first = walk.second + (tile - 1) * KEYS;
        keys.wait(used + 1);
        take_turn();
        start_scores(scores, own, keys.slot(used + 1));
        start_sums(sums, weights, values.slot(used));
        end_turn();
        wgmma_wait<1>(), pin(scores);
        keys.release(used + 1);
        if (tile == tiles - 1) queries.release(round);
        softmax.weigh(scores, p, first);
        pin(scores);
        values.wait(used + 1);  // Its loop keeps ptxas from hoisting the next wait above the softmax.
        wgmma_wait<0>(), pin(sums);
        values.release(used);
        softmax.rescale(sums);
        downcast(scores, weights);
      }
      start_sums(sums, weights, values.slot(used));
      if (lane() == 0) tma_store_wait();
      __syncwarp();
      wgmma_wait<0>(), pin(sums);
      values.release(used++);
      if (PAIRED && round == schedule.halved) {
        if (schedule.is_second()) {
          handover.send(softmax, sums);
          continue;
        }
        handover.receive(softmax, sums, p);
      }
      softmax.finish(sums);
      store_rows(softmax, sums, p, results + group * Tile::QUERY_BYTES, out);
    }
    if (group == 0) take_turn();
    if (lane() == 0) tma_store_wait();
  }
}
