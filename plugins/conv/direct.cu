// Grouped convolution without tensor cores, for any type, window and channel count. No pipeline.
// Tiling: a thread takes one filter at four neighbouring pixels of a row. Requires: NHWC.
#include "problem.cuh"

KERNEL(256) convolve(const __grid_constant__ Problem p) {
  const Axis &y = p.y_axis, &x = p.x_axis;
  const unsigned index = blockIdx.x * 256 + threadIdx.x, filter = index % p.filters, four = index / p.filters,
                 across = (x.out + 3) / 4, line = four / across, image = line / y.out;
  const int left = four % across * 4, top = line % y.out * y.stride - y.pad, depth = p.channels / p.groups;
  const T* pixels = static_cast<const T*>(p.x) + (long long)image * y.size * x.size * p.channels +
                    filter / (p.filters / p.groups) * depth;
  pdl_wait();
  if (image >= p.batch) return;
  float sums[4], residual[4] = {};
  for (float& sum : sums) sum = upcast(p.bias[filter]);
  for (int c = 0; c < depth; ++c)
#pragma unroll 3
    for (int r = 0; r < R; ++r) {
      const int row = top + r * y.dilation;
#pragma unroll 7
      for (int s = 0; s < S; ++s) {
        const float weight = upcast(p.weights[((filter * R + r) * S + s) * depth + c]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int column = (left + i) * x.stride - x.pad + s * x.dilation;
          const bool is_inside = unsigned(row) < y.size && unsigned(column) < x.size;
          sums[i] += weight * upcast(is_inside ? pixels[(long long)(row * x.size + column) * p.channels + c] : T{});
        }
      }
    }
  const long long at = ((long long)line * x.out + left) * p.filters + filter;
  for (int i = 0; i < 4; ++i)
    if (p.residual_goes && left + i < x.out) residual[i] = upcast(p.residual[at + i * p.filters]);
  finish(sums, residual, p);
  for (int i = 0; i < 4; ++i)
    if (left + i < x.out) store(p.out[at + i * p.filters], sums[i]);
}
