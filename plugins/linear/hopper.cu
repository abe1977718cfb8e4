// A linear layer with wgmma and TMA, on a persistent grid.
// Tiling: a tile is ROWS x COLUMNS, 64 deep a step, and a warpgroup has BLOCKS times 64 of its rows. With two TEAMS the
//   warpgroups take tiles in turn, so that one's epilogue overlaps the other's main loop.
// Clusters: either SPLIT_K blocks share out one tile's steps, and then its pieces; or a `pair` takes two tiles of one
//   column, and each block loads half of their weights for both.
// Pipeline: a producer warp fills the ring. It starts on the weights before the kernel ahead has finished.
// Requires: sm_90a, constant weights, and a depth in multiples of 8.
#include "gemm.cuh"
#include "problem.cuh"

constexpr int ROWS = 64 * BLOCKS * GROUPS / TEAMS, WORKERS = 128 * GROUPS, PIECES = COLUMNS / PIECE;
constexpr bool NEEDS_REGISTERS = THREADS == WORKERS + 128;  // It then takes them from the producer's warpgroup.
constexpr int BAND = 16;                                    // Tiles are ordered in bands so wide, which stay in L2.
constexpr int MOST_PREFETCHES = 8;
constexpr int TURN = 1;  // A named barrier, with the team's number added.
using Stages = Ring<(ROWS + COLUMNS) * 128>;

struct Schedule {
  unsigned down, across, first, stride, rank, pair;
  int first_step, steps;

  __device__ Schedule(const Problem& p, unsigned pair) : pair(pair) {
    const unsigned cluster = SPLIT_K > 1 ? SPLIT_K : pair, all_steps = (p.depth + 63) / 64;
    down = ((p.rows + ROWS - 1) / ROWS + pair - 1) >> (pair - 1), across = (p.columns + COLUMNS - 1) / COLUMNS;
    first = blockIdx.x / cluster, rank = blockIdx.x % cluster, stride = gridDim.x / cluster;
    first_step = SPLIT_K > 1 ? all_steps * rank / SPLIT_K : 0;
    steps = (SPLIT_K > 1 ? all_steps * (rank + 1) / SPLIT_K : all_steps) - first_step;
  }
  __device__ unsigned count() const { return down * across; }
  __device__ int2 corner(unsigned tile) const {
    // Neighbouring blocks' requests for one line are merged. So they share weights, or x if they are pairs.
    const unsigned inner = pair > 1 ? across : down, outer = pair > 1 ? down : across;
    const unsigned start = tile / (BAND * outer) * BAND, wide = min(inner - start, BAND), inside = tile - start * outer;
    const unsigned i = start + inside % wide, o = inside / wide;
    return {int(pair > 1 ? 2 * o + rank : i) * ROWS, int(pair > 1 ? i : o) * COLUMNS};
  }
};

__device__ void produce(Stages ring, const Schedule& plan, const TensorMap& x, const TensorMap& weights) {
  const int share = plan.pair > 1 ? plan.rank * COLUMNS / 2 : 0, end = plan.first_step + plan.steps;
  const auto load_weights = [&](const Stages& at, int step, int column) {
    tma_load_once(at.tile() + (ROWS + share) * 128, weights, at.full(), 64 * step, column + share, plan.pair > 1);
  };
  int2 at = plan.corner(plan.first);
  int early = plan.first_step + min(ring.stages, plan.steps);
  Stages ahead = ring;
#pragma unroll 1
  for (int step = plan.first_step; step < early; ++step, ahead.next()) ahead.acquire(), load_weights(ahead, step, at.y);
  // The tiles of a column share out the fetching of its other weights.
  const int high = min(plan.down, BAND);
  for (int step = early + at.x / ROWS / plan.pair % high, n = 0; step < end && n < MOST_PREFETCHES; step += high, ++n)
    tma_prefetch(weights, 64 * step, at.y + share);
  pdl_wait();
  for (unsigned tile = plan.first; tile < plan.count(); at = plan.corner(tile), early = 0) {
#pragma unroll 1
    for (int step = plan.first_step; step < end; ++step, ring.next()) {
      if (step >= early) ring.acquire(), load_weights(ring, step, at.y);
      tma_load(ring.tile(), x, ring.full(), 64 * step, at.x);
    }
    if ((tile += plan.stride) >= plan.count()) break;
  }
  ring.drain();
}

// With split-K, each warp's part of a piece is finished by one block, which has an mbarrier for each warp.
__shared__ unsigned long long arrivals[4 * GROUPS];
__device__ unsigned owner(int piece) { return (piece + threadIdx.x / 32) % SPLIT_K; }
__device__ bool is_own(int piece, unsigned rank) { return SPLIT_K == 1 || owner(piece) == rank; }

