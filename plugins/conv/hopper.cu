// Convolution as an implicit GEMM, with wgmma and TMA.
// Tiling: a block takes 64 * GROUPS pixels and FILTERS filters of one group, and `depth` channels of one tap a step.
//   With split-K, the blocks of a cluster share out those steps, and then the warps' rows of results.
// Pipeline: a producer warp has TMA fill a ring of `stages`, and GROUPS consumer warpgroups empty it. The first stages'
//   filters are fetched while the kernel before still runs. Each warp then finishes its rows, and stores through TMA.
// Requires: sm_90a, FP16 or BF16, NHWC, and each group's channels and filters in multiples of 8.
#include "../gemm.cuh"
#include "problem.cuh"

struct Tile {
  static constexpr int PIXELS = 64 * GROUPS;
  static constexpr int PANEL = FILTERS < 64 ? FILTERS : 64, OUT_ROW = 2 * PANEL, OUT_BYTES = 16 * FILTERS * 2;
};
constexpr int WORKERS = 128 * GROUPS, WARPS = 4 * GROUPS, MOST_STAGES = 12;
constexpr int MAINLOOP_DONE = 1;  // A named barrier.

// The consumers' main loop. All three depths are in one program, so that a network needs few.
template <int DEPTH>
__device__ __forceinline__ void multiply(float (&sums)[FILTERS / 2], unsigned tiles, unsigned full, int group,
                                         int steps, int stages) {
  constexpr int ROW = 2 * DEPTH, STAGE = (Tile::PIXELS + FILTERS) * ROW;
  for (int step = 0, stage = 0, round = 0, before = 0; step < steps; ++step) {
    const auto a = wgmma_descriptor<ROW>(tiles + stage * STAGE + group * 64 * ROW);
    const auto b = wgmma_descriptor<ROW>(tiles + stage * STAGE + Tile::PIXELS * ROW);
    mbarrier_wait(full + 8 * stage, round);
    pin(sums), wgmma_fence();
#pragma unroll
    for (int c = 0; c < DEPTH; c += 16) wgmma_ss<T, true>(sums, a + c / 8, b + c / 8);
    wgmma_commit();
    wgmma_wait<1>();
    if (step && lane() == 0) mbarrier_arrive(full + 8 * (MOST_STAGES + before));
    before = stage;
    if (++stage == stages) stage = 0, ++round;
  }
  wgmma_wait<0>(), pin(sums);
}

// Where a lane gives ldmatrix or stmatrix its row of the 16 results from filter `n` on.
__device__ unsigned place_of(unsigned results, int n) {
  const int row = lane() % 16;
  return results + n / Tile::PANEL * Tile::PANEL * 32 +
         swizzled<Tile::OUT_ROW>(row * Tile::OUT_ROW + n % Tile::PANEL * 2 + lane() / 16 * 16);
}

__device__ __forceinline__ void add_residual(float (&v)[Tile::PANEL / 2], unsigned results, int panel) {
#pragma unroll
  for (int n = 0; n < Tile::PANEL; n += 16) {
    union {
      unsigned pairs[4];
      T at[8];
    } held;
    ldmatrix<false>(held.pairs, place_of(results, panel + n));
#pragma unroll
    for (int i = 0; i < 8; ++i) v[n / 2 + i] += upcast(held.at[i]);
  }
}

