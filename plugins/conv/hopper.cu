// Convolution as an implicit GEMM, with wgmma and TMA.
// Tiling: a block takes 64 * GROUPS pixels and FILTERS filters, and DEPTH channels of one tap a step. With split-K,
//   the blocks of a cluster share out those steps.
// Pipeline: a producer warp has TMA fill a ring of `stages`, and GROUPS consumer warpgroups empty it. The epilogue
//   adds the bias and the residual, activates, and stores through TMA.
// Requires: sm_90a, FP16, NHWC, and channels and filters in multiples of 8.
#include "../hopper.cuh"
#include "problem.cuh"

struct Tile {
  static constexpr int PIXELS = 64 * GROUPS, ROW = 2 * DEPTH, STAGE = (PIXELS + FILTERS) * ROW;
  static constexpr int PANEL = FILTERS < 64 ? FILTERS : 64, OUT_ROW = 2 * PANEL, OUT_BYTES = 64 * FILTERS * 2;
};
constexpr int WORKERS = 128 * GROUPS, MOST_STAGES = 12;
enum NamedBarrier { MAINLOOP_DONE = 1, EPILOGUE = 2 };  // The second, plus the warpgroup's number.

__device__ void tma_load_im2col(unsigned target, const TensorMap& map, unsigned barrier, int channel, int3 at, int x,
                                int y) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(target),
      "l"(&map), "r"(barrier), "r"(channel), "r"(at.x), "r"(at.y), "r"(at.z), "h"((unsigned short)x),
      "h"((unsigned short)y) : "memory");
}

__device__ void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The first block of the cluster gets the sums of them all, always added in one order.
__device__ void reduce_split_k(float (&sums)[FILTERS / 2], unsigned tiles, int split, int split_k) {
  const unsigned own = tiles + 16 * threadIdx.x;
  if (split) {
#pragma unroll
    for (int i = 0; i < FILTERS / 2; i += 4)
      asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(own + 4 * i * WORKERS), "f"(sums[i]),
                   "f"(sums[i + 1]), "f"(sums[i + 2]), "f"(sums[i + 3]) : "memory");
  }
  cluster_sync();
  for (int other = 1; !split && other < split_k; ++other) {
    unsigned theirs;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(own), "r"(other));
#pragma unroll
    for (int i = 0; i < FILTERS / 2; i += 4) {
      float4 v;
      asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(v.x), "=f"(v.y), "=f"(v.z),
                                                                         "=f"(v.w) : "r"(theirs + 4 * i * WORKERS));
      sums[i] += v.x, sums[i + 1] += v.y, sums[i + 2] += v.z, sums[i + 3] += v.w;
    }
  }
  cluster_sync();
}

