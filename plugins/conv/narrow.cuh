// Depthwise convolution, and grouped convolution with narrow groups, on tensor cores. Each tap of eight neighbouring
// channels (a pack) is an 8x8 matrix, which is diagonal if it is depthwise.
// Tiling: a block takes `packs` packs of a patch that is `across` results wide and `down` * ROWS high. A strip is ROWS
//   results, one below the other. A warp takes one pack of 16 strips at a time, so each row that it loads serves up to
//   R rows of results.
// Pipeline: none; a block loads its patch with the halo, multiplies, and stores its results by way of shared memory.
// Requires: FP16 or BF16, NHWC, channels in multiples of 8, and groups of WIDTH channels and as many filters.
//   WIDTH divides 8, or is a multiple of it.
#pragma once
#include "problem.cuh"
#include "staging.cuh"

constexpr int CHUNKS = (WIDTH + 7) / 8, REACH = (ROWS - 1) * STRIDE_Y + (R - 1) * DILATION_Y + 1;
constexpr int TERMS = S * CHUNKS;  // Of a sum, for each row of the window: a term is a pack at one tap.

// The row of results to which row `r` of the window adds row `i` of a strip's input, or -1.
__device__ constexpr int result_row(int i, int r) {
  const int top = i - r * DILATION_Y;
  return top >= 0 && top % STRIDE_Y == 0 && top / STRIDE_Y < ROWS ? top / STRIDE_Y : -1;
}

// As `mma`, over a depth of 8.
__device__ void half_mma(float* d, const unsigned* a, unsigned b) {
#define MMA(type) asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(b))
  if constexpr (SAME<T, Half>) MMA("f16");
  else MMA("bf16");
#undef MMA
}

// Adds COUNT terms, for all rows of the window. `own` is this lane's weight for the first of them, in the top row.
// Multiplying by `select` moves a weight to its place on the diagonal, or makes it 0.
template <int COUNT>
__device__ __forceinline__ void add_terms(float (&sums)[4 * ROWS], unsigned pixels, int row_bytes, const T* own,
                                          unsigned select) {
  unsigned b[R][COUNT];
#pragma unroll
  for (int i = 0; i < R * COUNT; ++i) {
    const T* at = own + i / COUNT * S * WIDTH + i % COUNT * (WIDTH / CHUNKS);
    b[i / COUNT][i % COUNT] = (WIDTH == 1 ? at->bits : *reinterpret_cast<const unsigned*>(at)) * select;
  }
#pragma unroll
  for (int i = 0; i < REACH; ++i) {
    bool is_used = false;
#pragma unroll
    for (int r = 0; r < R; ++r) is_used |= result_row(i, r) >= 0;
    if (!is_used) continue;
    unsigned a[4];
    if constexpr (COUNT == 2) ldmatrix<false>(a, pixels + i * row_bytes);
    else
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(a[0]), "=r"(a[1])
                   : "r"(pixels + i * row_bytes) : "memory");
#pragma unroll
    for (int r = 0; r < R; ++r) {
      if (result_row(i, r) < 0) continue;
      if constexpr (COUNT == 2) mma<T>(sums + 4 * result_row(i, r), a, b[r]);
      else half_mma(sums + 4 * result_row(i, r), a, b[r][0]);
    }
  }
}

// A block's work. The grid is (slices of channels, patches across, patches down, images), folded into x.
struct Patch {
  int packs, across, down, own, channel, left, top, image;

  __device__ Patch(const Problem& p, int packs, int across, int down) : packs(packs), across(across), down(down) {
    const unsigned slices = (p.channels / 8 + packs - 1) / packs, wide = (p.x_axis.out + across - 1) / across,
                   high = (p.y_axis.out + down * ROWS - 1) / (down * ROWS), tile = blockIdx.x / slices;
    channel = blockIdx.x % slices * packs * 8, own = min(packs, (p.channels - channel) / 8);
    left = tile % wide * across, top = tile / wide % high * down * ROWS, image = tile / wide / high;
  }
};

