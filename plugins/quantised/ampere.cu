// An INT8 or FP8 linear layer or convolution with mma.sync. Before sm_89, FP8 is multiplied in FP16, which holds it.
// Tiling: a block takes 128 rows and 64 columns, 64 deep a step. Each of its four warps has 32 of the rows.
// Pipeline: three stages of cp.async, which before sm_80 are plain copies.
// Requires: channels in multiples of 16, and an even width.
#include "problem.cuh"

constexpr int ROWS = 128, COLUMNS = 64, WIDTH = COLUMNS >> IS_GATED, STAGES = 3;

// In a stage, whose rows of 64 bytes are swizzled so that ldmatrix meets each bank once.
__device__ int place(int row, int piece) { return 4 * row + (piece ^ row / 2 % 4); }

__device__ void copy(uint4* target, const char* source, bool is_real) {
#if __CUDA_ARCH__ >= 800
  cp_async(shared_address(target), source, is_real);
#else
  *target = is_real ? *reinterpret_cast<const uint4*>(source) : uint4{};
#endif
}

// d[16x8] += a[16x32] b[32x8].
#define WIDE(types, r) asm("mma.sync.aligned.m16n8k32.row.col." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}," \
    "{%0, %1, %2, %3};" : r(d[0]), r(d[1]), r(d[2]), r(d[3]) \
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
#define NARROW(types) asm("mma.sync.aligned.m8n8k16.row.col." types " {%0, %1}, {%2}, {%3}, {%0, %1};" \
    : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1]) : "r"(a[i]), "r"(b[i / 2]))
__device__ void mma8(int* d, const unsigned* a, const unsigned* b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (GIVEN == UINT8) WIDE("s32.u8.s8.s32", "+r");
  else WIDE("s32.s8.s8.s32", "+r");
#else
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if constexpr (GIVEN == UINT8) NARROW("s32.u8.s8.s32");
    else NARROW("s32.s8.s8.s32");
#endif
}

__device__ void mma8(float* d, const unsigned* a, const unsigned* b) {
#if __CUDA_ARCH__ >= 890
  WIDE("f32.e4m3.e4m3.f32", "+f");
#else
  // A level's bits, moved into a half's, are a 256th of it. Both operands' channels are shuffled alike.
  const auto halves = [](unsigned four, int shift) {
    return (four << shift & 0x80008000) | (four << shift & 0x7f007f00) >> 1;
  };
#pragma unroll
  for (int shift = 0; shift <= 8; shift += 8) {
    const unsigned x[] = {halves(a[0], shift), halves(a[1], shift), halves(a[2], shift), halves(a[3], shift)};
    const unsigned w[] = {halves(b[0], shift), halves(b[1], shift)};
    mma<Half>(d, x, w);
  }
#endif
}
constexpr float UNIT = GIVEN == E4M3 && __CUDA_ARCH__ < 890 ? 65536 : 1;

__device__ __forceinline__ void emit(const Sum* sums, const Problem& p, long long row, int column) {
  if (row >= p.rows || column >= p.width) return;
  const long long at = row * p.width + column;
  float v[2][2];
#pragma unroll
  for (int half = 0; half <= IS_GATED; ++half)
    for (int i = 0; i < 2; ++i) {
      const int n = column + half * p.width + i;
      v[half][i] = fmaf(UNIT * sums[half * WIDTH / 2 + i], p.scales[n], p.bias[n]);
    }
  unsigned added[1] = {};
  if (RESIDUAL && ADDED) added[0] = *reinterpret_cast<const unsigned short*>(p.residual + at);
  if (RESIDUAL && !ADDED) added[0] = *reinterpret_cast<const unsigned*>(p.residual + 2 * at);
  finish(v[0], v[IS_GATED], added, p);
  Pack<Half, 2> halves;
  store(halves.at[0], v[0][0]), store(halves.at[1], v[0][1]);
  if (HAS_FLOATS) *reinterpret_cast<Pack<Half, 2>*>(p.floats + at) = halves;
  if (LEVELS) *reinterpret_cast<unsigned short*>(p.levels + at) = rounded(v[0][0], v[0][1], load_factors(p, column), p);
}

KERNEL(128) multiply(const __grid_constant__ Problem p) {
  __shared__ uint4 stages[STAGES][(ROWS + COLUMNS) * 4];
  const Axis &y = p.y_axis, &x = p.x_axis;
  const int across = (p.width + WIDTH - 1) / WIDTH, depth = p.channels * y.filter * x.filter, steps = (depth + 63) / 64;
  const int first_row = blockIdx.x / across * ROWS, first_column = blockIdx.x % across * WIDTH;
  const int piece = threadIdx.x % 4, line = threadIdx.x / 4, warp = threadIdx.x / 32;

  int top[4], left[4], image[4];
  for (int i = 0; i < 4; ++i) {
    const int pixel = min(first_row + line + 32 * i, p.rows - 1), lines = pixel / x.out;
    left[i] = pixel % x.out * x.stride - x.pad, top[i] = lines % y.out * y.stride - y.pad, image[i] = lines / y.out;
  }
  const auto load = [&](int step) {
    const int k = 64 * step + 16 * piece, tap = k / p.channels, channel = k - tap * p.channels;
    const int r = tap / x.filter, s = tap - r * x.filter;
    uint4* stage = stages[step % STAGES];
#pragma unroll
    for (int i = 0; step < steps && i < 4; ++i) {
      const unsigned down = top[i] + r * y.dilation, along = left[i] + s * x.dilation;
      const bool is_real = k < depth && down < y.size && along < x.size;
      const long long pixel = ((long long)image[i] * y.size + down) * x.size + along;
      copy(stage + place(line + 32 * i, piece), p.x + (is_real ? pixel * p.channels + channel : 0), is_real);
    }
#pragma unroll
    for (int i = 0; step < steps && i < 2; ++i) {
      const int n = line + 32 * i;
      const long long filter = min(first_column + n % WIDTH, p.width - 1) + n / WIDTH * p.width;
      copy(stage + place(ROWS + n, piece), p.weights + (k < depth ? filter * depth + k : 0), k < depth);
    }
#if __CUDA_ARCH__ >= 800
    cp_async_commit();
#endif
  };

  pdl_wait();
  for (int step = 0; step < STAGES - 1; ++step) load(step);
  Sum sums[2][COLUMNS / 2] = {};
  for (int step = 0; step < steps; ++step) {
#if __CUDA_ARCH__ >= 800
    cp_async_wait<STAGES - 2>();
#endif
    __syncthreads();
    load(step + STAGES - 1);
    const uint4* stage = stages[step % STAGES];
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
      unsigned a[2][4], b[4];
      for (int m = 0; m < 2; ++m)
        ldmatrix<false>(a[m], shared_address(stage + place(32 * warp + 16 * m + lane() % 16, k + lane() / 16)));
#pragma unroll
      for (int n = 0; n < COLUMNS; n += 16) {
        ldmatrix<false>(b, shared_address(stage + place(ROWS + n + lane() % 8 + lane() / 16 * 8, k + lane() / 8 % 2)));
        for (int m = 0; m < 2; ++m) mma8(sums[m] + n / 2, a[m], b), mma8(sums[m] + n / 2 + 4, a[m], b + 2);
      }
    }
  }
#pragma unroll
  for (int m = 0; m < 4; ++m)
#pragma unroll
    for (int n = 0; n < WIDTH; n += 8)
      emit(sums[m / 2] + n / 2 + m % 2 * 2, p, first_row + 32 * warp + 8 * m + lane() / 4,
           first_column + n + lane() % 4 * 2);
}
