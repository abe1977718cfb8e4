// Implicit GEMM: a block takes 64 * GROUPS pixels and FILTERS filters. One thread has the copy engine
// gather DEPTH channels of one tap at a time. A cluster's blocks share out those steps.
#include "../hopper.cuh"
#include "problem.cuh"

constexpr int PIXELS = 64 * GROUPS, ROW = 2 * DEPTH, STAGE = (PIXELS + FILTERS) * ROW, MOST_STAGES = 12;
constexpr int PANEL = FILTERS < 64 ? FILTERS : 64, OUT_ROW = 2 * PANEL, OUT_BYTES = 64 * FILTERS * 2;
constexpr int WORKERS = 128 * GROUPS;

__device__ void load_pixels(unsigned target, const TensorMap& map, unsigned barrier, int channel, int3 at, int x, int y) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
               ::"r"(target), "l"(&map), "r"(barrier), "r"(channel), "r"(at.x), "r"(at.y), "r"(at.z),
                 "h"((unsigned short)x), "h"((unsigned short)y) : "memory");
}

__device__ void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The first block of the cluster gets the sums of them all, always added in one order.
__device__ void add_up(float (&sums)[FILTERS / 2], unsigned tiles, int part, int split_k) {
  const unsigned own = tiles + 16 * threadIdx.x;
  if (part) {
#pragma unroll
    for (int i = 0; i < FILTERS / 2; i += 4)
      asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(own + 4 * i * WORKERS),
                   "f"(sums[i]), "f"(sums[i + 1]), "f"(sums[i + 2]), "f"(sums[i + 3]) : "memory");
  }
  meet_cluster();
  for (int other = 1; !part && other < split_k; ++other) {
    unsigned theirs;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(own), "r"(other));
#pragma unroll
    for (int i = 0; i < FILTERS / 2; i += 4) {
      float4 v;
      asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(theirs + 4 * i * WORKERS));
      sums[i] += v.x, sums[i + 1] += v.y, sums[i + 2] += v.z, sums[i + 3] += v.w;
    }
  }
  meet_cluster();
}

