// Convolution of up to four channels, which would leave most of an implicit GEMM's tiles empty.
// Tiling: a block keeps FILTERS filters in shared memory, and takes patches of 8x16 pixels, two rows for each warp.
// Pipeline: none; a persistent block loads a patch, multiplies with mma.sync, and stores.
// Requires: FP16 or BF16 filters, which fit in 48 KiB with a patch.
#include "../ampere.cuh"
#include "problem.cuh"

struct Tile {
  static constexpr int TAPS = R * S, DEPTH = (TAPS + 3) / 4 * 16;
  static constexpr int HEIGHT = 7 * STRIDE_Y + (R - 1) * DILATION_Y + 1;
  static constexpr int WIDTH = 15 * STRIDE_X + (S - 1) * DILATION_X + 1;
};

KERNEL(128) convolve(const __grid_constant__ Problem p) {
  __shared__ alignas(16) T weights[FILTERS][Tile::DEPTH + 8];
  __shared__ Pack<T, 4> patch[Tile::HEIGHT * Tile::WIDTH];
  const int first = blockIdx.y * FILTERS, height = p.y_axis.size, width = p.x_axis.size;
  p.await_weights();
#pragma unroll 13
  for (int i = threadIdx.x; i < FILTERS * Tile::DEPTH / 4; i += 128) {
    const int filter = i / (Tile::DEPTH / 4), tap = i % (Tile::DEPTH / 4);
    Pack<T, 4> pack = {};
    if (first + filter < p.filters && tap < Tile::TAPS)
      for (int c = 0; c < C; ++c) pack.at[c] = p.weights[((first + filter) * Tile::TAPS + tap) * C + c];
    reinterpret_cast<Pack<T, 4>*>(weights[row_of(filter)])[tap] = pack;
  }

  pdl_wait();
  const int across = (p.x_axis.out + 15) / 16, down = (p.y_axis.out + 7) / 8, warp = threadIdx.x / 32;
  for (int tile = blockIdx.x; tile < p.batch * down * across; tile += gridDim.x) {
    const int left = tile % across * 16, top = tile / across % down * 8, image = tile / across / down;
    const X* pixels = static_cast<const X*>(p.x) + (long long)image * height * width * C;
    __syncthreads();
#pragma unroll 8
    for (int i = threadIdx.x; i < Tile::HEIGHT * Tile::WIDTH; i += 128) {
      const int y = top * STRIDE_Y - p.y_axis.pad + i / Tile::WIDTH,
                x = left * STRIDE_X - p.x_axis.pad + i % Tile::WIDTH;
      Pack<T, 4> pack = {};
      if (0 <= y && y < height && 0 <= x && x < width)
        for (int c = 0; c < C; ++c)
          store(pack.at[c], upcast(pixels[CHANNELS_FIRST ? (c * height + y) * width + x : (y * width + x) * C + c]));
      patch[i] = pack;
    }
    __syncthreads();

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
      const int y = top + 2 * warp + m / 2, x = left + lane() / 4 + m % 2 * 8;
      if (y >= p.y_axis.out || x >= p.x_axis.out) continue;
#pragma unroll
      for (int n = 0; n < FILTERS; n += 32) {
        float v[8];
        for (int i = 0; i < 8; ++i) v[i] = sums[m / 2][n / 2 + i / 2 * 4 + m % 2 * 2 + i % 2];
        emit(v, p, ((long long)image * p.y_axis.out + y) * p.x_axis.out + x, first + n + lane() % 4 * 8, p.filters);
      }
    }
  }
}