// The grid is (split_k, filter tiles, pixel tiles), folded into x. Results wait at `out_offset`.
extern "C" __global__ void __launch_bounds__(WORKERS + 32, FILTERS* GROUPS > 256 ? 1 : 2)
    convolve(const __grid_constant__ Problem p, MAP x, MAP weights, MAP residual, MAP out, int is_pointwise, int stages,
             int split_k, int out_offset) {
  __shared__ unsigned long long barriers[2 * MOST_STAGES + 1];
  __shared__ alignas(8) float bias[FILTERS];
  const unsigned tiles = shared_tiles(), full = shared_address(barriers), empty = full + 8 * MOST_STAGES;
  const unsigned residual_is_in = empty + 8 * MOST_STAGES;
  const int group = __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0);
  const unsigned split = blockIdx.x % split_k, tile = blockIdx.x / split_k,
                 across = (p.filters + FILTERS - 1) / FILTERS;
  const int pixel = tile / across * Tile::PIXELS, filter = tile % across * FILTERS;
  const unsigned chunks = (p.channels + DEPTH - 1) / DEPTH, steps = chunks * p.y_axis.filter * p.x_axis.filter;
  const unsigned first = steps * split / split_k, end = steps * (split + 1) / split_k;

  if (threadIdx.x == WORKERS) prefetch(x), prefetch(weights), prefetch(residual), prefetch(out);
  if (threadIdx.x < stages)
    mbarrier_init(full + 8 * threadIdx.x, 1), mbarrier_init(empty + 8 * threadIdx.x, 4 * GROUPS);
  if (threadIdx.x == 0) mbarrier_init(residual_is_in, 1);
  fence_async_proxy();
  __syncthreads();

  if (group == GROUPS) {
    if (lane()) return;
    const int rows = pixel / p.x_axis.out;
    const int3 at = {pixel % p.x_axis.out * p.x_axis.stride - p.x_axis.pad,
                     rows % p.y_axis.out * p.y_axis.stride - p.y_axis.pad, rows / p.y_axis.out};
    int chunk = first % chunks, tap = first / chunks, s = tap % p.x_axis.filter, r = tap / p.x_axis.filter;
    pdl_wait();
    for (int step = first, stage = 0, round = 0; step < end; ++step) {
      const unsigned target = tiles + stage * Tile::STAGE, barrier = full + 8 * stage;
      if (round) mbarrier_wait(empty + 8 * stage, round - 1);
      mbarrier_expect_tx(barrier, Tile::STAGE);
      if (is_pointwise) tma_load(target, x, barrier, chunk * DEPTH, pixel, 0, 0);
      else tma_load_im2col(target, x, barrier, chunk * DEPTH, at, s * p.x_axis.dilation, r * p.y_axis.dilation);
      tma_load(target + Tile::PIXELS * Tile::ROW, weights, barrier, chunk * DEPTH, tap, filter, 0);
      if (++chunk == chunks && (chunk = 0, ++tap, ++s == p.x_axis.filter)) s = 0, ++r;
      if (++stage == stages) stage = 0, ++round;
    }
    return;
  }

  const unsigned results = tiles + out_offset + group * Tile::OUT_BYTES;
  pdl_wait();
  if (threadIdx.x == 0 && p.residual_goes && !split) {
    mbarrier_expect_tx(residual_is_in, GROUPS * Tile::OUT_BYTES);
    for (int g = 0; g < GROUPS; ++g)
      for (int n = 0; n < FILTERS; n += Tile::PANEL)
        tma_load(results + g * Tile::OUT_BYTES + n * 128, residual, residual_is_in, filter + n, pixel + 64 * g, 0, 0);
  }
  for (int n = threadIdx.x; n < FILTERS; n += WORKERS)
    bias[n] = filter + n < p.filters ? upcast(p.bias[filter + n]) : 0;

  float sums[FILTERS / 2] = {};
  for (int step = first, stage = 0, round = 0, before = 0; step < end; ++step) {
    const auto a = wgmma_descriptor<Tile::ROW>(tiles + stage * Tile::STAGE + group * 64 * Tile::ROW);
    const auto b = wgmma_descriptor<Tile::ROW>(tiles + stage * Tile::STAGE + Tile::PIXELS * Tile::ROW);
    mbarrier_wait(full + 8 * stage, round);
    pin(sums), wgmma_fence();
#pragma unroll
    for (int c = 0; c < DEPTH; c += 16) wgmma_ss<Half, true>(sums, a + c / 8, b + c / 8);
    wgmma_commit();
    wgmma_wait<1>();
    if (step > first && lane() == 0) mbarrier_arrive(empty + 8 * before);
    before = stage;
    if (++stage == stages) stage = 0, ++round;
  }
  wgmma_wait<0>(), pin(sums);
  barrier_sync(MAINLOOP_DONE, WORKERS);
  if (split_k > 1) reduce_split_k(sums, tiles, split, split_k);
  if (split) return;

  if (p.residual_goes) mbarrier_wait(residual_is_in, 0);
  const int row = threadIdx.x % 128 / 32 * 16 + lane() % 16;
#pragma unroll
  for (int panel = 0; panel < FILTERS; panel += Tile::PANEL) {
#pragma unroll
    for (int n = panel; n < panel + Tile::PANEL; n += 16) {
      const unsigned place =
          results + panel * 128 + swizzled<Tile::OUT_ROW>(row * Tile::OUT_ROW + n % Tile::PANEL * 2 + lane() / 16 * 16);
      union {
        unsigned pairs[4];
        Half at[8];
      } held = {};
      if (p.residual_goes) ldmatrix<false>(held.pairs, place);
      float v[8], added[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        v[i] = sums[n / 2 + i] + bias[n + i / 4 * 8 + lane() % 4 * 2 + i % 2];
        added[i] = upcast(held.at[i]);
      }
      finish(v, added, p);
      stmatrix(place, pair<Half>(v[0], v[1]), pair<Half>(v[2], v[3]), pair<Half>(v[4], v[5]), pair<Half>(v[6], v[7]));
    }
    fence_async_proxy();
    barrier_sync(EPILOGUE + group, 128);
    if (threadIdx.x % 128 == 0) tma_store(results + panel * 128, out, filter + panel, pixel + 64 * group, 0, 0);
  }
  if (threadIdx.x % 128 == 0) tma_store_wait();
}
