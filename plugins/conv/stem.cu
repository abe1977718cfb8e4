// Convolution of up to four channels, which would leave most of an implicit GEMM's tiles empty.
// Tiling: a block keeps FILTERS filters in shared memory, and takes patches of 8x16 pixels, two rows for each warp.
// Pipeline: a persistent block multiplies one patch with mma.sync while the next is on its way into registers.
// Requires: FP16 or BF16 filters, which fit in 48 KiB with a patch.
#include "../ampere.cuh"
#include "problem.cuh"

struct Tile {
  static constexpr int TAPS = R * S, DEPTH = (TAPS + 3) / 4 * 16;
  static constexpr int HEIGHT = 7 * STRIDE_Y + (R - 1) * DILATION_Y + 1;
  static constexpr int WIDTH = 15 * STRIDE_X + (S - 1) * DILATION_X + 1;
  static constexpr int PIXELS = HEIGHT * WIDTH, HELD = PIXELS > 1024 ? 8 : (PIXELS + 127) / 128;
  int left, top, image;

  __device__ Tile(const Problem& p, unsigned number) {
    const unsigned across = (p.x_axis.out + 15) / 16, down = (p.y_axis.out + 7) / 8;
    left = number % across * 16, top = number / across % down * 8, image = number / across / down;
  }

  // Starts to load this thread's share of the patch, from pixel `first` on. No load waits for another.
  __device__ void fetch(X (&held)[HELD][C], const Problem& p, int first) const {
    const int height = p.y_axis.size, width = p.x_axis.size;
    const X* pixels = static_cast<const X*>(p.x) + (long long)image * height * width * C;
#pragma unroll
    for (int j = 0; j < HELD; ++j) {
      const unsigned i = first + 128 * j + threadIdx.x, y = top * STRIDE_Y - p.y_axis.pad + i / WIDTH,
                     x = left * STRIDE_X - p.x_axis.pad + i % WIDTH;
#pragma unroll
      for (int c = 0; c < C; ++c)
        held[j][c] = i < PIXELS && y < height && x < width
                         ? pixels[CHANNELS_FIRST ? (c * height + y) * width + x : (y * width + x) * C + c]
                         : X{};
    }
  }
};

KERNEL(128) convolve(const __grid_constant__ Problem p) {
  __shared__ alignas(16) T weights[FILTERS][Tile::DEPTH + 8];
  __shared__ alignas(16) T bias[FILTERS];
  __shared__ Pack<T, 4> patch[Tile::PIXELS];
  const int first = blockIdx.y * FILTERS, warp = threadIdx.x / 32;
  Tile next(p, blockIdx.x);
  X held[Tile::HELD][C];
  pdl_wait();
  next.fetch(held, p, 0);
  constexpr int TAPS = FILTERS * Tile::DEPTH / 4, BATCH = TAPS > 13 * 128 ? 13 : TAPS / 128;
  const T own_bias = p.bias[min(first + threadIdx.x % FILTERS, p.filters - 1)];
#pragma unroll 1
  for (int start = threadIdx.x; start < TAPS; start += 128 * BATCH) {
    Pack<T, 4> packs[BATCH] = {};
#pragma unroll
    for (int j = 0; j < BATCH; ++j) {
      const int filter = first + (start + 128 * j) / (Tile::DEPTH / 4), tap = (start + 128 * j) % (Tile::DEPTH / 4);
      const T* own = p.weights + (min(filter, p.filters - 1) * Tile::TAPS + min(tap, Tile::TAPS - 1)) * C;
      for (int c = 0; c < C; ++c) packs[j].at[c] = own[c];
    }
#pragma unroll
    for (int j = 0; j < BATCH; ++j) {
      const int filter = (start + 128 * j) / (Tile::DEPTH / 4), tap = (start + 128 * j) % (Tile::DEPTH / 4);
      if (filter < FILTERS)
        reinterpret_cast<Pack<T, 4>*>(weights[row_of(filter)])[tap] = tap < Tile::TAPS ? packs[j] : Pack<T, 4>{};
    }
  }
  if (threadIdx.x < FILTERS) bias[threadIdx.x] = own_bias;

  for (int number = blockIdx.x; next.image < p.batch;) {
    const Tile tile = next;
    __syncthreads();
#pragma unroll 1
    for (int start = 0; start < Tile::PIXELS; start += 128 * Tile::HELD) {
      if (start) tile.fetch(held, p, start);
#pragma unroll
      for (int j = 0; j < Tile::HELD; ++j) {
        Pack<T, 4> pack = {};
        for (int c = 0; c < C; ++c) store(pack.at[c], upcast(held[j][c]));
        if (const int i = start + 128 * j + threadIdx.x; i < Tile::PIXELS) patch[i] = pack;
      }
    }
    __syncthreads();
    next = Tile(p, number += gridDim.x);
    if (next.image < p.batch) next.fetch(held, p, 0);

    float sums[2][FILTERS / 2] = {};
    const unsigned* corner =
        reinterpret_cast<const unsigned*>(patch + 2 * warp * STRIDE_Y * Tile::WIDTH + lane() / 4 * STRIDE_X) +
        lane() % 2;
#pragma unroll
    for (int k = 0; k < Tile::DEPTH; k += 16) {
      unsigned a[2][4], b[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto offset = [](int tap) { return 2 * (tap / S * DILATION_Y * Tile::WIDTH + tap % S * DILATION_X); };
        const int even = k / 4 + i / 2 * 2, odd = lane() & 2;
        const unsigned* at = corner + (odd ? offset(even + 1) : offset(even)) + i % 2 * 16 * STRIDE_X;
        for (int m = 0; m < 2; ++m) a[m][i] = even + odd / 2 < Tile::TAPS ? at[2 * m * STRIDE_Y * Tile::WIDTH] : 0;
      }
#pragma unroll
      for (int n = 0; n < FILTERS; n += 16) {
        ldmatrix<false>(b, shared_address(&weights[n + lane() % 8 + lane() / 16 * 8][k + (lane() & 8)]));
        for (int m = 0; m < 2; ++m) mma<T>(sums[m] + n / 2, a[m], b), mma<T>(sums[m] + n / 2 + 4, a[m], b + 2);
      }
    }
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const int y = tile.top + 2 * warp + m / 2, x = tile.left + lane() / 4 + m % 2 * 8;
      if (y >= p.y_axis.out || x >= p.x_axis.out) continue;
#pragma unroll
      for (int n = 0; n < FILTERS; n += 32) {
        float v[8];
        for (int i = 0; i < 8; ++i) v[i] = sums[m / 2][n / 2 + i / 2 * 4 + m % 2 * 2 + i % 2];
        const int own = n + lane() % 4 * 8;
        emit(v, p, ((long long)tile.image * p.y_axis.out + y) * p.x_axis.out + x, first + own, p.filters, bias + own);
      }
    }
  }
}
