// What the convolution kernels are told, and what each does to a sum.
#pragma once
#include "activation.cuh"

enum { NO_RESIDUAL, BEFORE, AFTER };

struct Axis {
  int size, filter, out, stride, pad, dilation;
};

struct Problem {
  const void* x;
  const Half *weights, *bias, *residual;
  Half* out;
  int batch, channels, filters;
  Axis y_axis, x_axis;
  int activation, residual_goes;
  float alpha;

  __device__ int pixels() const { return batch * y_axis.out * x_axis.out; }
};

// From sums with their bias to results. The choice is made once for all N.
template <int N>
__device__ void finish(float (&v)[N], const float (&residual)[N], const Problem& p) {
  if (p.residual_goes == BEFORE)
    for (int i = 0; i < N; ++i) v[i] += residual[i];
  activate(v, p.activation, p.alpha);
  if (p.residual_goes == AFTER)
    for (int i = 0; i < N; ++i) v[i] += residual[i];
}

// Finishes and stores the sums of N neighbouring filters at one pixel.
template <int N>
__device__ void emit(float (&v)[N], const Problem& p, long long pixel, int filter) {
  const long long at = pixel * p.filters + filter;
  float residual[N] = {};
  if (filter >= p.filters) return;
  if (p.filters % N == 0) {
    Pack<Half, N> pack = *reinterpret_cast<const Pack<Half, N>*>(p.bias + filter);
    for (int i = 0; i < N; ++i) v[i] += upcast(pack.at[i]);
    if (p.residual_goes) {
      pack = *reinterpret_cast<const Pack<Half, N>*>(p.residual + at);
      for (int i = 0; i < N; ++i) residual[i] = upcast(pack.at[i]);
    }
    finish(v, residual, p);
    for (int i = 0; i < N; ++i) store(pack.at[i], v[i]);
    *reinterpret_cast<Pack<Half, N>*>(p.out + at) = pack;
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (filter + i >= p.filters) continue;
    v[i] += upcast(p.bias[filter + i]);
    if (p.residual_goes) residual[i] = upcast(p.residual[at + i]);
  }
  finish(v, residual, p);
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (filter + i < p.filters) store(p.out[at + i], v[i]);
}