// With SUMS, `totals` [sixteens of strips, own channels] gets the sums of the results.
template <bool SUMS>
__device__ __forceinline__ void convolve_patch(const Problem& p, const Patch& which, uint4* memory, float* totals) {
  const Axis &y = p.y_axis, &x = p.x_axis;
  const int packs = which.packs, across = which.across, down = which.down, own = which.own;
  const int channel = which.channel, left = which.left, top = which.top;
  const long long image = which.image;
  const int pitch = packs | 1;  // An odd pitch spreads pixels over the banks.
  const int width = (across - 1) * x.stride + (S - 1) * x.dilation + 1, height = (down - 1) * ROWS * STRIDE_Y + REACH;
  uint4 *bias = memory, *weights = bias + packs, *patch = weights + packs * R * S * WIDTH,
        *results = patch + height * width * pitch;
  const Divisor by_own(own), by_width(width), by_across(across);

  for (int i = threadIdx.x; i < own * R * S * WIDTH; i += blockDim.x)
    stage_weights(weights + i, p.weights + channel * R * S * WIDTH + 8 * i);
  if (threadIdx.x < own) stage_weights(bias + threadIdx.x, p.bias + channel + 8 * threadIdx.x);
  const T* source = static_cast<const T*>(p.x) + image * y.size * x.size * p.channels + channel;
  const int first_row = top * STRIDE_Y - y.pad, first_column = left * x.stride - x.pad;
  // A thread keeps to one pack, and steps through the pixels.
  const int start = threadIdx.x / by_own, moved = threadIdx.x - start * own, step = blockDim.x / by_own;
  const int first_pixel = start < step ? start : 1 << 30;
  pdl_wait();
#pragma unroll 4
  for (int pixel = first_pixel; pixel < height * width; pixel += step) {
    const int i = pixel / by_width, row = first_row + i, column = first_column + pixel - i * width;
    const bool is_inside = unsigned(row) < y.size && unsigned(column) < x.size;
    stage(patch + pixel * pitch + moved,
          source + (is_inside ? (long long)(row * x.size + column) * p.channels + 8 * moved : 0), is_inside);
  }
  await_staged();
  __syncthreads();

  const long long corner = ((image * y.out + top) * x.out + left) * p.filters + channel;
  const int n = lane() / 4, k = lane() % 4 * 2, strips = across * down;
  const unsigned select = WIDTH == 1 ? (k == n) | (k + 1 == n) << 16 : k / WIDTH == n / WIDTH;
  for (int item = threadIdx.x / 32; item < (strips + 15) / 16 * own; item += blockDim.x / 32) {
    const int sixteen = item / by_own, pack = item - sixteen * own;
    const int strip = min(16 * sixteen + lane() % 16, strips - 1), band = strip / by_across;
    const unsigned pixels = shared_address(
        patch + (band * ROWS * STRIDE_Y * width + (strip - band * across) * x.stride) * pitch + pack / CHUNKS * CHUNKS);
    const T* filter = reinterpret_cast<const T*>(weights) + (8 * pack + n) * R * S * WIDTH + k % WIDTH;
    const auto offset = [&](int term) { return 16 * (term / CHUNKS * x.dilation * pitch + term % CHUNKS); };
    const auto shift = reinterpret_cast<const Pack<T, 2>*>(bias + pack)[lane() % 4];
    float sums[4 * ROWS];
#pragma unroll
    for (int i = 0; i < 4 * ROWS; ++i) sums[i] = upcast(shift.at[i % 2]);
#pragma unroll 1
    for (int term = 0; term + 1 < TERMS; term += 2)
      add_terms<2>(sums, pixels + offset(term + lane() / 16), 16 * width * pitch, filter + term * (WIDTH / CHUNKS),
                   select);
    if (TERMS % 2)
      add_terms<1>(sums, pixels + offset(TERMS - 1), 16 * width * pitch, filter + (TERMS - 1) * (WIDTH / CHUNKS),
                   select);

    // A lane has two channels of two strips.
    int rows[2], columns[2];
    for (int h = 0; h < 2; ++h) {
      const int held = 16 * sixteen + 8 * h + n, its = held / by_across;
      rows[h] = its * ROWS, columns[h] = held - its * across;
    }
    const auto add_residual = [&] {
#pragma unroll
      for (int i = 0; i < 2 * ROWS; ++i) {
        const int row = min(rows[i % 2] + i / 2, y.out - 1 - top), column = min(columns[i % 2], x.out - 1 - left);
        const auto two = *reinterpret_cast<const Pack<T, 2>*>(
            p.residual + corner + (long long)(row * x.out + column) * p.filters + 8 * pack + k);
        sums[2 * i] += upcast(two.at[0]), sums[2 * i + 1] += upcast(two.at[1]);
      }
    };
    if (HAS_RESIDUAL && p.residual_goes == BEFORE) add_residual();
    activate(sums, p);
    if (HAS_RESIDUAL && p.residual_goes == AFTER) add_residual();
#pragma unroll
    for (int i = 0; i < 2 * ROWS; ++i) {
      uint4* target = results + ((rows[i % 2] + i / 2) * across + columns[i % 2]) * pitch + pack;
      if (rows[i % 2] < down * ROWS) reinterpret_cast<unsigned*>(target)[lane() % 4] = packed(sums + 2 * i);
    }
    if constexpr (SUMS) {
      float2 total = {};
#pragma unroll
      for (int i = 0; i < 2 * ROWS; ++i)
        if (rows[i % 2] + i / 2 < min(down * ROWS, y.out - top) && left + columns[i % 2] < x.out)
          total.x += sums[2 * i], total.y += sums[2 * i + 1];
      for (int mask = 4; mask < 32; mask *= 2)
        total.x += __shfl_xor_sync(WHOLE_WARP, total.x, mask), total.y += __shfl_xor_sync(WHOLE_WARP, total.y, mask);
      if (lane() < 4) reinterpret_cast<float2*>(totals)[4 * item + lane()] = total;
    }
  }
  __syncthreads();

  T* target = p.out + corner + 8 * moved;
#pragma unroll 4
  for (int pixel = first_pixel; pixel < min(down * ROWS, y.out - top) * across; pixel += step) {
    const int row = pixel / by_across, column = pixel - row * across;
    if (left + column < x.out)
      *reinterpret_cast<uint4*>(target + (long long)(row * x.out + column) * p.filters) =
          results[pixel * pitch + moved];
  }
}
