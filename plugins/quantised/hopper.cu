// An INT8 or FP8 linear layer or convolution with wgmma and TMA, on a persistent grid.
// Tiling: a tile is ROWS x COLUMNS, with DEPTH channels of one tap a step, and a warpgroup has BLOCKS times 64 of its
//   rows. With two TEAMS the warpgroups take tiles in turn, so that one's epilogue overlaps the other's main loop.
// Pipeline: a producer warp fills the ring. It starts on the weights before the kernel ahead has finished.
// Precision: wgmma keeps about 14 bits of an FP8 sum. One block of rows that PROMOTES adds up runs of it in FP32.
// Requires: sm_90a, constant weights and vectors, and rows of whole multiples of 16 bytes. Maps are of pairs of bytes.
#include "epilogue.cuh"

constexpr int ROWS = 64 * BLOCKS * GROUPS / TEAMS, WORKERS = 128 * GROUPS;
constexpr bool NEEDS_REGISTERS = THREADS == WORKERS + 128;  // It then takes them from a whole producer warpgroup.
constexpr int BAND = 16;                                    // Tiles are ordered in bands so high, which stay in L2.
enum NamedBarrier { TURN = 1, VECTORS = 3 };                // Each plus the warpgroup's number.
constexpr int RUN = 1024 / DEPTH;                           // The steps of a sum that wgmma is trusted with.
using Stages = Ring<(ROWS + COLUMNS) * DEPTH>;

// d[64 x 2N] = a[64x32] b[2N x 32]', added to d if `adds`.
#define WGMMA8(n, operands, types, rest) asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " operands ", 0;" \
    "wgmma.mma_async.sync.aligned.m64n" #n "k32." types " {" LIST##n "}, " rest "; }" \
    : SUMS##n : "l"(a), "l"(b), "r"(adds))
#define EACH_TILE(X) X(64, "%34", "%32, %33") X(128, "%66", "%64, %65") X(192, "%98", "%96, %97") \
    X(256, "%130", "%128, %129")
template <int N>
__device__ void wgmma8(float (&d)[N], unsigned long long a, unsigned long long b, int adds) {
#define FLOATING(n, flag, tiles) if constexpr (2 * N == n) WGMMA8(n, flag, "f32.e4m3.e4m3", tiles ", adds, 1, 1");
  EACH_TILE(FLOATING)
}
#undef SUM
#define SUM(x) "+r"(x)
template <int N>
__device__ void wgmma8(int (&d)[N], unsigned long long a, unsigned long long b, int adds) {
#define INTEGER(n, flag, tiles) if constexpr (2 * N == n) { \
    if constexpr (GIVEN == INT8) WGMMA8(n, flag, "s32.s8.s8", tiles ", adds"); \
    else WGMMA8(n, flag, "s32.u8.s8", tiles ", adds"); }
  EACH_TILE(INTEGER)
}

struct Schedule {
  unsigned down, across, first = blockIdx.x, stride = gridDim.x;
  int steps;

  __device__ Schedule(const Problem& p) {
    down = (p.rows + ROWS - 1) / ROWS, across = (p.width + WIDTH - 1) / WIDTH;
    steps = (p.channels + DEPTH - 1) / DEPTH * p.y_axis.filter * p.x_axis.filter;
  }
  __device__ unsigned count() const { return down * across; }
  __device__ int2 corner(unsigned tile) const {
    const unsigned top = tile / (BAND * across) * BAND, high = min(down - top, BAND), inside = tile - top * across;
    return {int(top + inside % high) * ROWS, int(inside / high) * WIDTH};
  }
};

// A step's place among the taps and the channels.
struct Step {
  int channel = 0, s = 0, r = 0, tap_start = 0;

  __device__ void next(const Problem& p) {
    if ((channel += DEPTH) < p.channels) return;
    channel = 0, tap_start += p.channels;
    if (++s == p.x_axis.filter) s = 0, ++r;
  }
};

// Past a tap's last channel it loads the next tap's weights, which meet zeros.
__device__ void produce(Stages ring, const Schedule& plan, const Problem& p, const TensorMap& x,
                        const TensorMap& weights, bool is_pointwise) {
  const auto load_weights = [&](const Stages& at, const Step& step, int column) {
    const unsigned target = at.tile() + ROWS * DEPTH;
    const int k = (step.tap_start + step.channel) / 2;
    tma_load(target, weights, at.full(), k, column);
    if (IS_GATED) tma_load(target + WIDTH * DEPTH, weights, at.full(), k, column + p.width);
  };
  int2 at = plan.corner(plan.first);
  int early = min(ring.stages, plan.steps);
  Stages ahead = ring;
  Step step;
  for (int n = 0; n < early; ++n, ahead.next(), step.next(p)) ahead.acquire(), load_weights(ahead, step, at.y);
  // The tiles of a column share out the fetching of its other weights.
  const int high = min(plan.down, BAND), depth = p.channels * p.y_axis.filter * p.x_axis.filter;
  for (int k = (early + plan.first % high) * DEPTH, n = 0; k < depth && n < 4; k += high * DEPTH, ++n)
    tma_prefetch(weights, k / 2, at.y);
  for (unsigned tile = plan.first; tile < plan.count(); at = plan.corner(tile), early = 0) {
    int3 pixel = {};
    if (!is_pointwise) {
      const unsigned lines = unsigned(at.x) / p.x_axis.out, image = lines / p.y_axis.out;
      pixel = {int(at.x - lines * p.x_axis.out) * p.x_axis.stride - p.x_axis.pad,
               int(lines - image * p.y_axis.out) * p.y_axis.stride - p.y_axis.pad, int(image)};
    }
    if (early) pdl_wait();
    step = {};
    for (int n = 0; n < plan.steps; ++n, ring.next(), step.next(p)) {
      if (n >= early) ring.acquire(), load_weights(ring, step, at.y);
      if (is_pointwise) tma_load(ring.tile(), x, ring.full(), step.channel / 2, at.x);
      else
        tma_load_im2col(ring.tile(), x, ring.full(), step.channel / 2, pixel, step.s * p.x_axis.dilation,
                        step.r * p.y_axis.dilation);
    }
    if ((tile += plan.stride) >= plan.count()) break;
  }
}