// The grid is (split_k, filter tiles, groups, pixel tiles), folded into x. Results wait at `out_offset`,
// and the sums of other blocks arrive at `inbox_offset`.
// The maps of the residual and of the result are over [pixels, groups, a group's filters].
extern "C" __global__ void __launch_bounds__(WORKERS + 32, FILTERS* GROUPS > 256 ? 1 : 2)
    convolve(const __grid_constant__ Problem p, MAP x, MAP weights, MAP residual, MAP out, int is_pointwise, int depth,
             int stages, int split_k, int out_offset, int inbox_offset) {
  __shared__ unsigned long long barriers[2 * MOST_STAGES + 2 * WARPS];
  __shared__ alignas(8) float bias[FILTERS];
  const unsigned tiles = shared_tiles(), full = shared_address(barriers), empty = full + 8 * MOST_STAGES;
  const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0), group = warp / 4;
  const unsigned residual_is_in = empty + 8 * (MOST_STAGES + warp), sums_are_in = residual_is_in + 8 * WARPS;
  const unsigned filters = unsigned(p.filters) / p.groups, channels = unsigned(p.channels) / p.groups;
  const unsigned split = blockIdx.x % split_k, tile = blockIdx.x / split_k, across = (filters + FILTERS - 1) / FILTERS;
  const int pixel = tile / across / p.groups * Tile::PIXELS, part = tile / across % p.groups,
            filter = tile % across * FILTERS;
  const unsigned chunks = (channels + depth - 1) / depth, steps = chunks * p.y_axis.filter * p.x_axis.filter;
  const unsigned first = steps * split / split_k, end = steps * (split + 1) / split_k;

  if (threadIdx.x == WORKERS) prefetch(x), prefetch(weights), prefetch(residual), prefetch(out);
  if (threadIdx.x < stages)
    mbarrier_init(full + 8 * threadIdx.x, 1), mbarrier_init(empty + 8 * threadIdx.x, 4 * GROUPS);
  if (lane() == 0 && warp < WARPS) mbarrier_init(residual_is_in, 1), mbarrier_init(sums_are_in, 1);
  fence_async_proxy();
  __syncthreads();
  if (split_k > 1) cluster_arrive(), cluster_wait();
  p.await_weights();

  if (group == GROUPS) {
    if (lane()) return;
    const int rows = pixel / p.x_axis.out, bytes = (Tile::PIXELS + FILTERS) * 2 * depth;
    const int3 at = {pixel % p.x_axis.out * p.x_axis.stride - p.x_axis.pad,
                     rows % p.y_axis.out * p.y_axis.stride - p.y_axis.pad, rows / p.y_axis.out};
    const auto load_weights = [&](int stage, int chunk, int tap) {
      mbarrier_expect_tx(full + 8 * stage, bytes);
      tma_load(tiles + stage * bytes + Tile::PIXELS * 2 * depth, weights, full + 8 * stage, chunk * depth, tap,
               part * filters + filter, 0);
    };
    int chunk = first % chunks, tap = first / chunks, s = tap % p.x_axis.filter, r = tap / p.x_axis.filter;
    for (int stage = 0, c = chunk, t = tap; stage < stages && first + stage < end; ++stage) {
      load_weights(stage, c, t);
      if (++c == chunks) c = 0, ++t;
    }
    pdl_wait();
    for (int step = first, stage = 0, round = 0; step < end; ++step) {
      const unsigned target = tiles + stage * bytes, barrier = full + 8 * stage,
                     channel = part * channels + chunk * depth;
      if (round) mbarrier_wait(empty + 8 * stage, round - 1), load_weights(stage, chunk, tap);
      if (is_pointwise) tma_load(target, x, barrier, channel, pixel, 0, 0);
      else tma_load_im2col(target, x, barrier, channel, at, s * p.x_axis.dilation, r * p.y_axis.dilation);
      if (++chunk == chunks && (chunk = 0, ++tap, ++s == p.x_axis.filter)) s = 0, ++r;
      if (++stage == stages) stage = 0, ++round;
    }
    return;
  }

  const unsigned results = tiles + out_offset + warp * Tile::OUT_BYTES, owner = warp & (split_k - 1);
  const int row = pixel + 16 * warp;
  // The blocks fetch the filters into L2 together, since the stages alone would wait for memory at each step.
  const unsigned lines = p.filters * channels / 64 * p.y_axis.filter * p.x_axis.filter;
  for (unsigned line = blockIdx.x * WORKERS + threadIdx.x; line < lines && end - first > stages;
       line += gridDim.x * WORKERS)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(p.weights + 64ll * line));
  for (int n = threadIdx.x; n < FILTERS; n += WORKERS)
    bias[n] = filter + n < filters ? upcast(p.bias[part * filters + filter + n]) : 0;
  if (lane() == 0 && owner == split && split_k > 1)
    mbarrier_expect_tx(sums_are_in, (split_k - 1) * 2 * Tile::OUT_BYTES);
  pdl_wait();
  if (lane() == 0 && owner == split && p.residual_goes) {
    mbarrier_expect_tx(residual_is_in, Tile::OUT_BYTES);
    for (int n = 0; n < FILTERS; n += Tile::PANEL)
      tma_load(results + n * 32, residual, residual_is_in, filter + n, part, row, 0);
  }

  float sums[FILTERS / 2] = {};
  if (depth == 64) multiply<64>(sums, tiles, full, group, end - first, stages);
  else if (depth == 32) multiply<32>(sums, tiles, full, group, end - first, stages);
  else multiply<16>(sums, tiles, full, group, end - first, stages);
  barrier_sync(MAINLOOP_DONE, WORKERS);
  if (FILTERS <= 128 && split_k > 1) {  // A warp's owner adds the others' sums, always in one order.
    const auto slot = [&](int sender) {
      return tiles + inbox_offset + (warp / split_k * (split_k - 1) + sender) * 2 * Tile::OUT_BYTES + 16 * lane();
    };
    if (owner != split) return send_sums<FILTERS / 2>(sums, slot(split - (split > owner)), 512, sums_are_in, owner);
    mbarrier_wait(sums_are_in, 0);
#pragma unroll 1
    for (int sender = 0; sender < split_k - 1; ++sender) add_sums<FILTERS / 2>(sums, slot(sender), 512);
  }

  if (p.residual_goes) mbarrier_wait(residual_is_in, 0);
#pragma unroll
  for (int panel = 0; panel < FILTERS; panel += Tile::PANEL) {
    float v[Tile::PANEL / 2];
#pragma unroll
    for (int i = 0; i < Tile::PANEL / 2; ++i)
      v[i] = sums[panel / 2 + i] + bias[panel + i / 4 * 8 + lane() % 4 * 2 + i % 2];
    if (p.residual_goes == BEFORE) add_residual(v, results, panel);
    activate(v, p);
    if (p.residual_goes == AFTER) add_residual(v, results, panel);
#pragma unroll
    for (int i = 0; i < Tile::PANEL / 2; i += 8)
      stmatrix(place_of(results, panel + 2 * i), pair<T>(v[i], v[i + 1]), pair<T>(v[i + 2], v[i + 3]),
               pair<T>(v[i + 4], v[i + 5]), pair<T>(v[i + 6], v[i + 7]));
    fence_async_proxy();
    __syncwarp();
    if (lane() == 0) tma_store(results + panel * 32, out, filter + panel, part, row, 0);
  }
  if (lane() == 0) tma_store_wait();
}