// The others' sums arrive at `inbox`, and are always added in one order.
__device__ __forceinline__ void join_and_finish(float (&sums)[COLUMNS / 2], const Residual (&residual)[PIECES],
                                                const Problem& p, unsigned inbox, unsigned rank, int row, int column) {
  if (row - lane() / 4 >= p.rows) return;
  const unsigned barrier = shared_address(arrivals + threadIdx.x / 32);
  const auto slot = [&](int n, unsigned sender) {
    return inbox + 16 * threadIdx.x + (n / SPLIT_K * (SPLIT_K - 1) + sender) * PIECE * 2 * WORKERS;
  };
  int owned = 0;
#pragma unroll
  for (int n = 0; n < PIECES; ++n) {
    const unsigned to = owner(n);
    if (to == rank) ++owned;
    else send_sums<PIECE / 2>(sums + n * PIECE / 2, slot(n, rank - (rank > to)), 16 * WORKERS, barrier, to);
  }
  if (lane() == 0) mbarrier_expect_tx(barrier, owned * (SPLIT_K - 1) * PIECE * 64);
  mbarrier_wait(barrier, 0);
#pragma unroll
  for (int n = 0; n < PIECES; ++n) {
    if (!is_own(n, rank)) continue;
#pragma unroll
    for (int sender = 0; sender < SPLIT_K - 1; ++sender)
      add_sums<PIECE / 2>(sums + n * PIECE / 2, slot(n, sender), 16 * WORKERS);
    finish(sums + n * PIECE / 2, residual[n], p, row, column + n * PIECE);
  }
}

__device__ __forceinline__ void consume(Stages ring, const Schedule& plan, const Problem& p, int group) {
  const int team = TEAMS > 1 ? group : 0, top = TEAMS > 1 ? 0 : group * 64 * BLOCKS;
  if (team) ring.skip(plan.steps);
  for (unsigned tile = plan.first + team * plan.stride; tile < plan.count(); tile += TEAMS * plan.stride) {
    const int2 at = plan.corner(tile);
    const int row = at.x + top + threadIdx.x % 128 / 32 * 16 + lane() / 4;
    float sums[BLOCKS][COLUMNS / 2] = {};
    Residual residual[BLOCKS][PIECES];
#pragma unroll
    for (int b = 0; b < BLOCKS; ++b)
#pragma unroll
      for (int n = 0; n < COLUMNS; n += 32) add_bias(sums[b] + n / 2, p, at.y + n, is_own(n / PIECE, plan.rank));
    pdl_wait();
#pragma unroll
    for (int b = 0; b < BLOCKS; ++b)
#pragma unroll
      for (int n = 0; n < PIECES; ++n) residual[b][n].load(p, row + 64 * b, at.y + n * PIECE, is_own(n, plan.rank));
    if (TEAMS > 1 && tile != plan.first) barrier_sync(TURN + team, WORKERS);
    ring.consume(
        plan.steps, sums,
        [&](unsigned stage) {
          const auto a = wgmma_descriptor<128>(stage + top * 128), w = wgmma_descriptor<128>(stage + ROWS * 128);
#pragma unroll
          for (int k = 0; k < 4; ++k)
#pragma unroll
            for (int b = 0; b < BLOCKS; ++b) wgmma_ss<T, true>(sums[b], a + 512 * b + 2 * k, w + 2 * k);
        },
        [&] {
          if (TEAMS > 1 && tile + plan.stride < plan.count()) barrier_arrive(TURN + 1 - team, WORKERS);
        });
    if constexpr (SPLIT_K > 1)
      join_and_finish(sums[0], residual[0], p, ring.tiles + ring.stages * (ROWS + COLUMNS) * 128, plan.rank, row, at.y);
    if (SPLIT_K > 1) break;
#pragma unroll
    for (int b = 0; b < BLOCKS; ++b)
#pragma unroll
      for (int n = 0; n < PIECES; ++n)
        finish(sums[b] + n * PIECE / 2, residual[b][n], p, row + 64 * b, at.y + n * PIECE);
    if (TEAMS > 1) ring.skip(plan.steps);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, CROWD)
    linear(const __grid_constant__ Problem p, MAP x, MAP weights, int stages, int pair) {
  if (threadIdx.x == WORKERS) prefetch(weights), prefetch(x);
  const Schedule plan(p, pair);
  if (SPLIT_K > 1 && threadIdx.x < 4 * GROUPS) mbarrier_init(shared_address(arrivals + threadIdx.x), 1);
  const Stages ring(stages, 4 * GROUPS / TEAMS, pair);
  if (SPLIT_K > 1) cluster_arrive(), cluster_wait();
  const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0), group = warp / 4;
  if (group == GROUPS) {
    if constexpr (NEEDS_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp % 4 == 0 && elect_one()) produce(ring, plan, x, weights);
  } else {
    if constexpr (NEEDS_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume(ring, plan, p, group);
  }
}