// The grid is (split_k, filter tiles, pixel tiles), folded into x. Results wait at `out_offset`.
extern "C" __global__ void __launch_bounds__(WORKERS + 32, FILTERS * GROUPS > 256 ? 1 : 2)
convolve(const __grid_constant__ Problem p, MAP x, MAP weights, MAP residual, MAP out,
         int is_pointwise, int stages, int split_k, int out_offset) {
  __shared__ unsigned long long barriers[2 * MOST_STAGES + 1];
  __shared__ alignas(8) float bias[FILTERS];
  const unsigned tiles = shared_tiles(), full = shared_address(barriers), empty = full + 8 * MOST_STAGES;
  const unsigned residual_is_in = empty + 8 * MOST_STAGES;
  const int group = __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0);
  const unsigned part = blockIdx.x % split_k, tile = blockIdx.x / split_k, across = (p.filters + FILTERS - 1) / FILTERS;
  const int pixel = tile / across * PIXELS, filter = tile % across * FILTERS;
  const unsigned chunks = (p.channels + DEPTH - 1) / DEPTH, steps = chunks * p.y_axis.filter * p.x_axis.filter;
  const unsigned first = steps * part / split_k, end = steps * (part + 1) / split_k;

  if (threadIdx.x == WORKERS) prefetch(x), prefetch(weights), prefetch(residual), prefetch(out);
  if (threadIdx.x < stages) init_barrier(full + 8 * threadIdx.x, 1), init_barrier(empty + 8 * threadIdx.x, 4 * GROUPS);
  if (threadIdx.x == 0) init_barrier(residual_is_in, 1);
  publish();
  __syncthreads();

  if (group == GROUPS) {
    if (lane()) return;
    const int rows = pixel / p.x_axis.out;
    const int3 at = {pixel % p.x_axis.out * p.x_axis.stride - p.x_axis.pad,
                     rows % p.y_axis.out * p.y_axis.stride - p.y_axis.pad, rows / p.y_axis.out};
    int chunk = first % chunks, tap = first / chunks, s = tap % p.x_axis.filter, r = tap / p.x_axis.filter;
    await_earlier_kernels();
    for (int step = first, stage = 0, round = 0; step < end; ++step) {
      const unsigned target = tiles + stage * STAGE, barrier = full + 8 * stage;
      if (round) await(empty + 8 * stage, round - 1);
      expect_bytes(barrier, STAGE);
      if (is_pointwise) load_tile(target, x, barrier, chunk * DEPTH, pixel, 0, 0);
      else load_pixels(target, x, barrier, chunk * DEPTH, at, s * p.x_axis.dilation, r * p.y_axis.dilation);
      load_tile(target + PIXELS * ROW, weights, barrier, chunk * DEPTH, tap, filter, 0);
      if (++chunk == chunks && (chunk = 0, ++tap, ++s == p.x_axis.filter)) s = 0, ++r;
      if (++stage == stages) stage = 0, ++round;
    }
    return;
  }

  const unsigned results = tiles + out_offset + group * OUT_BYTES;
  await_earlier_kernels();
  if (threadIdx.x == 0 && p.residual_goes && !part) {
    expect_bytes(residual_is_in, GROUPS * OUT_BYTES);
    for (int g = 0; g < GROUPS; ++g)
      for (int n = 0; n < FILTERS; n += PANEL)
        load_tile(results + g * OUT_BYTES + n * 128, residual, residual_is_in, filter + n, pixel + 64 * g, 0, 0);
  }
  for (int n = threadIdx.x; n < FILTERS; n += WORKERS) bias[n] = filter + n < p.filters ? widen(p.bias[filter + n]) : 0;

  float sums[FILTERS / 2] = {};
  for (int step = first, stage = 0, round = 0, before = 0; step < end; ++step) {
    const auto a = describe<ROW>(tiles + stage * STAGE + group * 64 * ROW);
    const auto b = describe<ROW>(tiles + stage * STAGE + PIXELS * ROW);
    await(full + 8 * stage, round);
    pin(sums), begin_products();
#pragma unroll
    for (int c = 0; c < DEPTH; c += 16) multiply_tiles<Half, true>(sums, a + c / 8, b + c / 8);
    commit_products();
    await_products<1>();
    if (step > first && lane() == 0) arrive(empty + 8 * before);
    before = stage;
    if (++stage == stages) stage = 0, ++round;
  }
  await_products<0>(), pin(sums);
  meet(1, WORKERS);
  if (split_k > 1) add_up(sums, tiles, part, split_k);
  if (part) return;

  if (p.residual_goes) await(residual_is_in, 0);
  const int row = threadIdx.x % 128 / 32 * 16 + lane() % 16;
#pragma unroll
  for (int panel = 0; panel < FILTERS; panel += PANEL) {
#pragma unroll
    for (int n = panel; n < panel + PANEL; n += 16) {
      const unsigned place = results + panel * 128 + swizzled<OUT_ROW>(row * OUT_ROW + n % PANEL * 2 + lane() / 16 * 16);
      union { unsigned pairs[4]; Half at[8]; } held = {};
      if (p.residual_goes) load_matrices<false>(held.pairs, place);
      float v[8], added[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        v[i] = sums[n / 2 + i] + bias[n + i / 4 * 8 + lane() % 4 * 2 + i % 2];
        added[i] = widen(held.at[i]);
      }
      finish(v, added, p);
      store_matrices(place, pair<Half>(v[0], v[1]), pair<Half>(v[2], v[3]), pair<Half>(v[4], v[5]), pair<Half>(v[6], v[7]));
    }
    publish();
    meet(2 + group, 128);
    if (threadIdx.x % 128 == 0) store_tile(results + panel * 128, out, filter + panel, pixel + 64 * group, 0, 0);
  }
  if (threadIdx.x % 128 == 0) await_stores();
}
