// A 1x1 convolution of many pixels with few channels, whose short rows TMA moves slowly.
// Tiling: a block keeps all filters in shared memory. A warp keeps 32 pixels in registers, and takes 32 filters at a
//   time. The grid's y shares those out.
// Pipeline: none. Pixels go straight from memory into mma.sync's operands, as a sum's terms can be in any order.
// Requires: FP16 or BF16, NHWC, no stride or padding, and channels (up to 32 * CHUNKS) and filters in multiples of 8.
#include "problem.cuh"
#include "staging.cuh"

KERNEL(256) convolve(const __grid_constant__ Problem p) {
  extern __shared__ uint4 memory[];
  const int rows = (p.filters + 31) / 32 * 32, packs = p.channels / 8, t = lane() % 4;
  uint4 *bias = memory, *weights = bias + rows / 8;  // [CHUNKS, rows, 4]
  p.await_weights();
  for (int i = threadIdx.x; i < rows * 4 * CHUNKS; i += blockDim.x) {
    const int filter = i / (4 * CHUNKS), pack = i % (4 * CHUNKS);
    uint4* target = weights + (pack / 4 * rows + row_of(filter)) * 4 + pack % 4;
    if (filter < p.filters && pack < packs) stage_weights(target, p.weights + 8 * (filter * packs + pack));
    else *target = {};
  }
  for (int i = threadIdx.x; i < rows / 8; i += blockDim.x) stage_weights(bias + i, p.bias + min(8 * i, p.filters - 8));
  const long long first = (long long)blockIdx.x * blockDim.x + threadIdx.x / 32 * 32 + lane() / 4,
                  last = p.pixels() - 1;
  pdl_wait();
  uint4 x[4][CHUNKS];
#pragma unroll
  for (int i = 0; i < 4 * CHUNKS; ++i) {
    const int pack = i % CHUNKS * 4 + t;
    x[i / CHUNKS][i % CHUNKS] =
        pack < packs ? static_cast<const uint4*>(p.x)[min(first + i / CHUNKS * 8, last) * packs + pack] : uint4{};
  }
  await_staged();
  __syncthreads();

#pragma unroll 1
  for (int n = 32 * blockIdx.y; n < rows; n += 32 * gridDim.y) {
    const int filter = n + 8 * t;
    Pack<T, 8> added[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (p.residual_goes && filter < p.filters)
        added[i] = *reinterpret_cast<const Pack<T, 8>*>(p.residual + min(first + 8 * i, last) * p.filters + filter);
    // Sum i is of pixel i / 16 * 2 + i / 2 % 2, and of the lane's filter i / 4 % 4 * 2 + i % 2.
    const auto shift = reinterpret_cast<const Pack<T, 8>*>(bias)[filter / 8];
    float sums[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) sums[i] = upcast(shift.at[i / 4 % 4 * 2 + i % 2]);
#pragma unroll
    for (int i = 0; i < 4 * CHUNKS; ++i) {
      const uint4 v = weights[(i / 4 * rows + n + i % 4 * 8) * 4 + lane()];
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        const uint4 u = x[2 * m][i / 4], l = x[2 * m + 1][i / 4];
        const unsigned a[] = {u.x, l.x, u.y, l.y, u.z, l.z, u.w, l.w}, b[] = {v.x, v.y, v.z, v.w};
        mma<T>(sums + 16 * m + i % 4 * 4, a, b), mma<T>(sums + 16 * m + i % 4 * 4, a + 4, b + 2);
      }
    }
    const auto add_residual = [&] {
#pragma unroll
      for (int i = 0; i < 32; ++i) sums[i] += upcast(added[i / 16 * 2 + i / 2 % 2].at[i / 4 % 4 * 2 + i % 2]);
    };
    if (p.residual_goes == BEFORE) add_residual();
    activate(sums, p);
    if (p.residual_goes == AFTER) add_residual();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* own = sums + i / 2 * 16 + i % 2 * 2;
      const uint4 result = {packed(own), packed(own + 4), packed(own + 8), packed(own + 12)};
      if (filter < p.filters && first + 8 * i <= last)
        *reinterpret_cast<uint4*>(p.out + (first + 8 * i) * p.filters + filter) = result;
    }
  }
}
