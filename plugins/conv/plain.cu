// Convolution in FP32 without tensor cores, for builds that must be exact. No pipeline.
// Tiling: a block takes 64 pixels and 64 filters, and a thread 4 of each. It adds each 16 products up by themselves
//   first, which keeps the rounding of long sums small.
#include "problem.cuh"

KERNEL(256) convolve(const __grid_constant__ Problem p) {
  __shared__ alignas(16) float pixels[16][68], weights[16][68];
  const auto floats = [](const void* pointer) { return static_cast<const float*>(pointer); };
  const Axis &y = p.y_axis, &x = p.x_axis;
  const int across = (p.filters + 63) / 64, first_pixel = blockIdx.x / across * 64,
            first_filter = blockIdx.x % across * 64;
  const int depth = y.filter * x.filter * p.channels, column = threadIdx.x % 16, row = threadIdx.x / 16;

  int top[4], left[4], image[4];
  for (int i = 0; i < 4; ++i) {
    const int pixel = min(first_pixel + row + 16 * i, p.pixels() - 1);
    left[i] = pixel % x.out * x.stride - x.pad, top[i] = pixel / x.out % y.out * y.stride - y.pad;
    image[i] = pixel / x.out / y.out;
  }
  float sums[4][4] = {};
  for (int start = 0; start < depth; start += 16) {
    const int k = start + column, channel = k % p.channels, s = k / p.channels % x.filter,
              r = k / p.channels / x.filter;
    __syncthreads();
    for (int i = 0; i < 4; ++i) {
      const int down = top[i] + r * y.dilation, along = left[i] + s * x.dilation;
      const long long filter = first_filter + row + 16 * i,
                      pixel = ((long long)image[i] * y.size + down) * x.size + along;
      const bool is_inside = k < depth && 0 <= down && down < y.size && 0 <= along && along < x.size;
      pixels[column][row + 16 * i] = is_inside ? floats(p.x)[pixel * p.channels + channel] : 0;
      weights[column][row + 16 * i] = k < depth && filter < p.filters ? floats(p.weights)[filter * depth + k] : 0;
    }
    __syncthreads();
    float part[4][4] = {};
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      const auto a = reinterpret_cast<Pack<float, 4>*>(pixels[n])[row],
                 b = reinterpret_cast<Pack<float, 4>*>(weights[n])[column];
      for (int i = 0; i < 16; ++i) part[i / 4][i % 4] += a.at[i / 4] * b.at[i % 4];
    }
    for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += part[i / 4][i % 4];
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int pixel = first_pixel + 4 * row + i / 4, filter = first_filter + 4 * column + i % 4;
    if (pixel >= p.pixels() || filter >= p.filters) continue;
    const long long at = (long long)pixel * p.filters + filter;
    float v[] = {sums[i / 4][i % 4] + floats(p.bias)[filter]},
          residual[] = {p.residual_goes ? floats(p.residual)[at] : 0};
    finish(v, residual, p);
    reinterpret_cast<float*>(p.out)[at] = v[0];
  }
}