__device__ __forceinline__ void consume(Stages ring, const Schedule& plan, const Problem& p, const TensorMap& residual,
                                        const TensorMap& float_map, const TensorMap& level_map) {
  __shared__ Vectors vectors[GROUPS];
  __shared__ unsigned long long arrivals[4 * GROUPS];
  const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0), group = warp / 4;
  const int team = TEAMS > 1 ? group : 0, top = TEAMS > 1 ? 0 : group * 64 * BLOCKS;
  const unsigned panels = ring.tiles + ring.stages * (ROWS + COLUMNS) * DEPTH, is_in = shared_address(arrivals + warp);
  const Floats floats = {panels + warp * Floats::BYTES};
  const Bytes bytes = {panels + 4 * GROUPS * Floats::BYTES + warp * Bytes::BYTES};
  if (RESIDUAL && elect_one()) mbarrier_init(is_in, 1), fence_async_proxy();
  if (team) ring.skip(plan.steps);
  Sum sums[BLOCKS][COLUMNS / 2] = {};
  int done = 0;
  for (unsigned tile = plan.first + team * plan.stride; tile < plan.count(); tile += TEAMS * plan.stride, ++done) {
    const int2 at = plan.corner(tile);
    const int row = at.x + top + warp % 4 * 16;
    if (done) barrier_sync(VECTORS + group, 128);
    if (!done || plan.across > 1) vectors[group].load(p, at.y);
    if (!done) pdl_wait();
    const auto load_residual = [&] {
      if (!RESIDUAL || !elect_one()) return;
      tma_store_wait();
      if (ADDED) bytes.load(residual, is_in, row, at.y);
      else floats.load(residual, is_in, row, at.y);
    };
    // A long main loop starts first, or its first operands would queue behind the residual.
    int delay = plan.steps >= 4 && (TEAMS == 1 || tile == plan.first) ? 2 : 0;
    if (!delay) load_residual();
    if (TEAMS > 1 && tile != plan.first) barrier_sync(TURN + team, WORKERS);
    const auto multiply = [&](Sum(&into)[BLOCKS][COLUMNS / 2], int steps, bool are_last) {
      int adds = 0;
      ring.consume(
          steps, into,
          [&](unsigned stage) {
            if (--delay == 0) load_residual();
            const auto a = wgmma_descriptor<DEPTH>(stage + top * DEPTH);
            const auto w = wgmma_descriptor<DEPTH>(stage + ROWS * DEPTH);
#pragma unroll
            for (int k = 0; k < DEPTH / 32; ++k, adds = 1)
#pragma unroll
              for (int b = 0; b < BLOCKS; ++b) wgmma8(into[b], a + 4 * DEPTH * b + 2 * k, w + 2 * k, adds);
          },
          [&] {
            if (TEAMS > 1 && are_last && tile + plan.stride < plan.count()) barrier_arrive(TURN + 1 - team, WORKERS);
          });
    };
    multiply(sums, PROMOTES ? RUN : plan.steps, !PROMOTES);
    for (int left = plan.steps - RUN; PROMOTES && left > 0; left -= RUN) {
      Sum part[BLOCKS][COLUMNS / 2] = {};
      multiply(part, min(left, RUN), left <= RUN);
#pragma unroll
      for (int i = 0; i < COLUMNS / 2; ++i) sums[0][i] += part[0][i];
    }
    if (!RESIDUAL && elect_one()) tma_store_wait();
    barrier_sync(VECTORS + group, 128);
    if (RESIDUAL) mbarrier_wait(is_in, done);
    finish_tile(sums, vectors[group], floats, bytes, float_map, level_map, p, row, at.y);
    if (TEAMS > 1) ring.skip(plan.steps);
  }
  if (elect_one()) tma_store_wait();
}

extern "C" __global__ void __launch_bounds__(THREADS, GROUPS * BLOCKS * COLUMNS << PROMOTES > 256 ? 1 : 2)
    multiply(const __grid_constant__ Problem p, MAP x, MAP weights, MAP residual, MAP floats, MAP levels,
             int is_pointwise, int stages) {
  if (threadIdx.x == WORKERS) prefetch(weights), prefetch(x), prefetch(residual), prefetch(floats), prefetch(levels);
  const Schedule plan(p);
  const Stages ring(stages, 4 * GROUPS / TEAMS);
  if (__shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0) == GROUPS) {
    if constexpr (NEEDS_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 40 : 56));
    if (__shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0) == 4 * GROUPS && elect_one())
      produce(ring, plan, p, x, weights, is_pointwise);
  } else {
    if constexpr (NEEDS_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 232 : 152));
    consume(ring, plan, p, residual, floats, levels);
  }
}
